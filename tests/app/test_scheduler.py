import time
import weakref
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from lab.jobs.scheduler import Job, Scheduler, Seat
from tests.app.calls import Toy, run_toy


@pytest.fixture(scope="module")
def scheduler():
    scheduler = Scheduler(run_toy)
    yield scheduler
    scheduler.worker.close()


def finished(job):
    assert job.finished.wait(120)
    return job


def growing(job):
    while job.partial is None:
        assert not job.finished.is_set()
        time.sleep(0.01)
    return job


def test_rapid_clicks_leave_one_job_and_only_the_last_gives_a_result(scheduler):
    seat = Seat(scheduler)
    jobs = [growing(seat.take(Job(Toy(endless=True))))]
    pid = scheduler.worker.pid
    jobs += [seat.take(Job(Toy(endless=True, number=n))) for n in range(1, 20)]
    last = seat.take(Job(Toy(number=20)))
    assert scheduler.ahead_of(last) <= 1
    assert finished(last).result.answer == "20"
    assert all(job.finished.is_set() and job.result is None for job in jobs)
    assert scheduler.worker.pid == pid


def test_a_stopped_job_keeps_what_it_had_until_it_is_run_again(scheduler):
    seat = Seat(scheduler)
    job = growing(seat.take(Job(Toy(endless=True))))
    seat.stop()
    assert finished(job).partial.answer.startswith("after")
    assert seat.take(Job(Toy(endless=True))) is job
    seat.leave()
    assert seat.take(Job(Toy(endless=True))) is not job
    seat.leave()


def test_a_known_result_does_not_wait_for_the_worker(scheduler):
    result = finished(Seat(scheduler).take(Job(Toy(number=1)))).result
    busy = Seat(scheduler)
    growing(busy.take(Job(Toy(endless=True))))
    assert Seat(scheduler).take(Job(Toy(number=1))).result is result
    busy.leave()


def test_a_crash_costs_its_own_job_and_no_other_session(scheduler):
    crash, other = (Seat(scheduler).take(Job(toy)) for toy in (Toy(crash=True), Toy(number=77)))
    assert "died" in finished(crash).error
    assert finished(other).result.answer == "77"


def test_equal_requests_on_different_uploads_do_not_share_a_result(scheduler):
    jobs = []
    for secret in ("mine", "yours"):
        folder = TemporaryDirectory()
        Path(folder.name, "data.txt").write_text(secret)
        jobs.append(Seat(scheduler).take(Job(Toy(file="data.txt"), folder)))
    assert [finished(job).result.answer for job in jobs] == ["mine", "yours"]


def test_two_hundred_runs_leave_only_the_latest_results_in_memory(scheduler):
    seat = Seat(scheduler)
    alive = [weakref.ref(finished(seat.take(Job(Toy(number=n)))).result) for n in range(200)]
    assert [result() is not None for result in alive] == [False] * 168 + [True] * 32
