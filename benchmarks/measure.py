"""Timing and printing that every benchmark shares."""

import gc
import threading
import time
from collections.abc import Callable

import psutil


def best_time(work: Callable[[], object], repeats: int = 5, clock=time.perf_counter) -> float:
    """The least of several timings in seconds, after one run to warm up."""
    work()
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def show(what: str, value: float, *, at_most=None, at_least=None, unit: str = "") -> None:
    """Print a figure beside its target, if it has one."""
    bounds = [
        f"{words} {bound:g}"
        for words, bound in (("at least", at_least), ("at most", at_most))
        if bound is not None
    ]
    is_met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    target = f"{' and '.join(bounds)}: {'met' if is_met else 'MISSED'}" if bounds else ""
    print(f"{what:<72} {value:>9.3g} {unit:<3} {target}".rstrip(), flush=True)


def peak_bytes(work):
    """The most memory that some work adds, not counting what is mapped from files.

    It is sampled, because the system's own high-water mark includes all that came before.
    """
    process, done = psutil.Process(), threading.Event()

    def held():
        memory = process.memory_info()
        return memory.rss - memory.shared

    def watch():
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, held())

    gc.collect()
    before = peak = held()
    threading.Thread(target=watch, daemon=True).start()
    try:
        work()
    finally:
        done.set()
    return peak - before
