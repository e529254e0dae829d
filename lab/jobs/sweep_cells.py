"""One cell of a sweep: running it, its row of the table, and its place on the disk."""

import hashlib
import json
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import lab
from lab import experiments
from lab.errors import LabError
from lab.files import atomic_write, limits
from lab.files.paths import AnyPath, as_path
from lab.progress import SILENT, Progress
from lab.requests import Request
from lab.results import Metrics, Result, Verdict, saved
from lab.results.environment import devices_in, environment

FAILED, UNAVAILABLE = "failed", "unavailable"
_KEPT_SECONDS = 7 * 24 * 3600
_SLACK = 0.1  # the share of the cache that may fill between two trimmings


class Summary(NamedTuple):
    """All that the driver holds of a cell."""

    status: str  # a verdict, FAILED or UNAVAILABLE
    error: float | None = None  # the RMS error of the worst output, over its RMS
    budget: float | None = None  # the largest share of a budget that is used
    answer: str = ""  # unless it is rounding
    key: str = ""
    devices: Sequence[str] = ()  # other than the CPU


class Finished(NamedTuple):
    """What a worker sends back. A cluster's nodes need not share the driver's disk."""

    summary: Summary
    saved_run: bytes
    brief: Result  # without tensors, exhibits and files


def run_cell(request: Request, progress: Progress = SILENT) -> Finished:
    """Run one request, in whichever process calls this."""
    result = experiments.run(request, progress)
    outcomes = tuple(outcome.model_copy(update={"tensors": ()}) for outcome in result.candidates)
    brief = result.model_copy(update={"candidates": outcomes, "exhibits": (), "files": {}})
    return Finished(_summarise(result), saved.to_bytes(result), brief)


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
        devices=devices_in(result.environment),
    )


def _relative(metrics: Metrics) -> float:
    if metrics.special_mismatches or (metrics.rms_error and not metrics.rms_expected):
        return math.inf
    return metrics.rms_error and metrics.rms_error / metrics.rms_expected


class Store:
    """Finished cells, each a saved run beside its summary, named by all that decides its numbers.

    So a sweep that is widened reuses its cells, and one whose inputs or code changed does not.
    With no folder they go to the user's cache, and last a week or until it is full.
    """

    def __init__(self, folder: AnyPath | None = None) -> None:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.is_cache = folder is None
        self.folder = as_path(folder or cache_home / "numerics-lab" / "cells")
        self._added = 0  # bytes since the cache was last trimmed

    def prepare(self) -> None:
        """Make the folder, and clear the cache of what is old."""
        try:
            self.folder.mkdir(0o700 if self.is_cache else 0o777, parents=True, exist_ok=True)
        except OSError as error:
            raise LabError(
                f"Cannot keep cells in {self.folder}: {error.strerror}. Choose another folder."
            ) from None
        self._trim()

    def path(self, key: str) -> Path:
        """Where a cell's saved run is."""
        return self.folder / (key + saved.SUFFIX)

    def recall(self, key: str) -> Summary | None:
        """The summary of a cell that was finished. Only the cache may have lost its saved run."""
        with suppress(OSError, ValueError, TypeError):
            if self.is_cache or self.path(key).is_file():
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
        self._added += len(finished.saved_run)
        if self._added > _SLACK * limits.CACHE.value:
            self._trim()
        return summary

    def _trim(self) -> None:
        """Summaries are small and are what a sweep resumes from, so they are the last to go."""
        self._added, files = 0, []
        for path in self.folder.iterdir() if self.is_cache else ():
            with suppress(OSError):  # another sweep may be trimming too
                facts = path.stat()
                files.append((path.suffix != saved.SUFFIX, facts.st_mtime, facts.st_size, path))
        room, expiry = (1 - _SLACK) * limits.CACHE.value, time.time() - _KEPT_SECONDS
        for _, written, size, path in sorted(files, reverse=True):
            room -= size
            is_draft = path.name.startswith(".")
            if written < expiry or (room < 0 and not is_draft):
                with suppress(OSError):
                    path.unlink()


def key_of(request: Request) -> str:
    """A name that changes with the request, with its files, and with the code that runs it."""
    stamped = request.with_files(lambda name: _stamp(as_path(name), "**/*"))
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
