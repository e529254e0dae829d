"""The evidence of a run, as charts and tables. What has nothing to show is left out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lab.results import Curves, Exhibit, Grid, Mark, Series, Table
from lab.training.curves import REFERENCE, gap, gap_chart, loss_chart, over_steps
from lab.training.findings import final_loss, wrong_step
from lab.training.runs import Candidate, Run
from lab.training.side_by_side import SideBySide

_LOSS, _LAYERS, _LOST = "Loss", "By layer", "Underflow and stalls"


def exhibits_of(runs: SideBySide) -> Iterator[Exhibit]:
    """The most telling come first."""
    reference, candidates = runs.reference, runs.candidates
    losses = {run.label: run.losses for run in runs.runs}
    marks = [mark for candidate in candidates for mark in _marks(candidate, reference)]
    yield loss_chart(losses, [], _LOSS)
    yield gap_chart(losses, list(_bands(runs)), marks, _LOSS)
    yield _summary(runs)
    if reference.scores:
        yield _held_out(runs)
    if any(candidate.snapshots for candidate in candidates):
        yield from _by_layer(candidates)
        yield from _lost(candidates)
    if any(candidate.learner.setup.policy.dynamic_scale for candidate in candidates):
        yield _loss_scale(candidates)
    if any(reference.ranges.values()):
        yield _ranges(runs.runs)


def score_name(runs: SideBySide) -> str:
    """What the held-out data measures."""
    return "held-out accuracy (%)" if runs.scores_accuracy else "held-out loss"


def _marks(candidate: Candidate, reference: Run) -> Iterator[Mark]:
    divergence = candidate.learner.divergence
    events = {
        "takes a wrong step": wrong_step(candidate),
        "leaves the band": candidate.departure(reference),
        "diverges": divergence.step if divergence else None,
    }
    return (Mark(label=f"{candidate.label} {what}", x=x) for what, x in events.items() if x)


def _bands(runs: SideBySide) -> Iterator[Series]:
    """One for each pair of controls, in the colour of the first candidate that it serves."""
    first = {id(candidate.controls): candidate for candidate in reversed(runs.candidates)}
    bands = {c.label: c.band(runs.reference) for c in reversed(first.values())}
    gaps = [gap(candidate.losses, runs.reference.losses) for candidate in runs.candidates]
    drawn = np.concatenate([*gaps, *(limits / 10 for limits in bands.values())])
    floor = drawn[drawn > 0].min(initial=1.0)  # a log axis has no zero to fill from
    for label, limits in bands.items():
        yield over_steps(label, limits, style="band", low=np.full(len(limits), floor))


def _summary(runs: SideBySide) -> Table:
    def row(run: Run) -> dict[str, Any]:
        divergence = run.learner.divergence
        cells = {"run": run.label, "steps": len(run.steps), "final loss": final_loss(run)}
        if run.scores:
            cells[score_name(runs)] = run.scores[max(run.scores)]
        if isinstance(run, Candidate):
            cells["wrong step"] = wrong_step(run)
            cells["leaves band at"] = run.departure(runs.reference)
            cells["skipped steps"] = int(run.history("skipped").sum())
        return cells | {
            "diverges at": divergence and divergence.step,
            "in layer": divergence and divergence.layer,
        }

    rows = [row(run) for run in runs.runs]
    columns = tuple(dict.fromkeys(name for cells in (rows[-1], *rows) for name in cells))
    return Table(
        name="runs",
        title="How each run ended",
        help="The final loss is a mean over the last 15 steps. A wrong step is wrong even when "
        "taken from the reference's own state; leaving the band without one is accumulated drift.",
        section=_LOSS,
        columns=columns,
        rows=tuple(tuple(cells.get(name) for name in columns) for cells in rows),
    )


def _sampled(label: str, values: Mapping[int, float]) -> Series:
    x, y = np.array(list(values), dtype=int), np.array(list(values.values()), dtype=float)
    return Series(label=label, x=x, y=y, style="dashed" if label == REFERENCE else "line")


def _held_out(runs: SideBySide) -> Curves:
    return Curves(
        name="accuracy" if runs.scores_accuracy else "held_out_loss",
        title="Held-out accuracy" if runs.scores_accuracy else "Held-out loss",
        help="In evaluation mode, in each run's own arithmetic, on samples that no run trains on.",
        x_label="step",
        y_label=score_name(runs),
        series=tuple(_sampled(run.label, run.scores) for run in (*runs.candidates, runs.reference)),
    )


def _by_layer(candidates: Sequence[Candidate]) -> Iterator[Grid]:
    steps = sorted({step for candidate in candidates for step in candidate.snapshots})
    layers = tuple(next(s for c in candidates for s in c.snapshots.values()).drift)

    def grid(measure: str, **words: Any) -> Grid:
        def panel(candidate: Candidate) -> Any:
            taken = {step: getattr(s, measure) for step, s in candidate.snapshots.items()}
            return np.array([[taken.get(s, {}).get(n, math.nan) for s in steps] for n in layers])

        panels = {candidate.label: panel(candidate) for candidate in candidates}
        axes: dict[str, Any] = {"x_label": "step", "y_label": "layer", "scale": "log"}
        return Grid(
            section=_LAYERS, columns=tuple(steps), rows=layers, panels=panels, **axes, **words
        )

    yield grid(
        "drift",
        name="weight_drift",
        title="Weight drift",
        help="How far each layer's weights are from the reference's, as a share of their size.",
        value_label="relative distance",
    )
    yield grid(
        "disagreement",
        name="gradient_agreement",
        title="Gradient agreement",
        help="The candidate's gradient against float64 at the same weights, so drift has no part "
        "in it. 0 is the same direction, and 1 is unrelated or all lost.",
        value_label="1 - cosine",
    )


def _lost(candidates: Sequence[Candidate]) -> Iterator[Curves]:
    yield Curves(
        name="underflow",
        title="Gradients that underflow",
        help="Elements of the gradients of weights and of layers' outputs that are 0 in the "
        "candidate but not in float64.",
        section=_LOST,
        x_label="step",
        y_label="share of gradients (%)",
        series=tuple(
            _sampled(c.label, {step: 100 * s.underflow for step, s in c.snapshots.items()})
            for c in candidates
        ),
    )
    shares = {c.label: 100 * c.history("rounded_away") for c in candidates}
    if all(np.isnan(share).all() for share in shares.values()):
        return
    yield Curves(
        name="rounded_away",
        title="Updates that round away",
        help="Weights that the optimiser moved and rounding put back. Stochastic rounding makes up "
        "for them on average. It is not measured for a native run's fp32 weights.",
        section=_LOST,
        x_label="step",
        y_label="share of updates (%)",
        series=tuple(over_steps(label, share) for label, share in shares.items()),
    )


def _loss_scale(candidates: Sequence[Candidate]) -> Curves:
    series = []
    for candidate in candidates:
        scales, skipped = candidate.history("scale"), np.flatnonzero(candidate.history("skipped"))
        series.append(over_steps(candidate.label, scales))
        if len(skipped):
            label = f"{candidate.label} skipped"
            series.append(Series(label=label, x=skipped + 1, y=scales[skipped], style="points"))
    return Curves(
        name="loss_scale",
        title="Loss scale and skipped steps",
        help="A step whose gradients overflow is skipped, and the scale is halved.",
        x_label="step",
        y_label="loss scale",
        y_scale="log",
        series=tuple(series),
    )


def _ranges(runs: Sequence[Run]) -> Curves:
    series = []
    for run in runs:
        for layer in next(iter(run.ranges.values()), {}):
            low, high = np.array([ranges[layer] for ranges in run.ranges.values()]).T
            # Down one end and back along the other, with a break between them.
            x = np.array([*run.ranges, math.nan, *run.ranges])
            y = np.concatenate([high, [math.nan], low])
            style: Any = "dashed" if run.label == REFERENCE else "line"
            series.append(Series(label=f"{layer} in {run.label}", x=x, y=y, style=style))
    return Curves(
        name="quantiser_ranges",
        title="Quantiser ranges",
        help="The two ends of the range that each layer's observer holds for its folded weight.",
        section="Quantisation",
        x_label="step",
        y_label="folded weight",
        series=tuple(series),
    )
