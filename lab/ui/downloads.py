"""What a Result can be taken away as. Each file is made only when its button is clicked."""

import mimetypes
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import streamlit as st

from lab.files.local import stamp_of
from lab.jobs import reproducer
from lab.jobs.scheduler import Job
from lab.report import render
from lab.report.text import markdown_literal
from lab.requests import Request
from lab.results import Result
from lab.results.saved import SUFFIX
from lab.ui import session
from lab.ui.notices import show_error

_POLL = 0.5  # seconds
_OTHER_REPORTS = {".md": "Markdown summary", ".json": "JSON", ".csv": "CSV"}


def download(label: str, name: str, data: Callable[[], str | bytes], key: str, **look: Any) -> None:
    """A button that gives the file with this name."""
    st.download_button(
        markdown_literal(label),
        data,
        name,
        mimetypes.guess_type(name)[0],
        key=f"{key}.{label}.{name}",
        on_click="ignore",
        icon=":material/download:",
        **look,
    )


def show_downloads(result: Result, key: str) -> None:
    """A button for the run's first file and for the report, and a menu of the rest."""
    stem = re.sub(r"\W+", "-", result.title.lower()).strip("-") or "result"
    files = [(name, name, partial(bytes, data)) for name, data in result.files.items()]
    for file in files[:1]:
        download(*file, key)
    about = "One HTML file that opens offline, with the answer, evidence and request."
    download("Report", f"{stem}.html", partial(render, result, ".html"), key, help=about)
    # Only a run of this app's own has had an origin, so no uploaded request is run from here.
    if result.origin.is_lost and result.request:
        with st.popover("Reproducer", icon=":material/bug_report:"):
            _offer_reproducer(Request.from_dict(result.request), key)
    with st.popover("Save as"):
        run = partial(_saved_run, result)
        download("Saved run, to open again", stem + SUFFIX, run, key, type="tertiary")
        for suffix, label in _OTHER_REPORTS.items():
            download(label, stem + suffix, partial(render, result, suffix), key, type="tertiary")
        for file in files[1:]:
            download(*file, key, type="tertiary")


@st.fragment
def _offer_reproducer(request: Request, key: str) -> None:
    """It takes a worker some seconds, and may fail, so it is made before it is offered."""
    st.markdown(
        "The culprit alone, cut down, with a script that shows the fault without the lab. "
        "**It holds real weights and inputs.**"
    )
    visitor, stamp = session.tab().visitor, stamp_of(request.to_dict().values())
    job, place = Job(request, session.place().uploads, stamp, reproducer.run), st.empty()
    if job.key not in visitor.jobs and not place.button("Make it", key=f"{key}.reproducer"):
        return
    job = visitor.take(job)
    while not job.finished.wait(_POLL):
        place.progress(min(job.done, 1.0), markdown_literal(visitor.scheduler.status(job)))
    with place.container():
        if job.result is None:
            show_error(job.error or "It was stopped.")
            visitor.forget(job)
        else:
            name = reproducer.ARCHIVE
            download(name, name, partial(bytes, job.result.files[name]), key, type="primary")


def _saved_run(result: Result) -> bytes:
    with TemporaryDirectory() as folder:
        result.save(path := Path(folder, f"run{SUFFIX}"))
        return path.read_bytes()
