"""The order in which a Result's evidence is shown: tabs on a page, headings in a report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from lab.report.tables import ledger_table
from lab.report.text import number, sentence
from lab.requests import EVIDENCE
from lab.results import Exhibit, Outcome, Result, Role, Table, TensorDiff, Verdict
from lab.results.ledger import open_clause, unjudged_clauses

_Judged = TypeVar("_Judged", Result, Outcome)
_ROLES: dict[Role, str] = {
    "output": "Outputs",
    "gradient": "Gradients",
    "state": "Running statistics",
    "node": "Node heatmaps",
    "weight": "Weights",
}


@dataclass(frozen=True, slots=True)
class Tensors:
    """The tensors of one role, and those among them that have a heatmap."""

    title: str
    role: Role
    mapped: dict[str, dict[str, TensorDiff]]
    verdict: Verdict


@dataclass(frozen=True, slots=True)
class Exhibits:
    """Exhibits that belong together."""

    title: str
    exhibits: list[Exhibit]


Section = Tensors | Exhibits


def sections(result: Result) -> list[Section]:
    """Heatmaps lead, unless most of the evidence is charts, or nodes need an overview first."""
    from lab.report.heatmaps import mapped_tensors  # with Plotly, which `findings` does not need

    mapped = mapped_tensors(result)
    tensors: list[Section] = []
    for role, title in _ROLES.items():
        each = [t for outcome in result.candidates for t in outcome.tensors if t.role == role]
        if each:
            own = {tensor.name: mapped[tensor.name] for tensor in each if tensor.name in mapped}
            verdict = Verdict.worst(tensor.verdict or Verdict.ROUNDING for tensor in each)
            tensors.append(Tensors(title, role, own, verdict))
    groups: dict[str, list[Exhibit]] = {}
    for exhibit in result.exhibits:
        groups.setdefault(exhibit.section or exhibit.title, []).append(exhibit)
    exhibits: list[Section] = [Exhibits(title, group) for title, group in groups.items()]
    roles = {tensor.role for each in mapped.values() for tensor in each.values()}
    charts = sum(not isinstance(exhibit, Table) for exhibit in result.exhibits)
    heatmaps_lead = roles and "node" not in roles and charts <= len(tensors)
    parts = tensors + exhibits if heatmaps_lead else exhibits + tensors
    ledger = ledger_table(result)
    return [*parts, Exhibits(ledger.title, [ledger])] if ledger else parts


def opening(parts: list[Section]) -> Section:
    """What to show first: where heatmaps lead, those that decide the verdict."""
    if isinstance(parts[0], Exhibits):
        return parts[0]
    pictured = [part for part in parts if isinstance(part, Tensors) and part.mapped]
    return max(pictured, key=lambda part: list(Verdict).index(part.verdict), default=parts[0])


def by_gravity(judged: Sequence[_Judged]) -> list[_Judged]:
    """Mismatches first and rounding last, and otherwise in their order."""
    return sorted(judged, key=lambda each: -list(Verdict).index(each.verdict))


def overview(results: Sequence[Result]) -> str:
    """How several results came out, the gravest first."""
    verdicts = [result.verdict for result in results]
    counts = [f"{verdicts.count(v)} {v}" for v in reversed(Verdict) if v in verdicts]
    return f"{len(results)} results: {', '.join(counts)}"


def ledger_summary(outcome: Outcome) -> str:
    """How many entries ended in each way, and which were not judged."""
    counts = Counter(entry.status for entry in outcome.ledger)
    totals = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    clauses = (totals, open_clause(outcome.ledger), *unjudged_clauses(outcome.ledger))
    return sentence("; ".join(filter(None, clauses)))


def _graded(evidence: str) -> str:
    """A grade of evidence, and what it means."""
    return next((f"{g} ({meaning})" for g, meaning in EVIDENCE.items() if g == evidence), evidence)


def findings(outcome: Outcome) -> Iterator[tuple[str, str]]:
    """All that there is to say about a candidate, as labelled sentences."""
    if outcome.reason:
        yield "Why", sentence(outcome.reason)
    if outcome.culprit:
        yield "Enters at", outcome.culprit
    if source := outcome.source:
        yield "First wrong line", f"{source}: {source.text}" if source.text else str(source)
    for rank, cause in enumerate(outcome.causes):
        share = f" (explains {cause.fit:.0%} of the error)" if 0 < cause.fit < 0.995 else ""
        label = "Also possible" if rank else "Likeliest cause"
        yield (
            "Of note" if outcome.verdict is Verdict.ROUNDING else label,
            sentence(cause.text + share),
        )
        if rank == 0 and outcome.verdict is not Verdict.ROUNDING:
            yield "What to change", cause.fix
    if outcome.ledger:
        yield "Ledger", ledger_summary(outcome)
    if outcome.arithmetic:
        grade = f". Evidence: {_graded(outcome.evidence)}." if outcome.evidence else ""
        yield "Arithmetic", f"{outcome.arithmetic}, {outcome.execution}{grade}"
    if tolerance := outcome.supported_tolerance:
        pair = f"rtol={number(tolerance.rtol)}, atol={number(tolerance.atol)}"
        yield "Supported tolerance", f"{pair} covers the budget of every tensor."
    for note in outcome.notes:
        yield "Note", note
