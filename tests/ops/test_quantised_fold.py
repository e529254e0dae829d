"""The fake quantiser, and the two layers that use it."""

from fractions import Fraction
from math import floor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from lab.arithmetic import emulate
from lab.ops import CONV_BN_FOLD
from lab.ops.case import make_case
from lab.ops.fake_quant import fake_quantise
from lab.ops.folding import deploy
from lab.requests import ConvBnFold, Quantiser
from tests.ops.helpers import assert_same, image, new_norm, results

LAYERS = ("two_conv", "one_conv")
SMALL = ConvBnFold(variants=LAYERS, in_channels=2, out_channels=3, height=5, width=5, training=True)


def exact_quantiser(x, low, high, quantiser):
    """The value, and whether its gradient passes, in rational arithmetic."""
    if quantiser.symmetric:
        low, high = -max(-low, high), max(-low, high)
    first, last = int(quantiser.narrow_range), 2**quantiser.bits - 1
    step = (high - low) / (last - first)
    zero = floor(min(max(first - low / step, first), last) + Fraction(1, 2))
    a, b = (first - zero) * step, (last - zero) * step
    return a + step * floor((min(max(x, a), b) - a) / step + Fraction(1, 2)), a <= x <= b


@given(
    st.builds(
        Quantiser, bits=st.integers(2, 8), symmetric=st.booleans(), narrow_range=st.booleans()
    ),
    st.integers(0, 2**31),
)
def test_the_quantiser_equals_exact_arithmetic(quantiser, seed):
    x = torch.randn(24, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    low, high = -x[0].abs(), x[1].abs()
    y = fake_quantise(x.requires_grad_(), low, high, quantiser)
    y.sum().backward()
    ends = Fraction(low.item()), Fraction(high.item())
    for value, actual, passed in list(zip(x.tolist(), y.tolist(), x.grad.tolist(), strict=True))[
        2:
    ]:
        expected, passes = exact_quantiser(Fraction(value), *ends, quantiser)
        assert (actual, passed) == (pytest.approx(float(expected), abs=1e-12), passes)


@pytest.mark.parametrize(
    ("ties", "mistake", "expected"),
    [
        ("even", "none", [0, 2, 2, 0]),
        ("up", "none", [1, 2, 3, 0]),
        ("even", "ties_away_from_zero", [1, 2, 3, -1]),
    ],
)
def test_ties_follow_the_chosen_rule(ties, mistake, expected):
    request = ConvBnFold(variants=LAYERS, epsilon=1e-30, mistake=mistake, quantiser={"ties": ties})
    w = image([0.5, 1.5, 2.5, -0.5]).reshape(4, 1, 1, 1)
    tensors = {"x": image([1]), "w": w, "range_min": [-128.0], "range_max": [127.0], **new_norm(4)}
    assert results(request, "two_conv", tensors)["y"].flatten().tolist() == expected


def test_ties_to_even_equal_torchs_own_quantiser():
    x = torch.arange(-40, 40) / 8
    actual = fake_quantise(
        x, torch.tensor(-1.5), torch.tensor(2.25), Quantiser(bits=4, ties="even")
    )
    assert torch.equal(actual, torch.fake_quantize_per_tensor_affine(x, 0.25, 6, 0, 15))


@pytest.mark.parametrize(("kernels", "gradient"), [("gpu", [1, 1, 1]), ("ascend", [0, 1, 0])])
def test_the_ends_of_a_symmetric_narrow_range_get_a_gradient_on_gpu_only(kernels, gradient):
    quantiser = Quantiser(symmetric=True, narrow_range=True, kernels=kernels)
    for top in torch.linspace(0.1, 3, 30):
        x = torch.stack([-top, 0 * top, top]).requires_grad_()
        fake_quantise(x, -top, top, quantiser).sum().backward()
        assert x.grad.tolist() == gradient


def upstream_scenario(**changes):
    request = ConvBnFold(**{**ConvBnFold.presets["upstream"].fields, **changes})
    case = make_case(request, CONV_BN_FOLD.sources["upstream"](request))
    return case.program(CONV_BN_FOLD.form("two_conv"))


def test_the_upstream_scenario_in_float64():
    actual = upstream_scenario()(torch.float64)
    assert actual["loss"].item() == pytest.approx(0.9454075, abs=5e-8)
    assert actual["y"][0, :, 0, 0].tolist() == pytest.approx([0.04047, 0.05056, -0.00702], abs=1e-5)
    assert actual["grad(beta)"].tolist() == pytest.approx([-0.6397, -0.6330, -0.6713], abs=1e-4)
    assert actual["grad(gamma)"].tolist() == pytest.approx([0, -3.3588, 0], abs=1e-4)
    moved = actual["grad(w)"][actual["grad(w)"].abs() > 1e-9]
    assert moved.tolist() == pytest.approx([200.16] * 2, abs=0.01)


def test_the_upstream_scenario_in_fp16_gives_the_published_loss_only_with_its_quantiser():
    quantised, plain = upstream_scenario(), upstream_scenario(quantiser={"enabled": False})
    with emulate("fp16"):
        assert quantised(torch.float32)["loss"].item() == pytest.approx(0.940427, abs=1e-3)
    assert plain(torch.float64)["loss"].item() == pytest.approx(1)


@pytest.mark.parametrize("layer", LAYERS)
class TestSchedule:
    def test_quantising_starts_after_the_delay_while_the_observer_runs_throughout(self, layer):
        request = SMALL.replace(quantiser={"delay": 3, "stored_range": "initial"})
        early, late = (results(request.after(calls), layer) for calls in (2, 3))
        assert_same(early, results(request, "unfolded"))
        assert not torch.allclose(late["y"], early["y"])
        assert early["new(range_max)"] == late["new(range_max)"] != 6

    def test_frozen_statistics_stop_moving_and_normalise_as_in_evaluation(self, layer):
        request = SMALL.replace(quantiser={"freeze_after": 3})
        assert "new(running_mean)" in results(request.after(2), layer)
        frozen = results(request.after(3), layer)
        assert "new(running_mean)" not in frozen
        assert_same(frozen, results(request.replace(training=False), layer))

    @pytest.mark.parametrize(("kernels", "kept"), [("gpu", 0.1), ("ascend", 0.9)])
    def test_the_moving_average_runs_in_each_devices_direction(self, layer, kernels, kept):
        seen = results(SMALL, layer)["new(range_max)"]
        quantiser = Quantiser(observer="moving_average", decay=0.9, stored_range="initial")
        request = SMALL.replace(quantiser=quantiser.replace(kernels=kernels))
        assert results(request, layer)["new(range_max)"] == pytest.approx(
            kept * 6 + (1 - kept) * seen
        )

    @pytest.mark.parametrize("per_channel", [False, True])
    def test_the_deployed_integers_give_the_layers_evaluation(self, layer, per_channel):
        request = SMALL.replace(training=False, quantiser={"bits": 4, "per_channel": per_channel})
        tensors = make_case(request).tensors
        codes, scale, zero_point, bias = deploy(tensors, request)
        assert (codes.min(), codes.max(), len(scale)) == (0, 15, 3 if per_channel else 1)
        y = functional.conv2d(tensors["x"], (codes - zero_point) * scale, bias, padding=1)
        assert_same(results(request, layer), {"y": y})


def test_only_one_convs_statistics_see_the_quantisation_error():
    request = SMALL.replace(quantiser={"bits": 3})
    plain, two, one = (results(request, v)["new(running_var)"] for v in ("unfolded", *LAYERS))
    assert torch.allclose(two, plain)
    assert not torch.allclose(one, plain)
