"""`train`, `plan` and check files with modules on a device. `test_scenarios.py` runs these."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab
from benchmarks.ports import tiny

CHECK_FILE = """
import copy, torch
reference = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU())
candidate = copy.deepcopy(reference)
candidate[1] = torch.nn.GELU()
inputs, check_options = torch.randn(4, 8), {"gradients": False}
"""


class Classifier(nn.Module):
    """It keeps a tensor outside its buffers, and names its device."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.device, self.scale = device, torch.rand(8).to(device)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 3)).to(device)

    def forward(self, x):
        return self.layers(x * self.scale + torch.ones(8, device=self.device))


class Shifted(nn.Linear):
    """It has a kernel of its own for a device, which is wrong."""

    def forward(self, x):
        return super().forward(x if x.is_cpu else x.roll(1, -1))


def trained(device, candidates):
    module = Classifier(device)
    x, y, weights = (
        t.to(device) for t in (torch.randn(16, 8), torch.arange(16) % 3, torch.rand(3))
    )
    loss = lambda output, y: F.cross_entropy(output, y, weights)  # noqa: E731
    return lab.train(module, loss, (x, y), candidates(module), steps=1, held_out=(x, y))


def test_training_gives_the_cpus_result(strict_device):
    on_cpu, result = (trained(each, lambda _: ["bf16"]) for each in ("cpu", strict_device))
    assert result.verdict == "rounding"
    assert result.candidates[0].figures == pytest.approx(on_cpu.candidates[0].figures, nan_ok=True)


def test_training_takes_targets_of_floats_from_the_device(strict_device):
    module, x = nn.Linear(8, 8).to(strict_device), torch.randn(4, 8).to(strict_device)
    assert lab.train(module, nn.MSELoss(), (x, x), ["bf16"], steps=1).verdict == "rounding"


def test_a_cache_on_the_device_is_consistent(strict_device):
    model, inputs = tiny.llama(layers=1)
    ids = inputs["input_ids"][:1].to(strict_device)
    result = lab.check_consistency(model.to(strict_device), ids, ways=["cache"])
    assert [outcome.verdict for outcome in result.candidates] == ["rounding"]


CALLS = {
    "check": lambda module, x: lab.check(module, nn.Linear(8, 8), x),
    "check against it": lambda module, x: lab.check(nn.Linear(8, 8), module, torch.ones(4, 8)),
    "check of dumps": lambda module, x: lab.check({"output": torch.ones(4, 8)}, module, x),
    "check_consistency": lambda module, x: lab.check_consistency(module, torch.arange(8)[None]),
    "check_weights": lambda module, x: lab.check_weights(module, nn.Linear(8, 8)),
    "diff": lambda module, x: lab.diff(x, torch.ones(4, 8)),
    "plan": lambda module, x: lab.plan(module, [x, x, x]),
    "probe": lambda module, x: lab.probe(module, nn.Linear(8, 8), x),
    "record": lab.record,
    "train": lambda module, x: lab.train(module, nn.MSELoss(), (x, x)),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_device_that_is_already_dead_is_refused_with_its_fault(switches, call):
    module, x = nn.Linear(8, 8).to("standin"), torch.randn(4, 8).to("standin")
    switches.is_dead = True
    with pytest.raises(lab.LabError, match="illegal memory access"):
        CALLS[call](module, x)


def test_a_candidates_own_module_trains_on_its_device(strict_device):
    def candidates(module):
        wrong = copy.deepcopy(module)
        wrong.layers[2].__class__ = Shifted
        return [copy.deepcopy(module), wrong]

    result = trained(strict_device, candidates)
    assert [outcome.verdict for outcome in result.candidates] == ["rounding", "mismatch"]
    assert str(strict_device) in result.environment["device"]


def test_a_plan_is_the_cpus(strict_device):
    def planned(device):
        return lab.plan(Classifier(device), list(torch.randn(3, 8, 8).to(device)), "int8", snr=20)

    on_cpu, plan = planned("cpu"), planned(strict_device)
    assert (plan.verdict, plan.precision) == ("rounding", on_cpu.precision)


def test_a_check_file_is_moved_to_the_device(strict_device, tmp_path):
    (file := tmp_path / "pair.py").write_text(CHECK_FILE)
    result = lab.run({"kind": "check", "file": str(file), "device": str(strict_device)})
    assert result.culprit == "1"
    assert str(strict_device) in result.environment["device"]
