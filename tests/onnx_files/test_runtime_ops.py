"""The rules for fused, quantised and recurrent ops, against ONNX Runtime's kernels."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import lab
from lab.frontends.onnx.interpreting.interpreter import Interpreter
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.rules import RULES
from lab.frontends.onnx.runtimes.session import Session

RANDOM = np.random.default_rng(0)
CASES = []


def case(op, *inputs, outputs="y", **attributes):
    """`outputs` has a letter for each, or a dash for one that is left out."""
    CASES.append(pytest.param(op, inputs, outputs, attributes, id=f"{op}-{len(CASES)}"))


def runtime(op, *inputs, **rest):
    case(f"com.microsoft.{op}", *inputs, **rest)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.03, shape).astype(np.float32)


def unsigned(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def signed(*shape):
    """Of seven bits, which no CPU saturates on."""
    return RANDOM.integers(-64, 64, shape, np.int8)


def coded(*shape):
    return unsigned(*shape), scales(), np.uint8(120)


def ints(*values):
    return np.array(values, np.int32)


X, VECTOR, GRID = normal(2, 3, 32), normal(32), (np.float32(0.0437), np.uint8(131))
PADDED = ints([1, 1, 1], [1, 1, 0])

runtime("Gelu", X)
runtime("BiasGelu", X, VECTOR)
runtime("FastGelu", X, VECTOR)
runtime("FastGelu", X)
runtime("QuickGelu", X)
runtime("QuickGelu", X, alpha=1.0)
case("SimplifiedLayerNormalization", X, VECTOR, epsilon=0.1)
runtime("SkipLayerNormalization", X, normal(2, 3, 32), VECTOR)
runtime("SkipLayerNormalization", X, normal(3, 32), *normal(3, 32), outputs="y--s", epsilon=0.1)
runtime("SkipSimplifiedLayerNormalization", X, X[::-1], *normal(2, 32), outputs="y--s", epsilon=0.1)
IDS, TABLES = ints([4, 0, 2], [1, 3, 3]), (*normal(3, 5, 32), *normal(2, 32))
runtime("EmbedLayerNormalization", IDS, PADDED, *TABLES, PADDED, outputs="yms")
UNSEGMENTED = IDS, None, *TABLES[:2], None, *TABLES[3:]
runtime("EmbedLayerNormalization", *UNSEGMENTED, None, IDS[::-1], outputs="ym")
runtime(
    "QEmbedLayerNormalization",
    *(IDS, PADDED, *unsigned(3, 5, 32), *unsigned(2, 32), PADDED, *scales(5), *unsigned(5)),
    outputs="ym",
)
runtime("FusedMatMul", X, X[::-1], transB=1, alpha=0.5)
runtime("FusedMatMul", normal(4, 2, 3), normal(2, 4, 5), transA=1, transBatchA=1)
runtime("TransposeMatMul", X, X[::-1], transA=1)
runtime("FusedGemm", X[0], normal(32, 4), normal(4), activation="LeakyRelu", activation_alpha=0.3)
runtime("FusedConv", X, normal(4, 3, 3), normal(4), activation="Clip", activation_params=[0.0, 1.0])
runtime("FusedConv", X, normal(4, 3, 1), normal(4), normal(2, 4, 32), activation="Relu")

for mask in (None, PADDED, ints(3, 2), np.tril(np.ones((2, 3, 3), np.int32))):
    runtime("Attention", X, normal(32, 96) / 6, normal(96), mask, num_heads=2)
    runtime("MultiHeadAttention", *normal(3, 2, 3, 32), normal(96), mask, num_heads=2)
runtime("Attention", X, normal(32, 96) / 6, normal(96), ints(3, 3, 0, 1), num_heads=2)
runtime("Attention", X, normal(32, 40) / 6, normal(40), num_heads=2, qkv_hidden_sizes=[16, 16, 8])
runtime(
    "Attention",
    *(X, normal(32, 96) / 6, normal(96), None, normal(2, 2, 2, 4, 16)),
    outputs="yp",
    num_heads=2,
    unidirectional=1,
    scale=0.4,
)
runtime("Attention", X, normal(32, 96) / 6, normal(96), None, None, normal(1, 2, 3, 3), num_heads=2)
runtime(
    "QAttention",
    *(unsigned(2, 3, 32), signed(32, 96), normal(96), scales(), scales(96) / 8, PADDED),
    *(np.uint8(120), np.zeros(96, np.int8)),
    num_heads=2,
)
runtime(
    "MultiHeadAttention",
    *(*normal(3, 2, 3, 32), None, None, normal(2, 2, 3, 7), *normal(2, 2, 2, 4, 16)),
    outputs="ykv",
    num_heads=2,
    unidirectional=1,
)
runtime("MultiHeadAttention", X, *normal(2, 2, 2, 5, 16), num_heads=2, scale=0.1)
runtime("MultiHeadAttention", X, *normal(2, 2, 5, 32), num_heads=4)
# Two queries see only padding. In float32, the usual filter of -10,000 would blur their scores.
LEFT_PADDED = ints([1, 1, 1], [0, 0, 1])
CAUSAL = {"num_heads": 2, "unidirectional": 1, "mask_filter_value": -20.0}
runtime("MultiHeadAttention", *normal(3, 2, 3, 32), None, LEFT_PADDED, **CAUSAL)
runtime("Attention", X, normal(32, 96) / 6, normal(96), LEFT_PADDED, **CAUSAL)


def grouped(new, past, last_keys, *extra, is_packed=False, **attributes):
    batch, total = len(last_keys), max(last_keys) + 1
    projected = [normal(batch, new, 16 * heads) for heads in (4, 2, 2)]
    projected = [np.concatenate(projected, 2), None, None] if is_packed else projected
    cache = [None, None] if past is None else normal(2, batch, 2, past, 16)
    inputs = *projected, *cache, ints(*last_keys), np.int32(total), *extra
    runtime(
        "GroupQueryAttention", *inputs, outputs="ykv", num_heads=4, kv_num_heads=2, **attributes
    )


ANGLES = normal(9, 8)
TURNS = np.cos(ANGLES), np.sin(ANGLES)
grouped(3, None, [2, 2])
grouped(3, None, [2, 0], *TURNS, do_rotary=1)
grouped(1, 8, [4, 2])
grouped(4, 0, [3, 1], local_window_size=1)
grouped(3, 0, [2, 2], *TURNS, do_rotary=1, is_packed=True)
grouped(1, 4, [4, 4], *TURNS, do_rotary=1, rotary_interleaved=1)
grouped(1, 4, [4, 2], *TURNS, do_rotary=1, scale=0.1)
grouped(3, 4, [6], *TURNS, do_rotary=1, local_window_size=2)
grouped(3, 4, [6], *TURNS, np.array([[5, 1, 2]]), normal(1, 4, 3, 7), do_rotary=1, softcap=1.5)
grouped(3, None, [2, 2], *TURNS, np.array([[2, 3, 0], [1, 0, 1]]), do_rotary=1)
LOWEST = np.finfo(np.float32).min
grouped(3, None, [2], None, None, None, np.float32([[[[0] * 3, [LOWEST] * 3, [LOWEST, 0, 0]]]]))
grouped(3, 4, [6], None, None, None, None, normal(4))
grouped(3, 4, [6], smooth_softmax=1)
runtime("RotaryEmbedding", X, np.array([4]), *TURNS)
runtime("RotaryEmbedding", normal(2, 2, 3, 16), IDS.astype(np.int64), *TURNS, interleaved=1)
runtime("RotaryEmbedding", X, IDS.astype(np.int64), *TURNS, num_heads=1, rotary_embedding_dim=16)

for bits in (2, 4, 8):
    for zeros in (None, unsigned(6, -(-3 * bits // 8)), *[normal(6, 3) + 8] * (bits == 4)):
        packed = unsigned(6, 3, 2 * bits), scales(6, 3), zeros, None, normal(6)
        runtime("MatMulNBits", normal(2, 3, 40), *packed, K=40, N=6, block_size=16, bits=bits)
GROUPS = RANDOM.permutation(np.arange(32, dtype=np.int32) // 16)
runtime("MatMulNBits", X, unsigned(6, 2, 8), scales(12), None, GROUPS, K=32, N=6, block_size=16)
for kind in (0, 1):
    runtime("MatMulBnb4", X, unsigned(96), scales(12), K=32, N=6, block_size=16, quant_type=kind)
runtime("GatherBlockQuantized", unsigned(5, 16), IDS, scales(5, 2), block_size=16)
runtime("GatherBlockQuantized", unsigned(5, 16), IDS, scales(5, 2), unsigned(5, 1), block_size=16)

runtime("QuantizeLinear", X, scales() / 64, np.uint16(30_000))
runtime("DequantizeLinear", *coded(2, 3))
runtime("DynamicQuantizeMatMul", X, signed(32, 6), scales(6), np.zeros(6, np.int8), normal(6))
runtime("MatMulIntegerToFloat", unsigned(3, 32), signed(32, 6), scales(), scales(6), np.uint8(9))
runtime("QGemm", *coded(3, 32), signed(32, 6), scales(), np.int8(0))
runtime("QLinearAdd", *coded(2, 3, 8), *coded(8), *GRID)
runtime("QLinearMul", *coded(2, 3, 8), *coded(8), *GRID)
runtime("QLinearSigmoid", *coded(2, 3, 8), *GRID)
runtime("QLinearLeakyRelu", *coded(2, 3, 8), *GRID, alpha=0.2)
for opset in (11, 13):
    runtime(
        "QLinearSoftmax", *coded(2, 3, 8), np.float32(1 / 256), np.uint8(0), axis=1, opset=opset
    )
for is_last in (0, 1):
    runtime("QLinearGlobalAveragePool", *coded(2, 4, 5, 6), *GRID, channels_last=is_last)
    runtime(
        "QLinearAveragePool", *coded(2, 4, 5, 6), *GRID, kernel_shape=[2, 3], channels_last=is_last
    )
runtime("QLinearConcat", *GRID, *coded(2, 3), *coded(2, 5), axis=1)
runtime("QLinearWhere", PADDED > 0, *coded(2, 3), *coded(2, 3), *GRID)


def recurrent(op, gates, *extra, ways=1, **attributes):
    weights = normal(ways, 4 * gates, 5), normal(ways, 4 * gates, 4), normal(ways, 8 * gates)
    attributes.setdefault("direction", "forward" if ways == 1 else "bidirectional")
    outputs = "yhc" if op == "LSTM" else "yh"
    case(op, normal(6, 3, 5), *weights, *extra, outputs=outputs, hidden_size=4, **attributes)


for op, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
    recurrent(op, gates, ints(6, 2, 4), normal(2, 3, 4), ways=2)
    recurrent(op, gates, ints(3, 0, 5), direction="reverse", clip=0.7)
recurrent("RNN", 1, activations=["LeakyRelu"], activation_alpha=[0.3])
recurrent("GRU", 3, None, normal(1, 3, 4), linear_before_reset=1, clip=1.5)
recurrent(
    "GRU", 3, activations=["HardSigmoid", "Softsign"], activation_alpha=[0.3], activation_beta=[0.4]
)
recurrent("LSTM", 4, None, *normal(2, 1, 3, 4), normal(1, 12))
recurrent("LSTM", 4, input_forget=1, activations=["Sigmoid", "Relu", "Softsign"])
runtime(
    "DynamicQuantizeLSTM",
    *(normal(6, 3, 5), signed(2, 5, 16), signed(2, 4, 16), normal(2, 32), None, None, None, None),
    *(scales(2), np.zeros(2, np.int8), scales(2), np.zeros(2, np.int8)),
    outputs="yhc",
    hidden_size=4,
    direction="bidirectional",
)
case("STFT", normal(2, 40, 1), np.int64(5), normal(12))
case("STFT", normal(2, 40), np.int64(5), normal(16), np.int64(16), onesided=0)


def one_node(op, inputs, outputs, attributes):
    """With its first input fed, and the others stored."""
    domain, _, name = op.rpartition(".")
    names = ["" if value is None else f"x{slot}" for slot, value in enumerate(inputs)]
    stored = {n: np.array(value) for n, value in zip(names, inputs, strict=True) if n}
    x, outputs = stored.pop("x0"), [letter.strip("-") for letter in outputs]
    graph = helper.make_graph(
        [helper.make_node(name, names, outputs, domain=domain, **attributes)],
        name,
        [helper.make_tensor_value_info("x0", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [onnx.ValueInfoProto(name=output) for output in outputs if output],
        [numpy_helper.from_array(value, n) for n, value in stored.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), {"x0": x}


@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), CASES)
def test_rule_agrees_with_the_runtime(op, inputs, outputs, attributes):
    model, feeds = one_node(op, inputs, outputs, attributes)
    interpreter = Interpreter(read_graph(model))
    found = interpreter.run(feeds)
    assert not interpreter.fallbacks
    for name, expected in Session(model, optimise=False).run(feeds).items():
        actual = found[name].numpy()
        assert actual.shape == expected.shape
        if expected.dtype.kind == "u":  # a code near a tie may be one step off
            assert np.abs(actual.astype(int) - expected).max() <= 1
            assert np.mean(actual != expected) < 0.05
        else:
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("is_finite", [False, True])
def test_a_wholly_masked_row_of_attention_is_rounding(dtype, is_finite):
    mask = np.zeros((1, 1, 4, 4), dtype)
    mask[..., 0] = np.finfo(dtype).min if is_finite else -np.inf  # all that the first query sees
    inputs = *normal(3, 1, 2, 4, 8).astype(dtype), mask
    model, feeds = one_node("Attention", inputs, "y", {"is_causal": 1})
    model.opset_import[0].version = 23
    result = lab.check_onnx(model, feeds)
    assert result.verdict == "rounding", result


def test_every_op_of_the_runtimes_own_has_a_case():
    tested = {each.values[0] for each in CASES}
    assert {op for op in RULES if op.startswith("com.microsoft.")} <= tested
