import pytest

from lab.errors import LimitError
from lab.jobs.worker import Worker, WorkerError
from lab.progress import Cancelled, Progress
from tests.app import calls


@pytest.fixture(scope="module")
def worker():
    with Worker(patience=2) as worker:
        yield worker


def test_a_call_reports_progress_and_returns_from_a_process_that_stays_warm(worker):
    heard = []
    assert worker.call(calls.square, 3, progress=Progress(lambda *r: heard.append(r))) == 9
    pid = worker.pid
    assert (0.5, "half way", None) in heard
    assert worker.call(calls.square, 4) == 16
    assert worker.pid == pid


def test_errors_cross_as_lab_errors(worker):
    with pytest.raises(LimitError, match="too large"):
        worker.call(calls.refuse)
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        worker.call(calls.divide_by_zero)


def test_cancelling_keeps_the_process_and_delivers_the_last_report(worker):
    steps = []

    def listener(done, text, step):
        steps.extend([step] if step is not None else [])
        if len(steps) > 3:
            raise Cancelled

    worker.call(calls.square, 1)
    pid = worker.pid
    with pytest.raises(Cancelled):
        worker.call(calls.count_for_ever, progress=Progress(listener))
    assert steps.pop() == "what it kept"
    assert steps == list(range(len(steps)))
    assert worker.call(calls.square, 5) == 25
    assert worker.pid == pid


def test_a_call_that_ignores_cancelling_loses_its_process(worker):
    def listener(done, text, partial):
        if text == "hanging":
            raise Cancelled

    with pytest.raises(Cancelled):
        worker.call(calls.hang, progress=Progress(listener))
    assert worker.pid is None
    assert worker.call(calls.square, 6) == 36


def test_a_crash_costs_one_call(worker):
    with pytest.raises(WorkerError, match=r"died \(Killed"):
        worker.call(calls.crash)
    assert worker.call(calls.square, 7) == 49


def test_a_worker_can_start_workers(worker):
    assert worker.call(calls.square_in_a_worker, 8) == 64
