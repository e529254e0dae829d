"""Nothing of the user's is lost, and nothing that is shared tells of their folders."""

import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import lab
from lab.cli.commands import app
from lab.files.paths import portable
from lab.results.sharing import shareable
from tests.onnx_files.models import parsed

CHECK = "import torch\ncandidate = reference = torch.neg\ninputs = torch.ones(3)\n"
DIFF = 'kind = "diff"\nactual = "a.csv"\nexpected = "golden/x.csv"\n'


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("golden", "linked"):
        Path(name).mkdir()
    for name in ("a.csv", "golden/x.csv", "locked.csv", "table.csv"):
        Path(name).write_text("0.5,1.5\n2.5,3.5\n")
    Path("locked.csv").chmod(0o444)
    Path("soft.csv").symlink_to("golden/x.csv")
    Path("hard.csv").hardlink_to("golden/x.csv")
    Path("linked/x.csv").symlink_to("../table.csv")
    Path("diff.toml").write_text(DIFF)
    Path("sweep.toml").write_text(
        f'kind = "sweep"\n[base]\n{DIFF}[axes]\nactual = ["a.csv", "table.csv"]\n'
    )
    Path("check.py").write_text(f"{CHECK}import helper\nopen('table.csv').close()\n")
    Path("helper.py").write_text("pass\n")
    model = parsed(
        "(float[2, 32] x) => (float[2, 32] y)", "y = MatMul(x, w)", w=np.eye(32, dtype="f4")
    )
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    lab.diff("a.csv", "golden/x.csv").save("run.lab")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "diff a.csv golden/x.csv --report golden/x.csv",
        "diff a.csv golden/x.csv --report golden/../a.csv",
        "diff a.csv golden/x.csv --report soft.csv",
        "diff a.csv golden/x.csv --save hard.csv",
        "diff a.csv a.csv --baseline table.csv --report table.csv",
        "diff golden golden --report golden/x.csv",
        "diff golden golden --report hard.csv",
        "diff linked golden --report table.csv",
        "diff a.csv a.csv --report locked.csv",
        "diff a.csv a.csv --report new.csv --save golden/../new.csv",
        "diff a.csv a.csv --report soft.csv --report hard.csv",
        "run diff.toml --save diff.toml",
        "run diff.toml --report soft.csv",
        "run run.lab --save run.lab",
        "run run.lab --report a.csv",
        "report run.lab --report a.csv",
        "sweep sweep.toml --report table.csv",
        "onnx m.onnx --save m.data",
        "onnx m.onnx --save new --reproducer new",
        "onnx m.onnx --save golden/reproduce.py --reproducer golden",
        "onnx m.onnx --reproducer a.csv",
        "plan m.onnx --save m.onnx",
        "plan m.onnx -o m.data",
        "plan m.onnx --samples a.csv -o a.csv",
        "plan m.onnx -o new.onnx --save new.onnx",
        "plan m.onnx --save m.int8.onnx",
        "check check.py --save check.py",
        "check check.py --save helper.py --timeout 9",
        "check check.py --report table.csv",
    ],
)
def test_an_output_that_would_cost_a_file_is_refused_before_any_work(home, monkeypatch, line):
    for work in ("lab.experiments.run", "lab.jobs.sweep.run_sweep", "lab.jobs.entry.run_alone"):
        monkeypatch.setattr(work, lambda *_, **__: pytest.fail("The work began."))
    before = contents(home)
    ended = command(line)
    assert ended.exit_code == 2
    assert ended.stderr.startswith(("Error: Cannot write", "Error: Two outputs"))
    assert contents(home) == before


def test_a_command_that_reports_into_its_input_folder_can_be_repeated(home):
    outputs = " ".join(f"--report golden/r.{suffix}" for suffix in ("csv", "json", "md"))
    for _ in range(2):
        assert command(f"diff golden golden {outputs} --save golden/r.lab").exit_code == 0


def test_a_saved_run_does_not_replace_its_input(home):
    with pytest.raises(lab.LabError, match="would be lost"):
        lab.diff("a.csv", "golden").save("hard.csv")


def test_a_check_file_that_changes_folder_moves_no_output(home):
    Path("moves.py").write_text(f"import os\nos.chdir('golden')\n{CHECK}")
    assert command("check moves.py --report r.md").exit_code == 0
    assert (home / "r.md").exists()
    assert lab.run({"kind": "check", "file": "moves.py"})
    assert Path.cwd() == home


@pytest.mark.parametrize(
    "line",
    ["pytest.importorskip('no_such_module')", "def candidate(x): pytest.skip('no_such_module')"],
)
def test_a_check_file_that_skips_reaches_no_verdict(home, line):
    Path("skips.py").write_text(f"import pytest\n{CHECK}{line}\n")
    ended = command("check skips.py")
    assert ended.exit_code == 2
    assert "no_such_module" in ended.stderr


def test_no_report_or_saved_run_holds_an_absolute_path_and_the_run_moves_with_its_files(home):
    outputs = " ".join(f"--report {home}/r.{suffix}" for suffix in ("csv", "json", "md", "html"))
    ended = command(f"diff {home}/a.csv {home}/golden/x.csv {outputs} --json --save linked/r.lab")
    texts = [ended.stdout, *(path.read_text() for path in home.glob("r.*"))]
    with zipfile.ZipFile("linked/r.lab") as archive:
        texts.append(archive.read("run.json").decode())
    assert [home.name in text for text in texts] == [False] * 6
    moved = home.rename(home.with_name(f"{home.name} moved"))
    assert lab.run(moved / "linked/r.lab").request["actual"] == str(moved / "a.csv")


def test_a_path_in_a_sentence_is_shortened_and_a_node_s_name_is_not(home):
    notes = (f"See {home}/a.csv.", "/encoder/layer.0/Conv", "https://example.org/usr/lib")
    result = lab.diff(1.0, 1.0).model_copy(update={"notes": notes})
    assert shareable(result).notes == ("See a.csv.", *notes[1:])


@pytest.mark.parametrize(
    ("start", "names"),
    [
        ("/home/ann/p", {"/home/ann/p/x": "x", "/home/ann/q/x": "../q/x"}),
        ("/home/bob", {"/home/ann/p/x": "~/p/x"}),
        ("/srv/p", {"/data/ann/a/x": "a/x", "/data/ann/b/x": "b/x", "/data/ann/y": "y"}),
        ("/", {"/data/ann/y": "y"}),
    ],
)
def test_a_portable_name_keeps_files_apart_and_names_no_user(monkeypatch, start, names):
    monkeypatch.setenv("HOME", "/home/ann")
    assert list(portable([*map(Path, names)], Path(start)).values()) == list(names.values())


def test_a_saved_run_replaces_an_earlier_one_and_no_file_of_tensors(home):
    for _ in range(2):
        lab.diff([1.5], [1.5]).save("run.zip")
    np.savez("w.npz", w=np.ones(3))
    with pytest.raises(lab.LabError, match="would be lost"):
        lab.diff([1.5], [1.5]).save("w.npz")
    assert list(np.load("w.npz")) == ["w"]
