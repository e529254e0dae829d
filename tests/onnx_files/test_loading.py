import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import lab
from lab import experiments
from lab.frontends.onnx.interpreting import slabs
from lab.frontends.onnx.loading.reading import read_graph, read_model
from lab.frontends.onnx.loading.weights import Stored
from lab.progress import SILENT
from lab.requests import Export
from tests.onnx_files.models import parsed

WEIGHT = np.random.default_rng(0).standard_normal((40, 50), np.float32)


def saved(folder, weight=WEIGHT):
    """With even its target shape in the data file, where the runtime cannot infer from it."""
    body = "[dense] a = MatMul(x, w) y = Reshape(a, shape)"
    model = parsed("(float[2,40] x) => (float[100] y)", body, w=weight, shape=np.int64([100]))
    folder.mkdir(parents=True)
    options = {"location": "net.onnx.data", "size_threshold": 0}
    onnx.save(model, folder / "net.onnx", save_as_external_data=True, **options)
    return folder / "net.onnx", folder / "net.onnx.data"


def test_large_external_weights_stay_on_the_disk(tmp_path):
    path, _ = saved(tmp_path / "model")
    graph = read_graph(path)
    assert isinstance((graph.weights | {}).data["w"], Stored)
    assert graph.model.ByteSize() < 1000 < read_model(path).ByteSize()
    np.testing.assert_array_equal(graph.weights["w"], WEIGHT)
    assert lab.check_onnx(path, reference=onnx.load(path))
    assert (
        lab.check_onnx(path, reference=saved(tmp_path / "other", 2 * WEIGHT)[0]).culprit == "dense"
    )


def test_a_model_in_the_hub_cache_is_read_through_its_links(tmp_path):
    snapshot = tmp_path / "snapshots" / "main" / "onnx"
    snapshot.mkdir(parents=True)
    for digest, file in enumerate(saved(tmp_path / "blobs")):
        file.rename(file.with_name(str(digest)))
        (snapshot / file.name).symlink_to(f"../../../blobs/{digest}")
    assert lab.check_onnx(snapshot / "net.onnx")


def test_a_truncated_data_file_is_named(tmp_path):
    path, data = saved(tmp_path / "model")
    data.write_bytes(data.read_bytes()[:4000])
    with pytest.raises(lab.LabError, match=r"'net.onnx.data'.*ends before the weight 'w'"):
        lab.check_onnx(path)


def test_uploads_with_equal_names_keep_their_own_weights(tmp_path):
    model, data = saved(tmp_path / "uploads")
    reference, other = (
        file.rename(model.with_name(f"reference-{file.name}"))
        for file in saved(tmp_path / "other", 2 * WEIGHT)
    )
    request = Export(model=str(model), model_data=str(data), reference=str(reference))
    with pytest.raises(lab.LabError, match="would read the model's weights"):
        experiments.run(request, SILENT)
    assert experiments.run(request.replace(reference_data=str(other)), SILENT).culprit == "dense"
    assert experiments.run(Export(model=str(model), precision="fp16"), SILENT)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
def test_a_sparse_initialiser_is_read(indices):
    ports, body = "(float[2,3] x) => (float[2,3] y)", "y = Add(x, w)"
    values = numpy_helper.from_array(np.float32([7, 9]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    model = parsed(ports, body)
    model.graph.sparse_initializer.append(sparse)
    assert lab.check_onnx(
        model, reference=parsed(ports, body, w=np.float32([[0, 7, 0], [0, 0, 9]]))
    )
    model.graph.sparse_initializer[0].dims[:] = [30_000, 30_000]
    with pytest.raises(lab.LabError, match="LAB_MAX_ELEMENTS"):
        lab.check_onnx(model)


def nested(depth):
    """Each function calls the one before it twice."""
    model = parsed("(float[2] x) => (float[2] y)", f"y = custom.f{depth}(x)")
    header = '<domain: "custom", opset_import: ["": 18, "custom": 1]>'
    bodies = ["b = Sin(a)", *(f"c = custom.f{i}(a) b = custom.f{i}(c)" for i in range(depth))]
    model.functions.extend(
        onnx.parser.parse_function(f"{header} f{i} (a) => (b) {{ {body} }}")
        for i, body in enumerate(bodies)
    )
    return model


def test_functions_are_written_out_unless_that_would_blow_up():
    assert [node.op for node in read_graph(nested(2)).nodes] == ["Sin"] * 4
    with pytest.raises(lab.LabError, match="LAB_MAX_NODES"):
        read_graph(nested(40))


def test_nodes_out_of_order_are_sorted_and_a_cycle_is_refused():
    ports = "(float[2] x) => (float[2] y)"
    assert lab.check_onnx(parsed(ports, "y = Sin(a) a = Cos(x)"))
    with pytest.raises(lab.LabError, match="cycle"):
        lab.check_onnx(parsed(ports, "y = Add(x, a) a = Cos(y)"))


@pytest.mark.parametrize(
    "head", ["t = Transpose(w) y = MatMul(h, t)", "y = Gemm<transB = 1>(h, w, b)"]
)
def test_a_vocabularys_weight_is_only_ever_read_in_parts(head, tmp_path, monkeypatch):
    body = f"e = Gather(w, ids) h = Tanh(e) {head}"
    model = parsed("(int64[3] ids) => (float[3,40] y)", body, w=WEIGHT, b=WEIGHT[:, 0])
    feeds = {"ids": np.int64([7, -1, 7])}
    whole = lab.check_onnx(model, feeds).exhibit("ranking").rows
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True)
    sizes, convert = [], slabs.to_tensor
    monkeypatch.setattr(slabs, "to_tensor", lambda a, to: sizes.append(a.size) or convert(a, to))
    for name in (
        "interpreting.slabs.LARGE",
        "interpreting.slabs.SLAB",
        "loading.graph._LARGE_CONSTANT",
    ):
        monkeypatch.setattr(f"lab.frontends.onnx.{name}", 800)
    result = lab.check_onnx(tmp_path / "net.onnx", feeds)
    assert result.verdict == "rounding"
    assert 0 < max(sizes) <= 800
    costs = [{row[1]: row[3] for row in rows} for rows in (whole, result.exhibit("ranking").rows)]
    assert costs[1]["Tanh"] == pytest.approx(costs[0]["Tanh"], rel=1e-3)
