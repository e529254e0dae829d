"""The one owner of the app's state: each browser's runs and uploads, and where each tab stands.

Streamlit may end a page's script at any of its calls, and start the next while the last still
runs. So scripts keep nothing themselves, and each change here is whole and under a lock.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from lab.jobs.scheduler import Job, Key, Scheduler
from lab.jobs.uploads import Upload, Uploads

UPLOADS = "uploads"  # in an address. It means nothing to another browser.
_KEPT_JOBS = 16
_KEPT_UPLOADS = 32  # states of a page's boxes, for the Back button
# Seconds after a browser's last tab closed.
STOP_AFTER = 300
FORGET_AFTER = 3600
_TIDY_EVERY = 30

Query = Mapping[str, str]


class Place(NamedTuple):
    """A page's settings, and the files in its boxes."""

    settings: Query
    uploads: Uploads | None = None

    @property
    def query(self) -> dict[str, str]:
        """As its address holds it."""
        return {**self.settings, UPLOADS: self.uploads.id} if self.uploads else {**self.settings}

    @property
    def boxes(self) -> Mapping[str, Upload]:
        return self.uploads.boxes if self.uploads else {}


class Dialog(NamedTuple):
    """An open dialog: what it is for, and what has been entered so far."""

    key: str
    draft: dict[str, str]


class Visitor:
    """One browser. Only its own tabs are ever given its jobs and uploads."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.jobs: dict[Key, Job] = {}  # the latest last
        self.uploads: dict[str, Uploads] = {}  # by id, the latest last
        self.places: dict[str, Place] = {}  # the latest on each page
        self.tabs: set[Tab] = set()
        self.last_seen = time.monotonic()
        self.lock = threading.RLock()

    def hold(self, boxes: Mapping[str, Upload]) -> Uploads | None:
        """Keep these uploads, for any address of this browser's that names them."""
        if not boxes:
            return None
        with self.lock:
            uploads = Uploads(boxes)
            uploads = self.uploads[uploads.id] = self.uploads.pop(uploads.id, uploads)
            for old in list(self.uploads)[:-_KEPT_UPLOADS]:
                del self.uploads[old]
            return uploads

    def place_of(self, query: Query) -> Place:
        """What an address means to this browser. Another's uploads are simply not there."""
        settings = {name: text for name, text in query.items() if name != UPLOADS}
        return Place(settings, self._find(query.get(UPLOADS, "")))

    def going(self) -> list[Job]:
        """The jobs that have not finished."""
        with self.lock:
            return [job for job in self.jobs.values() if not job.finished.is_set()]

    def take(self, wanted: Job) -> Job:
        """The job that is held, if it is the same as this one; otherwise this one, now queued."""
        with self.lock:
            job = self.jobs[wanted.key] = self.jobs.pop(wanted.key, wanted)
            if job is wanted:
                job.owner = self
                self.scheduler.submit(job)
            finished = [key for key, each in self.jobs.items() if each.finished.is_set()]
            for key in finished[:-_KEPT_JOBS]:
                del self.jobs[key]
            return job

    def forget(self, job: Job) -> None:
        """Cancel a job, and let the same request start afresh."""
        with self.lock:
            self.scheduler.cancel(job)
            if self.jobs.get(job.key) is job:
                del self.jobs[job.key]

    def _find(self, uploads_id: str) -> Uploads | None:
        with self.lock:
            places = [*self.places.values(), *(tab.place for tab in self.tabs)]
            in_use = [*(p.uploads for p in places), *(job.uploads for job in self.jobs.values())]
            return ({each.id: each for each in in_use if each} | self.uploads).get(uploads_id)


class Tab:
    """One open page of a visitor's. It knows its place, and the browser's address follows that."""

    def __init__(self, visitor: Visitor) -> None:
        self.visitor = visitor
        self.page: str | None = None
        self.place = Place({})
        self.left: list[Query] = []  # the addresses that changes of settings have led away from
        self.allowed: set[str] = set()  # the effects that the user has agreed to on this page
        self.dialog: Dialog | None = None
        self.widgets: dict[str, Any] = {}  # what each shows in the browser
        self.received: set[str] = set()  # the ids of the files that boxes have sent
        self._job: Job | None = None
        with visitor.lock:
            visitor.tabs.add(self)

    def arrive(self, page: str, query: Query, is_history: bool = False) -> None:
        """Follow the address that the browser reports, unless that only lags behind a change.

        The menu leads back to a page as it was left. Back and Forward are taken at their word.
        """
        with self.visitor.lock:
            is_lagging = query in self.left and not is_history
            if page == self.page and (query == self.place.query or is_lagging):
                return
            is_from_menu = self.page is not None and not query and not is_history
            last = self.visitor.places.get(page) if is_from_menu else None
            self.place = self.visitor.places[page] = last or self.visitor.place_of(query)
            self.page, self.left, self.allowed, self.dialog = page, [query], set(), None
            self.look_away()

    def go_to(self, settings: Query, boxes: Mapping[str, Upload]) -> None:
        """Change the page's settings, and what its boxes hold."""
        with self.visitor.lock:
            place = Place(dict(settings), self.visitor.hold(boxes))
            self.left.append(self.place.query)
            self.place = self.visitor.places[self.page or ""] = place

    def take(self, job: Job) -> Job:
        """As `Visitor.take`, in place of the job that this tab showed."""
        with self.visitor.lock:
            if self._job and self._job.key != job.key:
                self.supersede()
            self._job = self.visitor.take(job)
            return self._job

    def supersede(self) -> None:
        """End the job that this tab showed, unless another shows it. One that has ended is kept."""
        with self.visitor.lock:
            old, self._job = self._job, None
            is_shown = any(tab._job is old for tab in self.visitor.tabs)
            if old and not is_shown and not old.finished.is_set():
                self.visitor.forget(old)

    def look_away(self) -> None:
        """Leave the job to go on, whatever this tab shows next."""
        self._job = None

    def close(self) -> None:
        """The jobs go on for a while, since this may be a reload."""
        with self.visitor.lock:
            self.visitor.tabs.discard(self)
            self.visitor.last_seen = time.monotonic()


class Visitors:
    """Every visitor, by a secret that only their browser holds."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._known: dict[str, Visitor] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._keep_tidy, name="lab-visitors", daemon=True).start()

    def open_tab(self, secret: str) -> Tab:
        """A new tab of the visitor with this secret."""
        with self._lock:
            return Tab(self._known.setdefault(secret, Visitor(self.scheduler)))

    def tidy(self, now: float) -> None:
        """Stop the runs of those who have left, and later forget them."""
        why = f"The run was stopped, as you had no page open for {STOP_AFTER // 60} minutes."
        with self._lock:
            for secret, visitor in list(self._known.items()):
                away = 0 if visitor.tabs else now - visitor.last_seen
                for job in visitor.going() if away > STOP_AFTER else ():
                    self.scheduler.cancel(job, why)
                if away > FORGET_AFTER:
                    visitor.jobs.clear()
                    visitor.places.clear()
                    visitor.uploads.clear()
                    del self._known[secret]

    def _keep_tidy(self) -> None:
        while True:
            time.sleep(_TIDY_EVERY)
            self.tidy(time.monotonic())
