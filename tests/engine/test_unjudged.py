"""Layers that lead to no result, and references whose tape cannot be replayed."""

import copy

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, PerChannelMinMaxObserver

import lab
from lab.errors import LabError
from tests.engine.inputs import randn


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.pooler = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.head(hidden), self.pooler(hidden)


@pytest.mark.parametrize(
    ("pick", "culprit"),
    [
        (lambda tokens, pooled: tokens, None),
        (lambda tokens, pooled: pooled, "pooler"),
        (lambda tokens, pooled: tokens * (pooled > -100), "pooler"),
        (lambda tokens, pooled: tokens + (pooled + 100).sigmoid().bernoulli(), "pooler"),
    ],
)
def test_only_a_layer_that_leads_to_a_result_raises_an_alarm(pick, culprit):
    right, wrong = TwoHeads(), TwoHeads()
    wrong.pooler.register_forward_hook(lambda _, __, y: 1.01 * y)
    sides = (lambda x: pick(*wrong(x))), (lambda x: pick(*right(x)))
    result = lab.check(*sides, randn(4, 8), gradients=False)
    assert (bool(result), result.culprit) == (culprit is None, culprit), result


def test_a_reference_that_resizes_its_buffers_gets_a_verdict():
    reference = nn.Sequential(nn.Linear(8, 8), PerChannelMinMaxObserver(), nn.Tanh())
    candidate = copy.deepcopy(reference)
    assert lab.check(candidate, reference, randn(4, 8), gradients=False)
    candidate[0].register_forward_hook(lambda _, __, y: 1.01 * y)
    assert lab.check(candidate, reference, randn(4, 8), gradients=False).verdict == "mismatch"


def test_an_op_with_no_float64_kernel_is_a_clear_error():
    limits = {"quant_min": 0, "quant_max": 255, "qscheme": torch.per_channel_affine}
    reference = nn.Sequential(nn.Linear(8, 8), FakeQuantize(PerChannelMinMaxObserver, **limits))
    x = randn(4, 8)
    reference(x)
    with pytest.raises(LabError, match="the limit is the lab's"):
        lab.check(copy.deepcopy(reference), reference, x, gradients=False)
    with pytest.raises(LabError, match="The lab cannot"):
        lab.check(lab.record(reference, x), reference, x)
