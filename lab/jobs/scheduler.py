"""The app's queue, and its warm workers. One is kept free of long runs, for the short ones."""

from __future__ import annotations

import json
import pickle
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import chdir, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lab.errors import LabError, LimitError, first_line
from lab.files import limits
from lab.files.local import confine
from lab.jobs import entry
from lab.jobs.uploads import Uploads
from lab.jobs.worker import Worker
from lab.progress import Cancelled, Progress
from lab.requests import Request
from lab.results import Result

WORKERS = limits.Limit("LAB_MAX_WORKERS", 4, "workers")
RUN_SECONDS = limits.Limit("LAB_MAX_RUN_SECONDS", 3600, "seconds")

_LONG = 2.0  # seconds, after which nobody should have to wait for a run
_IDLE = 300.0  # seconds, after which an extra worker ends
_STANDING = 2  # workers that are kept warm: loading torch takes longer than a short run
_CACHE_ENTRIES = 32
_CACHE_BYTES = 200_000_000

Runner = Callable[[Request, Progress], Result]
Key = tuple[str, str, int, Runner | None]


@dataclass(eq=False)
class Job:
    """A request on its way. Once finished it has a `result` or an `error`, or else was stopped."""

    request: Request
    # The files that the request names. Held here, they last as long as anyone needs them.
    uploads: Uploads | None = None
    stamp: int = 0  # changes with the files that it names on the server
    runner: Runner | None = None  # in place of the scheduler's
    owner: object = field(default_factory=object)
    started: float | None = None
    done: float = 0.0
    text: str = "Waiting for a worker"
    partial: Result | None = None
    result: Result | None = None
    error: str | None = None
    finished: threading.Event = field(default_factory=threading.Event)

    @property
    def key(self) -> Key:
        """Equal for jobs with equal results."""
        files = self.uploads.id if self.uploads else ""
        return json.dumps(self.request.to_dict()), files, self.stamp, self.runner

    @property
    def seconds(self) -> float:
        """The time since it started."""
        return 0.0 if self.started is None else time.monotonic() - self.started

    @property
    def is_long(self) -> bool:
        """Whether it has been going for a while, and still goes on."""
        return self.seconds > _LONG and not self.finished.is_set()


class Scheduler:
    """First come, first served, but no owner gets every worker. The latest results are kept.

    A new worker runs `warm_up` before it takes a job.
    """

    def __init__(self, runner: Runner = entry.run, warm_up: Request | None = None) -> None:
        self.workers: list[Worker] = []
        self._runner, self._warm_up = runner, warm_up
        self._most_workers, self._most_seconds = max(WORKERS.value, 1), RUN_SECONDS.value
        self._most_bytes = _worker_bytes().value
        self._waiting: list[Job] = []
        self._running: dict[Worker, Job] = {}
        self._idle: list[Worker] = []  # the last has the warmest caches, and takes the next job
        self._cache: OrderedDict[Key, tuple[Result, int]] = OrderedDict()
        self._changed = threading.Condition()
        self._add_worker()

    def submit(self, job: Job) -> None:
        """Queue a job, or finish it at once if its result is known."""
        with self._changed:
            if not self._recall(job):
                self._waiting.append(job)
                self._changed.notify_all()

    def cancel(self, job: Job, error: str | None = None) -> None:
        """Finish a job now, with what it has kept. Its worker may take longer to be free."""
        with self._changed:
            if job in self._waiting:
                self._waiting.remove(job)
            self._finish(job, error=error)

    def status(self, job: Job) -> str:
        """What a job is doing, or what it waits for."""
        with self._changed:
            if job.started is None and not self._has_room(job):
                return "Waiting for one of your other runs to end"
            if job.started is None and sum(j.is_long for j in self._running.values()) == (
                self._most_workers
            ):
                return "Waiting, as every worker is busy with a long run"
            return job.text

    def _add_worker(self) -> None:
        self.workers.append(worker := Worker())
        threading.Thread(target=self._serve, args=(worker,), name="lab-worker", daemon=True).start()

    def _keep_spare(self) -> None:
        with self._changed:
            long = sum(job.is_long for job in self._running.values())
            if len(self.workers) < min(max(long + 1, _STANDING), self._most_workers):
                self._add_worker()

    def _serve(self, worker: Worker) -> None:
        with worker:
            while True:
                if self._warm_up is not None and worker.pid is None:
                    self._run(worker, Job(self._warm_up))
                if not self._serve_next(worker):
                    return

    def _serve_next(self, worker: Worker) -> bool:
        """False once the worker is no longer needed."""
        with self._changed:
            self._idle.append(worker)
            while not (job := self._changed.wait_for(partial(self._job_for, worker), _IDLE)):
                if len(self._idle) > _STANDING:
                    self.workers.remove(worker)
                    break
            self._idle.remove(worker)
            self._changed.notify_all()
            if job is None:
                return False
            self._waiting.remove(job)
            if self._recall(job):
                return True
            self._running[worker], job.started = job, time.monotonic()
        self._run(worker, job)
        with self._changed:
            del self._running[worker]
        self._keep_spare()
        return True

    def _job_for(self, worker: Worker) -> Job | None:
        if worker is not self._idle[-1]:
            return None
        return next(filter(self._has_room, self._waiting), None)

    def _has_room(self, job: Job) -> bool:
        going = [j for j in self._running.values() if not j.finished.is_set()]
        return sum(j.owner is job.owner for j in going) < max(self._most_workers - 1, 1)

    def _run(self, worker: Worker, job: Job) -> None:
        runner, progress = job.runner or self._runner, Progress(partial(self._hear, worker, job))
        try:
            with job.uploads.laid_out() if job.uploads else nullcontext() as folder:
                result = worker.call(_run_in, folder, runner, job.request, progress=progress)
            self._remember(job.key, result)
            self._finish(job, result)
        except Cancelled:
            pass
        except Exception as error:  # this thread serves everyone, so it must outlive any fault
            self._finish(
                job, error=str(error) if isinstance(error, LabError) else first_line(error)
            )

    def _hear(self, worker: Worker, job: Job, done: float, text: str, kept: Result | None) -> None:
        """Called many times a second, whether or not the work reports."""
        if worker.memory() > self._most_bytes:
            raise LimitError(
                f"The run was ended, as it took more than {self._most_bytes / 1e9:.2g} GB of "
                "memory. Nothing else is affected. Try smaller sizes, or start the server with a "
                f"larger {_worker_bytes().variable}."
            )
        if job.seconds > self._most_seconds:
            self.cancel(
                job,
                f"The run was stopped at the limit of {self._most_seconds:,} seconds. Make it "
                f"shorter, or start the server with a larger {RUN_SECONDS.variable}.",
            )
        if job.finished.is_set():
            raise Cancelled
        job.done, job.text, job.partial = done, text, job.partial if kept is None else kept
        if job.is_long:
            self._keep_spare()

    def _finish(self, job: Job, result: Result | None = None, error: str | None = None) -> None:
        with self._changed:
            if not job.finished.is_set():
                job.result, job.error = result, error
                job.finished.set()
                self._changed.notify_all()

    def _recall(self, job: Job) -> bool:
        if is_known := job.key in self._cache:
            self._cache.move_to_end(job.key)
            self._finish(job, self._cache[job.key][0])
        return is_known

    def _remember(self, key: Key, result: Result) -> None:
        size = len(pickle.dumps(result))
        with self._changed:
            self._cache[key] = result, size
            while (
                len(self._cache) > _CACHE_ENTRIES
                or sum(size for _, size in self._cache.values()) > _CACHE_BYTES
            ):
                self._cache.popitem(last=False)


def _worker_bytes() -> limits.Limit:
    return limits.Limit("LAB_MAX_WORKER_BYTES", max(limits.memory() // 2, 2_000_000_000), "bytes")


def _run_in(folder: str | None, runner: Runner, request: Request, progress: Progress) -> Result:
    """Uploads are named as the user named them, so no path of the server reaches a report."""
    confine()
    with chdir(folder or Path.cwd()):
        return runner(request, progress)
