"""What became of one candidate, and the sentence that says so."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from lab.results.fixes import fix_for
from lab.results.ledger import Entry
from lab.results.record import Record
from lab.results.tensors import BudgetUse, TensorDiff, Tolerance, Verdict


class Cause(Record):
    """One explanation of a difference."""

    name: str  # stable, for programs: "epsilon", "overflow", "coarser_arithmetic", "unknown"
    text: str  # a clause with no capital or full stop: "it behaves as if epsilon were 1e-3"
    fit: float = 1.0  # the share of the error that it explains
    estimate: float | None = None  # the mistake's parameter, where it has one
    # A sentence on what to change.
    fix: str = Field(default_factory=lambda given: fix_for(given.get("name", "")))

    def __str__(self) -> str:
        return self.text


class SourceLine(Record):
    """A line of the user's code."""

    file: str  # from the working folder or the installed packages, and never absolute
    line: int
    text: str  # empty where Python has no source, as at its prompt

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Outcome(Record):
    """One candidate beside the reference."""

    label: str
    execution: Literal["native", "emulated", "supplied"]
    arithmetic: str = ""
    evidence: str = ""  # an emulated arithmetic's grade
    status: Literal["ran", "unavailable", "failed"] = "ran"
    verdict: Verdict = Verdict.INCONCLUSIVE
    reason: str = ""  # a clause: what decided the verdict, or why the candidate did not run
    tensors: tuple[TensorDiff, ...] = ()
    causes: tuple[Cause, ...] = ()  # likeliest first
    culprit: str | None = None
    source: SourceLine | None = None  # where torch code first departs from the reference
    notes: tuple[str, ...] = ()  # sentences on what was not judged or not modelled
    ledger: tuple[Entry, ...] = ()  # all that had to be judged, and what became of it
    seconds: float | None = None  # native candidates only
    # By heading, the numbers behind a verdict that its tensors do not decide, as in training.
    figures: dict[str, int | float | None] = Field(default_factory=dict)

    def __getitem__(self, name: str) -> TensorDiff:
        return {tensor.name: tensor for tensor in self.tensors}[name]

    @property
    def within_tolerance(self) -> bool | None:
        """Whether every tensor passes the user's tolerance; None if none was given."""
        counts = [t.outside_tolerance for t in self.tensors if t.outside_tolerance is not None]
        return not any(counts) if counts else None

    @property
    def supported_tolerance(self) -> Tolerance | None:
        """An `rtol` and `atol` that cover the budget of every judged tensor."""
        each = [use.supported for use in _budgets(self)]
        if not each:
            return None
        return Tolerance(rtol=max(t.rtol for t in each), atol=max(t.atol for t in each))


def overall_verdict(outcomes: Sequence[Outcome]) -> Verdict:
    """The gravest verdict. A candidate that this machine cannot run has no say."""
    return Verdict.worst(o.verdict for o in outcomes if o.status != "unavailable")


def overall_answer(outcomes: Sequence[Outcome]) -> str:
    """One sentence on the candidate that decides the verdict."""
    verdict = overall_verdict(outcomes)
    counted = [o for o in outcomes if o.status != "unavailable"] or list(outcomes)
    deciding = [o for o in counted if o.verdict is verdict]
    first = max(deciding, key=_hidden) if verdict is Verdict.ROUNDING else deciding[0]
    if first.status != "ran":
        body = f"{first.label} did not run: {first.reason}"
    elif len(outcomes) == 1:
        body = first.reason
    elif verdict is Verdict.ROUNDING and len(counted) > 1:
        body = f"{all_of(len(counted))} candidates agree with the reference; in {first.label}, "
        body += first.reason
    else:
        others = f" (and {len(deciding) - 1} more)" if len(deciding) > 1 else ""
        body = f"in {first.label}{others}, {first.reason}"
    if first.culprit:
        body += f"; it enters at {first.culprit}"
        body += f" ({first.source})" if first.source else ""
    elif first.source:
        body += f"; it enters at {first.source}"
    if first.causes and verdict is not Verdict.ROUNDING:
        body += f"; {first.causes[0]}"
    if absent := len(outcomes) - len(counted):
        body += f" ({absent} of {len(outcomes)} candidates cannot run here)"
    return f"{verdict.capitalize()}: {body.rstrip('.')}."


def all_of(count: int) -> str:
    """What stands before a plural noun that takes in every one."""
    return "both" if count == 2 else f"all {count:,}"


def _hidden(outcome: Outcome) -> float:
    return max((use.hidden for use in _budgets(outcome)), default=0.0)


def _budgets(outcome: Outcome) -> list[BudgetUse]:
    return [t.budget for t in outcome.tensors if t.budget and t.role != "node"]
