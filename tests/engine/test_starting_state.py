"""State that the two sides held before the call, and that need not be equal."""

import pytest
import torch
from torch import nn

import lab
from tests.engine.inputs import randn
from tests.engine.test_attributes import Caching


def test_gradients_do_not_reach_back_into_the_call_that_filled_a_cache():
    class Attending(Caching):
        def forward(self, x):
            self.slots = torch.cat([self.slots, self.key(x)[None]])
            return self.value(x) * self.slots.sum(0)

    sides = Attending(None), Attending(None)
    for side in sides:
        side(randn(4, 16))
    assert lab.check(*sides, randn(4, 16) + 1)
    assert all(side.slots.requires_grad for side in sides)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(32, 32)
        self.register_buffer("state", torch.zeros(4, 32))

    def forward(self, x):
        self.state.copy_(self.state * 0.875 + self.linear(x).detach())
        return self.state.tanh()


def rounded_start(bug):
    candidate, reference = Recurrent().bfloat16(), Recurrent()
    *earlier, x = randn(6, 4, 32, dtype=torch.bfloat16)
    for each in earlier:
        candidate(each), reference(each.float())
    candidate.state *= 1.1 if bug else 1
    before = reference.state.clone()
    result = lab.check(candidate, reference, x, gradients=False)
    assert torch.equal(reference.state, before)
    return result


class Workspace:
    def __init__(self, memory, scale=2):
        self.memory, self.scale = memory, scale

    @torch.inference_mode()
    def run(self, x):
        self.memory[: len(x)] = x * self.scale
        return x.tanh()


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize(("scale", "verdict"), [(2, "rounding"), (3, "mismatch")])
def test_only_what_a_call_writes_to_a_workspace_is_held_against_it(scale, verdict, is_inference):
    with torch.inference_mode(is_inference):
        garbage, zeros = torch.full((8, 16), torch.nan), torch.zeros(8, 16)
    result = lab.check(Workspace(garbage, scale).run, Workspace(zeros).run, randn(4, 16))
    assert result.verdict == verdict, result


def test_statistics_that_were_never_loaded_are_no_garbage():
    candidate, reference = nn.BatchNorm1d(16), nn.BatchNorm1d(16)
    reference.running_mean += 1
    assert not lab.check(candidate, reference, randn(8, 16))

    def average(self, k, v):
        self.slots.lerp_(k.detach(), 0.1)

    sides = Caching(average), Caching(average)
    sides[1].slots += 1
    assert not lab.check(*sides, randn(4, 16))
