"""What each format costs, by block and by kind of weight, and where each weight is stored."""

import numpy as np

from lab.frontends.weights import names
from lab.frontends.weights.audit import Audit, Weight
from lab.frontends.weights.conventions import grouped
from lab.frontends.weights.outcome import decibels, judged_weights, layout_of
from lab.results import Exhibit, Grid, Table, Verdict

_COST = "Cost"


def exhibits_of(audit: Audit) -> list[Exhibit]:
    judged = judged_weights(audit)
    return [_cost_by_block(judged), _cost_by_kind(judged), _places(audit)] if judged else []


def _by_kind(weights: list[Weight]) -> dict[str, list[Weight]]:
    """Under short labels: the kinds within blocks lose what they all begin with."""
    kinds = grouped(weights, lambda weight: names.kind(weight.name))
    starts = {kind.partition("*.")[0] + "*." for kind in kinds if "*." in kind}
    start = starts.pop() if len(starts) == 1 else ""
    labels = [kind.removeprefix(start).removesuffix(".weight") for kind in kinds]
    return dict(zip(labels, kinds.values(), strict=True)) if len({*labels}) == len(kinds) else kinds


def _cost_by_block(weights: list[Weight]) -> Grid:
    shown = [weight for weight in weights if weight.worst.tally.relative_error] or weights
    kinds = _by_kind(shown)
    blocks = sorted({names.numbers(weight.name)[:1] for weight in shown})
    costs = np.full((len(kinds), len(blocks)), np.nan)
    for row, members in zip(costs, kinds.values(), strict=True):
        for weight in members:
            at = blocks.index(names.numbers(weight.name)[:1])
            row[at] = np.fmax(row[at], min(100 * weight.worst.tally.relative_error, 1e6))
    return Grid(
        name="cost",
        title="Error of each weight, by block and kind",
        help="The RMS error as a share of the weight's RMS. Weights stored exactly are left out.",
        section=_COST,
        x_label="block",
        y_label="",
        value_label="error (%)",
        columns=tuple(str(block[0]) if block else "no block" for block in blocks),
        rows=tuple(kinds),
        panels={"": costs},
    )


def _cost_by_kind(weights: list[Weight]) -> Table:
    rows = []
    for label, members in _by_kind(weights).items():
        formats = ", ".join(dict.fromkeys(weight.format for weight in members))
        errors = [weight.worst.tally.relative_error for weight in members]
        verdict = Verdict.worst(weight.verdict for weight in members)
        size, typical = sum(weight.reference.size for weight in members), float(np.median(errors))
        rows.append((label, str(verdict), formats, size, 100 * typical, 100 * max(errors)))
    return Table(
        name="kinds",
        title="Cost by kind of weight",
        section=_COST,
        columns=("Kind", "Verdict", "Format", "Values", "Typical error (%)", "Worst error (%)"),
        rows=tuple(rows),
    )


def _places(audit: Audit) -> Table:
    rows = [
        (
            weight.name,
            str(weight.verdict),
            finding.piece.candidate.name,
            finding.piece.candidate.grid.name,
            layout_of(finding) or None,
            decibels(finding.tally.relative_error),
            weight.cause.text if weight.cause else None,
        )
        for weight in judged_weights(audit)
        for finding in weight.findings
    ]
    return Table(
        name="places",
        title="Places",
        help="Where the candidate holds each weight of the reference, and how.",
        columns=("Weight", "Verdict", "Stored in", "Format", "Layout", "SNR (dB)", "Cause"),
        rows=tuple(rows),
    )
