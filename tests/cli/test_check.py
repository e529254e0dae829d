import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import lab
from lab.check_files.folders import contents
from lab.cli.commands import app
from lab.requests import Check, Request, Sweep
from lab.ui import forms, running

SOFTMAX = """
import torch

def reference(x):
    return x.softmax(-1)

def candidate(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(AXIS, keepdim=True)

AXIS = -1
inputs = (torch.randn(9, 9),)

if __name__ == "__main__":
    raise SystemExit("a script's own part was run")
"""
PROBLEM = """
import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, channels, groups, scale_shape):
        super().__init__()
        self.conv = nn.Conv2d(3, channels, 3)
        self.norm = nn.GroupNorm(groups, channels)
        self.scale = nn.Parameter(torch.randn(scale_shape))

    def forward(self, x):
        return self.norm(self.conv(x)) * self.scale

batch_size = 2
channels, groups = 8, 4
height = width = 9
scale_shape = (channels, 1, 1)

def get_inputs():
    return [torch.rand(batch_size, 3, height, width)]

def get_init_inputs():
    return [channels, groups, scale_shape]
"""
SOLUTION = """
class ModelNew(nn.Module):
    def __init__(self, channels, groups, scale_shape):
        super().__init__()
        self.first = nn.Conv2d(3, channels, 3)
        self.gain = nn.Parameter(torch.randn(scale_shape))
        self.groups = groups

    def forward(self, x):
        return self.gain * nn.functional.group_norm(self.first(x), self.groups, eps=1e-5)
"""
HUGE = (
    PROBLEM.replace("size = 2", "size = 2**12").replace("= 9", "= 1025").replace("8, 4", "96, 48")
)


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, **files):
        write(files)
        return CliRunner().invoke(app, ["check", *line.split()], catch_exceptions=False)

    return run


def write(files):
    for name, text in files.items():
        path = Path(f"{name.replace('__', '/')}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_a_file_s_verdict_is_the_exit_status_and_its_request_runs_again(check):
    assert check("a.py", a=SOFTMAX).exit_code == 0
    assert check("a.py --save a.lab", a=SOFTMAX.replace("= -1", "= 0")).exit_code == 1
    assert lab.run("a.lab").answer == lab.load("a.lab").answer


def test_dtype_casts_the_inputs_and_a_copy_of_the_candidate(check):
    text = "import torch\ncandidate = reference = torch.nn.Linear(8, 8)\ninputs = torch.randn(4, 8)"
    (outcome,) = json.loads(check("a.py --dtype bf16 --json", a=text).stdout)["candidates"]
    assert (outcome["arithmetic"], outcome["verdict"]) == ("bf16", "rounding")
    assert outcome["tensors"][0]["metrics"]["max_error"] > 1e-4


def test_probe_finds_what_the_file_s_own_input_misses_and_takes_the_file_s_options(check):
    naive = SOFTMAX.replace(" - x.amax(-1, keepdim=True)", "") + 'check_options = {"seconds": 60}'
    assert check("a.py", a=naive).exit_code == 0
    assert check("a.py --probe").exit_code == 1
    assert "Did you mean 'seconds'" in check("a.py --probe", a=naive.replace("onds", "ond")).stderr


def test_a_solution_is_built_from_the_problem_s_seed_in_either_order(check):
    state = torch.get_rng_state()
    assert check("p.py s.py", p=PROBLEM, s=SOLUTION).exit_code == 0
    assert check("s.py p.py", s=SOLUTION.replace("1e-5", "1e-2")).exit_code == 1
    assert check("both.py", both=PROBLEM + SOLUTION).exit_code == 0
    assert torch.get_rng_state().equal(state)


def test_a_solution_cannot_replace_the_reference_or_its_inputs(check):
    wrong = SOLUTION.replace("self.gain *", "-self.gain *")
    assert check("p.py s.py", p=PROBLEM, s=f"{wrong}\nModel = ModelNew").exit_code == 1


def test_huge_inputs_are_refused_before_they_are_made_and_can_be_scaled_down(check):
    refused = check("p.py s.py", p=HUGE, s=SOLUTION)
    assert refused.exit_code == 2
    assert "--scale-to" in refused.stderr
    scaled = check("p.py s.py --scale-to 2e5")
    assert scaled.exit_code == 0, scaled.output
    assert "batch_size from 4,096 to 16" in scaled.stdout
    assert "height from 1,025 to 17" in scaled.stdout


def test_sizes_that_must_agree_are_halved_together(check):
    text = "import torch\ncandidate = reference = torch.mm\n"
    text += "def inputs():\n    return torch.randn(64, 10**9), torch.randn(10**9, 8)"
    assert check("a.py --scale-to 1e4", a=text).exit_code == 0


def test_an_edited_neighbour_is_read_again(check):
    text = "import torch\nfrom mine import candidate\nreference, inputs = torch.neg, torch.randn(9)"
    assert check("k/a.py", k__a=text, k__mine="def candidate(x): return -x").exit_code == 0
    assert check("k/a.py", k__mine="def candidate(x): return +x").exit_code == 1


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("def f(:", "", "not valid Python"),
        ("x = 1\nimport nowhere", "", "a.py, line 2: ModuleNotFoundError"),
        ("candidate = abs", "", "defines no reference or inputs"),
        (PROBLEM, "", "also give the file that has ModelNew"),
        ("import sys; sys.exit(0)", "", "ends the process"),
        (SOFTMAX, "--dtype int3", "dtype"),
        (SOFTMAX, "--device nowhere", "device"),
        (SOFTMAX, "--workers 2", "Give a folder"),
        (SOFTMAX, "missing.py", "missing.py: No such file"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_without_a_traceback(check, text, options, words):
    ran = check(f"a.py {options}", a=text)
    assert ran.exit_code == 2
    assert words in ran.stderr
    assert "Traceback" not in ran.stderr


def test_a_crash_or_a_hang_costs_only_its_own_row(check):
    hang = "candidate = reference = inputs = None\nimport time\ntime.sleep(600)"
    assert "no answer in 0.5 s" in check("a.py --timeout 0.5", a=hang).stderr
    files = {
        "k__crash": "candidate = None\nimport os\nos.kill(os.getpid(), 9)",
        "k__garbled": "```python",
        "k__helper": "x = 1",
        "k__wrong": SOFTMAX.replace("= -1", "= 0"),
    }
    ran = check("k --workers 1 --report k.csv --report k.html", **files)
    assert ran.exit_code == 1
    assert [row.split(",")[:2] for row in Path("k.csv").read_text().splitlines()[1:]] == [
        ["crash.py", "failed"],
        ["garbled.py", "failed"],
        ["wrong.py", "mismatch"],
    ]
    assert "died" in ran.stdout
    assert "defines no check: helper.py" in ran.stdout


def test_solutions_find_their_problems_by_number_name_or_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    problems = ["level1__1_mm", "level1__19_relu", "level2__1_conv", "own__gelu", "own__gelu_tanh"]
    solutions = ["level_1_problem_1_sample_0_kernel", "level_2_problem_1_sample_3_kernel"]
    solutions += ["19_relu", "gelu_tanh_new", "stray"]
    write({f"p__{name}": PROBLEM for name in problems} | {f"s__{n}": SOLUTION for n in solutions})
    found = contents(Path("p"), Path("s"))
    paired = [entry.file.stem for entry in found.entries if not entry.error]
    assert paired == ["19_relu", "gelu_tanh", "1_mm", "1_conv"]
    assert [entry.name for entry in found.entries if entry.error] == ["stray.py"]
    assert found.unsolved == ["own/gelu.py"]
    write({"t__a__model": PROBLEM, "t__a__fast": SOLUTION, "t__b__model": PROBLEM})
    assert [entry.file for entry in contents(Path("t"), None).entries] == [Path("t/a/model.py")]


@pytest.mark.parametrize(
    "request_", [Check(file="a.py"), Sweep(base={"kind": "check"}, axes={"file": ["a.py"]})]
)
@pytest.mark.parametrize("entry_point", [running.run, lambda request: forms.link_to(request, "")])
def test_the_app_refuses_to_run_a_file_for_an_upload_or_a_link(request_, entry_point):
    with pytest.raises(lab.LabError, match="runs a Python file"):
        entry_point(Request.from_dict(request_.to_dict()))


def test_pytest_writes_a_report_for_each_failed_assertion(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import torch, lab\n"
        "x = torch.ones(9)\n"
        "def test_helper(): lab.testing.assert_within_rounding(torch.neg, torch.abs, x)\n"
        "def test_bare(): assert lab.check(torch.neg, torch.abs, x)\n"
        "def test_right(): assert lab.check(torch.abs, torch.abs, x)\n"
        "def test_other(): assert 0\n"
    )
    options = ["-p", "lab.pytest_plugin", "--disable-plugin-autoload", "--numerics-report", "out"]
    command = [sys.executable, "-m", "pytest", *options]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    reports = sorted((tmp_path / "out").iterdir())
    assert [path.name.split("-")[1] for path in reports] == ["test_bare", "test_helper"]
    assert all(str(path) in ran.stdout and "Mismatch" in path.read_text() for path in reports)


def test_ignore_on_the_command_line_adds_to_the_file_s_own(tmp_path):
    (file := tmp_path / "a.py").write_text(
        "import torch\ninputs = torch.arange(9.0)\ncheck_options = {'ignore': ['*[b]']}\n"
        "reference = lambda x: {'a': -x, 'b': x + 1, 'c': x + 2}\n"
        "candidate = lambda x: {'a': -x, 'b': x * 3, 'c': x * 4}\n"
    )
    lines = ([], ["--ignore", "output[c]"])
    assert [CliRunner().invoke(app, ["check", str(file), *x]).exit_code for x in lines] == [1, 0]
