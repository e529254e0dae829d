"""A Result's numbers as tables, which every kind of report and the app then show."""

import csv
import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, get_args

from lab.report.text import spreadsheet_literal
from lab.results import Outcome, Result, Role, Table, TensorDiff, Verdict
from lab.results.exhibits import Cell
from lab.results.ledger import ALLOWANCES, Status

GLOSSARY = {
    "Candidate": "What is judged against the reference, the plain definition in float64.",
    "Verdict": "Rounding: the error is within what the arithmetic allows. Mismatch: it is not. "
    "Inconclusive: rounding could hide a large fault, or something asked for is missing.",
    "Run": "Native: really executed. Emulated: modelled by the lab, with the grade of the evidence "
    "for that model. Supplied: read from your data.",
    "Budget used": "The error over what rounding allows, by the worst element or the RMS, "
    "whichever is more. The limit is 1.",
    "Errors of": "The tensor that decided the verdict, whose errors the row gives.",
    "Band used": "How far the loss stayed from the reference's, over how far rounding alone moves "
    "it. The limit is 1.",
    "Final loss": "The mean over the last steps.",
    "Wrong step": "The first step that is wrong even when taken from the reference's own state.",
    "Lost (%)": "The share of gradients, updates or steps that underflowed or rounded away.",
    "Max error": "The largest absolute difference from the reference.",
    "RMS error": "The root mean square of the difference from the reference.",
    "Max ULPs": "The largest error in steps between neighbouring stored numbers. It is large "
    "wherever terms cancel to nearly zero.",
    "SNR (dB)": "Signal over error, in decibels. Each 6 dB is one more correct bit.",
    "Cosine": "The cosine of the angle between the candidate's tensor and the reference's.",
    "NaN": "How many of the candidate's elements are NaN.",
    "Inf": "How many of the candidate's elements are infinite.",
    "Time (ms)": "How long a native candidate took.",
    "Tolerance": "Pass or fail under the rtol and atol that you gave.",
    "Flips": "Elements moved because rounding put a kink, such as a ReLU, on its other side.",
    "Could hide": "The largest fault that would still pass, as a share of the tensor's RMS.",
    "rtol": "With atol, a tolerance that the budget supports, for use in other tests.",
    "atol": "With rtol, a tolerance that the budget supports, for use in other tests.",
    "Quantiser SNR (dB)": "What the declared quantiser costs by itself, with no other rounding.",
}

Row = dict[str, Cell]

_DULL: dict[str, Cell] = {"NaN": 0, "Inf": 0, "Flips": 0, "Errors of": "outputs"}
_GRAVEST: dict[Cell, int] = {"mismatch": 0, "failed": 1, "inconclusive": 2, "rounding": 4, None: 5}


def _least(values: list[Any]) -> Any:
    return min(values, key=lambda value: (not math.isnan(value), value))


def _greatest(values: list[Any]) -> Any:
    return max(values, key=lambda value: (math.isnan(value), value))


# Each column: the field of `Metrics` behind it, and how several tensors combine.
_METRICS: dict[str, tuple[str, Callable[[list[Any]], Any]]] = {
    "Max error": ("max_error", _greatest),
    "RMS error": ("rms_error", _greatest),
    "Max ULPs": ("max_ulps", _greatest),
    "SNR (dB)": ("snr_db", _least),
    "Cosine": ("cosine", _least),
    "NaN": ("nans", sum),
    "Inf": ("infinities", sum),
}


def candidate_table(result: Result) -> Table:
    """One row for each candidate."""
    rows = [_candidate_row(outcome) for outcome in result.candidates]
    about = (
        "Errors are the outputs', unless a row names a tensor. The verdict covers gradients too."
    )
    return _table("candidates", "Candidates", about, rows)


def tensor_table(result: Result, role: Role | None = None) -> Table:
    """One row for each tensor of each candidate, or only for tensors of one role."""
    rows = [
        _tensor_row(outcome, tensor)
        for outcome in result.candidates
        for tensor in outcome.tensors
        if role in (None, tensor.role)
    ]
    if role is None:
        rows += [row for outcome in result.candidates for row in _unjudged_rows(outcome)]
    return _table(f"{role or 'all'}_tensors", "Every tensor", "", rows)


def ledger_table(result: Result) -> Table | None:
    """Each entry that had to be judged, those that were not first. None if none was recorded."""
    entries = [(outcome, entry) for outcome in result.candidates for entry in outcome.ledger]
    entries.sort(key=lambda pair: (get_args(Status).index(pair[1].status), not pair[1].allowance))
    rows: list[Row] = [
        {
            "Candidate": outcome.label if len(result.candidates) > 1 else None,
            "Entry": entry.name,
            "Status": entry.status,
            "Why": entry.reason or None,
            "Allowance": ALLOWANCES.get(entry.allowance),
        }
        for outcome, entry in entries
    ]
    about = "A pass needs each entry to be judged, waived by you, or exempt by a stated allowance."
    return _table("ledger", "Ledger", about, rows) if rows else None


def summary_table(result: Result) -> Table | None:
    """What stands beside the sentence: the candidates, or else the first table among exhibits."""
    if result.candidates:
        return candidate_table(result)
    return next((exhibit for exhibit in result.exhibits if isinstance(exhibit, Table)), None)


def main_table(result: Result) -> Table:
    """The fullest table of a result, for its CSV."""
    if (tensors := tensor_table(result)).rows:
        return tensors
    answer: Row = {"Verdict": str(result.verdict), "Answer": result.answer}
    tables = (exhibit for exhibit in result.exhibits if isinstance(exhibit, Table))
    return next(tables, None) or summary_table(result) or _table("answer", "Answer", "", [answer])


def gravest_first(table: Table) -> Table:
    """The rows by their verdict, if they have one, and otherwise in their order."""
    headings = [column.lower() for column in table.columns]
    if "verdict" not in headings:
        return table
    at = headings.index("verdict")
    rows = sorted(table.rows, key=lambda row: _GRAVEST.get(row[at], 3))
    return table.model_copy(update={"rows": tuple(rows)})


def for_reading(table: Table) -> Table:
    """What matters stays in sight: grave rows first, and no column that says nothing."""
    columns = table.columns
    order = [
        at
        for at, name in enumerate(columns)
        if name not in _DULL or any(row[at] not in (_DULL[name], None) for row in table.rows)
    ]
    if {"Verdict", "Tolerance"} <= set(columns):
        order.sort(key=lambda at: columns.index("Verdict") if columns[at] == "Tolerance" else at)
    rows = tuple(tuple(row[at] for at in order) for row in gravest_first(table).rows)
    return table.model_copy(update={"columns": tuple(columns[at] for at in order), "rows": rows})


def table_csv(table: Table) -> str:
    """A table as CSV, with numbers in full and with no text that a spreadsheet would run."""
    text = io.StringIO()
    rows: Iterable[Sequence[Cell]] = (table.columns, *table.rows)
    csv.writer(text).writerows([spreadsheet_literal(cell) for cell in row] for row in rows)
    return text.getvalue()


def _candidate_row(outcome: Outcome) -> Row:
    measured = [t for t in outcome.tensors if t.metrics or t.verdict == "mismatch"]
    shown = _deciding(outcome, measured)
    grade = f" (evidence: {outcome.evidence})" if outcome.evidence else ""
    subject = shown[0].name if len(shown) == 1 and shown[0].role != "output" else "outputs"
    errors: Row = {
        "Errors of": subject if shown else None,
        **{column: cell for column, cell in _metrics(shown).items() if column != "Cosine"},
        **{column: _metrics(measured)[column] for column in ("NaN", "Inf")},
    }
    hidden = [t.budget.hidden for t in shown if t.budget and t.verdict is Verdict.INCONCLUSIVE]
    return {
        "Candidate": outcome.label,
        "Verdict": str(outcome.verdict) if outcome.status == "ran" else outcome.status,
        "Run": outcome.execution + grade,
        "Budget used": _budget_used([*shown, *(t for t in outcome.tensors if t.role != "node")]),
        **(outcome.figures or {"Could hide": max(hidden, default=None), **errors}),
        "Time (ms)": None if outcome.seconds is None else 1000 * outcome.seconds,
        "Tolerance": _passes(outcome.within_tolerance),
    }


def _deciding(outcome: Outcome, measured: list[TensorDiff]) -> list[TensorDiff]:
    """The outputs, unless they are sound and the verdict comes from another tensor."""
    outputs = [tensor for tensor in measured if tensor.role == "output"]
    grave = [t for t in measured if t.verdict is outcome.verdict is not Verdict.ROUNDING]
    if not grave or any(tensor.role == "output" for tensor in grave):
        return outputs or measured
    return [max(grave, key=lambda t: (t.name == outcome.culprit, _budget_used([t]) or math.inf))]


def _tensor_row(outcome: Outcome, tensor: TensorDiff) -> Row:
    budget, outside = tensor.budget, tensor.outside_tolerance
    return {
        "Candidate": outcome.label,
        "Tensor": tensor.name,
        "Verdict": str(tensor.verdict) if tensor.verdict else None,
        "Budget used": _budget_used([tensor]),
        **_metrics([tensor]),
        "Flips": budget.flips if budget else None,
        "Could hide": budget.hidden if budget else None,
        "rtol": budget.supported.rtol if budget else None,
        "atol": budget.supported.atol if budget else None,
        "Quantiser SNR (dB)": tensor.quantisation.snr_db if tensor.quantisation else None,
        "Tolerance": _passes(None if outside is None else not outside),
        "Note": tensor.note or None,
    }


def _unjudged_rows(outcome: Outcome) -> Iterator[Row]:
    """A row for each entry of the ledger that was not judged, and so has no errors to show."""
    measured = {tensor.name for tensor in outcome.tensors}
    for entry in outcome.ledger:
        if entry.status != "judged" and entry.name not in measured:
            yield {
                "Candidate": outcome.label,
                "Tensor": entry.name,
                "Verdict": str(Verdict.INCONCLUSIVE) if entry.status == "open" else entry.status,
                "Note": entry.reason,
            }


def _metrics(tensors: Sequence[TensorDiff]) -> Row:
    """No size is shown that leaves out what is wrong: another shape, a NaN or an infinity."""
    each = [tensor.metrics for tensor in tensors if tensor.metrics]
    row: Row = {
        column: combine([getattr(metrics, field) for metrics in each]) if each else None
        for column, (field, combine) in _METRICS.items()
    }
    specials = [m.worst for m in each if m.special_mismatches and m.worst]
    if specials or any(t.verdict == "mismatch" and not t.metrics for t in tensors):
        row |= dict.fromkeys(row.keys() - {"NaN", "Inf"})
    if specials:
        row["Max error"] = _greatest([abs(worst.actual - worst.expected) for worst in specials])
    return row


def _budget_used(tensors: Sequence[TensorDiff]) -> float | None:
    shares = [share for t in tensors if t.budget for share in (t.budget.worst, t.budget.rms)]
    return _greatest(shares) if shares else None


def _passes(passed: bool | None) -> Cell:
    return None if passed is None else "pass" if passed else "fail"


def _table(name: str, title: str, about: str, rows: list[Row]) -> Table:
    """Columns in which no row has a value are left out."""
    headings = dict.fromkeys(column for row in rows for column in row)
    columns = [c for c in headings if any(row.get(c) is not None for row in rows)]
    cells = tuple(tuple(row.get(column) for column in columns) for row in rows)
    return Table(name=name, title=title, help=about, columns=tuple(columns), rows=cells)
