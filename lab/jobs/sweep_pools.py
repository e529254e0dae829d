"""Where cells run: in local processes or on a Ray cluster.

Every cell gets one thread in both, since torch's sums depend on the number of threads.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice
from queue import LifoQueue
from typing import Any, NamedTuple

from lab import telemetry
from lab.errors import LabError, first_line
from lab.files import limits
from lab.files.paths import as_path
from lab.jobs.alone import run_alone
from lab.jobs.cluster import connected
from lab.jobs.sweep_cells import Finished, run_cell
from lab.jobs.worker import Worker, WorkerError
from lab.progress import Cancelled, Progress
from lab.requests import Check, Request

_MOST_BY_DEFAULT = 8  # each worker holds its own copy of torch
_MOST_IN_FLIGHT = 512
_TICK = 0.2  # seconds between chances to cancel


class Pool(NamedTuple):
    """`run` blocks, may be called from `width` threads at once, and calls `Progress` often."""

    run: Callable[[Request, Progress], Finished]
    width: int


def open_pool(workers: int | None, ray: str | None) -> AbstractContextManager[Pool]:
    """On the cluster at the address `ray`, or else on this machine."""
    if workers is not None and not 1 <= workers <= 1024:
        raise LabError(f"workers: {workers} cannot be. Give a number from 1 to 1024.")
    return ray_pool(ray, workers) if ray else local_pool(workers)


def side_by_side(
    settle: Callable[[int, Progress], None], count: int, width: int, tell: Callable[[int], None]
) -> None:
    """Settle each number below `count`, with only a few in flight. `tell` hears how many are done.

    If either raises, as at a full disk or a stop, the others' `Progress` cancels them.
    """
    numbers, stopping, done = iter(range(count)), threading.Event(), 0
    flying: set[Future[None]] = set()

    def go_on(*_: object) -> None:
        if stopping.is_set():
            raise Cancelled

    def start(number: int) -> None:
        go_on()
        settle(number, Progress(go_on))

    with ThreadPoolExecutor(width, "lab-sweep") as threads:
        try:
            while done < count:
                flying |= {
                    threads.submit(start, n) for n in islice(numbers, 2 * width - len(flying))
                }
                landed, flying = wait(flying, _TICK, FIRST_COMPLETED)
                for future in landed:
                    future.result()
                tell(done := done + len(landed))
        finally:
            stopping.set()


@contextmanager
def local_pool(workers: int | None) -> Iterator[Pool]:
    """Processes that start when they are first needed; by default, one for each core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    width = workers or min(cores or 1, _MOST_BY_DEFAULT)
    idle: LifoQueue[Worker] = LifoQueue()

    def run(request: Request, progress: Progress) -> Finished:
        if isinstance(request, Check):
            return run_alone(run_cell, request, progress)
        worker = idle.get()
        try:
            return worker.call(run_cell, request, progress=progress)
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        for _ in range(width):
            idle.put(stack.enter_context(Worker(threads=1, patience=0.2)))
        yield Pool(run, width)


@contextmanager
def ray_pool(address: str, workers: int | None) -> Iterator[Pool]:
    """A cluster that is already running, with the lab installed on its nodes."""
    variables = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "NUMBA")}
    variables |= {limit.variable: str(limit.value) for limit in limits.ALL}
    variables |= telemetry.switch_off()
    with connected(address) as ray:
        task = ray.remote(num_cpus=1, max_retries=0, runtime_env={"env_vars": variables})(_attempt)
        has_gpus = bool(ray.cluster_resources().get("GPU"))  # or such a task would wait for ever

        def run(request: Request, progress: Progress) -> Finished:
            on_gpu = has_gpus and wants_gpu(request)
            pending = (task.options(num_gpus=1) if on_gpu else task).remote(
                request.with_files(lambda p: str(as_path(p).absolute())).to_dict()
            )
            try:
                while not ray.wait([pending], timeout=0.2)[0]:
                    progress(0.0, "Running")
                outcome: Finished | LabError = ray.get(pending)
            except Cancelled:
                ray.cancel(pending, force=True)
                raise
            except ray.exceptions.RayError as error:
                problem = first_line(getattr(error, "cause", None) or error)
                raise WorkerError(f"The Ray worker died or failed: {problem}") from None
            if isinstance(outcome, LabError):
                raise outcome
            return outcome

        # Twice the cores, so that none waits for the driver.
        cores = max(int(ray.cluster_resources().get("CPU", 0)), 1)
        yield Pool(run, min(workers or 2 * cores, _MOST_IN_FLIGHT))


def wants_gpu(request: Request) -> bool:
    """Ray hides a node's GPUs from a task that has not asked for one."""
    if isinstance(request, Check):
        if request.device or not request.file:
            return request.device not in (None, "cpu")
        code = as_path(request.file).read_bytes() if as_path(request.file).is_file() else b""
        # KernelBench's solutions run on a GPU if there is one.
        return bool(request.solution) or any(word in code for word in (b"cuda", b"ModelNew"))
    runners = [*getattr(request, "candidates", ()), getattr(request, "backend", "")]
    return any(str(runner).lower().startswith(("cuda", "tensorrt")) for runner in runners)


def _attempt(fields: dict[str, Any]) -> Finished | LabError:
    """Bad settings come back as a value, which Ray does not wrap in a traceback."""
    try:
        request = Request.from_dict(fields)
        return run_alone(run_cell, request) if isinstance(request, Check) else run_cell(request)
    except LabError as error:
        return error
