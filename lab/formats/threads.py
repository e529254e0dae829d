"""Spreads a kernel that releases the GIL over the cores."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise


def thread_count() -> int:
    """torch's setting if torch is loaded, else `OMP_NUM_THREADS`, else all usable cores."""
    if torch_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
        return int(torch_threads())
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(int(asked), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel(work: Callable[[int, int], object], count: int, least: int) -> None:
    """Call `work(start, stop)` on stretches of `range(count)` that are at least `least` long."""
    threads = min(thread_count(), count // max(least, 1))
    if threads <= 1:
        work(0, count)
        return
    # Numba's own thread pools abort when called from two threads, and change torch's setting.
    first, *others = pairwise(count * i // threads for i in range(threads + 1))
    with ThreadPoolExecutor(len(others)) as pool:
        futures = [pool.submit(work, *stretch) for stretch in others]
        work(*first)
        for future in futures:
            future.result()
