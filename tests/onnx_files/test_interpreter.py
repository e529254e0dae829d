import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

from lab.frontends.onnx.interpreting.interpreter import Interpreter
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.rules import RULES
from lab.frontends.onnx.runtimes.session import Session
from tests.onnx_files.backend import declared_cases, failures
from tests.onnx_files.models import parsed

DOCS = Path(__file__).parents[2] / "docs" / "onnx-ops.md"


def interpreted(model, **feeds):
    interpreter = Interpreter(read_graph(model))
    outputs = [value.numpy() for value in interpreter.run(feeds).values()]
    assert not interpreter.fallbacks
    return outputs


def test_passes_onnx_backend_cases_and_the_docs_list_the_rest():
    cases = declared_cases()
    failed = failures(cases)
    assert len(cases) > 800
    assert len(failed) <= 0.02 * len(cases), failed
    listed = [name.replace("*", ".*") for name in re.findall(r"`(test_\S+)`", DOCS.read_text())]
    assert [name for name in failed if not any(re.fullmatch(p, name) for p in listed)] == []


def test_docs_list_every_declared_op():
    words = set(re.findall(r"[\w.]*\w", DOCS.read_text()))
    assert {op.removeprefix("com.microsoft.") for op in RULES} <= words


@st.composite
def windows(draw):
    """An input's spatial shape, and attributes that put at least one window on it."""
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel, dilations = each(1, 3), each(1, 2)
    attributes = {"kernel_shape": kernel, "strides": each(1, 3)}
    auto_pad = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if auto_pad == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, k - 1)) for k in kernel * 2]
        attributes["dilations"] = dilations
    else:
        attributes["auto_pad"] = auto_pad
    if auto_pad.startswith("SAME"):  # past this the two oracles pad by negative amounts
        attributes["strides"] = [
            min(s, k) for s, k in zip(attributes["strides"], kernel, strict=True)
        ]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return [span + extra for span, extra in zip(spans, each(0, 4), strict=True)], attributes


def one_node(op, feeds, outputs=("y",), **attributes):
    inputs = [
        helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, v.shape) for n, v in feeds.items()
    ]
    node = helper.make_node(op, list(feeds), outputs, **attributes)
    graph = helper.make_graph(
        [node], op, inputs, [onnx.ValueInfoProto(name=name) for name in outputs]
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)


def normal(**shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def assert_agrees(model, feeds, *, with_reference):
    expected = [list(Session(model, optimise=False).run(feeds).values())]
    if with_reference:
        expected.append(ReferenceEvaluator(model).run(None, feeds))
    for oracle in expected:
        for actual, value in zip(interpreted(model, **feeds), oracle, strict=True):
            assert actual.shape == value.shape
            np.testing.assert_allclose(actual, value, rtol=1e-4, atol=1e-4)


@settings(max_examples=80)
@given(windows(), st.integers(1, 2), st.booleans())
def test_conv_agrees_with_the_runtime_and_the_reference(window, group, has_bias):
    shape, attributes = window
    feeds = normal(x=(2, 2 * group, *shape), w=(3 * group, 2, *attributes["kernel_shape"]))
    feeds |= normal(b=3 * group) if has_bias else {}
    assert_agrees(one_node("Conv", feeds, group=group, **attributes), feeds, with_reference=True)


@settings(max_examples=60)
@given(windows(), st.integers(1, 2), st.booleans())
def test_transposed_conv_agrees_with_the_runtime(window, group, pads_output):
    shape, attributes = window
    assume(len(shape) < 3 or max(shape) < 6)
    attributes["output_padding"] = [(stride - 1) * pads_output for stride in attributes["strides"]]
    feeds = normal(
        x=(1, 2 * group, *shape), w=(2 * group, 3, *attributes["kernel_shape"]), b=3 * group
    )
    assert_agrees(
        one_node("ConvTranspose", feeds, group=group, **attributes), feeds, with_reference=False
    )


@settings(max_examples=120)
@given(windows(), st.sampled_from(["MaxPool", "AveragePool"]), st.integers(0, 1), st.integers(0, 1))
def test_pooling_agrees_with_the_runtime_and_the_reference(window, op, ceil_mode, option):
    shape, attributes = window
    attributes["ceil_mode"] = ceil_mode if "pads" in attributes else 0
    attributes["storage_order" if op == "MaxPool" else "count_include_pad"] = option
    feeds = normal(x=(2, 2, *shape))
    if op == "MaxPool":
        assert_agrees(
            one_node(op, feeds, ("y", "indices"), **attributes), feeds, with_reference=False
        )
    # onnx.reference has its own ways with ceil mode and with a maximum's padding.
    is_plain = not attributes["ceil_mode"] and (
        op == "AveragePool" or attributes.get("auto_pad") == "VALID"
    )
    assert_agrees(one_node(op, feeds, **attributes), feeds, with_reference=is_plain)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = Softmax<axis = 1>(x)"),
        (13, "y = Softmax<axis = 1>(x)"),
        (11, "a = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0, 4]>(a)"),
        (11, "a, b = Split<axis = 2, split = [1, 3]>(x) y = Concat<axis = 2>(b, a)"),
        (12, "a = ReduceSum<axes = [1]>(x) y = Sub(x, a)"),
        (17, "a = ReduceMean<axes = [-1]>(x) y = Sub(x, a)"),
    ],
)
def test_older_opsets_keep_their_meaning(opset, body):
    model = parsed("(float[2,3,4] x) => (float[2,3,4] y)", body, opset)
    assert_agrees(model, normal(x=(2, 3, 4)), with_reference=False)


def test_quantiser_sends_ties_to_even():
    model = parsed(
        "(float[4] x) => (int8[4] y)", "y = QuantizeLinear(x, s, z)", s=np.float32(1), z=np.int8(0)
    )
    assert interpreted(model, x=np.float32([0.5, 1.5, 2.5, -0.5]))[0].tolist() == [0, 2, 2, 0]


@pytest.mark.parametrize(("result", "grid"), [("float", ""), ("uint8", ", ys, z")])
@pytest.mark.parametrize("transposed", [0, 1])
def test_the_runtimes_integer_gemm_agrees_with_the_runtime(result, grid, transposed):
    random = np.random.default_rng(0)
    gemm = f"com.microsoft.QGemm<alpha = 0.5, transA = {transposed}, transB = {transposed}>"
    model = parsed(
        f"(uint8[6,6] x) => ({result}[6,6] y)",
        f"y = {gemm}(x, s, z, w, ws, wz, b{grid})",
        w=random.integers(-64, 64, (6, 6), np.int8),
        ws=random.uniform(0.01, 0.02, 6).astype(np.float32),
        wz=np.zeros(6, np.int8),
        b=random.integers(-999, 999, 6, np.int32),
        s=np.float32(0.1),
        ys=np.float32(0.13),
        z=np.uint8(120),
    )
    assert_agrees(model, {"x": random.integers(0, 256, (6, 6), np.uint8)}, with_reference=False)


def test_ceil_mode_drops_a_window_that_starts_past_the_end():
    body = "y = MaxPool<kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1>(x)"
    model = parsed("(float[1,1,4,4] x) => (float[1,1,h,w] y)", body, 19)
    (y,) = interpreted(model, x=np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4))
    assert y[0, 0].tolist() == [[0, 2], [8, 10]]


def test_pool_indices_are_read_against_the_unpooled_width():
    window = "<kernel_shape = [2, 2], strides = [2, 2]>"
    body = f"p, i = MaxPool{window}(x) s = Shape(x) y = MaxUnpool{window}(p, i, s)"
    model = parsed("(float[1,1,5,5] x) => (float[1,1,5,5] y)", body)
    (y,) = interpreted(model, x=np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5))
    assert np.flatnonzero(y).tolist() == [6, 8, 16, 18]
