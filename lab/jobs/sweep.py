"""Running a sweep's cells side by side, keeping each as it finishes."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import islice

from lab import experiments
from lab.errors import LabError
from lab.files import limits
from lab.files.paths import AnyPath
from lab.jobs.sweep_cells import FAILED, Store, Summary, key_of
from lab.jobs.sweep_pools import Pool, local_pool, ray_pool
from lab.jobs.sweep_result import sweep_result
from lab.jobs.worker import WorkerError
from lab.progress import SILENT, Cancelled, Progress
from lab.requests import Sweep
from lab.results import Result, saved

_TICK = 0.2  # seconds between chances to cancel


def run_sweep(
    sweep: Sweep,
    progress: Progress = SILENT,
    *,
    folder: AnyPath | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> Result:
    """Run every cell that `folder` does not hold yet. One that fails does not stop the rest."""
    limits.CELLS.check(sweep.size, "The sweep")
    if workers is not None and not 1 <= workers <= 1024:
        raise LabError(f"workers: {workers} cannot be. Give a number from 1 to 1024.")
    store = Store(folder)
    store.prepare()
    with ray_pool(ray, workers) if ray else local_pool(workers) as pool:
        summaries = _Driver(sweep, store, pool).run(progress)
    if all(summary and summary.status == FAILED for summary in summaries) and summaries[0]:
        raise LabError(f"No cell of the sweep could run. The first says: {summaries[0].answer}")
    return sweep_result(sweep, summaries)


def open_cell(
    sweep: Sweep, number: int, progress: Progress = SILENT, *, folder: AnyPath | None = None
) -> Result:
    """One cell's full result: from the disk if it is there, else run now."""
    request = sweep.cell(number)
    store, key = Store(folder), key_of(request)
    if store.recall(key) and store.path(key).is_file():
        return saved.load(store.path(key))
    return experiments.run(request, progress)


class _Driver:
    """Holds one summary for each cell, and only a few cells in flight."""

    def __init__(self, sweep: Sweep, store: Store, pool: Pool) -> None:
        self.sweep, self.store, self.pool = sweep, store, pool
        self.summaries: list[Summary | None] = [None] * sweep.size
        self.stopping = threading.Event()
        self.next_picture = time.monotonic() + 1

    def run(self, progress: Progress) -> list[Summary | None]:
        numbers: Iterator[int] = iter(range(self.sweep.size))
        flying: set[Future[None]] = set()
        done = 0
        with ThreadPoolExecutor(self.pool.width, "lab-sweep") as threads:
            try:
                while done < self.sweep.size:
                    room = 2 * self.pool.width - len(flying)
                    flying |= {threads.submit(self._settle, n) for n in islice(numbers, room)}
                    landed, flying = wait(flying, _TICK, FIRST_COMPLETED)
                    for future in landed:
                        future.result()  # a full disk stops the sweep
                    done += len(landed)
                    self._report(progress, done)
            finally:
                self.stopping.set()
        return self.summaries

    def _report(self, progress: Progress, done: int) -> None:
        partial, now = None, time.monotonic()
        if progress.listener and done and now > self.next_picture:
            partial = sweep_result(self.sweep, self.summaries)
            self.next_picture = now + max(0.5, 50 * (time.monotonic() - now))
        progress(done / self.sweep.size, f"{done:,} of {self.sweep.size:,} cells", partial)

    def _settle(self, number: int) -> None:
        self._go_on()
        try:
            request = self.sweep.cell(number)
            key = key_of(request)
            if known := self.store.recall(key):
                self.summaries[number] = known
                return
            try:
                finished = self.pool.run(request, Progress(self._go_on))
            except WorkerError:  # the death may have been no fault of this cell's
                finished = self.pool.run(request, Progress(self._go_on))
        except LabError as error:
            self.summaries[number] = Summary(FAILED, answer=str(error))
        else:
            self.summaries[number] = self.store.keep(key, finished)

    def _go_on(self, *_: object) -> None:
        if self.stopping.is_set():
            raise Cancelled
