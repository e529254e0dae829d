"""`lab.probe` and reproducers with tensors on a device. `test_scenarios.py` runs these."""

import copy
import runpy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab

FEW = {"skip": ["magnitudes", "offsets", "signs", "zeros", "ties"], "mixtures": 0}


def padded_softmax(x):
    return F.pad(x, (0, -x.shape[1] % 8)).softmax(-1)[:, : x.shape[1]]


def test_a_probe_finds_the_input_that_it_finds_on_the_cpu(strict_device):
    x, sides = torch.randn(4, 16), (padded_softmax, lambda x: x.softmax(-1))
    options = {"sizes": {"x": {0: 4, 1: (1, 16)}}, **FEW}
    on_cpu, result = (lab.probe(*sides, x.to(each), **options) for each in ("cpu", strict_device))
    assert (result.verdict, result.inputs[0].device) == ("mismatch", strict_device)
    assert torch.equal(result.inputs[0].cpu(), on_cpu.inputs[0])
    assert str(strict_device) in result.environment["device"]


def test_a_probe_gives_the_device_no_index_that_the_reference_refuses(strict_device):
    def lookup(table, rows):
        return table.index_select(0, rows)

    inputs = torch.randn(6, 4).to(strict_device), torch.tensor([5, 0, 3]).to(strict_device)
    sizes = {"table": {0: (1, 8), 1: 4}, "rows": {0: 3}}
    result = lab.probe(lookup, lookup, inputs, sizes=sizes, **FEW)
    assert result.verdict == "rounding"


@pytest.fixture
def statuses(switches, tmp_path, monkeypatch):
    """Of each draft of a reproducer, without the stand-in and with it. No other process has it."""
    switches.has_float64, ended = False, []

    def run_here(draft):
        for name, content in draft.items():
            (tmp_path / name).write_bytes(content)
        for switches.is_dead in (True, False):
            with pytest.raises(SystemExit) as raised:
                runpy.run_path(str(tmp_path / "reproduce.py"), run_name="__main__")
            ended.append(raised.value.code)

    monkeypatch.setattr("lab.reproducers.failure_of", run_here)
    return ended


def test_a_fault_that_the_cpu_shows_too_has_a_reproducer_for_any_machine(statuses, tmp_path):
    reference = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8)).to("standin")
    candidate, x = copy.deepcopy(reference), torch.randn(2, 4).to("standin")
    candidate[1].eps = 0.01
    lab.check(candidate, reference, x, gradients=False).write_reproducer(tmp_path / "written")
    assert statuses == [1, 1]


def test_a_fault_of_the_device_has_a_reproducer_that_asks_for_it(statuses, switches, tmp_path):
    switches.tf32_convolutions = True
    inputs = torch.randn(1, 4, 2, 2).to("standin"), torch.randn(4, 4, 1, 1).to("standin")
    script = lab.check(F.conv2d, F.conv2d, inputs, "fp32").write_reproducer(tmp_path / "written")
    assert statuses == [2, 1]
    assert all(tensor.is_cpu for tensor in torch.load(script.with_suffix(".pt")).values())


def test_a_fault_that_kills_the_device_ends_a_probe_with_its_input(strict_device, tmp_path):
    """It comes last, since a real device stays dead."""

    def in_whole_tiles(x):
        columns = torch.arange(-(-len(x) // 8) * 8, device=x.device)
        return 2 * x.index_select(0, columns)[: len(x)]

    result = lab.probe(in_whole_tiles, lambda x: 2 * x, torch.randn(16).to(strict_device))
    (x,) = result.inputs
    assert (result.verdict, result.causes[0].name) == ("mismatch", "device_fault")
    assert x.is_cpu
    assert len(x) % 8
    assert f"x [{len(x)}]" in result.summary()
    with pytest.raises(lab.LabError, match="dead"):
        result.write_reproducer(tmp_path / "reproducer")
