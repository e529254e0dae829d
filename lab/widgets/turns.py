"""Cells and panels take turns, since they share torch's random state and the user's files."""

from contextlib import suppress
from functools import cache
from threading import RLock

from lab.report.notebook import kernel

TURN = RLock()


@cache
def share_with_cells() -> None:
    """From now on a cell holds the turn while it runs, and waits for a run that is going on."""
    events = kernel().shell.events
    events.register("pre_run_cell", _take)
    events.register("post_run_cell", _give_back)


def _take(_: object) -> None:
    TURN.acquire()


def _give_back(_: object) -> None:
    # The cell that registered this, and one that was interrupted while waiting, took no turn.
    with suppress(RuntimeError):
        TURN.release()
