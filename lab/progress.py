"""How long work reports its progress and learns that it should stop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lab.results import Result


class Cancelled(BaseException):
    """Stops the work. It is no `Exception`, so a failing candidate's handler lets it through."""


Listener = Callable[[float, str, "Result | None"], None]
"""Hears the share done, what is running, and the result so far. May raise `Cancelled`."""


@dataclass(frozen=True, slots=True)
class Progress:
    """Call it often: each call is also the point at which the work can be cancelled."""

    listener: Listener | None = None
    start: float = 0.0
    stop: float = 1.0

    def __call__(self, done: float, text: str, partial: Result | None = None) -> None:
        if self.listener is not None:
            self.listener(self._overall(done), text, partial)

    def part(self, start: float, stop: float) -> Progress:
        """The progress of a step that fills this stretch of the whole."""
        return replace(self, start=self._overall(start), stop=self._overall(stop))

    def _overall(self, done: float) -> float:
        return self.start + done * (self.stop - self.start)


SILENT = Progress()
