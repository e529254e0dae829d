"""What a passing check costs, in float64 passes over a block of ResNet-18's first stage."""

import copy
import time

import psutil
import torch

import lab
from benchmarks.measure import best_time, show
from lab.engine.budget.reference import Reference
from lab.ops.resnet import Block


def resident_megabytes():
    return psutil.Process().memory_info().rss / 2**20


def main():
    torch.manual_seed(0)
    block, x = Block(64, 64, 1), torch.randn(4, 64, 56, 56)
    wide, wide_x = copy.deepcopy(block).double(), x.double().requires_grad_()
    one_pass = best_time(lambda: wide(wide_x).backward(wide_x.detach()), 3, time.process_time)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        candidate, inputs = copy.deepcopy(block).to(dtype), (x.to(dtype).requires_grad_(),)

        def check(candidate=candidate, inputs=inputs):
            assert lab.check(candidate, block, inputs).verdict == "rounding"

        def alone(candidate=candidate, x=inputs[0]):
            candidate(x).backward(x.detach())

        whole, own = (best_time(work, 1, time.process_time) for work in (check, alone))
        show(f"A passing check in {dtype}, against one float64 pass", whole / one_pass, at_most=25)
        show("  of which the candidate's own run", own / one_pass)

    reference = Reference(lambda dtype: {"y": copy.deepcopy(block).to(dtype)(x.to(dtype))}, "fp32")
    sizes = []
    for pairs in (4, 64):
        reference.budgets(pairs)
        sizes.append(resident_megabytes())
    show("Memory after 128 samples, against 8", sizes[1] / sizes[0], at_most=1.1)


if __name__ == "__main__":
    main()
