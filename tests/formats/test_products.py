import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lab
from lab.arithmetic.products import (
    Convolution,
    Geometry,
    InputGradient,
    Matmul,
    WeightGradient,
    contract,
    quantise_operands,
)
from lab.requests import ARITHMETICS

DISTINCT = list({each.replace(name="model"): name for name, each in ARITHMETICS.items()}.values())


@st.composite
def convolutions(draw, channels=3):
    """The three products of a convolution, each with operands that are small integers."""
    axes, groups, transposed = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.booleans())
    stride, padding, dilation, kernel, sizes = (
        draw(st.tuples(*[st.integers(low, high)] * axes))
        for low, high in ((1, 3), (0, 2), (1, 2), (1, 3), (3, 6))
    )
    extra = tuple(draw(st.integers(0, s - 1)) * transposed for s in stride)
    geometry = Geometry(stride, padding, dilation, transposed, extra, groups)
    generator = torch.Generator().manual_seed(0)

    def integers(*shape):
        return torch.randint(-3, 4, shape, generator=generator).float()

    x = integers(2, channels * groups, *sizes)
    weight = integers(*((channels * groups, 2) if transposed else (2 * groups, channels)), *kernel)
    try:
        gradient = integers(*Convolution(geometry).native(x, weight).shape)
    except RuntimeError:
        assume(False)
    assume(gradient.numel())
    return [
        (Convolution(geometry), x, weight),
        (InputGradient(geometry, x.shape), gradient, weight),
        (WeightGradient(geometry, weight.shape), gradient, x),
    ]


@given(convolutions(), st.sampled_from(["h100-bf16", "fp32-pairwise", "b200-mxfp4"]))
def test_every_geometry_is_lowered_to_the_sums_that_torch_takes(products, name):
    for product, a, b in products:
        assert torch.equal(contract(product, a, b, ARITHMETICS[name]), product.native(a, b))


@settings(max_examples=30)
@given(convolutions(channels=40), st.sampled_from(["nvfp4", "b200-nvfp4", "int8", "b200-e5m2"]))
def test_quantised_operands_are_those_that_are_multiplied(products, name):
    for product, a, b in products:
        a, b = (torch.sin(t * torch.arange(t.numel()).view(t.shape)).double() for t in (a, b))
        expected = product.native(*quantise_operands(product, a, b, ARITHMETICS[name]))
        actual = contract(product, a, b, ARITHMETICS[name])
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_blocks_run_along_the_sum_on_both_sides():
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 64, 64, generator=generator) ** 3
    left, right = quantise_operands(Matmul(), a, b, ARITHMETICS["mxfp4"])
    assert torch.equal(left, lab.round_to(a, "mxfp4", axis=1))
    assert torch.equal(right, lab.round_to(b, "mxfp4", axis=0))


@pytest.mark.parametrize("name", ["a100-tf32", "v100-fp16-acc16", "bf16-sequential"])
def test_emulation_runs_the_unit_forward_and_backward(name):
    storage, generator = ARITHMETICS[name].storage, torch.Generator().manual_seed(0)
    x, weight, upstream = (
        lab.round_to(torch.randn(shape, generator=generator), storage)
        for shape in ((1, 5, 6, 6), (7, 5, 3, 3), (1, 7, 4, 4))
    )
    weight.requires_grad_()
    with lab.emulate(name):
        y = F.conv2d(x, weight)
        y.backward(upstream)
    columns = F.unfold(x, 3)[0]
    forward = lab.matmul(weight.flatten(1), columns, None, name)
    backward = lab.matmul(upstream[0].flatten(1), columns.T, None, name)
    assert torch.equal(y[0].flatten(1), lab.round_to(forward, storage))
    assert torch.equal(weight.grad.flatten(1), lab.round_to(backward, storage))


@pytest.mark.parametrize("name", ["h100-e4m3", "ada-e5m2-acc16", "b200-e4m3-acc16-warp"])
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_emulation_scales_fp8_so_that_nothing_leaves_its_range(name, size):
    a = torch.full((2, 300), size)
    with lab.emulate(name):
        y = a @ a.T
    torch.testing.assert_close(y, a @ a.T, rtol=0.15, atol=0)


class Emulated(torch.autograd.Function):
    """A device that runs a module, forward and backward, in an arithmetic."""

    @staticmethod
    def forward(context, function, name, *inputs):
        context.name, context.inputs = name, [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad(), lab.emulate(name):
            context.output = function(*context.inputs)
        return context.output.detach()

    @staticmethod
    def backward(context, upstream):
        with lab.emulate(context.name):
            return None, None, *torch.autograd.grad(context.output, context.inputs, upstream)


def layers(x, filters, weight):
    return F.linear(torch.tanh(F.conv2d(x, filters, stride=2, padding=1)).flatten(1), weight)


def check_device(name):
    generator = torch.Generator().manual_seed(0)
    shapes = {(4, 16, 8, 8): 1, (8, 16, 3, 3): 0.08, (10, 128): 0.1}
    inputs = [torch.randn(shape, generator=generator) * size for shape, size in shapes.items()]
    inputs = [x.double() if name == "fp64" else x for x in inputs]
    inputs = tuple(lab.round_to(x, ARITHMETICS[name].storage).requires_grad_() for x in inputs)
    return lab.check(lambda *xs: Emulated.apply(layers, name, *xs), layers, inputs, name)


@pytest.mark.parametrize("name", [name for name in DISTINCT if name != "int8-pair16"])
def test_the_budget_knows_every_arithmetic(name):
    result = check_device(name)
    assert result.verdict == "rounding", result.summary()
    assert len(result.candidates[0].tensors) == 4


def test_saturated_pairs_are_blamed_on_the_arithmetic_and_not_excused():
    result = check_device("int8-pair16")
    assert result.verdict == "mismatch"
    assert "unstable in this arithmetic" in result.summary()
