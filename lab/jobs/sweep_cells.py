"""One cell of a sweep: running it, its row of the table, and its place on the disk."""

import hashlib
import json
import math
import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import lab
from lab import experiments
from lab.errors import LabError
from lab.files import atomic_write
from lab.files.reading import AnyPath
from lab.progress import SILENT, Progress
from lab.requests import Request
from lab.results import Metrics, Result, Verdict, saved
from lab.results.environment import environment

FAILED, UNAVAILABLE = "failed", "unavailable"
_KEPT_SECONDS = 7 * 24 * 3600


class Summary(NamedTuple):
    """All that the driver holds of a cell."""

    status: str  # a verdict, FAILED or UNAVAILABLE
    error: float | None = None  # the RMS error of the worst output, over its RMS
    budget: float | None = None  # the largest share of a budget that is used
    answer: str = ""  # unless it is rounding
    key: str = ""


class Finished(NamedTuple):
    """What a worker sends back. A cluster's nodes need not share the driver's disk."""

    summary: Summary
    saved_run: bytes


def run_cell(fields: dict[str, Any], progress: Progress = SILENT) -> Finished:
    """Run one request, in whichever process calls this."""
    result = experiments.run(Request.from_dict(fields), progress)
    return Finished(_summarise(result), saved.to_bytes(result))


def _summarise(result: Result) -> Summary:
    tensors = [tensor for outcome in result.candidates for tensor in outcome.tensors]
    errors = [_relative(t.metrics) for t in tensors if t.metrics and t.role == "output"]
    budgets = [max(t.budget.worst, t.budget.rms) for t in tensors if t.budget]
    statuses = {outcome.status for outcome in result.candidates}
    return Summary(
        status=statuses.pop() if statuses in ({FAILED}, {UNAVAILABLE}) else result.verdict.value,
        error=max(errors, default=None),
        budget=max(budgets, default=None),
        answer="" if result.verdict is Verdict.ROUNDING else result.answer,
    )


def _relative(metrics: Metrics) -> float:
    if metrics.special_mismatches or (metrics.rms_error and not metrics.rms_expected):
        return math.inf
    return metrics.rms_error and metrics.rms_error / metrics.rms_expected


class Store:
    """Finished cells, each a saved run beside its summary, named by all that decides its numbers.

    So a sweep that is widened reuses its cells, and one whose inputs or code changed does not.
    With no folder they go to the user's cache, and last a week.
    """

    def __init__(self, folder: AnyPath | None = None) -> None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.is_cache = folder is None
        self.folder = Path(folder or cache_home / "numerics-lab" / "cells").expanduser()

    def prepare(self) -> None:
        """Make the folder, and clear the cache of what is old."""
        try:
            self.folder.mkdir(0o700 if self.is_cache else 0o777, parents=True, exist_ok=True)
        except OSError as error:
            raise LabError(
                f"Cannot keep cells in {self.folder}: {error.strerror}. Choose another folder."
            ) from None
        for path in self.folder.iterdir() if self.is_cache else ():
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    path.unlink()

    def path(self, key: str) -> Path:
        """Where a cell's saved run is."""
        return self.folder / (key + saved.SUFFIX)

    def recall(self, key: str) -> Summary | None:
        """The summary of a cell that was finished, and is whole."""
        with suppress(OSError, ValueError, TypeError):
            if self.path(key).is_file():
                return Summary(**json.loads(self.path(key).with_suffix(".json").read_bytes()))
        return None

    def keep(self, key: str, finished: Finished) -> Summary:
        """The summary goes last, and only for a cell that a second try could not improve."""
        summary = finished.summary._replace(key=key)
        atomic_write(self.path(key), finished.saved_run)
        if summary.status not in (FAILED, UNAVAILABLE):
            atomic_write(
                self.path(key).with_suffix(".json"), json.dumps(summary._asdict()).encode()
            )
        return summary


def key_of(request: Request) -> str:
    """A name that changes with the request, with its files, and with the code that runs it."""
    stamped = request.with_files(lambda name: _stamp(Path(name).expanduser(), "**/*"))
    facts = json.dumps([stamped.to_dict(), _code_stamp()])
    return hashlib.sha256(facts.encode()).hexdigest()[:24]


@cache
def _code_stamp() -> str:
    return json.dumps([environment(), _stamp(Path(lab.__file__).parent, "**/*.py")])


def _stamp(path: Path, pattern: str) -> str:
    stamps = []
    with suppress(OSError, ValueError):
        for file in sorted(path.glob(pattern)) if path.is_dir() else [path]:
            stamps.append(f"{file.resolve()} {file.stat().st_size} {file.stat().st_mtime_ns}")
    return hashlib.sha256(json.dumps(stamps).encode()).hexdigest()
