"""The one value that feeds page, notebook, report and command line."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from typing import Any, TypeVar

from pydantic import Field

from lab.errors import LabError
from lab.results.environment import environment
from lab.results.exhibits import Exhibit
from lab.results.outcome import Cause, Outcome, overall_answer, overall_verdict
from lab.results.record import Record
from lab.results.tensors import Tolerance, Verdict

Path = str | PathLike[str]
_T = TypeVar("_T")


class Result(Record):
    """All that came out of a run. It is immutable, and computes nothing more when shown."""

    title: str
    verdict: Verdict
    answer: str
    candidates: tuple[Outcome, ...] = ()
    exhibits: tuple[Exhibit, ...] = ()  # the most telling first
    notes: tuple[str, ...] = ()
    files: dict[str, bytes] = Field(default_factory=dict)  # to download, such as an ONNX model
    request: dict[str, Any] | None = None  # None where the run took Python objects
    seed: int | None = None
    environment: dict[str, str] = Field(default_factory=lambda: dict(environment()))

    @classmethod
    def of(cls, title: str, candidates: Sequence[Outcome], **fields: Any) -> Result:
        """A result whose verdict and sentence follow from its candidates."""
        return cls(
            title=title,
            verdict=overall_verdict(candidates),
            answer=overall_answer(candidates),
            candidates=tuple(candidates),
            **fields,
        )

    def summary(self) -> str:
        """The answer, in one plain sentence."""
        return self.answer

    @property
    def causes(self) -> list[Cause]:
        """Explanations, likeliest first, starting with the candidates that decide the verdict."""
        causes = {(c.name, c.text): c for outcome in self._ranked() for c in outcome.causes}
        return list(causes.values())

    @property
    def culprit(self) -> str | None:
        """The node or submodule at which a mismatch enters."""
        return next((outcome.culprit for outcome in self._ranked() if outcome.culprit), None)

    @property
    def rtol(self) -> float | None:
        """With `atol`, a tolerance that covers the budget of every candidate and tensor."""
        return max((tolerance.rtol for tolerance in self._tolerances()), default=None)

    @property
    def atol(self) -> float | None:
        """See `rtol`. Each tensor has a tighter pair in `budget.supported`."""
        return max((tolerance.atol for tolerance in self._tolerances()), default=None)

    def candidate(self, label: str) -> Outcome:
        """The candidate with this label."""
        return _pick("candidate", label, {o.label: o for o in self.candidates})

    def exhibit(self, name: str) -> Exhibit:
        """The table, chart or graph with this name, as data."""
        return _pick("exhibit", name, {e.name: e for e in self.exhibits})

    def to_dict(self) -> dict[str, Any]:
        """Everything but heatmaps and files, as values that strict JSON can hold."""
        from lab.results.plain import to_plain

        return to_plain(self)

    def save(self, path: Path) -> None:
        """Write one file that `lab.load` opens. An earlier file survives a failed write."""
        from lab.results.saved import save

        save(self, path)

    def __repr__(self) -> str:
        return f"<Result {self.answer}>"

    def __str__(self) -> str:
        return self.answer

    def _ranked(self) -> list[Outcome]:
        return sorted(self.candidates, key=lambda outcome: outcome.verdict is not self.verdict)

    def _tolerances(self) -> list[Tolerance]:
        return [t for outcome in self.candidates if (t := outcome.supported_tolerance)]


def _pick(what: str, name: str, known: dict[str, _T]) -> _T:
    if name not in known:
        raise LabError(f"This result has no {what} {name!r}. It has: {', '.join(known) or 'none'}.")
    return known[name]
