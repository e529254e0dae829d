import numpy as np
import onnx
import pytest
import torch
from torch import nn

import lab
from lab.experiments import example_nets as nets
from lab.frontends.onnx.runtimes.session import Session
from lab.requests import Export
from tests.onnx_files.models import exported, flagged, residual

EXPORTERS = ["torchscript", "dynamo"]


def ops(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_export_writes_one_file_with_no_paths_and_leaves_the_module_alone(exporter, tmp_path):
    module, feeds = residual()
    module.train().head.eval()
    flags = [part.training for part in module.modules()]
    state = {name: value.clone() for name, value in module.state_dict().items()}
    generator = torch.get_rng_state()

    path = lab.export(
        module, feeds["x"], tmp_path / "net.onnx", exporter=exporter, dynamic_axes={"x": [0]}
    )

    assert [part.training for part in module.modules()] == flags
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.backends.mkldnn.enabled
    assert list(tmp_path.iterdir()) == [path]
    assert b".py" not in path.read_bytes()
    assert "BatchNormalization" not in ops(onnx.load(path))
    result = lab.check_onnx(path, feeds, module)
    assert [outcome.verdict for outcome in result.candidates] == ["rounding"] * 3
    assert "first" in [node.module for node in result.exhibit("network").nodes]


@pytest.mark.parametrize("opset", [11, 13, 17])
def test_older_opsets_and_an_unfolded_norm(opset, tmp_path):
    module, feeds = residual()
    model = onnx.load(lab.export(module, feeds, tmp_path / "net.onnx", opset=opset, fold=False))
    assert model.opset_import[0].version == opset
    assert "BatchNormalization" in ops(model)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_lenet5_with_its_weights_overridden_by_ones(exporter):
    module, inputs = nets.build("lenet5", 0, upstream=True)
    model = exported(module, inputs, exporter, weights_as_inputs=True)
    ones = {name: np.ones(p.shape, np.float32) for name, p in module.named_parameters()}
    assert sum(value.size for value in ones.values()) == 61_684
    output = Session(model).run({"x": inputs["x"].numpy(), **ones})["output"]
    np.testing.assert_allclose(output, 1.5120009e10, rtol=1e-6)


def test_a_failed_export_says_why_and_keeps_the_earlier_file(tmp_path):
    path = tmp_path / "net.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(lab.LabError, match="shapes cannot be multiplied"):
        lab.export(nn.Linear(3, 2), torch.ones(1, 4), path, exporter="torchscript")
    with pytest.raises(lab.LabError, match="dynamic_axes: 'x' is no input"):
        lab.export(nn.Linear(3, 2), torch.ones(1, 3), path, dynamic_axes={"x": [0]})
    assert path.read_bytes() == b"earlier"


def test_inputs_by_name_reach_their_arguments_in_any_order():
    class Difference(nn.Module):
        def forward(self, a, scale=1.0, b=None):
            return scale * a - b

    feeds = {"b": np.float32([1]), "a": np.float32([5])}
    assert Session(exported(Difference(), feeds)).run(feeds)["output"] == 4


@pytest.mark.parametrize(
    ("convention", "offset"), [("pytorch", 0), ("mindspore", 16), ("onnx", 48)]
)
def test_the_three_argmax_conventions_survive_export(convention, offset):
    class Pool(nn.Module):
        def forward(self, x):
            return nets.max_pool_with_argmax(x, 2, 2, "same", convention)

    feeds = {"x": np.arange(64, dtype=np.float32).reshape(2, 2, 4, 4)}
    _, indices = Session(exported(Pool(), feeds)).run(feeds).values()
    assert (indices[1, 1] - offset).tolist() == [[5, 7], [13, 15]]


@pytest.mark.parametrize("data", ["upstream", "random"])
@pytest.mark.parametrize("preset", [name for name, p in Export.presets.items() if p.upstream])
def test_upstream_nets_agree_at_full_size(preset, data):
    result = lab.run({"kind": "export", "preset": preset, "data": data, "argmax": "mindspore"})
    assert (result.verdict, flagged(result)) == ("rounding", []), result
    (file,) = result.files.values()
    onnx.checker.check_model(file)


def test_the_page_finds_the_fault_that_it_planted():
    result = lab.run({"kind": "export", "preset": "planted_fault"})
    assert f"planted in {result.culprit}." in result.notes[0]


def test_a_fault_that_fits_no_node_names_those_that_do():
    with pytest.raises(lab.LabError, match=r"fault: .* Those that fit: padding"):
        lab.run(Export(fault="epsilon"))


def test_a_request_takes_the_users_model_reference_and_inputs(tmp_path):
    module, feeds = residual()
    files = {name: tmp_path / f"{name}.onnx" for name in ("model", "reference")}
    onnx.save(exported(module, feeds), files["reference"])
    module.head.bias.data += 0.01
    onnx.save(exported(module, feeds), files["model"])
    np.save(tmp_path / "photo.npy", feeds["x"])
    paths = {name: str(path) for name, path in files.items()}
    result = lab.run(Export(**paths, inputs=str(tmp_path / "photo.npy")))
    assert result.culprit == "/head/Gemm"
    assert result.notes == ()


def test_a_compiled_module_is_exported_and_checked_as_written(tmp_path):
    inner = torch.compile(torch.nn.Linear(4, 3), backend="eager")
    module = torch.compile(torch.nn.Sequential(inner, torch.nn.Tanh()), backend="eager")
    path = lab.export(module, torch.ones(2, 4), tmp_path / "net.onnx", exporter="torchscript")
    assert lab.check_onnx(path, reference=module).verdict == "rounding"
    assert module._orig_mod[0] is inner


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_outputs_in_a_dict_are_named_by_path_and_never_like_an_input(tmp_path):
    module = Returning(lambda x: {"y": -x, "none": None, "x": x + 1, "more": [x * 2]})
    path = lab.export(module, torch.ones(2), tmp_path / "m.onnx", exporter="torchscript")
    assert [port.name for port in onnx.load(path).graph.output] == ["output", "output.x", "more.0"]
    assert lab.check_onnx(path, reference=module).verdict == "rounding"


@pytest.mark.parametrize(
    ("function", "message"), [(lambda x: None, "returns no tensor"), (torch.histc, "histc")]
)
def test_a_failed_export_says_why_and_prints_nothing(function, message, tmp_path, capfd):
    with pytest.raises(lab.LabError, match=message):
        lab.export(Returning(function), torch.ones(2), tmp_path / "m.onnx", exporter="torchscript")
    assert capfd.readouterr().out == ""
