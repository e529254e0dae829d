"""What a call writes to weights and counters is judged, and put back."""

import pytest
import torch
from torch import nn

import lab
from tests.engine.inputs import randn, stack, statuses
from tests.files.test_diff_folders import skipped_file  # noqa: F401
from tests.onnx_files.allowances import harmless_clamp, opaque_kernel, outputs_only  # noqa: F401


class Codebook(nn.Module):
    def __init__(self, decay=0.9):
        super().__init__()
        self.codes, self.decay = nn.Parameter(randn(16, 16).detach(), requires_grad=False), decay

    def forward(self, x):
        y = x @ self.codes.clone()
        self.codes.data.mul_(self.decay).add_(x.mean(0), alpha=0.1)
        return y


@pytest.mark.parametrize(("decay", "verdict"), [(0.9, "rounding"), (0.8, "mismatch")])
def test_a_parameter_that_forward_writes_is_judged_and_put_back(decay, verdict):
    candidate, reference = Codebook(decay), Codebook()
    assert lab.check(candidate, reference, randn(8, 16, seed=1)).verdict == verdict
    assert torch.equal(candidate.codes, Codebook().codes)
    assert torch.equal(reference.codes, Codebook().codes)


def training_step(rate, layers=1):
    model = stack(*[8] * (layers + 1))

    def step(x):
        loss = model(x).square().mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True) if rate else ():
            weight.data.sub_(gradient, alpha=rate)
        return loss.detach()

    return step


@pytest.mark.parametrize(("rate", "verdict"), [(0.1, "rounding"), (0, "inconclusive")])
def test_a_weight_that_only_the_reference_updates_is_open(rate, verdict):
    result = lab.check(training_step(rate), training_step(0.1), randn(4, 8), gradients=False)
    assert result.verdict == verdict
    assert "new(0.weight)" in statuses(result, "judged" if rate else "open")


class Decaying(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        self[0].weight.data.mul_(0.9)
        return y


def test_so_is_one_that_a_whole_model_updates():
    result = lab.check(stack(8, 8, 8), Decaying(*stack(8, 8, 8)), randn(4, 8), gradients=False)
    assert statuses(result, "open") == {"new(0.weight)"}


class Counting(nn.Module):
    def __init__(self, step, is_read):
        super().__init__()
        self.position, self._step, self._is_read = nn.Buffer(torch.tensor(3)), step, is_read

    def forward(self, x):
        y = x.roll(int(self.position) if self._is_read else 1, 0).sin()
        self.position += self._step
        return y


@pytest.mark.parametrize(
    ("step", "is_read", "status"),
    [(1, True, "judged"), (0, True, "open"), (2, True, "open"), (0, False, "exempt")],
)
def test_a_counter_that_the_next_call_reads_must_advance_alike(step, is_read, status):
    result = lab.check(Counting(step, is_read), Counting(1, is_read), randn(16))
    assert "new(position)" in statuses(result, status)


@pytest.mark.parametrize(("is_read", "status"), [(True, "open"), (False, "exempt")])
def test_a_counter_that_starts_elsewhere_is_held_to_the_same_rule(is_read, status):
    candidate = Counting(1, is_read=False)
    reference = Counting(1, is_read)
    reference.position += 14  # it now rolls by one, as the candidate does on every call
    result = lab.check(candidate, reference, randn(16))
    (entry,) = (entry for entry in result.ledger if entry.name == "new(position)")
    assert entry.status == status
    assert "only the reference" not in entry.reason
