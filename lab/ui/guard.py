"""Keeps other sites out: they may not rename the server, call it, or show it in a frame."""

import socket
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

import streamlit as st
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def refuse_other_sites(app: ASGIApp) -> ASGIApp:
    """Middleware. Streamlit's own check of an origin would ask outside hosts for our address."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframed(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.append("content-security-policy", "frame-ancestors 'self'")
            await send(message)

        if scope["type"] == "lifespan" or not (reason := _objection(scope)):
            await app(scope, receive, send_unframed)
        elif scope["type"] == "http":
            await PlainTextResponse(reason, status_code=403)(scope, receive, send)
        else:
            await WebSocketClose()(scope, receive, send)

    return respond


def _objection(scope: Scope) -> str | None:
    headers = Headers(scope=scope)
    host, origin = headers.get("host", ""), headers.get("origin")
    try:
        name = urlsplit(f"//{host}").hostname or ""
        is_same_origin = origin is None or urlsplit(origin).netloc == host
    except ValueError:
        return "The request's Host or Origin is malformed."
    if not any(fnmatchcase(name, own.lower()) for own in _own_names(scope) if own):
        return (
            "The app does not go by this host name. If it should, start it with "
            "`numerics-lab app --name NAME`, or give Streamlit `--browser.serverAddress NAME`."
        )
    if not is_same_origin and origin not in st.get_option("server.corsAllowedOrigins"):
        return "The app takes no requests from other sites."
    return None


def _own_names(scope: Scope) -> list[str | None]:
    """Any site can point a name of its own at this machine, so names are never resolved."""
    reached_at, _port = scope.get("server") or (None, None)
    configured = [st.get_option("server.address"), st.get_option("browser.serverAddress")]
    allowed = st.get_option("server.allowedHosts")
    return [*_LOOPBACK, socket.gethostname(), reached_at, *configured, *allowed]
