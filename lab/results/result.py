"""The one value that feeds page, notebook, report and command line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import Field, PrivateAttr

from lab.errors import LabError
from lab.results.environment import environment
from lab.results.exhibits import Exhibit
from lab.results.ledger import Entry
from lab.results.origin import Origin
from lab.results.outcome import Cause, Outcome, SourceLine, overall_answer, overall_verdict
from lab.results.record import Record
from lab.results.tensors import Measure, Tolerance, Verdict

if TYPE_CHECKING:
    from pathlib import Path as File

    from plotly.graph_objects import Figure

    from lab.progress import Listener, Progress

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
    _origin: Origin = PrivateAttr(default_factory=Origin)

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

    def with_origin(self, entry_point: str, /, **given: Any) -> Result:
        """A mismatch that holds on to what was run, for `write_reproducer`. No other needs to."""
        if self.verdict is not Verdict.MISMATCH:
            return self
        copy = self.model_copy()
        copy._origin = Origin(entry_point, given)
        return copy

    @property
    def origin(self) -> Origin:
        """What was run. `model_copy` keeps it; saving and pickling do not."""
        return self._origin

    @property
    def inputs(self) -> Any:
        """The inputs on which a `check` or a `probe` found its mismatch. Else None."""
        has_inputs = self._origin.entry_point in ("check", "dead device")
        return self._origin.given["inputs"].replaced({}) if has_inputs else None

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
    def source(self) -> SourceLine | None:
        """The file and line at which a torch candidate first departs from the reference."""
        return next((outcome.source for outcome in self._ranked() if outcome.source), None)

    @property
    def ledger(self) -> list[Entry]:
        """What had to be judged and what became of it, for the candidate that decides."""
        return [entry for outcome in self._ranked()[:1] for entry in outcome.ledger]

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
        from lab.results.sharing import shareable

        return to_plain(shareable(self))

    def save(self, path: Path) -> None:
        """Write one file that `lab.load` opens. An earlier file survives a failed write."""
        from lab.results.saved import save

        save(self, path)

    def write_reproducer(self, folder: Path, progress: Progress | Listener | None = None) -> File:
        """Write a mismatch's culprit alone, with its real inputs and weights, and give the script.

        They are cut down for as long as the same fault shows. `reproduce.py` needs no lab, and
        exits with 1 while the fault is there. It is run before it is written.
        """
        from lab.reproducers import write_reproducer

        return write_reproducer(self, folder, progress)

    def to_html(self, path: Path | None = None) -> str:
        """A report in one file that opens offline. It is also written to `path`, if given."""
        from lab.report.documents import render

        return render(self, ".html", path)

    def to_markdown(self, path: Path | None = None) -> str:
        """A short summary, for a comment on a pull request."""
        from lab.report.documents import render

        return render(self, ".md", path)

    def to_csv(self, path: Path | None = None) -> str:
        """A row for each tensor of each candidate; with no tensors, the first table."""
        from lab.report.documents import render

        return render(self, ".csv", path)

    def figure(self, name: str | None = None) -> Figure:
        """The exhibit with this name, or else the first chart, as a Plotly figure."""
        from lab.report.charts import figure

        return figure(self, name)

    def heatmap(
        self,
        tensor: str | None = None,
        measure: Measure | None = None,
        axes: tuple[int, ...] | None = None,
        at: Mapping[int, int] | None = None,
    ) -> Figure:
        """A tensor's error in every candidate, side by side on one scale, as a Plotly figure.

        By default it is the tensor that decides the verdict, in budgets, over its two longest
        axes. `at` holds other axes at an index, as in `{0: 3}`; along the rest, each cell shows
        its worst element.
        """
        from lab.report.heatmaps import heatmap

        return heatmap(self, tensor, measure, axes, at)

    def _repr_html_(self) -> str:
        from lab.report.notebook import summary_html

        return summary_html(self)

    def _ipython_display_(self) -> None:
        from lab.report.notebook import display

        display(self)

    def __bool__(self) -> bool:
        """True only for `rounding`, so that `assert lab.check(...)` means what it seems to."""
        return self.verdict is Verdict.ROUNDING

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
