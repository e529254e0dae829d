"""A quantised model gets two answers: whether it is right, and what it costs."""

import re

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static
from torch import nn

import lab
from lab.arithmetic.emulation import Emulation
from lab.frontends.onnx.exporting.conversion import converted
from lab.frontends.onnx.exporting.planting import plant
from lab.frontends.onnx.interpreting.interpreter import Interpreter
from lab.frontends.onnx.interpreting.runs import Run, arrays
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.quantised.quantisers import can_saturate
from lab.frontends.onnx.runtimes.base import Deployment, OnnxRuntime
from lab.frontends.onnx.runtimes.session import Session
from lab.requests import get_arithmetic
from tests.onnx_files.models import (
    encoder,
    exported,
    flagged,
    in_precision,
    lenet,
    notes,
    parsed,
    residual,
    unjudged,
)
from tests.onnx_files.restoring import output_error, with_float_node

RANDOM = np.random.default_rng(0)


class Cpu(OnnxRuntime):
    """ONNX Runtime's own fusions, on integer kernels that clip or not whatever this CPU does."""

    def __init__(self, clips):
        super().__init__()
        self.clips = clips

    def observe(self, graph, feeds):
        interpreter = Interpreter(graph)

        def step(node, inputs):
            values = {name: value.numpy() for name, value in inputs.items()}
            if not (self.clips and can_saturate(node, values)):
                return interpreter.step(node, inputs, torch.float32)
            with Emulation(get_arithmetic("int8-pair16"), 0):
                return interpreter.step(node, inputs, torch.float32)

        values = interpreter.run(feeds, torch.float32, [*graph.producers], step=step)
        return Run(graph, feeds | arrays(values))

    def deploy(self, graph, feeds):
        with self.optimised(graph) as fused:
            values = self.observe(fused, feeds).values
        return Deployment({name: values[name] for name in graph.outputs})

    def unsaturated(self, graph, feeds):
        return Cpu(clips=False).deploy(graph, feeds).outputs


def classifier():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)).eval()
    feeds = {"input": np.random.default_rng(0).random((64, 32), np.float32)}
    return exported(module, feeds), feeds


def qdq(model, feeds, **options):
    return converted(model, "int8_qdq", feeds, activation_type=QuantType.QUInt8, **options)


def fused_int8(model, feeds):
    return qdq(model, feeds, reduce_range=True, quant_format=QuantFormat.QOperator)


def test_the_answer_leads_with_the_cost_as_measured_from_outside():
    original, feeds = classifier()
    model = qdq(original, feeds, reduce_range=True)
    result = lab.check_onnx(model, feeds, original)
    actual, expected = (torch.tensor(Session(m).run(feeds)["output"]) for m in (model, original))
    error = float((actual - expected).norm() / expected.norm())
    agreeing = int((actual.argmax(1) == expected.argmax(1)).sum())
    logs = actual.log_softmax(1), expected.log_softmax(1)
    kl = float(nn.functional.kl_div(*logs, log_target=True, reduction="batchmean"))
    assert result.exhibit("cost").rows[0][2:] == pytest.approx(
        (error, -20 * np.log10(error), agreeing / 64, kl), rel=0.02
    )
    assert result.summary().startswith("Rounding: correctly quantised, at a cost of ")
    assert f"top-1 agreement {agreeing} of 64" in result.summary()
    assert "give its float original" in lab.check_onnx(model, feeds).summary()


def test_padded_positions_have_no_part_in_the_cost():
    ports = "(float[1,4,2] x, int64[1,4] attention_mask) => (float[1,4,2] y)"
    body, grid = "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", np.float32(1)
    x = np.float32([[[10.1, 20.2]] * 3 + [[0.4, 0.4]]])
    feeds = {"x": x, "attention_mask": np.int64([[1, 1, 1, 0]])}
    result = lab.check_onnx(parsed(ports, body, s=grid), feeds, parsed(ports, "y = Identity(x)"))
    assert result.exhibit("cost").rows[0][2] == pytest.approx(1 / 101, rel=1e-3)


@pytest.mark.parametrize("clips", [False, True])
def test_a_fault_and_saturation_do_not_hide_each_other(clips):
    module, feeds = encoder()
    original = exported(module, feeds)
    for fault, node in (("wrong_axis", None), ("transposed_weight", "/value/MatMul")):
        spoilt, name = plant(read_graph(original), fault, node)
        model = converted(spoilt, "int8_dynamic", feeds)
        result = lab.check_onnx(model, feeds, original, backend=Cpu(clips))
        assert result.culprit.removesuffix("_quant") == name, result
        assert ("saturation" in [cause.name for cause in result.causes[1:]]) == clips
        assert ("saturation" in result.summary()) == clips


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("has_fault", [False, True])
def test_saturation_inside_fused_nodes_is_named_with_what_the_switch_gains(clips, has_fault):
    original, feeds = classifier()
    spoilt, name = plant(read_graph(original), "dropped_bias")
    model = qdq(spoilt if has_fault else original, feeds)
    result = lab.check_onnx(model, feeds, original, backend=Cpu(clips))
    texts = [cause.text for cause in result.causes if cause.name == "saturation"]
    assert (result.verdict == "mismatch", len(texts)) == (clips or has_fault, clips), result
    assert "outside its range" not in result.summary() + notes(result)
    assert ("use all 8 bits" in notes(result)) != clips
    if has_fault:
        assert result.culprit == name
    elif clips:
        exact = lab.check_onnx(model, feeds, original, backend=Cpu(clips=False))
        before, after = (each.exhibit("cost").rows[0][3] for each in (result, exact))
        assert f"lifts the SNR from {before:.0f} dB to {after:.0f}" in result.summary()


def attention():
    body = """[scores] s = MatMul(x, k) [masking] a = Add(s, mask)
        [softmax] p = Softmax(a) [mix] y = MatMul(p, v)"""
    random = np.random.default_rng(0)
    k, v = (random.standard_normal((8, 8), np.float32) for _ in range(2))
    ports = "(float[64,8] x, float[1,8] mask) => (float[64,8] y)"
    return parsed(ports, body, opset=21, k=k, v=v)


def in_16_bits(model, feeds, folder):
    class Reader(CalibrationDataReader):
        get_next = None

    reader = Reader()
    reader.get_next = iter([feeds, None]).__next__
    onnx.save(model, folder / "float.onnx")
    types = {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt16}
    quantize_static(folder / "float.onnx", folder / "qdq.onnx", reader, **types)
    return onnx.load(folder / "qdq.onnx")


def test_a_mask_that_ruins_a_range_is_the_culprit_and_its_fix_passes(tmp_path):
    x, mask = RANDOM.standard_normal((64, 8), np.float32), np.float32([[0] * 6 + [1] * 2])
    original, feeds = attention(), {"x": x, "mask": mask * np.finfo(np.float32).min}
    ruined = in_16_bits(original, feeds, tmp_path)
    result = lab.check_onnx(ruined, feeds, original)
    assert (result.culprit, result.causes[0].name) == ("a_QuantizeLinear", "mask_range"), result
    error = output_error(ruined, original, feeds)
    assert f"y is off by {float(f'{100 * error:.2g}'):g}%" in result.summary()
    assert lab.check_onnx(ruined, feeds).culprit == "a_QuantizeLinear"

    feeds["mask"] = -50 * mask
    fixed = in_16_bits(original, feeds, tmp_path)
    feeds["x"].flat[feeds["x"].argmax()] *= 1.002
    result = lab.check_onnx(fixed, feeds, original)
    assert result.verdict == "rounding", result


def test_generated_inputs_outside_a_calibrated_range_ask_for_real_ones():
    module, feeds = residual()
    original = exported(module, feeds)
    model = in_precision(original, "int8_qdq", {"x": feeds["x"] / 10})
    result = lab.check_onnx(model, reference=original)
    assert result.verdict == "inconclusive", result
    assert unjudged(result)["/stem/Conv"] == "open"


@pytest.mark.parametrize("is_swapped", [False, True])
def test_two_models_that_both_quantise_must_agree_but_for_ties(is_swapped):
    ports, grid = "(float[3] x) => (float[3] y)", {"s": np.float32(1), "z": np.int8(0)}
    rounded = parsed(ports, "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", **grid)
    cast = parsed(ports, "q = Cast<to = 3>(x) y = Cast<to = 1>(q)")
    model, reference = (rounded, cast) if is_swapped else (cast, rounded)
    result = lab.check_onnx(model, np.float32([5.7, -1.6, 3.2]), reference)
    assert (result.verdict, result.causes[0].name) == ("mismatch", "rounding_mode")
    assert lab.check_onnx(model, np.float32([5.2, -1.4, 3.2]), reference)


def test_codes_that_keep_their_number_on_a_near_grid_are_no_scaled_result():
    def pair(x, scale):
        grid = f"{scale}, zero"
        return f"{x}q = QuantizeLinear({x}, {grid})\n {x}d = DequantizeLinear({x}q, {grid})"

    signature, gain = "(float[4096] x) => (float[4096] y)", np.float32(1.001)
    original = parsed(signature, "a = Tanh(x)\n b = Mul(a, gain)\n y = Sin(b)", gain=gain)
    body = f"a = Tanh(x)\n {pair('a', 'first')}\n b = Mul(ad, gain)\n {pair('b', 'second')}"
    grids = {"first": np.float32(0.01), "second": np.float32(0.01011), "zero": np.int8(0)}
    model = parsed(signature, f"{body}\n y = Sin(bd)", gain=gain, **grids)
    feeds = {"x": np.random.default_rng(0).uniform(-0.45, 0.45, 4096).astype(np.float32)}
    result = lab.check_onnx(model, feeds, original)
    assert result, result.summary()


def test_a_quantiser_among_constants_is_declared_like_any_other():
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=(32, 32)).astype(np.float32) for name in ("table", "w")}
    body = "t = Sin(table)\n keys = MatMul(t, w)\n y = MatMul(x, keys)"
    original = parsed("(float[8, 32] x) => (float[8, 32] y)", body, **weights)
    model = in_precision(original, "int8_dynamic", {})
    result = lab.check_onnx(model, reference=original)
    assert "MatMulInteger" in [node.op_type for node in model.graph.node]
    assert result, result.summary()


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(x, small)\n p = Softmax(s)\n y = MatMul(p, w)",
        "h = MatMul(x, w)\n r = Reshape(h, shape)\n c = Pow(r, three)\n t = Mul(c, small)\n"
        " a = Add(r, t)\n y = Tanh(a)",
    ],
    ids=["even probabilities", "codes that are also decoded"],
)
def test_fused_integer_ops_are_held_to_their_own_steps(body):
    random = np.random.default_rng(0)
    weights = {"w": random.normal(0, 0.02, (39, 39)), "small": 0.01, "three": 3}
    weights = {name: np.float32(value) for name, value in weights.items() if name in body}
    original = parsed("(float[64, 39] x) => (float[64, 39] y)", body, shape=[64, 39], **weights)
    feeds = {"x": random.normal(size=(64, 39)).astype(np.float32)}
    model = fused_int8(original, feeds)
    result = lab.check_onnx(model, feeds, original)
    assert result, result.summary()


def test_a_fault_in_a_quantised_file_is_not_excused_as_quantisation():
    module, feeds = residual()
    model, name = plant(read_graph(exported(module, feeds)), "padding", "/second/Conv")
    assert lab.check_onnx(converted(model, "int8_qdq", feeds), feeds, module).culprit == name


@pytest.mark.parametrize("make", [residual, lenet])
def test_a_correct_file_of_fused_integer_ops_agrees_with_its_original(make):
    module, feeds = make()
    original = exported(module, feeds)
    result = lab.check_onnx(fused_int8(original, feeds), feeds, original)
    assert (result.verdict, flagged(result)) == ("rounding", []), result


def test_a_fused_integer_op_gets_a_budget_of_its_own_step_and_not_of_one():
    module, feeds = residual()
    original = exported(module, feeds)
    module.second.weight.data *= 1.3
    result = lab.check_onnx(fused_int8(exported(module, feeds), feeds), feeds, original)
    assert result.culprit == "/second/Conv_quant"


def test_the_runtimes_own_integer_ops_take_part_in_a_budget():
    module, feeds = encoder()
    result = lab.check_onnx(fused_int8(exported(module, feeds), feeds), feeds)
    assert (result.verdict, flagged(result)) == ("rounding", []), result


def test_int8_pairs_are_summed_exactly_and_their_saturation_is_named():
    weights = np.int8([[127], [127]])
    model = parsed(
        "(uint8[1,2] x) => (int32[1,1] y)", "[product] y = MatMulInteger(x, w)", w=weights
    )
    feeds = {"x": np.uint8([[255, 255]])}
    result = lab.check_onnx(model, feeds, arithmetic="int8-pair16")
    worst = result.candidate("emulated int8-pair16")["y"].metrics.worst
    assert (worst.expected, worst.actual) == (64770, 32767)
    assert (result.culprit, result.causes[0].name) == ("product", "saturation")
    native = result.candidate("ONNX Runtime")
    assert (native.verdict == "rounding") == (Session(model).run(feeds)["y"].item() == 64770)


def test_saturation_is_named_at_its_node_against_a_float_reference_too():
    module, feeds = encoder()
    model = converted(exported(module, feeds), "int8_dynamic", feeds)
    result = lab.check_onnx(model, feeds, module, arithmetic="int8-pair16")
    emulated = result.candidate("emulated int8-pair16")
    assert emulated.culprit in [f"/{name}/MatMul_quant" for name in ("query", "key", "value")]
    assert emulated.causes[0].name == "saturation"
    native = result.candidate("ONNX Runtime")  # which saturates too, on x86 without VNNI
    assert native.verdict == "rounding" or native.causes[0].name == "saturation"


def test_a_range_calibrated_on_other_data_is_named_as_saturation():
    module, feeds = residual()
    model = converted(exported(module, feeds), "int8_qdq", {"x": feeds["x"] / 10})
    result = lab.check_onnx(model, feeds, module)
    assert (result.culprit, result.causes[0].name) == ("/stem/Conv", "saturation")


def with_scaled(model, prefix, factor):
    """A copy in which the scale of the tensor with this prefix is multiplied."""
    copy = onnx.load_from_string(model.SerializeToString())
    (scale,) = (w for w in copy.graph.initializer if re.fullmatch(f"{prefix}.*_scale", w.name))
    values = onnx.numpy_helper.to_array(scale) * np.float32(factor)
    scale.CopyFrom(onnx.numpy_helper.from_array(values, scale.name))
    return copy


def dense(activation, seed=0):
    torch.manual_seed(seed)
    layers = nn.Linear(32, 32), activation(), nn.Linear(32, 32), activation(), nn.Linear(32, 10)
    return nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(64, 32)


@pytest.mark.parametrize(("factor", "culprit"), [(1, None), (0.85, None), (0.4, "/2/Gemm")])
@pytest.mark.parametrize("convert", [lambda m, f: qdq(m, f, reduce_range=True), fused_int8])
def test_clipping_is_a_fault_where_a_wider_range_would_lose_far_less(convert, factor, culprit):
    module, x = dense(nn.Tanh)
    original, feeds = exported(module, x), {"input": x.numpy()}
    model = with_scaled(convert(original, feeds), "/2/Gemm_output", factor)
    result = lab.check_onnx(model, feeds, original)
    assert result.verdict == ("mismatch" if culprit else "rounding"), result
    if culprit:
        assert result.culprit.removesuffix("_quant") == culprit
        assert result.causes[0].name == "saturation"


@pytest.mark.parametrize("precision", ["int8_qdq", "int8_dynamic", "fused"])
def test_a_weights_scale_that_is_off_is_named_among_outliers(precision):
    module, x = dense(nn.Tanh)
    x[0, 0], module[0].weight[5, 0] = 60, 2
    original, feeds = exported(module, x), {"input": x.numpy()}
    is_fused = precision == "fused"
    model = fused_int8(original, feeds) if is_fused else in_precision(original, precision, feeds)
    assert lab.check_onnx(model, feeds, original)
    result = lab.check_onnx(with_scaled(model, "0.weight", 1.1), feeds, original)
    assert (result.verdict, result.causes[0].name) == ("mismatch", "constant_factor"), result
    assert result.culprit.startswith("/0/Gemm")
    assert result.causes[0].estimate == pytest.approx(1.1, abs=0.01)


@pytest.mark.parametrize("outlier", [100, 300, 1000])
def test_a_relu_in_a_range_that_one_channel_stretches_is_no_mismatch(outlier):
    module, x = dense(nn.ReLU)
    module[0].weight[3] *= outlier
    original, feeds = exported(module, x), {"input": x.numpy()}
    result = lab.check_onnx(in_precision(original, "int8_qdq", feeds), feeds, original)
    assert (result.verdict, flagged(result)) == ("rounding", []), result


def test_restoring_the_top_layer_of_the_ranking_helps_most():
    generator = torch.Generator().manual_seed(0)
    module = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(4))).eval()
    for layer in module:
        layer.weight.data = torch.randn(32, 32, generator=generator)
    module[2].weight.data[0, 0] = 30  # coarsens the whole layer's grid
    feeds = {"input": torch.randn(16, 32, generator=generator).numpy()}
    original = exported(module, feeds)
    quantised = converted(original, "int8_dynamic", feeds)
    ranked = [row[0] for row in lab.check_onnx(quantised, feeds, original).exhibit("ranking").rows]
    left = [output_error(with_float_node(quantised, original, n), original, feeds) for n in ranked]
    assert len(ranked) == 4
    assert left[0] == min(left) < output_error(quantised, original, feeds)
