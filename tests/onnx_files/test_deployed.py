"""Verdicts on what deployed files hold: packed weights, recurrences, loops, noise and odd ops."""

import numpy as np
import pytest
import torch
from torch import nn

import lab
from lab.errors import LimitError
from lab.experiments import example_nets as nets
from lab.frontends.onnx.exporting.conversion import converted
from lab.frontends.onnx.interpreting.interpreter import Interpreter
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.rules import RULES
from tests.onnx_files.models import (
    exported,
    flagged,
    in_four_bits,
    in_precision,
    notes,
    parsed,
    unjudged,
)

PORTS = "(float[8,64] x) => (float[8,64] y)"


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def two_layers():
    body = "[first] h = MatMul(x, v) r = Tanh(h) [second] y = MatMul(r, w)"
    return parsed(PORTS, body, 21, v=normal(64, 64, seed=1) / 8, w=normal(64, 64, seed=2) / 8)


@pytest.mark.parametrize("options", [{}, {"is_symmetric": False, "accuracy_level": 4}])
def test_four_bit_weights_are_declared_quantisation(options):
    model = in_four_bits(two_layers(), **options)
    result = lab.check_onnx(model, reference=two_layers())
    assert (result.verdict, flagged(result)) == ("rounding", [])
    assert 14 < result.candidates[0].tensors[0].quantisation.snr_db < 22
    assert lab.check_onnx(model).verdict == "rounding"


def test_four_bit_weights_with_their_halves_swapped_are_placed():
    model = in_four_bits(two_layers())
    node = model.graph.node[-1]
    (weight,) = (w for w in model.graph.initializer if w.name == node.input[1])
    packed = np.frombuffer(weight.raw_data, np.uint8)
    weight.raw_data = (packed << 4 | packed >> 4).tobytes()
    assert lab.check_onnx(model, reference=two_layers()).culprit == node.name


@pytest.mark.parametrize("bits", [4, 8])
def test_the_runtime_may_round_the_activations_that_meet_dequantised_weights(bits):
    if bits == 4:
        from onnxruntime.quantization import QuantFormat

        model = in_four_bits(two_layers(), quant_format=QuantFormat.QDQ)
    else:
        codes = np.random.default_rng(0).integers(-127, 128, (64, 64), np.int8)
        body = "w = DequantizeLinear(q, s) y = MatMul(x, w)"
        model = parsed(PORTS, body, 21, q=codes, s=np.full(64, 0.01, np.float32))
    result = lab.check_onnx(model)
    assert (result.verdict, flagged(result)) == ("rounding", [])


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, bidirectional=True)

    def forward(self, x, lengths):
        y, (h, _) = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths))
        return nn.utils.rnn.pad_packed_sequence(y)[0], h


def test_a_packed_lstm_is_rounding():
    torch.manual_seed(0)
    module, feeds = Packed().eval(), {"x": normal(5, 3, 4), "lengths": np.array([5, 3, 2])}
    model = exported(module, feeds)
    assert lab.check_onnx(model, feeds, module).verdict == "rounding"
    assert lab.check_onnx(in_precision(model, "int8_dynamic", feeds), feeds, model)


def test_a_gru_that_resets_too_early_gets_the_attribute_as_its_cause():
    torch.manual_seed(0)
    module, feeds = nn.GRU(4, 6).eval(), {"input": normal(5, 3, 4)}
    model = exported(module, feeds)
    (node,) = (node for node in model.graph.node if node.op_type == "GRU")
    next(a for a in node.attribute if a.name == "linear_before_reset").i = 0
    result = lab.check_onnx(model, feeds, module)
    assert (result.culprit, result.causes[0].name) == (node.name, "attribute")
    assert "linear_before_reset 0 where the reference has 1" in result.causes[0].text


def looping(trips, condition="Identity(on)", step="Tanh(h)"):
    body = f"""y, every = Loop(trips, go, x) <body = trip (int64 i, bool on, float[8,64] h)
        => (bool more, float[8,64] next, float[8,64] seen) {{
            more = {condition} next = {step} seen = Identity(next) }}>"""
    ports = "(float[8,64] x) => (float[8,64] y, float[n,8,64] every)"
    return parsed(ports, body, trips=np.int64(trips), go=np.True_, two=np.int64(2))


@pytest.mark.parametrize("model", [looping(3), looping(2**63 - 1, "Less(i, two)")])
def test_a_loops_scan_outputs_are_stacked(model):
    assert lab.check_onnx(model).verdict == "rounding"
    assert lab.check_onnx(model, reference=looping(3, step="Sin(h)")).verdict == "mismatch"


def test_a_loop_that_cannot_stop_early_is_refused_after_one_trip(monkeypatch):
    trips = []
    monkeypatch.setitem(RULES, "Tanh", {1: lambda x: trips.append(x) or x})
    with pytest.raises(LimitError, match="1,000,000,000,000 steps"):
        lab.check_onnx(looping(10**12), {"x": normal(8, 64)})
    assert len(trips) == 1


def test_nested_loops_count_their_trips_together(monkeypatch):
    monkeypatch.setenv("LAB_MAX_STEPS", "50")
    inner = """Loop(trips, go, h) <body = inner (int64 j, bool a, float[8,64] u)
        => (bool b, float[8,64] v) { b = Identity(a) v = Tanh(u) }>"""
    Interpreter(read_graph(looping(6, step=inner))).run({"x": normal(8, 64)})
    with pytest.raises(LimitError, match="loop"):
        Interpreter(read_graph(looping(7, step=inner))).run({"x": normal(8, 64)})


def branching(then, opset=18, **weights):
    body = f"""[choice] y = If(go) <then_branch = a () => (float[2,3,4] t) {{ {then} }},
        else_branch = b () => (float[2,3,4] e) {{ e = Neg(x) }}>"""
    return parsed("(float[2,3,4] x) => (float[2,3,4] y)", body, opset, go=np.True_, **weights)


def test_a_branch_has_the_opset_of_its_graph():
    assert lab.check_onnx(branching("t = Softmax<axis = 1>(x)", 11)).verdict == "rounding"


def test_a_quantiser_inside_a_branch_is_declared():
    steps = "q = QuantizeLinear(x, s, z) t = DequantizeLinear(q, s, z)"
    model = branching(steps, s=np.float32(0.05), z=np.int8(0))
    assert lab.check_onnx(model, reference=branching("t = Identity(x)")).verdict == "rounding"
    assert lab.check_onnx(model, reference=branching("t = Tanh(x)")).culprit == "choice"


def noisy(draw="RandomNormalLike(x)"):
    return parsed("(float[n,64] x) => (float[n,64] y)", f"[noise] r = {draw} y = Add(x, r)")


@pytest.mark.parametrize("draw", ["RandomNormalLike(x)", "RandomUniform<shape = [1, 64]>()"])
def test_random_nodes_are_pinned_to_what_the_runtime_drew(draw):
    result = lab.check_onnx(noisy(draw), reference=noisy(draw))
    assert (result.verdict, flagged(result)) == ("rounding", [])
    assert "pinned to what the runtime drew" in notes(result)


def test_pinning_does_not_hide_noise_of_another_size():
    result = lab.check_onnx(noisy("RandomNormalLike<scale = 1.1>(x)"), reference=noisy())
    assert (result.culprit, result.causes[0].name) == ("noise", "attribute")


def test_an_op_without_a_rule_is_judged_where_both_evaluators_agree():
    result = lab.check_onnx(parsed(PORTS, "y = Celu(x)"))
    assert result.verdict == "rounding"
    assert "Celu is not modelled: it ran in onnx.reference" in notes(result)


@pytest.mark.parametrize(
    "model",
    [
        parsed("(float[4,4] x) => (float[4,4] y)", "[odd] y = com.microsoft.Inverse(x)"),
        branching("[odd] u = com.microsoft.UnfoldTensor<size = 1>(x) t = Squeeze(u)"),
    ],
)
def test_a_node_that_only_the_runtime_can_run_is_not_judged(model):
    result = lab.check_onnx(model)
    assert result.verdict == "inconclusive"
    assert unjudged(result)["odd"] == "open"
    assert lab.check_onnx(model, ignore="odd")


def test_a_node_on_which_the_evaluators_disagree_is_not_judged(monkeypatch):
    monkeypatch.delitem(RULES, "RNN")  # onnx.reference ignores `clip`
    body = "[odd] y = RNN<hidden_size = 4, clip = 0.1>(x, w, w)"
    result = lab.check_onnx(
        parsed("(float[3,2,4] x) => (float[3,1,2,4] y)", body, w=normal(1, 4, 4))
    )
    assert result.verdict == "inconclusive"
    assert unjudged(result)["odd"] == "open"
    assert "disagree" in result.summary()


def test_a_fault_after_a_node_that_is_not_judged_is_still_placed():
    ports, first = "(float[4,4] x) => (float[4,4] y)", "h = com.microsoft.Inverse(x)"
    model, reference = (parsed(ports, f"{first} [last] y = {op}(h)") for op in ("Sin", "Tanh"))
    assert lab.check_onnx(model, reference=reference).culprit == "last"


def test_the_runtimes_sigmoid_of_a_very_negative_number_is_rounding():
    x = {"x": normal(8, 64) - 12}
    assert lab.check_onnx(parsed(PORTS, "y = Sigmoid(x)"), x).verdict == "rounding"
    shifted = parsed(PORTS, "s = Sigmoid(x) y = Add(s, c)", c=np.float32(2e-6))
    assert lab.check_onnx(shifted, x, parsed(PORTS, "y = Sigmoid(x)")).verdict == "mismatch"


@pytest.mark.parametrize("size", [20, 256, 400])
def test_a_short_time_fourier_transform_of_any_size_is_rounding(size):
    def transform(periodic):
        window = torch.hann_window(size, periodic).numpy()
        ports = "(float[1,4000] x) => (float[1,frames,bins,2] y)"
        return parsed(ports, "y = STFT(x, hop, window)", hop=np.int64(size // 4), window=window)

    x = {"x": np.sin(np.arange(4000, dtype=np.float32) / 9) + normal(1, 4000) / 100}
    result = lab.check_onnx(transform(True), x)
    assert result.verdict == "rounding"
    assert lab.check_onnx(transform(False), x, transform(True)).verdict == "mismatch"


def speaking(pace=1.0):
    """It predicts 64 durations, and gives a frame for each unit of their sum."""
    body = """[predict] h = MatMul(x, w) d = Exp(h) whole = Ceil(d)
        n = ReduceSum<keepdims = 0>(whole)
        last = Cast<to = 7>(n) t = Range(zero, last, one) f = Cast<to = 1>(t) y = Mul(f, rate)"""
    constants = {"zero": np.int64(0), "one": np.int64(1), "rate": np.float32(0.01)}
    w = np.float32(pace) * np.eye(64, dtype=np.float32)
    return parsed("(float[1,64] x) => (float[n] y)", body, w=w, **constants)


def test_durations_on_a_tie_do_not_change_the_length_and_are_still_judged():
    x = {"x": np.log(np.arange(2, 66, dtype=np.float32) % 7 + 2)[None]}
    result = lab.check_onnx(converted(speaking(), "fp16", x), x, speaking())
    assert (result.verdict, flagged(result)) == ("rounding", [])
    assert "pinned to its float64 value" in notes(result)
    assert lab.check_onnx(speaking(), x).verdict == "rounding"
    assert lab.check_onnx(speaking(1.01), x, speaking()).culprit == "predict"


def test_a_transformer_whose_embedding_stays_in_codes_is_correctly_quantised():
    from onnxruntime.quantization import QuantFormat, QuantType

    module, inputs = nets.build("encoder", 0)
    feeds = {name: value.numpy() for name, value in inputs.items()}
    original = exported(module.eval(), feeds)
    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    model = converted(original, "int8_qdq", feeds, quant_format=QuantFormat.QOperator, **types)
    result = lab.check_onnx(model, feeds, original)
    assert (result.verdict, flagged(result)) == ("rounding", [])


def test_a_16_bit_tensor_whose_type_no_inference_reaches_has_a_16_bit_budget():
    body = "g = com.microsoft.Gelu(x) h = com.microsoft.Gelu(g) t = Tanh(h) y = Sin(t)"
    result = lab.check_onnx(parsed("(float16[8,64] x) => (float16[8,64] y)", body))
    assert (result.verdict, flagged(result)) == ("rounding", [])


def decoder(kind, scale=0.25):
    """One block as ONNX Runtime's model builder writes it."""
    dtype = np.float16 if kind == "float16" else np.float32
    past, present = f"{kind}[1,2,past,16]", f"{kind}[1,2,total,16]"
    ports = f"""({kind}[1,new,64] x, int64[1,total] mask, {past} past_key, {past} past_value)
        => ({kind}[1,new,64] y, {present} key, {present} value)"""
    body = f"""count = ReduceSum(mask, one) less = Sub(count, one) last = Cast<to = 6>(less)
        shape = Shape(mask) size = Gather(shape, second) longest = Cast<to = 6>(size)
        n = SimplifiedLayerNormalization(x, gain)
        p = com.microsoft.MatMulNBits<K = 64, N = 128, block_size = 32, accuracy_level = 4>(n, w, s)
        [attend] a, key, value = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1, scale = {scale}>
            (p, , , past_key, past_value, last, longest, cos, sin)
        y = com.microsoft.SkipSimplifiedLayerNormalization(a, x, gain)"""
    angles = np.arange(64)[:, None] * 0.3 ** np.arange(8)
    floats = {"cos": np.cos(angles), "sin": np.sin(angles), "gain": 1 + normal(64) / 8}
    floats = {n: v.astype(dtype) for n, v in (floats | {"s": np.full(256, 0.03)}).items()}
    w = np.random.default_rng(0).integers(0, 256, (128, 2, 16), np.uint8)
    return parsed(ports, body, 21, w=w, one=np.array([1]), second=np.int64(1), **floats)


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_decoder_of_fused_ops_is_judged_by_its_rules(kind):
    feeds = {"x": normal(1, 1, 64), "mask": np.ones((1, 6), np.int64)}
    feeds |= {"past_key": normal(1, 2, 5, 16), "past_value": normal(1, 2, 5, 16, seed=1)}
    result = lab.check_onnx(decoder(kind), feeds)
    assert (result.verdict, flagged(result), notes(result).count("modelled")) == ("rounding", [], 0)
    wrong = lab.check_onnx(decoder(kind, scale=0.26), feeds, decoder(kind))
    assert (wrong.culprit, wrong.causes[0].name) == ("attend", "attribute")
