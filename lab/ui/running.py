"""Runs a page's request in a worker, with progress, growing curves and a way to stop.

No script waits for a long run, as that would leave every dialog and view dead until it ended.
"""

import streamlit as st
from streamlit import config

from lab.files.local import stamp_of
from lab.jobs.scheduler import Job
from lab.report.text import markdown_literal
from lab.requests import Request
from lab.results import Result
from lab.ui import session, uploads
from lab.ui.evidence import preview
from lab.ui.forms import link_to
from lab.ui.notices import show_error

# Seconds. A browser that is told of changes faster than this never gets to draw the rest.
_QUICK = 0.5  # a run that ends within this shows no progress
_POLL = 0.5
_REDRAW = 1.5  # between drawings of a result that grows


def run(request: Request, key: str = "run") -> Result | None:
    """The result, or None while the run goes on; the page is drawn again when it ends.

    After a stop or a failure it is what the run had kept. Two on one page need different keys.
    """
    uploads.refuse_code(request)
    request.with_files(uploads.require)
    tab = session.tab()
    job = Job(request, tab.place.uploads, stamp_of(request.to_dict().values()))
    status = st.container(key=f"status-{key}")
    if job.key not in tab.visitor.jobs and (effects := request.effects - tab.allowed):
        tab.supersede()
        with status:
            _ask_first(effects)
        return None
    job = tab.take(job)
    with status:
        link_other_runs(job)
        # Streamlit's AppTest has no browser that would ask again.
        if not job.finished.wait(None if config.get_option("global.appTest") else _QUICK):
            so_far = job.partial
            _show_progress(job, so_far is not None, key)
            if so_far is not None:
                _show_growth(job, [so_far, so_far], key)
            return None
        if job.result is None:
            _explain_end(job, key)
    return job.partial if job.result is None else job.result


def link_other_runs(shown: Job | None = None) -> None:
    """The way back to each run that goes on out of sight."""
    jobs = [job for job in session.tab().visitor.going() if job is not shown and job.is_long]
    if jobs:
        with st.container(horizontal=True):
            for job in jobs:
                link_to(job.request, f"Back to your run: {job.request.title}", job.uploads)


def _ask_first(effects: frozenset[str]) -> None:
    """Anyone can send the user a link, so an address alone starts no download and no code."""
    steps = "; and ".join(sorted(effects))
    st.info(markdown_literal(f"These settings will {steps}."), icon=":material/front_hand:")
    allow = session.tab().allowed.update
    # Its key names the effects, so a click is never taken for others than it was shown with.
    st.button("Run", f"allow {steps}", type="primary", on_click=allow, args=(effects,))


def _explain_end(job: Job, key: str) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        if job.error:
            show_error(job.error)
        else:
            kept = "This is what it had kept"
            if job.partial is None:
                kept = "It had nothing to show yet"
            st.warning(f"You stopped the run. {kept}.", icon=":material/stop_circle:")
        forget = session.tab().visitor.forget
        st.button(
            "Run again", f"{key} again", icon=":material/refresh:", on_click=forget, args=(job,)
        )


@st.fragment(run_every=_POLL)
def _show_progress(job: Job, is_growing: bool, key: str) -> None:
    if job.finished.is_set() or (job.partial is not None and not is_growing):
        st.rerun()
    scheduler = session.tab().visitor.scheduler
    with st.container(horizontal=True, vertical_alignment="bottom"):
        st.progress(min(max(job.done, 0.0), 1.0), markdown_literal(scheduler.status(job)))
        st.button(
            "Stop", f"{key} stop", icon=":material/stop:", on_click=scheduler.cancel, args=(job,)
        )


@st.fragment(run_every=_REDRAW)
def _show_growth(job: Job, frames: list[Result], key: str) -> None:
    """A chart goes blank as it changes. So two take turns, and each is changed while hidden."""
    hidden = st.session_state[f"{key} turn"] = 1 - st.session_state.get(f"{key} turn", 0)
    if job.partial is not None:
        frames[hidden] = job.partial
    with st.container(key=f"growing-{key}"):
        places = st.container(), st.container()
    for turn in (1 - hidden, hidden):
        with places[turn]:
            st.html(f'<i class="lab-{"hidden" if turn == hidden else "shown"}-frame"></i>')
            preview(frames[turn], f"{key} frame {turn}")
