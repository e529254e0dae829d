from contextlib import suppress

import numpy as np
import onnx
import pytest

import lab
from lab import experiments
from lab.frontends.onnx.loading.invention import generated_inputs
from lab.frontends.onnx.loading.reading import read_graph
from lab.jobs.worker import Worker, WorkerError
from lab.requests import Export
from tests.onnx_files.models import parsed


def dense():
    weight = np.arange(600, dtype=np.float32).reshape(3, 200)
    return parsed("(float[2,3] x) => (float[2,200] y)", "y = MatMul(x, w)", w=weight)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (dense().SerializeToString()[:500], "truncated"),
        (b"PK\x03\x04 a zip file", "not an ONNX model"),
        (onnx.numpy_helper.from_array(np.ones(3)).SerializeToString(), "not an ONNX model"),
    ],
    ids=["empty", "truncated", "zip", "tensor"],
)
def test_a_file_that_is_no_model_is_named(data, message, tmp_path):
    (tmp_path / "net.onnx").write_bytes(data)
    with pytest.raises(lab.LabError, match=f"net.onnx .*{message}"):
        lab.check_onnx(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"xx": np.ones((2, 3), "f")}, "no input 'xx'. Did you mean 'x'"),
        ({}, "'x' must be given"),
        ({"x": np.ones((3, 2), "f")}, r"shape \(3, 2\), but the model takes \(2, 3\)"),
        ({"x": np.ones((2, 3), "q")}, "type int64, but the model takes float32"),
        ({"x": np.ones((2, 3), "f"), "w": np.ones((3, 200), "f")}, "weights as inputs"),
    ],
)
def test_a_wrong_input_is_named(inputs, message):
    with pytest.raises(lab.LabError, match=message):
        lab.check_onnx(dense(), inputs)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[odd] y = custom.Frobnicate(x)", "odd has an unknown op, custom.Frobnicate"),
        ("y = Frobnicate(x)", "unknown op, Frobnicate"),
        ("y = Add(x, ghost)", "'ghost' that no node computes"),
    ],
)
def test_a_graph_that_cannot_be_checked_says_why(body, message):
    with pytest.raises(lab.LabError, match=message):
        lab.check_onnx(parsed("(float[2] x) => (float[2] y)", body))


def test_an_oversized_input_or_tensor_is_refused_before_it_is_made():
    with pytest.raises(lab.LabError, match="LAB_MAX_ELEMENTS"):
        lab.check_onnx(
            parsed("(float[100000,100000] x) => (float[100000,100000] y)", "y = Relu(x)")
        )
    body = "wide = Expand(x, shape) y = ReduceSum<keepdims = 0>(wide)"
    with pytest.raises(lab.LabError, match="LAB_MAX_ELEMENTS"):
        lab.check_onnx(parsed("(float[1] x) => (float y)", body, shape=np.int64([10**6, 10**6])))


def test_external_data_is_read_from_the_models_folder_only(tmp_path):
    path = tmp_path / "folder" / "net.onnx"
    path.parent.mkdir()
    onnx.save(dense(), path, save_as_external_data=True, location="weights.bin")
    assert lab.check_onnx(path).verdict == "rounding"
    with pytest.raises(lab.LabError, match="Give its path"):
        lab.check_onnx(path.read_bytes())

    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    with pytest.raises(lab.LabError, match="Keep the data file beside the model"):
        lab.check_onnx(path)
    (path.parent / "link.bin").symlink_to(outside)
    for location in ("../weights.bin", str(outside), "link.bin"):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(lab.LabError, match="outside its own folder"):
            lab.check_onnx(path)


def test_a_damaged_file_gives_a_result_or_a_message():
    body = "a = Gather(w, i) b = Softmax<axis = 1>(a) y = Transpose<perm = [1, 0]>(b)"
    sound = parsed(
        "(int64[2] i) => (float[3,2] y)", body, w=np.ones((4, 3), "f")
    ).SerializeToString()
    random, refused = np.random.default_rng(0), 0
    for _ in range(150):
        data = bytearray(sound)
        data[random.integers(len(data))] = random.integers(256)
        try:
            lab.check_onnx(bytes(data))
        except lab.LabError:
            refused += 1
    assert 0 < refused < 150


def test_generated_indices_stay_in_their_table_and_masks_have_padding():
    body = "r = Identity(ids) a = Gather(w, r) m = Cast<to = 1>(mask) y = Mul(a, m)"
    model = parsed("(int64[b,n] ids, int64[b,n] mask) => (float[b,n] y)", body, w=np.ones(7, "f"))
    feeds = generated_inputs(read_graph(model), 0)
    assert 3 < feeds["ids"].max() < 7
    assert feeds["mask"].tolist() == [[1] * 12 + [0] * 4]


def test_a_model_that_may_crash_the_runtime_costs_one_job(tmp_path):
    """The least integer over -1 traps on x86."""
    numbers = {"least": np.int32([-(2**31)] * 2), "by": np.int32([-1, -1])}
    body = "z = Sub(x, x) a = Add(z, least) y = Div(a, by)"
    onnx.save(parsed("(int32[2] x) => (int32[2] y)", body, **numbers), tmp_path / "trap.onnx")
    onnx.save(dense(), tmp_path / "sound.onnx")
    with Worker() as worker:
        with suppress(WorkerError):
            worker.call(experiments.run, Export(model=str(tmp_path / "trap.onnx")))
        result = worker.call(experiments.run, Export(model=str(tmp_path / "sound.onnx")))
    assert result.verdict == "rounding"


def test_inputs_that_disagree_on_an_axis_are_not_blamed_on_the_model():
    model = parsed("(float[N] a, float[N] b) => (float[N] y)", "y = Add(a, b)")
    two, three, one = (np.ones(size, np.float32) for size in (2, 3, 1))
    with pytest.raises(lab.LabError, match="'N' has the size 2 in 'a', but 3"):
        lab.check_onnx(model, {"a": two, "b": three})
    assert lab.check_onnx(model, [one, three]).verdict == "rounding"


@pytest.mark.parametrize("seed", [-1, 2**64, 0.5, None])
def test_a_bad_seed_is_named(seed):
    with pytest.raises(lab.LabError, match="seed: give a whole number"):
        lab.check_onnx(parsed("(float[2] x) => (float[2] y)", "y = Relu(x)"), seed=seed)
