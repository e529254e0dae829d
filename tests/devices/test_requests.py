"""What is asked of a cluster, and what is said of the devices, for work that runs elsewhere."""

from lab.jobs.sweep_cells import Summary
from lab.jobs.sweep_pools import wants_gpu
from lab.jobs.sweep_result import sweep_result
from lab.requests import Check, SmoothL1, Sweep


def test_only_a_cell_whose_candidate_needs_a_gpu_asks_for_one(tmp_path):
    (plain := tmp_path / "plain.py").write_text("inputs = torch.ones(3)")
    (moving := tmp_path / "moving.py").write_text("inputs = torch.ones(3).cuda()")
    assert wants_gpu(SmoothL1(candidates=("bf16", "cuda-bf16")))
    assert wants_gpu(Check(file=str(moving)))
    assert wants_gpu(Check(file=str(plain), device="cuda:0"))
    assert wants_gpu(Check(file=str(plain), solution=str(plain)))
    assert not wants_gpu(SmoothL1(candidates=("bf16", "torch-bf16")))
    assert not wants_gpu(Check(file=str(plain)))
    assert not wants_gpu(Check(file=str(moving), device="cpu"))


def test_a_sweep_names_the_devices_of_its_cells():
    sweep = Sweep(base={"kind": "smooth_l1"}, axes={"beta": [0.5, 1]})
    cells = [Summary("rounding", devices=["H100 (cuda:0)"]), None]
    assert sweep_result(sweep, cells).environment["device"] == "H100 (cuda:0)"
