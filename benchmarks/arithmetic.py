"""Rounding, matrix units and an emulated ResNet-18 on one thread, beside the peers.

    python -m benchmarks.arithmetic [rounding] [matmul] [resnet] [peers] [threads]

pychop and mmasim are measured if they are installed: `pip install pychop mmasim`.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import torch

import lab
from benchmarks.measure import best_time, show
from lab.formats import FORMATS
from lab.ops.resnet import ResNet18

VALUES = np.random.default_rng(0).standard_normal(1 << 22, np.float32)
A, B = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))


def ratio(work: Callable[[], object], baseline: Callable[[], object], rounds: int = 15) -> float:
    """Best CPU time over best CPU time. The two take turns, so that both meet the same machine."""
    timings = [
        [best_time(each, 1, time.process_time) for each in (work, baseline)] for _ in range(rounds)
    ]
    slow, fast = np.min(timings, axis=0)
    return slow / fast


def rounding() -> None:
    for mode, target in (("nearest_even", 1.5), ("stochastic", 2.5)):
        for name in (*list(FORMATS)[2:], "e5m4"):
            times = ratio(partial(lab.round_to, VALUES, name, mode), VALUES.copy)
            show(f"round 4M values to {name}, {mode}, against a copy", times, at_most=target)
    tensor = torch.from_numpy(VALUES)
    times = ratio(partial(lab.round_to, tensor, "bf16"), tensor.clone)
    show("round a 4M torch tensor to bf16, against a clone", times, at_most=1.5)
    for name in ("mxfp8", "nvfp4"):
        times = ratio(partial(lab.round_to, VALUES, name), VALUES.copy)
        show(f"round 4M values to the block format {name}, against a copy", times)


def matmul() -> None:
    targets = {
        **{f"{gpu}-{x}": 10 for gpu in ("a100", "h100") for x in ("fp16", "bf16", "tf32")},
        "h100-e4m3": 10,
        **{f"fp16-{order}": 12 for order in ("sequential", "split", "pairwise")},
        **{f"{gpu}-fp16-acc16": 12 for gpu in ("v100", "a100", "h100")},
        **dict.fromkeys(("v100-fp16", "b200-e4m3-warp", "b200-nvfp4")),
        **dict.fromkeys(("bf16-sequential", "bf16-pairwise", "int8-pair16")),
    }
    for name, target in targets.items():
        times = ratio(partial(lab.matmul, A, B, None, name), lambda: A @ B, 15 if target else 3)
        show(f"{name} matmul, 512 cubed, against float32", times, at_most=target)


def resnet() -> None:
    model = ResNet18().eval().requires_grad_(False)

    def emulated(name: str, x: torch.Tensor) -> None:
        with lab.emulate(name):
            model(x)

    for batch in (1, 8):
        x = torch.randn(batch, 3, 224, 224)
        for name, target in (("bf16", 2), ("h100-bf16", 15)):
            times = ratio(partial(emulated, name, x), partial(model, x), 5 if batch == 1 else 2)
            show(f"ResNet-18 forward in {name}, batch {batch}, against fp32", times, at_most=target)


def peers() -> None:
    tensor, e4m3 = torch.from_numpy(VALUES), gfloat.formats.format_info_ocp_e4m3
    casts = {
        "torch, bf16": lambda: tensor.bfloat16().float(),
        "torch, e4m3": lambda: tensor.to(torch.float8_e4m3fn).float(),
        "ml_dtypes, bf16": lambda: VALUES.astype(ml_dtypes.bfloat16).astype(np.float32),
        "ml_dtypes, e4m3": lambda: VALUES.astype(ml_dtypes.float8_e4m3fn).astype(np.float32),
        "gfloat, e4m3": lambda: gfloat.round_ndarray(e4m3, VALUES),
    }
    if _installed("pychop"):
        from pychop import Chop

        casts["pychop, fp16"] = partial(Chop(exp_bits=5, sig_bits=10, rmode=1), VALUES)
        casts["pychop, fp16, stochastic"] = partial(Chop(exp_bits=5, sig_bits=10, rmode=5), VALUES)
    for name, cast in casts.items():
        show(f"peer {name}: round 4M values, against a copy", ratio(cast, VALUES.copy, 2))
    if _installed("mmasim"):
        from mmasim.nv_ptx import MMA

        # A part of the product, since the whole would take minutes, and the rest is more of it.
        a, b, c = A[:32].bfloat16(), B.bfloat16(), torch.zeros(32, 512)
        unit = MMA("Hopper", "m16n8k16.f32.bf16.bf16.f32")
        times = ratio(partial(unit, a, b, c), lambda: A @ B, 1) * len(A) / len(a)
        show("peer mmasim: H100 matmul, from 32 of the 512 rows, against float32", times)
        equal = (unit(a, b, c) == lab.matmul(a, b, c, "h100-bf16")).float().mean().item()
        show("peer mmasim: share of its results that equal ours", equal, at_least=1)


def threads() -> None:
    a, times = A.repeat(4, 1), []
    for count in (1, 2):
        torch.set_num_threads(count)
        times.append(best_time(partial(lab.matmul, a, B)))
    torch.set_num_threads(1)
    show("h100-bf16 matmul, speed of two threads against one", times[0] / times[1])


def _installed(package: str) -> bool:
    if find_spec(package) is None:
        print(f"{package} is not installed, so it is not measured")
    return find_spec(package) is not None


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (rounding, matmul, resnet, peers, threads)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
