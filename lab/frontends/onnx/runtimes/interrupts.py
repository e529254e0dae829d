"""Letting Ctrl-C through while a runtime works."""

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, TypeVar

_T = TypeVar("_T")
_POLL, _GRACE = 0.1, 1.0  # seconds between looks for Ctrl-C, and for a cancelled run to end


def interruptibly(work: Callable[[], _T], cancel: Callable[[], object]) -> _T:
    """Native code hears no Ctrl-C, so it runs in a thread of its own while this one listens."""
    results: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

    def run() -> None:
        try:
            results.put((work(), None))
        except Exception as error:
            results.put((None, error))

    thread = Thread(target=run, daemon=True)
    try:
        thread.start()
        while True:
            with suppress(Empty):
                value, error = results.get(timeout=_POLL)
                break
    except BaseException:
        cancel()
        thread.join(_GRACE)
        raise
    if error is not None:
        raise error
    result: _T = value
    return result
