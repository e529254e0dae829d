import copy
import pickle
import runpy
import subprocess
import sys
import zipfile
from dataclasses import replace
from functools import partial
from importlib import import_module
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import lab
from lab import reproducers
from lab.cli.commands import app
from lab.engine.tape.tape import Read
from lab.experiments import example_port
from lab.frontends.onnx.exporting.conversion import converted
from lab.jobs import reproducer
from lab.probing.calls import in_poisoned_memory
from lab.progress import SILENT
from lab.reproducers import shrinking
from lab.reproducers.folder import failure_of
from lab.reproducers.programs import Program, added
from lab.requests import SmoothL1
from tests.onnx_files.models import parsed


def status(folder, *arguments):
    """In this process, since each new one would load torch again."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
        patch.setattr(sys, "argv", ["reproduce.py", *map(str, arguments)])
        patch.syspath_prepend(folder)
        sys.modules.pop("culprit", None)
        runpy.run_path(str(Path(folder, "reproduce.py")), run_name="__main__")
    return ended.value.code


@pytest.fixture
def in_process(monkeypatch):
    def failure(draft):
        with TemporaryDirectory() as folder:
            for name, content in draft.items():
                Path(folder, name).write_bytes(content)
            return "" if status(folder) == 1 else "it passes"

    monkeypatch.setattr(reproducers, "failure_of", failure)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file())


def random(*shape, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), **options)


def twins(*layers):
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(0)
        reference = nn.Sequential(*(make() for make in layers)).eval()
    return copy.deepcopy(reference), reference


def test_the_command_writes_a_script_that_fails_without_the_lab_until_it_is_mended(tmp_path):
    text = "import torch\ninputs = torch.randn(64, 512)\n"
    text += "candidate, reference = (lambda x: x.softmax(0)), (lambda x: x.softmax(1))"
    (file := tmp_path / "a.py").write_text(text)
    ran = CliRunner().invoke(app, ["check", str(file), "--reproducer", str(tmp_path / "out")])
    assert ran.exit_code == 1
    assert "holds real weights and inputs" in ran.stderr
    assert size(tmp_path / "out") < 10_000
    edit(tmp_path / "out/reproduce.py", "_softmax(x, 0,", "_softmax(x, 1,")
    assert status(tmp_path / "out") == 0


def test_a_script_that_needs_the_lab_or_does_not_fail_is_not_handed_over():
    assert "lab" in failure_of({"reproduce.py": b"import lab"})
    assert "does not show" in failure_of({"reproduce.py": b""})


@pytest.mark.usefixtures("in_process")
class TestTorch:
    def test_a_layer_is_cut_out_and_passes_once_its_setting_is_mended(self, tmp_path, capsys):
        layers = (
            lambda: nn.Conv2d(3, 32, 3),
            lambda: nn.BatchNorm2d(32),
            lambda: nn.Conv2d(32, 4, 1),
        )
        candidate, reference = twins(*layers)
        candidate[1].eps = 0.01
        result = lab.check(candidate, reference, random(4, 3, 16, 16), gradients=False)
        script = result.write_reproducer(tmp_path)
        assert "convolution" not in script.read_text()
        assert size(tmp_path) < 13_000
        assert "  expected" in capsys.readouterr().out
        edit(script, ", 0.01)", ", 1e-05)")
        assert status(tmp_path) == 0
        assert torch.__version__ in capsys.readouterr().out

    def test_a_large_weight_is_cut_so_that_its_fault_can_still_be_mended(self, tmp_path):
        candidate, reference = twins(*[lambda: nn.Linear(512, 512), nn.ReLU] * 2)
        candidate[2].weight.data = candidate[2].weight.data.T.contiguous()
        script = lab.check(candidate, reference, random(8, 512), gradients=False).write_reproducer(
            tmp_path
        )
        assert size(tmp_path) < 30_000
        assert (status(tmp_path), status(tmp_path, "--reference")) == (1, 0)
        edit(script, "aten.t(layer_2_weight)", "layer_2_weight")
        assert status(tmp_path) == 0

    def test_a_cut_never_makes_a_fault_of_a_width_that_is_baked_in(self, tmp_path):
        class Centre(nn.Module):
            gain = None

            def forward(self, x):
                return x - (x.mean(-1, True) if self.gain is None else x.sum(-1, True) / 4096) * (
                    self.gain or 1
                )

        candidate, reference = twins(lambda: nn.Linear(4, 4096), Centre, lambda: nn.Linear(4096, 2))
        candidate[1].gain = 7.5
        result = lab.check(candidate, reference, random(3, 4), gradients=False)
        edit(result.write_reproducer(tmp_path), "7.5)", "1.0)")
        assert status(tmp_path) == 0

    def test_a_port_s_attention_passes_once_mended_however_far_it_is_cut(
        self, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(shrinking, "_SMALL_ENOUGH", 0)
        with torch.random.fork_rng(devices=()):
            torch.manual_seed(0)
            reference = example_port.Transformer().eval()
        port, ids = example_port.Port(reference, "attention_scale"), torch.arange(32)[None]
        script = lab.check(port, reference, ids, gradients=False).write_reproducer(tmp_path)
        assert torch.load(tmp_path / "reproduce.pt")["expected"].shape[1] < 32
        edit(script, ", 0.125)", ", 0.25)")
        assert status(tmp_path) == 0

    def test_a_wrong_backward_pass_is_recorded(self, tmp_path):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.saved_tensors[0] * 2.5

        result = lab.check(Square.apply, torch.square, random(9, 50, requires_grad=True))
        edit(result.write_reproducer(tmp_path), ", 2.5)", ", 2)")
        assert status(tmp_path) == 0

    def test_a_fault_in_one_place_survives_the_cuts(self, tmp_path):
        x = random(64, 100).half()
        x[41, 77] = 12
        result = lab.check(lambda x: x.exp() / x.exp().sum(-1, True), lambda x: x.softmax(-1), x)
        result.write_reproducer(tmp_path)
        (kept,) = torch.load(tmp_path / "reproduce.pt")["x"]
        assert 12 in kept
        assert len(kept) < 100

    def test_output_that_is_left_unwritten_fails_on_every_run(self, tmp_path, capsys):
        def but_last(x):
            out = torch.empty_like(x)
            out[:-1] = x[:-1].exp()
            return out

        candidate = partial(in_poisoned_memory, but_last)
        try:
            lab.check(candidate, torch.exp, random(50)).write_reproducer(tmp_path)
        finally:
            torch.set_deterministic_debug_mode(0)
        assert "got       nan" in capsys.readouterr().out

    def test_code_outside_torch_is_imported_and_mended_where_it_lives(self, tmp_path, monkeypatch):
        kernel = tmp_path / "my_kernel.py"
        kernel.write_text("def variance(x):\n    return x.var(-1, ddof=0)\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        candidate = import_module("my_kernel").variance
        result = lab.check(candidate, lambda x: torch.var(x, -1), random(30, 20).numpy())
        assert "could not be captured" in result.write_reproducer(tmp_path).read_text()
        edit(kernel, "ddof=0", "ddof=1")
        del sys.modules["my_kernel"]
        assert status(tmp_path) == 0

    def test_a_submodule_that_cannot_be_imported_is_copied_alone(self, tmp_path):
        floor = 0.25

        class Relu(nn.Module):
            def forward(self, x):
                return torch.from_numpy(np.maximum(x.numpy(), floor))

        candidate, reference = twins(*[lambda: nn.Linear(256, 256), nn.ReLU] * 2)
        candidate[1] = Relu()
        lab.check(candidate, reference, random(8, 256), gradients=False).write_reproducer(tmp_path)
        assert size(tmp_path) < 13_000
        edit(tmp_path / "culprit.py", "floor = 0.25", "floor = 0")
        assert status(tmp_path) == 0

    def test_a_page_s_reproducer_comes_zipped(self, tmp_path):
        request = SmoothL1(mistake="threshold", steps=0, candidates=("torch-fp32",))
        (data,) = reproducer.run(request, SILENT).files.values()
        zipfile.ZipFile(BytesIO(data)).extractall(tmp_path)
        folder = tmp_path / "reproducer"
        assert (status(folder), status(folder, "--reference")) == (1, 0)

    def test_code_is_found_by_no_absolute_path_and_after_a_move(self, tmp_path, monkeypatch):
        (project := tmp_path / "project").mkdir()
        (project / "kernel.py").write_text(
            "import numpy, torch\ninputs = numpy.arange(9.0)\nreference = torch.abs\n"
            "def candidate(x):\n    return numpy.negative(x)\n"
        )
        lab.run({"kind": "check", "file": str(project / "kernel.py")}).write_reproducer(
            project / "bug"
        )
        for path in (project / "bug").iterdir():
            assert tmp_path.name.encode() not in path.read_bytes()
        moved = project.rename(tmp_path / "moved")
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        for expected in (1, 0):
            del sys.modules["_check_kernel"]
            assert status(moved / "bug") == expected
            (moved / "kernel.py").write_text("candidate = abs")

    def test_a_second_reproducer_replaces_the_first_and_nothing_else(self, tmp_path):
        result = lab.check(torch.neg, torch.abs, random(9))
        script = result.write_reproducer(tmp_path / "a/b")
        (fixed := script.with_name("culprit_fixed.onnx")).write_text("mine")
        assert result.write_reproducer(tmp_path / "a/b") == script
        assert fixed.read_text() == "mine"
        assert status(script.parent) == 1


def convolutions(pads):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[2, 64, 20, 20] x) => (float[2, 64, 20, 20] y) {{
            a = Relu(x)
            b = Conv<pads = {pads}>(a, w)
            y = Tanh(b)
        }}""")
    weight = random(64, 64, 3, 3).numpy() / 24
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


@pytest.mark.usefixtures("in_process")
@pytest.mark.usefixtures("in_process")
def test_in_float32_the_rounding_of_a_ports_weights_is_not_taken_for_its_fault(
    tmp_path, monkeypatch
):
    port, reference = twins(lambda: nn.Linear(32, 32), nn.SiLU)
    port.bfloat16()[1] = nn.GELU()
    result = lab.check(port, reference, random(8, 32).bfloat16(), gradients=False)
    accept = reproducers.failure_of

    def only_in_float32(draft):
        return accept(draft) if b"runs in float32" in draft["reproduce.py"] else "too faint"

    monkeypatch.setattr(reproducers, "failure_of", only_in_float32)
    script = result.write_reproducer(tmp_path).read_text()
    assert ("aten.gelu" in script, "aten.addmm" in script) == (True, False)


def test_a_cut_that_leaves_a_split_fewer_parts_is_refused():
    node = replace(added(torch.ops.aten.split.Tensor, Read(0), 4, -1), results=(1, 2, 3))
    program, _ = Program([node], {0: "x"}, 1).run({"x": random(2, 12)})
    with pytest.raises(ValueError, match="shorter"):
        program.run({"x": random(2, 6)}, shrinking.Cut(12, 0, 6, False))


def test_an_onnx_node_is_cut_out_and_passes_once_it_is_mended(tmp_path):
    result = lab.check_onnx(convolutions([2, 2, 0, 0]), reference=convolutions([1, 1, 1, 1]))
    assert "import torch" not in result.write_reproducer(tmp_path).read_text()
    assert size(tmp_path) < 40_000
    model = onnx.load(tmp_path / "culprit.onnx")
    onnx.checker.check_model(model)
    (node,) = model.graph.node
    node.attribute[0].ints[:] = [1, 1, 1, 1]
    onnx.save(model, tmp_path / "mended.onnx")
    assert (status(tmp_path), status(tmp_path, tmp_path / "mended.onnx")) == (1, 0)


def test_an_attribute_that_fp16_hides_is_reproduced_in_float32(tmp_path):
    def norm(epsilon):
        body = f"a = Neg(x)\n y = LayerNormalization<epsilon = {epsilon}>(a, gain)"
        return parsed("(float[8, 64] x) => (float[8, 64] y)", body, gain=random(64).numpy())

    result = lab.check_onnx(converted(norm(1e-4), "fp16", {}), reference=norm(1e-5))
    assert "in float32" in result.write_reproducer(tmp_path).read_text()
    model = onnx.load(tmp_path / "culprit.onnx")
    (node,) = (node for node in model.graph.node if node.op_type != "Cast")
    node.attribute[0].f = 1e-5
    onnx.save(model, tmp_path / "mended.onnx")
    assert (status(tmp_path), status(tmp_path, tmp_path / "mended.onnx")) == (1, 0)


def test_a_frozen_size_gives_the_node_that_the_runtime_refuses(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[n, 6] x) => (float[n, 2, 3] y) <int64[3] shape = {2, 2, 3}> {
            a = Relu(x)
            y = Reshape(a, shape)
        }""")
    script = lab.check_onnx(model, {"x": np.ones((2, 6), "f4")}).write_reproducer(tmp_path)
    assert [node.op_type for node in onnx.load(tmp_path / "culprit.onnx").graph.node] == ["Reshape"]
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (ran.returncode, "onnxruntime" in ran.stdout) == (1, True)


def test_a_result_without_code_says_why_it_has_no_reproducer(tmp_path):
    x, gain = random(9), [2.0]
    wrong = lab.check(lambda x: x * gain[0], torch.clone, x)
    wrong.save(tmp_path / "run.lab")
    gain[0] = 1.0
    cases = {
        "no fault to reproduce": lab.check(torch.abs, torch.abs, x),
        "Tensors from files": lab.diff(x.numpy(), -x.numpy()),
        "loaded run must be run again": lab.load(tmp_path / "run.lab"),
        "another process": pickle.loads(pickle.dumps(wrong)),
        "Dumps hold no code": lab.check({"output": -x}, torch.abs, x),
        "no longer fails": wrong,
    }
    for words, result in cases.items():
        with pytest.raises(lab.LabError, match=words):
            result.write_reproducer(tmp_path / "out")
    assert not (tmp_path / "out").exists()
