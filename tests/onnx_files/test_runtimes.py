"""Runtimes other than the default, and refusals that are not the model's fault."""

import _thread
import signal
import threading

import numpy as np
import onnx
import pytest

import lab
from lab.errors import LimitError
from lab.frontends.onnx.exporting.planting import plant
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.runtimes import session
from lab.frontends.onnx.runtimes.base import OnnxRuntime
from tests.onnx_files.models import anonymous, exported, flagged, notes, parsed, residual

VECTORS = "(float[2] x) => (float[2] y)"


@pytest.mark.parametrize("backend", ["openvino", "openvino-fp32"])
def test_openvino_is_judged_in_the_precision_that_it_really_used(backend, tmp_path):
    openvino = pytest.importorskip("openvino")
    module, feeds = residual()
    original = exported(module, feeds, dynamic_axes={"x": [0]})
    spoilt, name = plant(read_graph(anonymous(original)), "padding")
    default = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    used = {"bf16": "bf16", "f16": "fp16"}.get(default * (backend == "openvino"), "fp32")
    onnx.save(original, tmp_path / "net.onnx", save_as_external_data=True, size_threshold=0)
    result = lab.check_onnx(tmp_path / "net.onnx", feeds, backend=backend)
    assert (result.verdict, flagged(result)) == ("rounding", []), result
    assert result.candidates[0].arithmetic == used
    assert (f"OpenVINO chose {used}" in result.summary()) == (used != "fp32")
    assert f"in {used}" in notes(result)
    assert lab.check_onnx(spoilt, feeds, module, backend=backend).culprit == name


def test_a_mask_that_openvino_cuts_to_its_precision_is_no_fault():
    pytest.importorskip("openvino")
    body = "s = MatMul(x, w) m = Mul(mask, least) a = Add(s, m) y = Softmax(a)"
    weights = {"w": np.eye(8, dtype="f"), "least": np.finfo(np.float32).min}
    model = parsed("(float[4,8] x, float[8] mask) => (float[4,8] y)", body, **weights)
    assert lab.check_onnx(model, backend="openvino")


def test_openvino_gets_the_draws_of_random_nodes_and_may_lack_an_op():
    pytest.importorskip("openvino")
    noisy = parsed(VECTORS, "n = RandomNormalLike(x) y = Add(x, n)")
    assert lab.check_onnx(noisy, backend="openvino-fp32")
    result = lab.check_onnx(parsed("(float[2,2] x) => (float y)", "y = Det(x)"), backend="openvino")
    assert (result.verdict, result.candidates[0].status) == ("inconclusive", "unavailable")


def test_a_provider_goes_by_name_and_never_falls_back_in_silence(monkeypatch):
    model = parsed(VECTORS, "y = Sin(x)")
    assert lab.check_onnx(model, backend="CPUExecutionProvider")
    with pytest.raises(lab.LabError, match=r"'NoExecutionProvider' is no runtime.*CPUExecution"):
        lab.check_onnx(model, backend="NoExecutionProvider")
    start = session._start  # a session on the CPU that records where its nodes went
    monkeypatch.setattr(session, "_start", lambda model, options, _: start(model, options))
    result = lab.check_onnx(model, backend=OnnxRuntime("IdleExecutionProvider"))
    assert result.verdict == "inconclusive"
    assert "IdleExecutionProvider took no node" in result.summary()


@pytest.mark.parametrize(
    "model",
    [
        parsed("(double[1,1,3] x) => (double[1,1,3] y)", "y = Conv(x, w)", w=np.ones((1, 1, 1))),
        parsed(VECTORS, "h = Cast<to = 16>(x) s = Softmax(h) y = Cast<to = 1>(s)"),
        parsed("(bfloat16[2] x) => (bfloat16[2] y)", "y = Identity(x)"),
        parsed(VECTORS, "y = Sin(x)", opset=99),
    ],
    ids=["float64 kernel", "bf16 kernel", "bf16 input", "opset"],
)
def test_what_the_runtime_lacks_is_no_mismatch(model):
    for reference in (None, model):
        result = lab.check_onnx(model, reference=reference)
        assert (result.verdict, result.culprit) == ("inconclusive", None), result


@pytest.mark.parametrize(
    "body", ["[bad] y = Add(x, whole)", "[bad] y = Add(x, three)", "[bad] y = Sin<axis = 1>(x)"]
)
def test_a_malformed_file_is_reported_with_its_node(body):
    result = lab.check_onnx(parsed(VECTORS, body, whole=np.int64([1, 2]), three=np.ones(3, "f")))
    assert (result.verdict, result.culprit) == ("mismatch", "bad"), result
    assert "malformed" in result.summary()


def test_a_shortage_of_memory_is_an_error(monkeypatch):
    def fail(*args):
        raise RuntimeError("[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : std::bad_alloc")

    monkeypatch.setattr("onnxruntime.InferenceSession.run", fail)
    with pytest.raises(LimitError, match="ran out of memory"):
        lab.check_onnx(parsed(VECTORS, "y = Sin(x)"))


def loop(trips):
    body = """y = Loop(trips, "", x) <body = step (int64 i, bool c, float[2] a) =>
        (bool d, float[2] b) { d = Identity(c) b = Sin(a) }>"""
    return parsed(VECTORS, body, trips=np.int64(trips))


@pytest.mark.parametrize(
    "body",
    [
        "c = ConstantOfShape(square) s = ReduceSum(c)",
        "big = Mul(side, side) c = ConstantOfShape(big) s = ReduceSum(c)",
        "p = Pad(x, pads) s = ReduceSum(p)",
        "r = Expand(one, side) c = Unsqueeze(r, last) o = Add(r, c) s = ReduceSum(o)",
        "n = RandomNormal<shape = [30000, 30000]>() s = ReduceSum(n)",
        "r = Resize(x, , scale) s = ReduceSum(r)",
        None,
    ],
    ids=["constant", "computed", "pad", "broadcast", "random", "resize", "loop"],
)
def test_a_blow_up_is_refused_before_any_runtime_sees_it(body, monkeypatch):
    sizes = {"square": [30_000] * 2, "side": [30_000], "pads": [0, 10**9], "last": [1]}
    weights = {name: np.int64(value) for name, value in sizes.items()}
    weights |= {"one": np.float32([1]), "scale": np.float32([1e9])}
    model = parsed(VECTORS, f"{body} y = Add(x, s)", **weights) if body else loop(10**12)
    monkeypatch.delattr("onnxruntime.InferenceSession")
    with pytest.raises(LimitError, match="LAB_MAX_"):
        lab.check_onnx(model)
    monkeypatch.undo()
    with pytest.raises(LimitError, match="LAB_MAX_"):
        lab.check_onnx(parsed(VECTORS, "y = Sin(x)"), reference=model)


def test_ctrl_c_ends_a_run_inside_the_runtime(request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    before = threading.active_count()
    timer = threading.Timer(0.3, _thread.interrupt_main)
    endless = read_graph(loop(10**12))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        OnnxRuntime().deploy(endless, {"x": np.ones(2, "f")})
    timer.join()
    assert threading.active_count() <= before


def test_openvinos_gelu_of_small_values_is_rounding_and_a_scaled_one_is_not():
    def gelu(gain):
        body = "e = Erf(x)\n a = Add(e, one)\n m = Mul(x, a)\n y = Mul(m, gain)"
        weights = {"one": np.float32(1), "gain": np.float32(gain)}
        return parsed("(float[4096] x) => (float[4096] y)", body, **weights)

    feeds = {"x": np.random.default_rng(0).normal(0, 0.01, 4096).astype(np.float32)}
    assert lab.check_onnx(gelu(0.5), feeds, backend="openvino-fp32")
    assert not lab.check_onnx(gelu(0.5001), feeds, gelu(0.5), backend="openvino-fp32")
