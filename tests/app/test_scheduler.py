import os
import time
import weakref

import pytest

from lab.files import local
from lab.jobs import scheduler as module
from lab.jobs.scheduler import Job, Scheduler
from lab.jobs.uploads import Upload
from lab.jobs.visitors import FORGET_AFTER, STOP_AFTER, Tab, Visitor, Visitors
from tests.app.calls import Toy, run_toy


@pytest.fixture(scope="module")
def scheduler():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_LONG", 0.2)
        patch.setenv("LAB_MAX_WORKERS", "2")
        patch.setenv("LAB_MAX_WORKER_BYTES", "3e8")
        scheduler = Scheduler(run_toy)
        yield scheduler
    for worker in scheduler.workers:
        worker.close()


@pytest.fixture
def visitor(scheduler):
    visitor = Visitor(scheduler)
    yield visitor
    for job in visitor.going():
        visitor.forget(job)


def finished(job):
    assert job.finished.wait(120)
    return job


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def growing(job):
    until(lambda: job.partial is not None)
    assert not job.finished.is_set()
    return job


def stranger(scheduler, toy):
    return Tab(Visitor(scheduler)).take(Job(toy))


def test_rapid_clicks_leave_one_job_and_only_the_last_gives_a_result(scheduler, visitor):
    tab = Tab(visitor)
    jobs = [growing(tab.take(Job(Toy(endless=True))))]
    pid = scheduler.workers[0].pid
    jobs += [tab.take(Job(Toy(endless=True, number=n))) for n in range(1, 20)]
    assert finished(tab.take(Job(Toy(number=20)))).result.answer == "20"
    assert all(job.finished.is_set() and job.result is None for job in jobs)
    assert scheduler.workers[0].pid == pid


def test_a_run_outlives_a_reload_a_link_and_a_change_in_another_tab(visitor):
    first, second = Tab(visitor), Tab(visitor)
    job = growing(first.take(Job(Toy(endless=True))))
    assert second.take(Job(Toy(endless=True))) is job
    second.take(Job(Toy(number=1)))
    first.look_away()
    first.take(Job(Toy(number=1)))
    first.close()
    assert Tab(visitor).take(Job(Toy(endless=True))) is job
    assert not job.finished.is_set()


def test_a_stopped_job_keeps_what_it_had_until_it_is_run_again(scheduler, visitor):
    tab = Tab(visitor)
    job = growing(tab.take(Job(Toy(endless=True))))
    scheduler.cancel(job)
    assert job.finished.is_set()
    assert job.partial.answer.startswith("after")
    finished(tab.take(Job(Toy(number=1))))
    assert tab.take(Job(Toy(endless=True))) is job
    visitor.forget(job)
    assert Tab(visitor).take(Job(Toy(endless=True))) is not job


def test_one_visitors_long_runs_leave_a_worker_for_others(scheduler, visitor):
    long, more = (Tab(visitor).take(Job(Toy(endless=True, number=n))) for n in (1, 2))
    growing(long)
    assert finished(stranger(scheduler, Toy(number=88))).result.answer == "88"
    assert not long.finished.is_set()
    assert "your other runs" in scheduler.status(more)
    scheduler.cancel(long)
    growing(more)


def test_a_known_result_is_given_at_once(scheduler):
    result = finished(stranger(scheduler, Toy(number=1))).result
    assert stranger(scheduler, Toy(number=1)).result is result


@pytest.mark.parametrize(
    ("toy", "words"), [(Toy(crash=True), "died"), (Toy(hog=True), "more than 0.3 GB of memory")]
)
def test_a_crash_or_too_much_memory_costs_its_own_job_alone(scheduler, toy, words):
    bad, other = stranger(scheduler, toy), stranger(scheduler, Toy(number=len(words)))
    assert words in finished(bad).error
    assert finished(other).result.answer == str(len(words))


def test_a_run_past_the_time_limit_is_stopped_with_what_it_had(scheduler, visitor):
    job = growing(Tab(visitor).take(Job(Toy(endless=True))))
    job.started -= 3600
    assert "limit of 3,600 seconds" in finished(job).error
    assert job.partial.answer.startswith("after")


def test_visitors_share_no_files_or_results_and_are_forgotten_after_they_leave(scheduler):
    visitors, jobs = Visitors(scheduler), []
    for secret in ("mine", "yours"):
        tab = visitors.open_tab(secret)
        tab.go_to({}, {"file": Upload.of([("data.txt", secret.encode())])})
        jobs.append(tab.take(Job(Toy(file="data.txt"), tab.place.uploads)))
    assert [finished(job).result.answer for job in jobs] == ["mine", "yours"]
    assert visitors.open_tab("mine").visitor.place_of(tab.place.query).uploads is None
    assert tab.visitor.place_of(tab.place.query) == tab.place

    tab.look_away()
    long = growing(tab.take(Job(Toy(endless=True))))
    path = tab.place.boxes["file"].files["data.txt"].path
    del jobs
    visitors.tidy(time.monotonic() + FORGET_AFTER + 1)
    assert not long.finished.is_set()
    tab.close()
    del tab
    visitors.tidy(time.monotonic() + STOP_AFTER + 1)
    assert "no page open" in long.error
    assert path.exists()
    visitors.tidy(time.monotonic() + FORGET_AFTER + 1)
    until(lambda: not path.exists())


def test_two_hundred_runs_leave_only_the_latest_results_in_memory(visitor):
    tab = Tab(visitor)
    alive = [weakref.ref(finished(tab.take(Job(Toy(number=n)))).result) for n in range(200, 400)]
    assert [result() is not None for result in alive] == [False] * 168 + [True] * 32


def test_an_edit_to_a_file_on_the_server_makes_another_job(tmp_path, monkeypatch):
    monkeypatch.setenv(local.FOLDER, str(tmp_path))
    for name in ("check.py", "port.py"):
        (tmp_path / name).touch()
    before = local.stamp_of(["check.py", None])
    (tmp_path / "train.log").touch()
    assert local.stamp_of(["check.py", None]) == before
    os.utime(tmp_path / "port.py", (0, 0))
    assert Job(Toy(), stamp=local.stamp_of(["check.py", None])).key != Job(Toy(), stamp=before).key
