import numpy as np
import pytest
import torch
from torch import nn

import lab
from lab.frontends.onnx.exhibits import layout
from lab.frontends.onnx.exporting.conversion import converted
from lab.frontends.onnx.exporting.planting import FAULTS, plant, sites
from lab.frontends.onnx.interpreting.runs import emulate_graph
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.runtimes.base import OnnxRuntime
from lab.frontends.onnx.runtimes.session import optimised
from lab.requests import get_arithmetic
from tests.onnx_files.models import (
    anonymous,
    encoder,
    exported,
    flagged,
    in_precision,
    notes,
    parsed,
    residual,
    unjudged,
)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8_dynamic", "int8_qdq"])
@pytest.mark.parametrize("make", [residual, lambda: residual(trained=False), encoder])
def test_a_correct_file_has_no_node_flagged(make, precision):
    module, feeds = make()
    model = anonymous(in_precision(exported(module, feeds), precision, feeds))
    for reference in (None, module):
        result = lab.check_onnx(model, feeds, reference)
        assert (result.verdict, result.culprit, flagged(result)) == ("rounding", None, []), result


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("make", [residual, encoder])
def test_the_culprit_is_the_planted_node_even_with_no_names_to_go_by(make, fault, precision):
    module, feeds = make()
    original = exported(module, feeds, fold=False)
    graph = read_graph(anonymous(original))
    for name in list(sites(graph, fault))[:3]:
        if read_graph(original).nodes[[n.name for n in graph.nodes].index(name)].name == "/key/Add":
            continue  # softmax ignores the keys' bias
        model = in_precision(plant(graph, fault, name)[0], precision, feeds)
        result = lab.check_onnx(model, feeds, original)
        assert (result.verdict, result.culprit, flagged(result)) == ("mismatch", name, [name])
        assert result.causes[0].name in ("attribute", "weight")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("padding", "it has pads [2, 2, 0, 0] where the reference has [1, 1, 1, 1]"),
        ("dropped_bias", "is all zero"),
        ("transposed_weight", "is the reference's, transposed"),
        ("swapped_weight", "is the reference's second.weight, which belongs to another node"),
    ],
)
def test_a_fault_in_a_folded_layer_is_named_against_the_module(fault, cause):
    module, feeds = residual()
    model, name = plant(read_graph(exported(module, feeds)), fault, "/first/Conv")
    result = lab.check_onnx(model, feeds, module)
    assert (result.culprit, flagged(result)) == (name, [name])
    assert cause in result.causes[0].text
    assert next(n for n in result.exhibit("network").nodes if n.name == name).module == "first"
    assert result.exhibit("ranking").rows[0][0] == name
    assert result.candidates[0][name].map is not None


def test_a_fault_that_later_layers_hide_is_still_the_culprit():
    def with_shift(shift):
        body = "[shift] a = Add(x, b) y = Softmax(a)"
        return parsed("(float[4,8] x) => (float[4,8] y)", body, b=np.float32(shift))

    result = lab.check_onnx(with_shift(2), reference=with_shift(1))
    assert (result.verdict, result.culprit) == ("mismatch", "shift")
    assert result.candidates[0]["y"].verdict == "rounding"


def test_a_scale_moved_between_layers_is_no_fault():
    def scaled(first, second):
        body = "[one] a = Mul(x, p) [relu] b = Relu(a) [two] c = Mul(b, q) [end] y = Tanh(c)"
        return parsed(
            "(float[4,8] x) => (float[4,8] y)", body, p=np.float32(first), q=np.float32(second)
        )

    assert lab.check_onnx(scaled(4, 0.5), reference=scaled(1, 2)).verdict == "rounding"
    assert lab.check_onnx(scaled(4, 0.6), reference=scaled(1, 2)).verdict == "mismatch"


def test_an_extra_or_missing_node_is_named():
    ports = "(float[4,8] x) => (float[4,8] y)"
    plain = parsed(ports, "a = Sin(x) b = Exp(a) y = Neg(b)")
    extra = parsed(ports, "a = Sin(x) [extra] r = Relu(a) b = Exp(r) y = Neg(b)")
    assert lab.check_onnx(extra, reference=plain).culprit == "extra"
    assert "Relu" in lab.check_onnx(plain, reference=extra).causes[0].text


@pytest.mark.parametrize("make", [residual, encoder])
def test_the_runtimes_optimised_file_agrees_either_way_round(make):
    module, feeds = make()
    before = exported(module, feeds, fold=False)
    after = optimised(before)
    assert any(node.domain == "com.microsoft" for node in after.graph.node)
    for model, reference in ((after, before), (before, after)):
        result = lab.check_onnx(model, feeds, reference)
        assert (result.verdict, flagged(result)) == ("rounding", []), result


def test_a_wrong_optimisation_is_found_although_observing_turns_it_off():
    module, feeds = residual()
    model = exported(module, feeds)
    spoilt, name = plant(read_graph(model), "padding", "/first/Conv")

    class Spoiling(OnnxRuntime):
        def deploy(self, graph, feeds):
            return super().deploy(read_graph(spoilt), feeds)

        def optimised(self, graph):
            return super().optimised(read_graph(spoilt))

    result = lab.check_onnx(model, feeds, backend=Spoiling())
    assert (result.verdict, result.culprit, result.causes[0].name) == (
        "mismatch",
        name,
        "optimisation",
    )
    assert "FusedConv" in result.summary()
    assert "optimisations off" in notes(result)


RMS_NORM = "[square] s = Mul(x, x) m = ReduceMean(s) r = Sqrt(m) y = Div(x, r)"


def test_emulation_shows_the_overflow_that_fp16_would_bring():
    model = parsed("(float[2] x) => (float[2] y)", RMS_NORM)
    result = lab.check_onnx(model, {"x": np.float32([300, -300])}, arithmetic="fp16")
    assert (result.verdict, result.culprit) == ("mismatch", "square")
    assert result.causes[0].name == "overflow"
    assert result.candidate("emulated fp16")["y"].metrics.worst.actual == 0
    assert result.candidate("ONNX Runtime").verdict == "rounding"


@pytest.mark.parametrize(
    ("body", "x", "culprit", "cause"),
    [
        (RMS_NORM, [300, -300], "square", "overflow"),
        ("[exp] e = Exp(x) s = ReduceSum(e) y = Div(e, s)", [12, 1], "exp", "overflow"),
        ("s = Mul(x, x) t = Add(s, s) [ratio] y = Div(s, t)", [1e-4, 1], "ratio", "undefined"),
    ],
    ids=["square", "softmax", "underflow"],
)
def test_an_fp16_file_that_only_the_cpus_float32_saves_is_a_mismatch(body, x, culprit, cause):
    model, original = (parsed(f"({t}[2] x) => ({t}[2] y)", body) for t in ("float16", "float"))
    for reference in (None, original):
        result = lab.check_onnx(model, {"x": np.float16(x)}, reference)
        assert result.verdict == "mismatch", result
        assert (result.culprit, result.causes[0].name) == (culprit, cause)


def test_an_overflow_that_does_not_move_the_output_passes_and_is_in_the_ledger():
    model = parsed("(float16[2] x) => (float16[2] y)", "[square] s = Mul(x, x) y = Tanh(s)")
    result = lab.check_onnx(model, {"x": np.float16([300, 0.5])})
    assert (result.verdict, unjudged(result)) == ("rounding", {"square": "exempt"}), result


def test_nodes_that_each_lean_within_their_budgets_are_a_mismatch_together():
    def chain(factor):
        body = " ".join(f"x{i + 1} = MatMul(x{i}, w)" for i in range(40))
        return parsed(
            "(float16[8,32] x0) => (float16[8,32] x40)", body, w=np.float16(factor * turn)
        )

    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(32, 32))).Q
    assert lab.check_onnx(chain(1), reference=chain(1))
    result = lab.check_onnx(chain(1.0005), reference=chain(1))
    assert (result.verdict, flagged(result)) == ("mismatch", []), result


def test_ignore_waives_a_node_and_hides_no_fault_in_another():
    def model(first, second):
        body = f"[first] a = {first}(x) b = Exp(a) [second] c = {second}(b) y = Neg(c)"
        return parsed("(float[4,8] x) => (float[4,8] y)", body)

    reference = model("Tanh", "Sin")
    result = lab.check_onnx(model("Erf", "Sin"), reference=reference, ignore="first")
    assert (result.verdict, unjudged(result)) == ("rounding", {"first": "waived"}), result
    result = lab.check_onnx(model("Erf", "Cos"), reference=reference, ignore="first")
    assert result.culprit == "second"


def test_an_output_without_a_counterpart_is_open_unless_it_is_a_later_one_of_the_reference():
    def model(*outputs):
        ports = ", ".join(f"float[4] {name}" for name in outputs)
        return parsed(f"(float[4] x) => ({ports})", "y = Sin(x) cache = Cos(x)")

    both = model("y", "cache")
    for candidate, reference, verdict, entries in (
        (model("y"), both, "rounding", {"cache": "exempt"}),
        (model("cache"), both, "inconclusive", {"y": "open"}),
        (both, model("y"), "inconclusive", {"cache": "open"}),
    ):
        result = lab.check_onnx(candidate, reference=reference)
        assert (result.verdict, unjudged(result)) == (verdict, entries)
    assert lab.check_onnx(both, reference=model("y"), ignore=["cache"])


def test_keeping_the_square_in_float32_cures_the_overflow():
    body = "w = Cast<to = 1>(x) s = Mul(w, w) m = ReduceMean(s) r = Sqrt(m) "
    body += "h = Cast<to = 10>(r) y = Div(x, h)"
    model = parsed("(float16[2] x) => (float16[2] y)", body)
    result = lab.check_onnx(model, {"x": np.float16([300, -300])}, arithmetic="fp16")
    assert result.verdict == "rounding", result


def test_a_clamped_constant_is_a_note_unless_it_moves_the_output():
    def halved(body):
        big = np.float32([0, 0, 0, -1e30])
        model = parsed("(float[3,4] x) => (float[3,4] y)", body, big=big)
        return lab.check_onnx(converted(model, "fp16", {}), reference=model)

    mask = halved("[add] a = Add(x, big) y = Softmax(a)")
    assert (mask.verdict, flagged(mask)) == ("rounding", [])
    assert "clamped" in notes(mask)
    felt = halved("[add] a = Add(x, big) b = Abs(a) y = Log(b)")
    assert (felt.verdict, felt.culprit) == ("mismatch", "add")
    assert "clamped" in felt.causes[0].text


def test_tf32_is_told_from_fp32():
    model = parsed(
        "(float[64,64] x) => (float[64,64] y)", "y = MatMul(x, w)", w=np.eye(64, dtype="f")
    )
    feeds = {"x": np.full((64, 64), 1 + 2**-12, np.float32)}
    assert (
        emulate_graph(read_graph(model), feeds, get_arithmetic("tf32"), 0).values["y"] == 1
    ).all()
    assert lab.check_onnx(model, feeds).candidates[0]["y"].metrics.max_error == 0


def test_a_batch_size_baked_into_a_dynamic_model_shows_at_the_second_size():
    body = "[flatten] f = Reshape(x, shape) y = Relu(f)"
    model = parsed("(float[batch,2,3] x) => (float[batch,6] y)", body, shape=np.int64([1, 6]))
    result = lab.check_onnx(model)
    assert [outcome.verdict for outcome in result.candidates] == ["rounding", "mismatch"]
    assert result.culprit == "flatten"
    assert "batch = 2" in result.summary()


def test_generated_indices_and_masks_suit_the_graph():
    module, feeds = encoder()
    model = exported(
        module, feeds, dynamic_axes={name: {0: "batch", 1: "length"} for name in feeds}
    )
    result = lab.check_onnx(model, reference=module)
    assert [outcome.verdict for outcome in result.candidates] == ["rounding"] * 3


def test_a_module_that_no_export_reproduces_still_judges_the_outputs():
    class TwoFaced(nn.Module):
        def forward(self, x):
            return x.sin() if torch.onnx.is_in_onnx_export() else x.cos()

    module, feeds = TwoFaced(), {"x": np.float32([1, 2, 3])}
    result = lab.check_onnx(exported(module, feeds), feeds, module)
    assert result.verdict == "mismatch"
    assert "No export of the module reproduces it" in notes(result)


def test_checking_leaves_its_arguments_and_the_generators_alone():
    module, feeds = residual()
    model = exported(module, feeds)
    module.train()
    before = model.SerializeToString(), torch.get_rng_state(), module.norm.running_mean.clone()
    first, second = (lab.check_onnx(model, reference=module) for _ in range(2))
    assert first.to_dict() == second.to_dict()
    assert model.SerializeToString() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])
    assert module.training
    assert torch.equal(module.norm.running_mean, before[2])


def test_no_two_nodes_are_drawn_in_one_place():
    random = np.random.default_rng(0)
    parents = [
        random.integers(max(i - 6, 0), i, min(i, 2)).tolist() if i else [] for i in range(500)
    ]
    places = layout(parents)
    assert len(set(places)) == 500
    assert all(places[p][0] < places[i][0] for i, some in enumerate(parents) for p in some)


def test_a_wrong_epsilon_is_found_beneath_fp16_rounding():
    module, feeds = residual()
    module.norm.running_var.fill_(500)
    original = exported(module, feeds, fold=False)
    model, name = plant(read_graph(original), "epsilon")
    result = lab.check_onnx(converted(model, "fp16", feeds), feeds, original)
    assert (result.culprit, result.causes[0].estimate) == (name, pytest.approx(0.01))
    assert result.candidates[0]["output"].verdict == "rounding"


@pytest.mark.parametrize("is_swapped", [False, True])
def test_a_cause_is_named_however_the_other_exporter_wrote_the_step(is_swapped):
    def check(first, second):
        ports, ramp = "(float[4,16] x) => (float[4,16] y)", np.arange(16, dtype="f")
        constants = {"ones": np.ones(16, "f"), "ramp": ramp, "tiny": np.float32(1e-5)}
        models = [
            parsed(ports, body, 13 + 4 * (i == 0), **constants)
            for i, body in enumerate((first, second))
        ]
        model, reference = models[::-1] if is_swapped else models
        return lab.check_onnx(model, reference=reference)

    written_out = """m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) s = Mul(c, c)
        v = ReduceMean<axes = [-1]>(s) e = Add(v, tiny) r = Sqrt(e) y = Div(c, r)"""
    assert check("y = LayerNormalization(x, ones)", written_out)
    result = check("y = LayerNormalization<epsilon = 0.01>(x, ones)", written_out)
    assert result.causes[0].estimate == pytest.approx(1e-5 if is_swapped else 0.01)
    assert check("y = Add(x, ones)", "y = Add(ramp, x)").causes[0].name == "weight"


def test_a_bias_lost_inside_a_fused_node_is_blamed_on_that_node():
    ports, rest = "(float[4,8] x) => (float[4,8] y)", "n = MatMul(a, w) y = Add(n, a)"
    weights = {"w": np.random.default_rng(0).standard_normal((8, 8), np.float32)}
    apart = parsed(ports, f"m = MatMul(x, w) a = Add(m, b) {rest}", b=np.ones(8, "f"), **weights)
    for bias, culprit in ((1, None), (0, "dense")):
        body = f"[dense] a = Gemm(x, w, b) {rest}"
        fused = parsed(ports, body, b=np.full(8, bias, "f"), **weights)
        assert lab.check_onnx(fused, reference=apart).culprit == culprit


def test_a_nan_from_inputs_that_were_rounded_to_zero_is_placed_and_not_called_an_overflow():
    body = "a = Mul(x, x)\n b = Add(a, a)\n [ratio] r = Div(a, b)\n y = Atan(r)"
    original = parsed("(float[64] x) => (float[64] y)", body)
    feeds = {"x": np.float32([1e-25, *range(1, 64)])}
    result = lab.check_onnx(original, feeds)
    assert (result.verdict, result.culprit) == ("mismatch", "ratio")
    assert [cause.name for cause in result.causes] == ["undefined"]


def test_a_model_that_amplifies_rounding_past_any_budget_is_sound_and_is_said_to():
    steps = "\n".join(f"a{i} = Mul(x{i}, k)\n x{i + 1} = Sin(a{i})" for i in range(6))
    model = parsed("(float[4096] x0) => (float[4096] x6)", steps, k=np.float32(100))
    result = lab.check_onnx(model, {"x0": np.random.default_rng(0).normal(size=4096).astype("f")})
    assert result.verdict == "rounding", result
    assert "amplifies that rounding, so x6 differs by" in result.summary()


@pytest.mark.parametrize("length", [6, 8])
def test_a_transpose_that_was_pushed_through_a_node_is_no_fault_of_that_node(length):
    signature = f"(float[1, {length}, 8] x) => (float[1, 8, {length}] y)"
    turn = "Transpose<perm = [0, 2, 1]>"
    original = parsed(signature, f"t = {turn}(x)\n [act] a = Elu(t)\n y = Softmax(a)")
    pushed = parsed(signature, f"[act] a = Elu(x)\n t = {turn}(a)\n y = Softmax(t)")
    assert lab.check_onnx(pushed, reference=original)
    assert lab.check_onnx(original, reference=pushed)


def test_a_mask_that_overflows_to_minus_infinity_hides_no_fault_in_the_softmax():
    def attention(dtype, axis):
        body = f"m = Add(x, mask)\n [softmax] p = Softmax<axis = {axis}>(m)\n y = Neg(p)"
        name, mask = np.dtype(dtype).name.removesuffix("32"), -65504 * np.eye(8, dtype=dtype)
        return parsed(f"({name}[8, 8] x) => ({name}[8, 8] y)", body, mask=mask)

    feeds = {"x": np.random.default_rng(0).normal(-100, 1, (8, 8)).astype(np.float16)}
    original = attention(np.float32, 1)
    assert lab.check_onnx(attention(np.float16, 1), feeds, original)
    assert lab.check_onnx(attention(np.float16, 0), feeds, original).culprit == "softmax"


def test_position_buckets_fall_as_they_do_in_float32_and_widen_no_budget():
    body = """
        n = Size(x)  i = Range(eight, n, one)  f = Cast<to = 1>(i)  a = Div(f, near)  b = Log(a)
        c = Div(b, log16)  d = Mul(c, near)  k = Cast<to = 7>(d)  bias = Gather(table, k)
        s = ReduceSum(x)  y = Add(bias, s)"""
    weights = {"near": np.float32(8), "log16": np.float32(np.log(16)), "eight": 8, "one": 1}
    table = np.arange(8, dtype=np.float32)
    model, copy = (
        parsed("(float[n] x) => (float[m] y)", body, table=table, **weights) for _ in range(2)
    )
    for reference in (None, copy):
        result = lab.check_onnx(model, [{"x": np.ones(40, np.float32)}], reference)
        assert result, result.summary()
        assert result.candidates[0]["y"].budget.hidden < 1e-5
