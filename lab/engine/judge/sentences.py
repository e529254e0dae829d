"""The one writer of what decided a verdict. Nothing reads its words back."""

import math
from collections.abc import Iterator, Sequence

from lab.engine.judge.judgement import Judgement
from lab.engine.judge.localise import Finding, Layers
from lab.engine.judge.subject import Remarks
from lab.engine.thresholds import THRESHOLDS as T
from lab.files.layout import listed
from lab.results import BudgetUse, Entry, TensorDiff, Verdict
from lab.results.ledger import open_clause, unjudged_clauses
from lab.results.outcome import all_of


def reason_for(
    verdict: Verdict, whole: Judgement, layers: Layers, ledger: Sequence[Entry], remarks: Remarks
) -> str:
    """A clause. It speaks of the first tensor with that verdict, as outputs precede gradients."""
    still_open, opening = open_clause(ledger), remarks.opening
    arithmetic = whole.arithmetic.name
    deciding = [tensor for tensor in whole.tensors if tensor.verdict is verdict]
    if layers.faults:
        reason = _faulty_layer(layers, whole)
    elif verdict is Verdict.ROUNDING and (layers.vouch_for_outputs and len(layers.judged) > 1):
        reason = _sound_layers(layers, arithmetic) + "".join(map(_quantiser, whole.tensors[:1]))
        reason += _amplified(whole)
    elif verdict is Verdict.ROUNDING:
        reason = _rounding(deciding, arithmetic) if deciding else _sound_layers(layers, arithmetic)
    elif still_open and verdict is Verdict.INCONCLUSIVE:
        reason = still_open
    elif deciding:
        describe = _mismatch if verdict is Verdict.MISMATCH else _inconclusive
        reason = describe(deciding[0], arithmetic)
    elif whole.formula:
        name, error = whole.formula
        reason = (
            f"it computes another function: run in float64 too, {_called(name)} is still off by "
            f"{_share(error)}, which {arithmetic} rounding hides"
        )
    elif verdict is Verdict.MISMATCH:
        reason = f"the error is within {arithmetic} rounding, but has the shape of a known mistake"
    else:
        reason = _doubtful_layer(layers, arithmetic)
    if opening:
        reason = opening if verdict is Verdict.ROUNDING else f"{opening}; {reason}"
    if verdict is Verdict.MISMATCH:
        return reason
    return "; ".join([reason, *remarks.caveats, *unjudged_clauses(ledger)])


def notes_on(layers: Layers) -> Iterator[str]:
    """Sentences on the faults after the first, and on the layers that were not judged."""
    for fault in layers.faults[1:4]:
        cause = "".join(f": {c.text}" for c in fault.causes[:1] if c.name != "unknown")
        yield f"A further fault: {fault.name} {_own_error(fault)}{cause}."
    if rest := [fault.name for fault in layers.faults[4:]]:
        yield f"Also beyond their budgets: {listed(rest)}."
    yield from (finding.note for finding in layers.findings if finding.note)


def _faulty_layer(layers: Layers, whole: Judgement) -> str:
    first, noun, count = layers.faults[0], layers.noun, len(layers.faults)
    arithmetic = first.region.arithmetic.name
    others = f" (the first of {count} such {noun}s)" if count > 1 else ""
    if first.claim:
        return first.claim + others
    if first.formula:
        return (
            f"one {noun} computes another function: run in float64 too, it is still off by "
            f"{_share(first.formula)}, which {arithmetic} rounding hides{others}"
        )
    use = first.diff.budget if first.diff else None
    if use and max(use.worst, use.rms) <= 1 and first.own < use.hidden:
        return f"one {noun} computes another function, by less than rounding moves it{others}"
    what = "result" if first.region.role == "output" else first.region.role
    part = f"one {noun}" if noun == "tensor" else f"one {noun}'s {what}"
    subject = part if first.layer else _called(first.region.name)
    if not math.isfinite(first.own) and first.diff:
        return _mismatch(first.diff, arithmetic) + others
    text = f"{subject} {_own_error(first)} on the inputs that it really received{others}"
    if use and 1 < max(use.worst, use.rms) < 1e30:
        text += _allowed(use, first.own, arithmetic)
    is_hidden = whole.verdict is Verdict.ROUNDING and not first.region.is_port
    if is_hidden and not any(t.quantisation for t in whole.tensors):
        text += f", although later {noun}s hide that on these inputs"
    return text


def _doubtful_layer(layers: Layers, arithmetic: str) -> str:
    for finding in layers.judged:
        if finding.verdict is not Verdict.ROUNDING:
            excused = f"{finding.name} was not judged, as {finding.excuse}"
            return _inconclusive(finding.diff, arithmetic) if finding.diff else excused
    return "there are no elements to compare"


def _own_error(finding: Finding) -> str:
    return f"is off by {_share(finding.own)}" if math.isfinite(finding.own) else "is wrong"


def _sound_layers(layers: Layers, arithmetic: str) -> str:
    widest = max(layers.judged, key=lambda finding: finding.hidden)
    hidden = sorted(finding.hidden for finding in layers.judged)
    typical = hidden[len(hidden) // 2]
    within = f"within {arithmetic} rounding"
    if len(hidden) == 1:
        return f"{_called(widest.name)} is {within}, and a fault below {_share(typical)} could hide"
    text = (
        f"{all_of(len(hidden))} tensors along the model are {within} of what their inputs should "
        f"give, and a fault below {_share(typical)} of a typical one could hide"
    )
    if widest.hidden > 1.5 * typical:
        text += f" ({_share(widest.hidden)} at most, in {_called(widest.name, layers.noun)})"
    return text


def _amplified(whole: Judgement) -> str:
    """A sound model may still be too sensitive for its arithmetic."""
    blurred = (t for t in whole.tensors if t.verdict is Verdict.INCONCLUSIVE and t.role == "output")
    error, name = max(((_relative(t), t.name) for t in blurred), default=(0, ""))
    if error < T.hopeless:
        return ""
    return f"; the model amplifies that rounding, so {_called(name)} differs by {_share(error)}"


def _rounding(tensors: Sequence[TensorDiff], arithmetic: str) -> str:
    hidden = {t.name: t.budget.hidden for t in tensors if t.budget and t.budget.hidden}
    first = next((tensor for tensor in tensors if tensor.name in hidden), tensors[0])
    error, name = _relative(first), _called(first.name)
    if len(tensors) > 1:
        text = f"{all_of(len(tensors))} tensors are within {arithmetic} rounding"
        text += f"; {name} differs by {_share(error)}" if error else ""
    elif error:
        text = f"{name} differs by {_share(error)}, which is within {arithmetic} rounding"
    else:
        is_exact = first.metrics and not first.metrics.max_error
        text = f"{name} is " + ("exact" if is_exact else f"within {arithmetic} rounding")
    text += _quantiser(tensors[0])
    if not hidden:
        return text
    whose = name if len(tensors) > 1 and not error else "it"
    text += f", and a fault below {_share(hidden[first.name])} of {whose} could hide"
    widest = max(hidden, key=lambda name: hidden[name])
    if hidden[widest] > 3 * hidden[first.name]:
        text += f" ({_share(hidden[widest])} of {_called(widest)})"
    return text


def _relative(tensor: TensorDiff) -> float:
    """The RMS error over the RMS value, or 0 where that says nothing of the candidate."""
    sizes, use = tensor.metrics, tensor.budget
    if not (sizes and sizes.rms_expected and use and use.hidden) or tensor.quantisation:
        return 0.0
    return sizes.rms_error / sizes.rms_expected


def _allowed(use: BudgetUse, error: float, arithmetic: str) -> str:
    if 0 < 1.2 * use.hidden < error:
        return f", where {arithmetic} rounding allows {_share(use.hidden)}"
    if use.beyond:
        return f", with {_values(use.beyond)} beyond {arithmetic} rounding"
    return f", which is beyond {arithmetic} rounding"


def _values(count: int) -> str:
    return "one value" if count == 1 else f"{count:,} values"


def _quantiser(tensor: TensorDiff) -> str:
    cost = tensor.quantisation
    return (
        f", with {cost.snr_db:.0f} dB of SNR left by the declared quantiser"
        if cost and cost.rms_error
        else ""
    )


def _mismatch(tensor: TensorDiff, arithmetic: str) -> str:
    if tensor.metrics is None or tensor.budget is None or tensor.budget.element is None:
        return f"{_called(tensor.name)} cannot be compared: {tensor.note}"
    use, element = tensor.budget, tensor.budget.element
    where = f" at {list(element.index)}" if element.index else ""
    digits = 17 if f"{element.actual:.6g}" == f"{element.expected:.6g}" else 6
    values = (
        f"is {element.actual:.{digits}g}{where}, where {element.expected:.{digits}g} is expected"
    )
    if use.worst >= 1e30:  # not finite, or a whole number, which has no budget
        return f"{_called(tensor.name)} {values}"
    is_local = 0 < use.beyond < math.prod(tensor.shape) / 100 and use.worst > use.rms
    if use.rms > 1 and not is_local and (error := _relative(tensor)):
        return f"{_called(tensor.name)} is off by {_share(error)}{_allowed(use, error, arithmetic)}"
    return (
        f"{_called(tensor.name)} is off by {abs(element.actual - element.expected):.2g}{where}, "
        f"where {element.expected:.6g} is expected{_allowed(use, 0, arithmetic)}"
    )


def _inconclusive(tensor: TensorDiff, arithmetic: str) -> str:
    if tensor.metrics and tensor.metrics.nans and not tensor.metrics.rms_expected:
        return f"{_called(tensor.name)} is NaN on both sides, so there is nothing to compare"
    hidden = tensor.budget.hidden if tensor.budget else 0.0
    size = f"a fault of {_share(hidden)}" if 0 < hidden < 1 else "a fault of about its own size"
    rounding = "its quantisers' rounding" if tensor.quantisation else f"{arithmetic} rounding"
    return (
        f"{rounding} alone can move {_called(tensor.name)} so far that {size} could "
        "hide; try a finer arithmetic or better-conditioned inputs"
    )


def _called(name: str, noun: str = "tensor") -> str:
    """Exporters name tensors by number, which would read as a value."""
    return name if name[:1].isalpha() else f"{noun} {name}"


def _share(share: float) -> str:
    """A percentage where that reads well."""
    if 10 <= share < 1e6:
        return f"{float(f'{share:.2g}'):,.0f} times its size"
    if 1e-4 <= share < 10:
        return f"{float(f'{100 * share:.2g}'):g}%"
    plain = f"{share:.0e}".replace("-0", "-").replace("+0", "").replace("+", "")
    return plain if share < 1 else f"{plain} times its size"
