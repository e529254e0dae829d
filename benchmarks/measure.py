"""Timing and printing that every benchmark shares."""

import time
from collections.abc import Callable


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
    target = ""
    if at_most is not None:
        target = f"at most {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        target = f"at least {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    print(f"{what:<72} {value:>9.3g} {unit:<3} {target}".rstrip(), flush=True)
