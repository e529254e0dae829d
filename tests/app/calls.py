"""Functions for a worker to run."""

import os
import signal
import time

from lab.errors import LimitError
from lab.jobs.worker import Worker


def square(x, progress):
    print("libraries print")
    progress(0.5, "half way")
    return x * x


def count_for_ever(progress):
    for step in range(10**9):
        progress(0.0, "counting", step)
        time.sleep(0.005)


def hang(progress):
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
