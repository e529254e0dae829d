"""The conv-BN fold against torch's modules, ONNX's padding rules, and faults of other tools."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from lab import LabError
from lab.frontends.onnx.runtimes.session import Session
from lab.ops.case import make_case
from lab.ops.convolution import convolve
from lab.requests import ConvBnFold
from tests.ops.helpers import assert_same, image, new_norm, results

ALL = ("unfolded", "folded", "two_conv", "one_conv")
UNQUANTISED = ConvBnFold(variants=ALL, quantiser={"enabled": False}, epsilon=1e-30)


@st.composite
def requests(draw, **fixed):
    groups = draw(st.integers(1, 3))
    fields = {
        "groups": groups,
        "in_channels": groups * draw(st.integers(1, 2)),
        "out_channels": groups * draw(st.integers(1, 3)),
        **{name: draw(st.integers(1, 7)) for name in ("height", "width")},
        **{name: draw(st.integers(1, 3)) for name in ("kernel", "kernel_width", "stride")},
        **{name: draw(st.booleans()) for name in ("transposed", "bias", "affine", "training")},
        "depthwise": draw(st.booleans()),
        "dilation": draw(st.integers(1, 2)),
        "output_padding": draw(st.integers(0, 1)),
        "padding": draw(st.sampled_from(["same", "valid", 1, 2])),
        "convention": draw(st.sampled_from(["pytorch", "paddle", "keras", "mindspore_fold"])),
        "seed": draw(st.integers(0, 99)),
    }
    try:
        return ConvBnFold(variants=ALL, quantiser={"enabled": False}, **{**fields, **fixed})
    except LabError:
        assume(False)


@settings(max_examples=80)
@given(requests())
def test_every_rewrite_equals_the_unfolded_pair_in_values_gradients_and_statistics(request):
    expected = results(request, "unfolded")
    assert expected["y"].shape[2:] == request.output_size
    for variant in ALL[1:]:
        assert_same(results(request, variant), expected)


@settings(max_examples=40)
@given(requests(convention="pytorch", padding=1))
def test_the_definition_equals_torchs_modules(request):
    case = make_case(request)
    geometry = {"stride": request.stride, "padding": 1, "dilation": request.dilation}
    if request.transposed:
        geometry["output_padding"] = request.output_padding
    conv = (nn.ConvTranspose2d if request.transposed else nn.Conv2d)(
        request.in_channels,
        request.out_channels,
        request.kernel_size,
        groups=request.group_count,
        bias=request.bias,
        **geometry,
    )
    pair = nn.Sequential(conv, nn.BatchNorm2d(request.out_channels, affine=request.affine))
    names = {"w": "0.weight", "b": "0.bias", "gamma": "1.weight", "beta": "1.bias"}
    state = {names.get(name, f"1.{name}"): tensor for name, tensor in case.tensors.items()}
    pair.double().train(request.training).load_state_dict(state, strict=False)
    expected = {"y": pair(case.tensors["x"]).detach()}
    if request.training:
        expected |= {f"new({n})": getattr(pair[1], n) for n in ("running_mean", "running_var")}
    assert_same(results(request, "unfolded"), expected)


@settings(max_examples=40)
@given(requests(padding="same", training=False))
def test_same_padding_is_same_upper_in_onnx_runtime(request):
    # The runtime refuses dilation here, and does not extend a transposed output.
    assume(request.dilation == 1)
    assume(not request.transposed or min(request.kernel_size) >= request.stride)
    x, w = (make_case(request).tensors[name].float() for name in "xw")
    node = onnx.helper.make_node(
        "ConvTranspose" if request.transposed else "Conv",
        ["x", "w"],
        ["y"],
        auto_pad="SAME_UPPER",
        strides=[request.stride] * 2,
        group=request.group_count,
    )
    ports = [onnx.helper.make_tensor_value_info(name, 1, None) for name in "xwy"]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "same", ports[:2], ports[2:]),
        opset_imports=[onnx.helper.make_opsetid("", 18)],
        ir_version=9,
    )
    expected = Session(model).run({"x": x.numpy(), "w": w.numpy()})["y"]
    np.testing.assert_allclose(convolve(x, w, None, request), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("convention", "variance"),
    [
        ("paddle", 1.3),
        ("onnx", 1.3),
        ("mindspore1", 1.3),
        ("mindspore2", 1.4333),
        ("pytorch", 1.4333),
        ("keras", 1.03),
        ("mindspore_fold", 1.013),
    ],
)
@pytest.mark.parametrize("variant", ALL)
def test_each_convention_moves_the_running_variance_as_its_framework_does(
    convention, variance, variant
):
    request = UNQUANTISED.replace(convention=convention, training=True)
    tensors = {"x": image([0, 4, 0, 4]).reshape(4, 1, 1, 1), "w": image([1]), **new_norm(1)}
    assert results(request, variant, tensors)["new(running_var)"] == pytest.approx(variance, 1e-4)


@pytest.mark.parametrize("variant", ALL[1:])
class TestFaultsOfOtherTools:
    def test_the_bias_is_scaled(self, variant):
        tensors = {"x": image([1]), "w": image([1]), "b": [3.0], **new_norm(1, gamma=[2.0])}
        assert results(UNQUANTISED, variant, tensors)["y"].item() == 8
        if variant != "one_conv":  # which divides the scale out again
            wrong = UNQUANTISED.replace(mistake="bias_not_scaled")
            assert results(wrong, variant, tensors)["y"].item() == 5

    def test_the_norms_own_epsilon_is_used(self, variant):
        tensors = {"x": image([1]), "w": image([1]), **new_norm(1, running_var=[1e-4])}
        right = UNQUANTISED.replace(epsilon=1e-3)
        assert results(right, variant, tensors)["y"].item() == pytest.approx(30.151, abs=1e-3)
        wrong = right.replace(mistake="epsilon")
        assert results(wrong, variant, tensors)["y"].item() == pytest.approx(95.346, abs=1e-3)

    def test_a_norm_without_gamma_and_beta_folds(self, variant):
        tensors = {"x": image([1]), "w": image([1]), "running_mean": [3.0], "running_var": [4.0]}
        assert results(UNQUANTISED, variant, tensors)["y"].item() == -1

    def test_a_transposed_weight_is_scaled_along_its_output_channels(self, variant):
        w = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).reshape(2, 2, 1, 1)
        tensors = {"x": image([1, 1]), "w": w, **new_norm(2, gamma=[1.0, 10.0])}
        right = UNQUANTISED.replace(transposed=True)
        assert results(right, variant, tensors)["y"].flatten().tolist() == [4, 60]
        wrong = right.replace(mistake="transposed_axis")
        assert results(wrong, variant, tensors)["y"].flatten().tolist() == [31, 42]

    def test_a_grouped_transposed_convolution_folds(self, variant):
        request = UNQUANTISED.replace(transposed=True, in_channels=4, out_channels=4, groups=2)
        assert_same(results(request, variant), results(request, "unfolded"))

    @pytest.mark.parametrize("per_channel", [False, True])
    def test_a_gamma_of_zero_stays_finite_under_quantisation(self, variant, per_channel):
        request = ConvBnFold(variants=ALL, training=True, quantiser={"per_channel": per_channel})
        tensors = {
            "w": torch.tensor([0.5, 2.0]).reshape(2, 1, 1, 1),
            **new_norm(2, gamma=[1.0, 0.0]),
        }
        actual = results(request, variant, tensors, torch.float32)
        assert all(tensor.isfinite().all() for tensor in actual.values())
        assert not actual["y"][:, 1].any()
        expected = results(request, "unfolded", tensors, torch.float32)
        torch.testing.assert_close(actual["new(running_var)"][1], expected["new(running_var)"][1])
