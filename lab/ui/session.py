"""Whose page this is, and where it stands. A cookie ties a browser to its runs and files."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import streamlit as st
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from streamlit.runtime.scriptrunner import get_script_run_ctx

from lab.jobs.scheduler import Scheduler
from lab.jobs.uploads import Upload
from lab.jobs.visitors import Place, Query, Tab, Visitors
from lab.requests import ConvBnFold

_COOKIE = "numerics-lab-visitor"


def give_cookie(app: ASGIApp) -> ASGIApp:
    """Middleware that hands a browser its secret with the first page."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_cookie(message: Message) -> None:
            if message["type"] == "http.response.start":
                cookie = f"{_COOKIE}={secrets.token_urlsafe()}; Path=/; HttpOnly; SameSite=Lax"
                MutableHeaders(scope=message).append("set-cookie", cookie)
            await send(message)

        is_new = scope["type"] == "http" and _is_first_page(HTTPConnection(scope))
        await app(scope, receive, send_with_cookie if is_new else send)

    return respond


def _is_first_page(request: HTTPConnection) -> bool:
    return _COOKIE not in request.cookies and "text/html" in request.headers.get("accept", "")


@st.cache_resource(show_spinner=False)
def visitors() -> Visitors:
    """All of this server's, with its one scheduler."""
    return Visitors(Scheduler(warm_up=ConvBnFold()))


@st.cache_resource(show_spinner=False, scope="session", on_release=Tab.close)
def tab() -> Tab:
    """This session. If its browser refuses cookies, it is a visitor by itself."""
    own = st.session_state.setdefault(_COOKIE, secrets.token_urlsafe())
    return visitors().open_tab(st.context.cookies.get(_COOKIE) or own)


def arrive(page: str | None = None) -> Place:
    """Tell the tab what the browser's address is, and give its place. By default on its page."""
    if _COOKIE not in st.session_state:
        tab.clear()  # Streamlit's AppTest gives all its sessions one id, and so one cache
    context, address = get_script_run_ctx(), st.query_params.to_dict()
    is_history = context is not None and context.is_history_navigation
    here = tab()
    here.arrive(page if page is not None else here.page or "", address, is_history)
    # An interrupted script's change of the address may have been dropped, or have overtaken Back.
    if address != here.place.query or is_history or len(here.left) > 1:
        st.query_params.from_dict(here.place.query)
    return here.place


@contextmanager
def showing() -> Iterator[Place]:
    """Draw a page's settings. If a widget reports a change meanwhile, they are drawn again."""
    drawn = arrive()
    try:
        yield drawn
    finally:
        if place() is not drawn:
            st.rerun()


def place() -> Place:
    """The page's settings and uploads."""
    return tab().place


def go_to(settings: Query, boxes: Mapping[str, Upload] | None = None) -> None:
    """Change the page's settings. Its boxes keep what they hold, unless `boxes` is given."""
    here = tab()
    here.go_to(settings, here.place.boxes if boxes is None else boxes)
    st.query_params.from_dict(here.place.query)
