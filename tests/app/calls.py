"""Functions for a worker to run."""

import os
import signal
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from lab.errors import LimitError
from lab.jobs import entry
from lab.jobs.worker import Worker
from lab.progress import Cancelled
from lab.requests import ConvBnFold, Settings
from lab.results import Result


class Toy(Settings):
    """Stands in for a request."""

    number: int = 0
    endless: bool = False
    crash: bool = False
    hog: bool = False
    file: str = ""

    def to_dict(self):
        return self.model_dump()


def run_toy(toy, progress):
    def result(answer):
        return Result(title="Toy", verdict="rounding", answer=answer, environment={})

    if toy.crash:
        crash(progress)
    held = b"x" * 400_000_000 if toy.hog else b""
    if held:
        hang(progress)
    for step in count() if toy.endless else ():
        progress(0.0, "working", result(f"after {step} steps"))
        time.sleep(0.005)
    return result(Path(toy.file).read_text() if toy.file else str(toy.number))


def run_unless_held(request, progress):
    """The real run, but as slow as a test needs: it waits while a file exists."""
    is_warm_up = request == ConvBnFold()
    while Path(os.environ["HOLD_RUNS"]).exists() and not is_warm_up:
        progress(0.0, "Held")
        time.sleep(0.1)
    return entry.run(request, progress)


def square(x, progress):
    print("libraries print")
    progress(0.5, "half way")
    return x * x


def count_for_ever(progress):
    try:
        for step in count():
            progress(0.0, "counting", step)
            time.sleep(0.005)
    finally:
        progress(0.0, "stopped", "what it kept")


def hang(progress):
    with suppress(Cancelled):  # on a busy machine, the order to stop can overtake the report
        progress(0.0, "hanging")
    time.sleep(600)


def crash(progress):
    os.kill(os.getpid(), signal.SIGKILL)


def refuse(progress):
    raise LimitError("too large")


def divide_by_zero(progress):
    return 1 / 0


def square_in_a_worker(x, progress):
    with Worker() as worker:
        return worker.call(square, x, progress=progress)
