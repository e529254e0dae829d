"""Two workers against one on a long sweep, and the driver's memory over 10,000 cells."""

import tempfile
import time

import numpy as np
import psutil

import lab
from benchmarks.measure import show
from lab.progress import Progress
from lab.requests import Sweep


def seconds(sweep, workers):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        lab.sweep(sweep, folder=folder, workers=workers)
        return time.perf_counter() - start


def speed_up():
    base = {"kind": "conv_bn_fold", "steps": 0}
    sweep = Sweep(base=base, arithmetics=["fp16", "bf16"], seeds=range(100))
    seconds(sweep.replace(seeds=[0]), 1)  # compiles the kernels
    one, two = seconds(sweep, 1), seconds(sweep, 2)
    show(f"{sweep.size} cells on one worker", one, unit="s")
    show("speed of two workers over one, start-up included", one / two, at_least=1.7)


def driver_memory():
    """The cells are the cheapest there are, since only their number matters to the driver."""
    driver, resident = psutil.Process(), {}

    def watch(done, *_):
        resident[int(10 * done)] = driver.memory_info().rss / 1e6

    with tempfile.TemporaryDirectory() as folder:
        np.save(path := f"{folder}/tensor.npy", np.ones(64))
        base = {"kind": "diff", "actual": path, "expected": path}
        sweep = Sweep(base=base, axes={"atol": range(10_000)})
        lab.sweep(sweep, folder=folder, workers=2, progress=Progress(watch))
    show("driver's memory after 1,000 cells", resident[0], unit="MB")
    show("after 10,000 cells, over that", resident[10] / resident[0], at_most=1.2)


if __name__ == "__main__":
    speed_up()
    driver_memory()
