"""`rounding` means that everything was compared, and tightly."""

import copy

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F

import lab
from tests.engine.inputs import randn

BF16 = torch.bfloat16


def test_a_result_is_true_only_for_rounding():
    x = randn(64)
    assert lab.check(F.gelu, F.gelu, (x,))
    assert not lab.check(F.gelu, F.silu, (x,))
    assert not lab.check(torch.exp, torch.exp, (torch.zeros(0),))


@pytest.mark.parametrize("dropping", [lambda x: x.sin().detach(), torch.no_grad()(torch.sin)])
def test_a_dropped_gradient_is_no_pass_unless_none_is_asked_for(dropping):
    result = lab.check(dropping, torch.sin, (randn(64),))
    assert (result.verdict, result.causes[0].name) == ("inconclusive", "missing_gradient")
    assert lab.check(dropping, torch.sin, (randn(64),), gradients=False)
    assert not lab.check(dropping, torch.sin, (randn(64).detach(),), gradients=True)


def test_the_sentence_says_what_was_not_judged_or_was_overwritten():
    x = randn(64)
    outside = lab.check(lambda x: x.detach().numpy() * 2, lambda x: x * 2, (x,))
    writing = lab.check(lambda x: x.mul_(2), lambda x: x * 2, (x,))
    opaque = lab.check(lambda x: (x * 2, "a"), lambda x: (x * 2, "b"), (x,))
    assert outside
    assert "the candidate has no gradient" in outside.summary()
    assert "overwrites its input x" in writing.summary()
    assert "not judged" in opaque.summary()
    assert "output[1]" in opaque.summary()


@pytest.mark.parametrize(("factor", "verdict"), [(3, "rounding"), (4, "mismatch")])
def test_tensors_inside_any_object_are_judged(factor, verdict):
    result = lab.check(
        lambda x: (x, Normal(factor * x, 1)), lambda x: (x, Normal(3 * x, 1)), randn(64)
    )
    assert result.verdict == verdict


def test_an_index_may_move_only_among_near_ties():
    x = (1 + 0.01 * randn(5000).detach()).to(BF16)
    assert lab.check(lambda x: torch.tensor(7), torch.argmax, (x,)).verdict == "mismatch"
    x[[10, 20]] = 2
    assert lab.check(lambda x: torch.tensor(20), torch.argmax, (x,))


def route(x, w, bias=0):
    scores = (x @ w).softmax(-1)
    chosen = (scores + bias).topk(4).indices
    return scores.gather(-1, chosen), chosen


def test_a_right_router_can_hide_only_a_few_roundings():
    inputs = randn(256, 64, dtype=BF16), randn(64, 16, seed=1, dtype=BF16) / 8
    result = lab.check(route, route, inputs, gradients=False)
    assert result
    assert result.candidates[0]["output[0]"].budget.hidden < 0.02


def test_routers_that_break_ties_differently_agree_and_say_so():
    def backwards(x):
        return x.shape[1] - 1 - x.flip(1).topk(2).indices

    result = lab.check(backwards, lambda x: x.topk(2).indices, (randn(64, 16).detach().round(),))
    assert result
    assert "indices differ from the reference's, all on ties" in result.summary()


def test_a_bias_that_leaks_into_a_routers_weights_is_not_blamed_on_precision():
    def leaking(x, w, bias):
        return tuple(((x @ w).softmax(-1) + bias).topk(4))

    result = lab.check(
        leaking, route, (randn(64, 32), randn(32, 16, seed=1) / 6, randn(16, seed=2) / 200)
    )
    assert result.verdict == "mismatch"
    assert not {"coarser_arithmetic", "unstable"} & {cause.name for cause in result.causes}


@pytest.mark.parametrize(("stored", "verdict"), [(BF16, "rounding"), (torch.float32, "mismatch")])
def test_rounded_weights_pass_only_if_their_dtype_says_so(stored, verdict):
    torch.manual_seed(0)
    reference = nn.Linear(32, 32)
    narrow = copy.deepcopy(reference).to(BF16).to(stored)
    result = lab.check(
        lambda x: F.linear(x, narrow.weight.float(), narrow.bias.float()), reference, randn(8, 32)
    )
    assert result.verdict == verdict
    assert result or "rounds the weights to bf16" in " ".join(map(str, result.causes))


@pytest.mark.parametrize("start", [128, 4096])
@pytest.mark.parametrize("kept", ["in a closure", "in a buffer", "nowhere"])
def test_a_table_that_the_reference_keeps_wide_gets_the_wide_budget(start, kept):
    def frequencies():
        return 1e4 ** (-torch.arange(0, 64, 2).float() / 64)

    class Rotary(nn.Module):
        def __init__(self, dtype):
            super().__init__()
            self.dtype = dtype
            self.register_buffer("stored", frequencies())

        def forward(self, x):
            given = {"in a closure": outside, "in a buffer": self.stored, "nowhere": frequencies()}
            rate = given[kept] if self.dtype is None else given[kept].to(self.dtype).float()
            angles = torch.arange(start, start + 64).float()[:, None] * rate
            cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    outside, x = frequencies(), randn(2, 64, 64, dtype=BF16)
    right = lab.check(Rotary(None), Rotary(None), (x,))
    assert right.candidates[0]["output"].budget.hidden < 0.02
    wrong = lab.check(Rotary(BF16), Rotary(None), (x,))
    assert (wrong.verdict, wrong.causes[0].name) == ("mismatch", "coarser_arithmetic")


def test_a_check_that_could_hide_a_third_of_a_tensor_is_inconclusive():
    def shifted(offset):
        return lambda x: (x + offset) - offset

    x = randn(256, dtype=BF16).detach()
    assert lab.check(shifted(4), shifted(4), (x,))
    result = lab.check(shifted(140), shifted(140), (x,))
    assert result.verdict == "inconclusive"
    assert 1 / 3 < result.candidates[0]["output"].budget.hidden < 1


def test_a_formula_that_the_budget_hides_shows_in_float64():
    def attend(q, k, scale=1.0):
        return (q @ k.T * scale).softmax(-1) @ k

    inputs = randn(16, 32, dtype=BF16).detach(), randn(16, 32, seed=1, dtype=BF16).detach()
    result = lab.check(lambda q, k: attend(q, k, 1.035), attend, inputs)
    assert (result.verdict, result.candidates[0]["output"].verdict) == ("mismatch", "rounding")
    assert "run in float64" in result.summary()


def test_a_fast_approximation_is_a_remark():
    result = lab.check(nn.GELU("tanh"), F.gelu, (randn(4096, dtype=BF16),))
    assert result
    assert "fast approximation" in result.candidates[0].notes[0]


@pytest.mark.parametrize("pick", [torch.argmin, torch.argmax, lambda x, dim: x.argsort(dim)])
def test_a_nan_among_the_scores_is_picked_as_torch_picks_it(pick):
    x = torch.tensor([[torch.nan, -1.0, 2.0], [3.0, 1.0, 2.0]])
    assert lab.check(lambda x: pick(x, 1), lambda x: pick(x, 1), x)


def test_a_fresh_norm_that_ignores_its_weight_is_a_mismatch_by_its_gradient():
    reference = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16))
    candidate = copy.deepcopy(reference)
    candidate[0].forward = lambda x: F.layer_norm(x, [16], bias=candidate[0].bias)
    assert lab.check(candidate, reference, randn(8, 16)).verdict == "mismatch"
