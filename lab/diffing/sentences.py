"""The words for what `diff` finds. Nothing here decides a verdict."""

from collections.abc import Sequence

import numpy as np

from lab.diffing.baseline import Budget, LineUse
from lab.diffing.default_tolerance import Allowance
from lab.diffing.findings import (
    Doubt,
    ElementsBeyond,
    Finding,
    Pair,
    RmsBeyond,
    Unused,
)
from lab.diffing.lines import Grid
from lab.diffing.thresholds import LIMITS
from lab.files.layout import Array, listed
from lab.files.pairing import Pairing
from lab.results import Cause, Element, TensorDiff, Tolerance, Verdict
from lab.results.ledger import Entry, open_clause, unjudged_clauses
from lab.results.outcome import all_of

_NAMES_IN_A_SENTENCE = 3
_ALL_NAMES = 10_000
_UNUSED = {
    Unused.MISSING: "there is no baseline for {}",
    Unused.EQUAL: "the baseline equals the expected, and so sets no budget, for {}",
    Unused.NOT_FINITE: "the baseline's NaNs or infinities differ, so it sets no budget, for {}",
    Unused.TOO_PRECISE: "the baseline is in a finer precision, and so sets no budget, for {}",
}


def reason(
    findings: list[Finding],
    tensors: list[TensorDiff],
    pairing: Pairing,
    ledger: Sequence[Entry],
    rows: Sequence[TensorDiff],
) -> str:
    """The sentence, without its verdict and its first cause. `rows` are mismatches of no pair."""
    verdict = Verdict.worst(finding.verdict for finding in findings)
    deciding = [finding for finding in findings if finding.verdict is verdict]
    first = deciding[0]
    text = _agreement(findings, tensors) if verdict is Verdict.ROUNDING else _failure(first)
    if verdict is not Verdict.ROUNDING and len(deciding) > 1:
        text += f", the first of {len(deciding)} such tensors among {len(findings)}"
    asides = [pairing.how] if pairing.how else []
    if rows and verdict is not Verdict.MISMATCH:
        if rows[0].name in (*pairing.only_actual, *pairing.only_expected):
            text = f"the names differ ({'; '.join(_unpaired(pairing))}), though {text}"
        else:
            text = f"in {rows[0].name}, {rows[0].note}, though {text}"
    elif not (still_open := open_clause(ledger)):
        asides += unjudged_clauses(ledger)
    elif verdict is Verdict.ROUNDING:
        text = f"{still_open}; of the rest, {text}"
    else:
        asides.append(still_open)
    if asides := asides + _baseline_remarks(findings, _NAMES_IN_A_SENTENCE):
        text += f" ({'; '.join(asides)})"
    # The first cause, which ends the sentence, says how it is wrong. A second says where.
    return "; ".join([text, *_observations(first), *map(str, _causes(first)[1:2])])


def causes(mismatches: list[Finding]) -> list[Cause]:
    """Those of the tensor in the sentence first. Each of the others' names its tensor."""
    if not mismatches:
        return []
    unknown = Cause(name="unknown", text="no known pattern fits the error", fit=0.0)
    found = {cause.text: cause for cause in _causes(mismatches[0]) or [unknown]}
    for finding in mismatches[1:]:
        for cause in _causes(finding):
            text = f"in {finding.pair.name}, {cause.text}"
            named = Cause(name=cause.name, text=text, fit=cause.fit, estimate=cause.estimate)
            found.setdefault(cause.text, named)
    return list(found.values())


def tensor_note(finding: Finding) -> str:
    """What a tensor's row of numbers does not say."""
    pair, rule, limit = finding.pair, finding.rule, finding.limit
    if not finding.same_shape:
        shapes = f"its shape is {pair.actual.shape}, where {pair.expected.shape} is expected"
        return f"{shapes}; {_causes(finding)[0]}"
    parts = [f"{pair.actual.dtype.name} against {pair.expected.dtype.name}"]
    if isinstance(rule, Allowance):
        parts.append(f"the rule gives rtol={limit.rtol:.2g}, atol={limit.atol:.2g}")
    if finding.digits:
        parts.append(f"judged at the {finding.digits} written")
    if isinstance(rule, Budget):
        parts.append(f"the baseline is off by {_percent(rule.noise)}")
    return "; ".join(parts + _narrow_values(finding))


def notes(findings: list[Finding], tensors: list[TensorDiff]) -> list[str]:
    """How the pairs were judged."""
    found = [f"{r[0].upper()}{r[1:]}." for r in _baseline_remarks(findings, _ALL_NAMES)]
    shared = [t.name for t in tensors if (m := t.metrics) and m.nans and not m.special_mismatches]
    if shared:
        found.append(f"Both sides have NaN in the same places, which agrees: {listed(shared)}.")
    if any(isinstance(finding.rule, Budget) for finding in findings):
        found.append(
            "The baseline's own error against the expected sets the budget. The error may be "
            f"{LIMITS.noise_rms:g} times that in a tensor, {LIMITS.noise_line:g} in "
            f"a row or channel and {LIMITS.noise_element:g} in an element."
        )
    if any(isinstance(finding.rule, Allowance) for finding in findings):
        found.append(
            "With no op known there is no derived budget, so a rule decides. An element may be off "
            f"by {LIMITS.element_units} roundings of its own size plus the tensor's scale, and "
            f"the RMS by {LIMITS.rms_units}, in the given arithmetic or else the coarser dtype "
            "of each pair. Give a baseline, or rtol and atol, to use your own."
        )
    return found


def _agreement(findings: list[Finding], tensors: list[TensorDiff]) -> str:
    count = len(findings)
    subject = f"{findings[0].pair.name} is" if count == 1 else f"{all_of(count)} tensors are"
    rules = " and ".join(dict.fromkeys(map(_rule, findings)))
    largest = max(tensor.metrics.max_error for tensor in tensors if tensor.metrics)
    error = f"the largest error is {largest:.2g}" if largest else "every value is equal"
    if digits := list(dict.fromkeys(finding.digits for finding in findings if finding.digits)):
        rules += f", judged at the {' or '.join(digits[:_NAMES_IN_A_SENTENCE])} written"
    text = f"{subject} within {rules}; {error}"
    if nans := sum(tensor.metrics.nans for tensor in tensors if tensor.metrics):
        text += f"; both sides have NaN in the same {'place' if nans == 1 else f'{nans:,} places'}"
    if budgets := [(f.rule, f.pair.name) for f in findings if isinstance(f.rule, Budget)]:
        budget, name = max(budgets, key=lambda each: each[0].hidden)
        text += f"; a fault below {_percent(budget.hidden)} could hide"
        text += f" in {name}" if count > 1 else ""
        if budget.hidden_in_row > budget.hidden:
            text += f", or {_percent(budget.hidden_in_row)} in a single row"
    return text


def _rule(finding: Finding) -> str:
    match finding.rule:
        case Tolerance(rtol=rtol, atol=atol):
            return f"your tolerance (rtol={rtol:g}, atol={atol:g})"
        case Budget():
            return "the baseline's budget"
        case Allowance(name=name):
            return f"the default rule for {name}"
    return "the rule that integers must be equal"


def _failure(finding: Finding) -> str:
    pair, name, rule = finding.pair, finding.pair.name, _rule(finding)
    if not finding.same_shape:
        return f"{name} has the shape {pair.actual.shape}, where {pair.expected.shape} is expected"
    match finding.doubt, finding.rule:
        case Doubt.ONLY_NAN, _:
            return f"{name} holds nothing but NaN on both sides"
        case Doubt.WIDE_RULE, _:
            return (
                f"{rule} allows errors about as large as the values of {name}, so give rtol and "
                "atol"
            )
        case Doubt.FEW_DIGITS, _:
            return (
                f"{name} agrees to the {finding.digits} written, which leaves room for a large "
                "fault, so write more digits"
            )
        case Doubt.TYPED | Doubt.WIDE_VALUES, _ if isinstance(finding.excess, ElementsBeyond):
            return f"{name} differs ({_values(pair, finding.excess.worst)})"
        case Doubt.DEPTH, _:
            return (
                f"{name} is off by {_percent(finding.error or 0)}, which is beyond {rule}, but "
                "many layers of right code can err as much"
            )
        case Doubt.NOISY_BASELINE, Budget(noise=noise):
            return (
                f"the baseline of {name} is itself off by {_percent(noise)}, so a large fault "
                "could hide in all or part of it"
            )
    return _excess(finding)


def _excess(finding: Finding) -> str:
    pair, name, rule = finding.pair, finding.pair.name, _rule(finding)
    match finding.excess:
        case ElementsBeyond(worst=worst) if pair.actual.size == 1:
            return f"{name} is beyond {rule} ({_values(pair, worst)})"
        case ElementsBeyond(count=count, worst=worst):
            verb, which = ("is", "") if count == 1 else ("are", " the worst")
            return (
                f"{count:,} of {pair.actual.size:,} elements of {name} {verb} beyond {rule},{which}"
                f" at {list(worst.index)} ({_values(pair, worst)})"
            )
        case LineUse(share=share) as line:
            return f"the error in {_line(pair, line)} of {name} is {share:.3g} times {rule}"
        case RmsBeyond(times=times) if isinstance(finding.rule, Budget):
            return (
                f"{name} is off by {_percent(finding.error or 0)}, and its baseline by "
                f"{_percent(finding.rule.noise)}, so the error is {times:.3g} times the budget"
            )
        case RmsBeyond(times=times):
            return f"the RMS error of {name} is {times:.2g} times what {rule} allows"
    return f"{name} is within {rule}"


def _line(pair: Pair, line: LineUse) -> str:
    if line.kind == "channel":
        return f"channel {line.index} (along the last axis)"
    shape = pair.actual.shape
    start = np.unravel_index(line.index * Grid.of(shape).width, shape)
    return f"row {[int(i) for i in start[:-1]]}"


def _observations(finding: Finding) -> list[str]:
    """What else was seen in the deciding tensor, and what would settle a doubt."""
    seen = [] if finding.narrow_explains else _narrow_values(finding)
    if (first := finding.differs_from_row) is not None:
        last = finding.pair.actual.shape[-2] - 1
        rows = f"rows {first} to {last} differ" if first < last else f"row {last} differs"
        seen.append(f"only {rows}")
    match finding.doubt:
        case Doubt.DEPTH:
            seen.append(
                "give a baseline (trusted code's result in this precision, with a precise run as "
                "the expected), or give the model to lab.check"
            )
        case Doubt.SMALL_COLUMNS:
            seen.append(
                "that is rounding only if these values are sums of larger ones that cancelled, so "
                "give different quantities as different tensors"
            )
        case Doubt.SMALL_VALUES:
            seen.append(
                "that is rounding only if these small values are sums of larger ones that "
                "cancelled; if they are, give atol"
            )
        case Doubt.WHOLE_COLUMN:
            seen.append(
                "that is rounding only if these values were computed and are whole by chance, so "
                "give different quantities as different tensors"
            )
        case Doubt.TYPED:
            seen.append(
                "its values look typed in, so that is rounding only if they were computed and then "
                "cut short; if they were, give rtol"
            )
        case Doubt.WIDE_VALUES:
            seen.append(
                "fp32 cannot hold these values, so its rule does not excuse that; ignore them if "
                "they are a clock's, or else give rtol"
            )
        case Doubt.NOISY_BASELINE:
            seen.append("check that it had the same inputs, or give the model to lab.check")
        case Doubt.FEW_VALUES:
            seen.append(
                "with so few rows or values the baseline may be lucky, so give more of them"
            )
        case Doubt.BASELINE_DIFFERS:
            seen.append("the baseline differs too, so compare the values that these come from")
    return seen


def _narrow_values(finding: Finding) -> list[str]:
    actual, expected = finding.narrow, finding.narrow_expected
    if actual and actual == expected:
        return [f"the values on both sides are all {actual}"]
    sides = (("its", actual), ("the expected", expected))
    return [f"{whose} values are all {format}" for whose, format in sides if format]


def _causes(finding: Finding) -> list[Cause]:
    if not finding.same_shape:
        return [_shape_cause(finding), *finding.patterns[1:]]
    if not finding.narrow_explains:
        return list(finding.patterns)
    text = f"its values are all {finding.narrow}, and they pass the default rule for that format"
    return [Cause(name="coarser_arithmetic", text=text), *finding.patterns]


def _shape_cause(finding: Finding) -> Cause:
    """Nothing is broadcast or realigned. The cause says what would do it."""
    actual, expected = finding.pair.actual, finding.pair.expected
    if actual.squeeze().shape == expected.squeeze().shape:
        text = "the shapes differ only by axes of size 1"
    elif finding.patterns:
        return finding.patterns[0]
    elif finding.pair.is_text and _without_empty_rows(actual) == _without_empty_rows(expected):
        text = (
            "the shapes differ only by rows of empty cells or NaN, so remove any that are padding"
        )
    elif sorted(actual.shape) == sorted(expected.shape):
        is_image = actual.ndim == 4 and actual.shape[0] == expected.shape[0]
        look = "NHWC against NCHW" if is_image else "transposed"
        text = f"the shapes look {look}, but reordering the axes does not make the values agree"
    elif actual.size == expected.size:
        text = "both have as many elements, so one may need reshaping"
    else:
        text = "nothing is broadcast, so give tensors of one shape"
    return Cause(name="shape", text=text)


def _without_empty_rows(values: Array) -> tuple[int, ...]:
    """The shape of the values without their rows of nothing but NaN."""
    rows = np.atleast_1d(values)
    is_empty = (rows != rows).all(axis=tuple(range(1, rows.ndim)))
    return len(rows) - int(is_empty.sum()), *rows.shape[1:]


def _baseline_remarks(findings: list[Finding], most: int) -> list[str]:
    groups = {text: [f for f in findings if f.unused is why] for why, text in _UNUSED.items()}
    groups["the baseline has a coarser dtype than the actual for {}"] = [
        f for f in findings if isinstance(f.rule, Budget) and _is_coarser(f.pair, f.rule)
    ]
    return [
        text.format(listed([finding.pair.name for finding in group], most))
        for text, group in groups.items()
        if group
    ]


def _is_coarser(pair: Pair, budget: Budget) -> bool:
    return any(f.unit_roundoff > budget.yardstick.allowance.unit for f in pair.baseline_formats)


def _unpaired(pairing: Pairing) -> list[str]:
    sides = {"actual": pairing.only_actual, "expected": pairing.only_expected}
    return [
        f"only in {side}, {listed(names, _NAMES_IN_A_SENTENCE)}"
        for side, names in sides.items()
        if names
    ]


def _values(pair: Pair, worst: Element) -> str:
    """Both values, with enough digits to tell them apart."""
    if not pair.formats:  # float64 would blur large integers
        return f"{pair.actual[worst.index]} for {pair.expected[worst.index]}"
    digits = 17 if f"{worst.actual:.5g}" == f"{worst.expected:.5g}" else 5
    return f"{worst.actual:.{digits}g} for {worst.expected:.{digits}g}"


def _percent(share: float) -> str:
    if share > 10:
        return "more than 1,000%"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
