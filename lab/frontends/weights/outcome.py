"""An audit as an Outcome: its sentence, its causes, its notes and a row for each weight."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from lab.files.layout import listed
from lab.frontends.weights.audit import EXPLAINED, Audit, Weight
from lab.frontends.weights.findings import Finding
from lab.frontends.weights.stored import by_group
from lab.results import (
    BudgetUse,
    Cause,
    Element,
    Entry,
    ErrorMap,
    Measure,
    Metrics,
    Outcome,
    TensorDiff,
    Tolerance,
    Verdict,
)
from lab.results.ledger import open_clause, unjudged_clauses
from lab.results.maps import choose_block

_CALIBRATED = (
    "Weights alone cannot show that this was fitted to the right activations, nor rule out a fault "
    "as small and even as the fitting. Run lab.check on real inputs for that."
)


def outcome_of(audit: Audit, arithmetic: str = "", *, maps_cost: bool = True) -> Outcome:
    """The weights that are wrong get a heatmap, or else the costliest, if `maps_cost`."""
    judged = judged_weights(audit)
    wrong = [weight for weight in audit.wrong if weight.findings]
    costliest = sorted(judged, key=lambda weight: -weight.worst.tally.relative_error)[:1]
    mapped = wrong[:EXPLAINED] or (costliest if maps_cost else [])
    return Outcome(
        label=audit.candidate.label,
        execution="supplied",
        arithmetic=arithmetic,
        verdict=audit.verdict,
        reason=_reason(audit, judged),
        tensors=tuple(_tensor(weight, weight in mapped) for weight in judged),
        causes=tuple(_causes(audit)),
        culprit=next(iter([*audit.wrong_settings, *(weight.name for weight in audit.wrong)]), None),
        notes=tuple(_notes(audit, judged)),
        ledger=audit.ledger,
    )


def judged_weights(audit: Audit) -> list[Weight]:
    return [w for w in audit.weights.values() if w.findings and w.entry.status != "waived"]


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:,.0%}"


def _reason(audit: Audit, judged: list[Weight]) -> str:
    if audit.wrong_settings and audit.wrong_settings.keys() <= audit.weights.keys():
        return "a weight is not stored as its loader reads it"
    if audit.wrong_settings:
        return "a setting and some weights are wrong" if audit.wrong else "a setting is wrong"
    if audit.wrong:
        return _fault(audit)
    if audit.verdict is Verdict.INCONCLUSIVE:
        return open_clause(audit.ledger) or "no weight is left to judge"
    sizes: Counter[str] = Counter()
    for weight in judged:
        sizes[weight.format] += weight.reference.size
    formats = listed([name for name, _ in sizes.most_common()], 4)
    noise, signal = (sum(w.worst.tally.squares[at] for w in judged) for at in (2, 1))
    every = f"all {len(judged):,} weights are" if len(judged) > 1 else "the weight is"
    calibrated = sum(weight.entry.allowance == "calibrated" for weight in judged)
    if not noise and not calibrated:
        clauses = [f"{every} stored exactly ({formats})"]
    else:
        limit = "within what calibration leaves in" if calibrated else "within the step of"
        cost = percent(math.sqrt(noise / signal)) if signal else "nothing"
        clauses = [f"{every} {limit} {formats}, which costs {cost} of their RMS"]
    if calibrated:
        clauses.append(
            f"weights alone cannot show that the {calibrated:,} calibrated ones fit well"
        )
    unjudged = unjudged_clauses(reported_entries(audit))
    return "; ".join(
        [*clauses, *rounded_reference_clause(audit), *unjudged, *_settings_clause(audit)]
    )


def _settings_clause(audit: Audit) -> Iterator[str]:
    """Only the settings that the lab knows are compared, and a pass must not suggest more."""
    if count := audit.compared_settings:
        agree = "one setting agrees" if count == 1 else f"{count} settings agree"
        yield f"{agree} with the source, and the model's others were not compared"
    elif audit.candidate.metadata or audit.candidate.config:
        yield "the model's settings were not compared with the source's"


def reported_entries(audit: Audit) -> list[Entry]:
    """The ledger without its tables and counters, which no sentence need mention."""
    return [entry for entry in audit.ledger if entry.allowance != "no_weight"]


def rounded_reference_clause(audit: Audit) -> Iterator[str]:
    """It is there if the reference was cast to 16 bits after the candidate was made."""
    rounded = [w for w in audit.weights.values() if w.entry.allowance == "rounded_reference"]
    if rounded:
        yield (
            f"the reference's weights were rounded to {rounded[0].reference.grid.name} after the "
            "candidate was made, so a fault within that rounding could hide in them"
        )


def _fault(audit: Audit) -> str:
    first, others = audit.wrong[0], len(audit.wrong) - 1
    if first.cause and first.cause.name == "shape":
        text = "a weight does not have its source's shape"
    else:
        finding = first.worst
        tensor, total = finding.piece.candidate, finding.tally
        subject = "a weight" if tensor.name == first.name else tensor.name
        size = f"by {percent(total.relative_error)} of its RMS, " if total.squares[1] else ""
        if total.not_finite:
            size = ""
        text = f"{subject} is off {size}in a way that {tensor.grid.name} does not explain"
    if others:
        text += (
            ", and one more weight is wrong" if others == 1 else f", and {others:,} more are wrong"
        )
    return text


def _causes(audit: Audit) -> Iterator[Cause]:
    """The settings', and then each other kind of cause once, with the weight that shows it."""
    yield from audit.wrong_settings.values()
    seen = {cause.name for cause in audit.wrong_settings.values()}
    for weight in audit.wrong:
        if (cause := weight.cause) and cause.name not in seen:
            where = f"in {weight.name}, " if seen else ""
            seen.add(cause.name)
            yield cause.model_copy(update={"text": where + cause.text})


def _notes(audit: Audit, judged: list[Weight]) -> Iterator[str]:
    findings = [(weight.name, each) for weight in judged for each in weight.findings]
    if fitted := [w.name for w in judged if w.entry.allowance and w.worst.standing == "fitted"]:
        yield (
            f"Beyond the nearest level, but evenly, as GPTQ's compensation and clipping leave "
            f"weights: {listed(fitted, 2)}. {_CALIBRATED}"
        )
    if rescaled := [name for name, each in findings if each.is_rescaled and each.scaling.is_proven]:
        yield (
            f"Scales were moved between layers, as AWQ and SmoothQuant do, and were judged to "
            f"cancel: {listed(rescaled, 2)}."
        )
    if len(audit.wrong) > 1:
        yield f"Wrong: {listed([weight.name for weight in audit.wrong], 12)}."
    if any(layout_of(each) for _, each in findings):
        yield (
            "Some weights are laid out otherwise than in the source, as the table of places shows. "
            "Only a run can show that the engine reads them that way."
        )


def layout_of(finding: Finding) -> str:
    """How a piece lies, where that differs from the source."""
    piece = finding.piece
    held = len(piece.lines) * piece.length
    words = {
        "transposed": piece.is_transposed,
        "heads interleaved": piece.is_reordered,
        f"part of a larger tensor, from line {piece.lines.min():,}": held < piece.candidate.size,
        "split": held < piece.reference.size,
        f"weight {piece.offset:+g}": bool(piece.offset),
        "rescaled": finding.is_rescaled,
    }
    return ", ".join(word for word, applies in words.items() if applies)


def _tensor(weight: Weight, has_map: bool) -> TensorDiff:
    finding = weight.worst
    piece, total = finding.piece, finding.tally
    line, position = int(piece.reference_lines[total.worst_at[0]]), total.worst_at[1]
    shape, order = piece.reference.shape, piece.reference_view.order
    turned = np.unravel_index(line * piece.length + position, [shape[axis] for axis in order])
    index = tuple(int(turned[at]) for at in np.argsort(order))
    element = Element(index=index, actual=total.worst_pair[0], expected=total.worst_pair[1])
    stored, source, error = total.squares[:3]
    is_nan = math.isnan(total.worst_pair[0])
    metrics = Metrics(
        max_error=total.max_error,
        rms_error=math.sqrt(error / total.count),
        max_ulps=total.max_steps,
        snr_db=decibels(total.relative_error),
        cosine=(stored + source - error) / (2 * math.sqrt(stored * source) or 1) if error else 1.0,
        rms_expected=math.sqrt(source / total.count),
        nans=total.not_finite if is_nan else 0,
        infinities=0 if is_nan else total.not_finite,
        special_mismatches=total.not_finite,
        worst=element,
    )
    is_allowed = finding.standing == "fitted" and weight.verdict is Verdict.ROUNDING
    budget = BudgetUse(
        worst=min(total.worst, 1.0) if is_allowed else total.worst,
        rms=max(total.rms_steps / (0.9 if is_allowed else total.rms_limit), total.lean),
        element=element,
        beyond=0 if is_allowed else total.beyond,
        flips=0,
        hidden=total.hidden,
        supported=Tolerance(atol=max(total.max_limit, total.max_error * is_allowed)),
    )
    return TensorDiff(
        name=weight.name,
        role="weight",
        shape=shape,
        verdict=weight.verdict,
        note=f"{weight.format} in {weight.stored_as}",
        metrics=metrics,
        budget=budget,
        map=_error_map(finding) if has_map else None,
    )


def decibels(relative_error: float) -> float:
    """The SNR of an error of this share."""
    return -20 * math.log10(relative_error) if relative_error else math.inf


@np.errstate(all="ignore")
def _error_map(finding: Finding) -> ErrorMap:
    """In the layout of the reference, with the worst element of each cell."""
    piece = finding.piece
    shape, (order, split) = piece.reference.shape, piece.reference_view
    block = np.array(choose_block(shape))
    counts = -(-np.array(shape, int) // block)

    def cells_along(axes: tuple[int, ...], flat: np.ndarray) -> np.ndarray:
        """The share of a cell's flat position that these axes give."""
        at = np.unravel_index(flat, [shape[axis] for axis in axes]) if axes else ()
        parts = (i // block[a] * counts[a + 1 :].prod() for i, a in zip(at, axes, strict=True))
        return np.asarray(sum(parts, np.zeros(len(flat), int)))

    across, groups = np.unique(
        cells_along(order[split:], np.arange(piece.length)), return_inverse=True
    )
    measures: dict[Measure, np.ndarray] = {
        name: np.zeros(counts.prod(), np.float32) for name in ("budgets", "error")
    }
    for at, decoded, expected in finding.blocks():
        cells = cells_along(order[:split], piece.reference_lines[at])[:, None] + across
        sizes = finding.empty_tally().add(decoded, expected), np.abs(decoded.values - expected)
        for kept, each in zip(measures.values(), sizes, strict=True):
            np.maximum.at(kept, cells, by_group(np.maximum, each, groups))
    shaped = {name: cells.reshape(counts) for name, cells in measures.items()}
    return ErrorMap(block=tuple(block.tolist()), measures=shaped)
