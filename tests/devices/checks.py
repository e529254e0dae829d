"""`lab.check` and `lab.record` with tensors on a device. `test_scenarios.py` runs these."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab
from benchmarks.generated import entry_points
from benchmarks.generated.cases import draw


def network(*middle):
    return nn.Sequential(nn.Linear(16, 32), *middle, nn.Linear(32, 8))


def test_a_function_gets_its_verdict_and_the_device_is_named(device):
    x = torch.randn(8, 64).to(device, torch.bfloat16).requires_grad_()
    right = lab.check(lambda x: x * x.sigmoid(), F.silu, x)
    assert right.verdict == "rounding"
    assert str(device) in right.environment["device"]
    assert lab.check(F.gelu, F.silu, x).verdict == "mismatch"


def test_a_modules_fault_is_placed_against_a_reference_on_the_cpu(device):
    reference, x = network(nn.SiLU()), torch.randn(8, 16).to(device)
    candidate = copy.deepcopy(reference).to(device)
    candidate[1] = nn.GELU()
    assert lab.check(candidate, reference, x).culprit == "1"


class Rooted(nn.Module):
    """It reaches its device in each way that `module.cpu()` does not change."""

    def __init__(self, device):
        super().__init__()
        self.device, self.cache = device, {}
        self.table = torch.randn(16).to(device)
        self.linear = nn.Linear(16, 16).to(device)

    def forward(self, x):
        if "ramp" not in self.cache:
            self.cache["ramp"] = torch.arange(16, device=self.device) / 16
        ones = torch.ones(16, device=str(self.device)) + torch.ones(16).to(self.device.type)
        return self.linear(x * self.table) + self.cache["ramp"] * ones


def test_a_reference_may_hold_and_name_its_device(device):
    reference, x = Rooted(device), torch.randn(8, 16).to(device)
    reference(x)  # warms the cache
    candidate = copy.deepcopy(reference)
    assert lab.check(candidate, reference, x).verdict == "rounding"
    candidate.table = 1.01 * candidate.table
    assert lab.check(candidate, reference, x, gradients=False).verdict == "mismatch"
    assert reference.cache["ramp"].device == device


def test_a_function_may_close_over_tensors_of_the_device(device):
    weight, x = torch.randn(16, 16).to(device), torch.randn(8, 16).to(device).requires_grad_()

    def reference(x):
        return x @ weight + torch.eye(8, 16, device=device)

    def candidate(x):
        return torch.addmm(torch.eye(8, 16).to(device), x, weight)

    assert lab.check(candidate, reference, x).verdict == "rounding"
    assert lab.check(lambda x: x @ weight, reference, x).verdict == "mismatch"


def test_tf32_convolutions_are_judged_as_such_and_excuse_no_fault(device, tf32_convolutions):
    reference = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Tanh(), nn.Conv2d(16, 8, 1)).to(device)
    candidate, x = copy.deepcopy(reference), torch.randn(1, 16, 6, 6).to(device)
    result = lab.check(candidate, reference, x)
    assert (result.verdict, result.candidates[0].arithmetic) == ("rounding", "tf32")
    candidate[1] = type("Steep", (nn.Tanh,), {"forward": lambda _, x: (1.0001 * x).tanh()})()
    assert lab.check(candidate, reference, x, gradients=False).culprit == "1"


def test_dropout_is_taken_from_the_candidate_and_no_generator_moves(device):
    reference, x = network(nn.Dropout(0.3)).to(device), torch.randn(32, 16).to(device)
    candidate, generator = copy.deepcopy(reference), torch.get_device_module(device)
    before = generator.get_rng_state(), torch.get_rng_state()
    assert lab.check(candidate, reference, x).verdict == "rounding"
    candidate[1].p = 0.2
    assert lab.check(candidate, reference, x, gradients=False).verdict == "mismatch"
    assert all(map(torch.equal, before, (generator.get_rng_state(), torch.get_rng_state())))


def test_dropout_inside_a_kernel_is_refused_and_not_called_a_fault(strict_device):
    @torch.library.custom_op("devices::fused", mutates_args=())
    def fused(x: torch.Tensor, dropout_p: float) -> torch.Tensor:
        return F.dropout(x, dropout_p)

    with pytest.raises(lab.LabError, match="dropout"):
        lab.check(lambda x: fused(x, 0.5), F.dropout, torch.randn(8).to(strict_device))


def test_a_scale_that_only_the_float64_run_shows_is_found(device):
    def attention(scale):
        return lambda q, k, v: (scale * q @ k.mT).softmax(-1) @ v

    inputs = tuple(torch.randn(3, 2, 16, 64).to(device, torch.bfloat16))
    result = lab.check(attention(63**-0.5), attention(64**-0.5), inputs)
    assert (result.verdict, result.candidates[0]["output"].verdict) == ("mismatch", "rounding")


@pytest.mark.parametrize(
    ("dtype", "switch"),
    [
        (torch.bfloat16, "allow_bf16_reduced_precision_reduction"),
        (torch.float16, "allow_fp16_reduced_precision_reduction"),
        (torch.float16, "allow_fp16_accumulation"),
    ],
)
def test_reduced_sums_are_allowed_for_and_excuse_no_fault(switches, request, dtype, switch):
    switches.splits_sums = True
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, switch, getattr(matmul, switch)))
    setattr(matmul, switch, True)
    a, b = torch.randn(2, 8, 2048, generator=torch.Generator().manual_seed(0)).to(dtype)
    inputs = a.to("standin"), b.T.to("standin")
    summed = torch.mm(*inputs).cpu()  # which is beyond the budget where no switch allows for it
    assert lab.check(lambda a, b: summed.clone(), torch.mm, (a, b.T)).verdict == "mismatch"
    result = lab.check(torch.mm, torch.mm, inputs)
    assert result.verdict == "rounding"
    assert switch in result.summary()
    assert lab.check(lambda a, b: a[:, 2:] @ b[2:], torch.mm, inputs).verdict == "mismatch"
    assert getattr(matmul, switch)


def test_a_fault_that_comes_and_goes_is_not_put_down_to_reduced_sums(strict_device):
    settings, x = [], torch.randn(8, 8).to(strict_device, torch.bfloat16)

    def wrong_at_first(x):
        settings.append(torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction)
        return 1.5 * x @ x if all(settings) else x @ x

    assert lab.check(wrong_at_first, lambda x: x @ x, x, gradients=False).verdict == "mismatch"


def test_a_recording_is_on_the_cpu_and_places_its_fault(device, tmp_path):
    reference, x = network(nn.SiLU()).to(device), torch.randn(8, 16).to(device)
    candidate, path = copy.deepcopy(reference), tmp_path / "dumps.safetensors"
    candidate[1] = nn.GELU()
    assert all(tensor.is_cpu for tensor in lab.record(candidate, x, path).values())
    assert lab.check(path, reference, x).culprit == "1"
    assert lab.check({"output": reference(x)}, reference, x).verdict == "rounding"


@pytest.mark.parametrize("seed", range(1, 5))
def test_a_generated_case_gets_the_cpus_answer(strict_device, seed):
    entry_point = (entry_points.module, entry_points.function, entry_points.dumps)[seed % 3]
    on_cpu, on_device = (entry_point(draw(seed, each)) for each in ("cpu", strict_device))
    assert (on_device.verdict, on_device.place) == (on_cpu.verdict, on_cpu.place)
