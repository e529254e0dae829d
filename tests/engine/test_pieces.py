"""A candidate may compute in pieces: of its batch, or of a product's sum."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

import lab
from tests.engine.inputs import randn, stack


def interleaved(model, x):
    y = torch.empty_like(x)
    y[::2], y[1::2] = model(x[::2]), model(x[1::2])
    return y


WAYS = {
    "interleaved": interleaved,
    "one by one": lambda model, x: torch.stack([model(example) for example in x]),
    "padded": lambda model, x: torch.cat([*map(model, torch.cat([x, 0 * x[:2]]).split(3))])[:4],
    "second axis": lambda model, x: torch.cat([*map(model, x.chunk(2, 1))], 1),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("culprit", [None, "2"])
def test_a_fault_is_placed_however_the_batch_is_cut(way, culprit):
    reference, model = stack(16, 16, 16, 16), stack(16, 16, 16, 16)
    if culprit:
        model[2].register_forward_hook(lambda _, __, y: 1.1 * y)
    result = lab.check(lambda x: WAYS[way](model, x), reference, randn(4, 2, 3, 16))
    assert (bool(result), result.culprit) == (culprit is None, culprit), result


@pytest.mark.parametrize(
    ("bug", "verdict"), [(None, "rounding"), ("scale", "mismatch"), ("noise", "mismatch")]
)
def test_dumps_of_a_product_in_many_parts_pass_and_as_large_an_error_does_not(bug, verdict):
    reference, x = stack(256, 64).bfloat16(), randn(64, 256).detach().bfloat16()
    weight, bias = copy.deepcopy(reference[0]).requires_grad_(False).parameters()
    parts = [*map(linear, x.chunk(32, 1), weight.chunk(32, 1))]
    y = sum(parts[5:] + parts[:5]) + bias
    if bug == "scale":
        y *= 1.012
    if bug == "noise":
        exact = linear(x.float(), weight.float(), bias.float())
        y = (exact + (y - exact).roll(1, 0)).bfloat16()
    assert lab.check({"0": y, "output": y.tanh()}, reference, x).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.03, "mismatch")])
def test_a_few_results_show_parts_that_were_added_in_order(factor, verdict):
    reference, x = stack(256, 32).bfloat16(), randn(12, 256).detach().bfloat16()
    weight, bias = copy.deepcopy(reference[0]).requires_grad_(False).parameters()
    y = factor * (sum(map(linear, x.chunk(64, 1), weight.chunk(64, 1))) + bias)
    assert lab.check({"0": y, "output": y.tanh()}, reference, x).verdict == verdict


class Looped(torch.nn.Module):
    """Each call of its layers gives nearly what the one before did."""

    def __init__(self):
        super().__init__()
        self.block = stack(32, 32, 32)

    def forward(self, x):
        for _ in range(5):
            x = x + 0.04 * self.block(x)
        return x


@pytest.mark.parametrize("culprit", [None, "block.2"])
def test_calls_that_the_reference_repeats_too_are_paired_in_order(culprit):
    model = Looped().bfloat16()
    if culprit:
        model.block[2].register_forward_hook(lambda _, __, y: 1.1 * y)
    x = randn(2, 8, 32).detach().bfloat16()
    result = lab.check(model, Looped(), x, gradients=False)
    assert (bool(result), result.culprit) == (culprit is None, culprit), result


@pytest.mark.parametrize(("order", "culprit"), [(1, "1"), (-1, None)])
def test_an_output_that_joins_the_last_layers_pieces_in_order_is_that_layers(order, culprit):
    reference, model = (nn.Sequential(nn.Tanh(), stack(16, 16)[0]) for _ in "ab")
    if culprit:
        model[1].register_forward_hook(lambda _, __, y: 1.1 * y)

    def candidate(x):
        return torch.cat([*map(model, x.chunk(2))][::order])

    result = lab.check(candidate, reference, randn(4, 3, 16), gradients=False)
    assert result.verdict == "mismatch"
    assert (result.culprit == "1") == bool(culprit), result
