"""The findings on each way, as a Result."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lab.files.layout import listed
from lab.formats import format_of
from lab.frontends.consistency.judging import Finding
from lab.frontends.consistency.ways import Way
from lab.requests import get_arithmetic
from lab.results import Cause, Grid, Outcome, Result, Table, Verdict
from lab.results.ledger import Entry
from lab.results.metrics import compare_tensors
from lab.results.outcome import overall_verdict

_BLOCK = re.compile(r"\D*\d+")  # a name up to its first number, as in model.layers.3
_LEAKS = {
    "batch": (
        "leak_from_batch",
        "the other rows of its batch",
        "Take that layer's statistics, scales or routing for each row by itself.",
    ),
    "padding": (
        "leak_from_padding",
        "padding",
        "Apply attention_mask in that layer, or do not pad on that side.",
    ),
    "packing": (
        "leak_from_previous_sequence",
        "the sequence before",
        "Give that layer the sequences' boundaries, or do not pack for this model.",
    ),
    "causality": (
        "leak_from_future",
        "the future",
        "Let that layer see only earlier tokens. For an encoder, leave causality out of ways=.",
    ),
    "repeat": (
        "leak_from_earlier_call",
        "an earlier call",
        "Clear the state that this layer keeps between calls.",
    ),
}
_VAGUE = ("unknown", "first_token")  # which say less than the finding itself
_UNEXPLAINED = {
    "batch": "Look for what that layer takes from the batch's size or the row's index.",
    "padding": "See whether that layer counts padded places as positions or as length.",
    "packing": "See whether that layer takes its positions from position_ids.",
    "cache": "Compare the positions, mask and state that this layer has with and without a cache.",
    "causality": "Look for what that layer takes from the length of the sequence.",
    "repeat": "Call model.eval(), and look for random numbers or state in that layer.",
}


def result_of(
    title: str, ways: Sequence[Way], texts: Sequence[str], caveats: Sequence[str], **fields: Any
) -> Result:
    """`texts` are the tokens of the sequence, where there is only one. A pass has the `caveats`."""
    by_label = {way.label: way for way in ways}
    for label in by_label.keys() & {"batch", "padding"} if "cache" in by_label else ():
        by_label[label].leave_faults_to(by_label["cache"])
    repeat = next((way.deciding for way in ways if way.label == "repeat"), None)
    is_random = repeat is not None and repeat.verdict is Verdict.MISMATCH and repeat.leak is None
    outcomes = [_outcome(way, is_random and way.label != "repeat") for way in ways]
    outcomes = [_with_known_leak(outcome, outcomes) for outcome in outcomes]
    verdict = overall_verdict(outcomes)
    answer = _answer(verdict, outcomes)
    if verdict is not Verdict.MISMATCH:
        answer = "; ".join([answer, *caveats])
    return Result(
        title=title,
        verdict=verdict,
        answer=f"{verdict.capitalize()}: {answer}.",
        candidates=tuple(_with_caveats(outcome, caveats) for outcome in outcomes),
        exhibits=(*_by_token(ways, texts), _table(ways)),
        **fields,
    )


def _outcome(way: Way, is_drowned: bool) -> Outcome:
    """`is_drowned` if the model differs from run to run, so that any other way differs too."""
    finding = way.deciding
    if way.gaps and (finding is None or finding.verdict is Verdict.ROUNDING):
        return Outcome(
            label=way.label,
            execution="native",
            verdict=Verdict.INCONCLUSIVE,
            reason=f"{way.label} was not judged, as {next(iter(way.gaps.values()))}",
            ledger=tuple(_ledger(way)),
        )
    if finding is None:
        reason = f"it is unsupported, as {next(iter(way.refusals.values()))}"
        return Outcome(label=way.label, execution="native", status="unavailable", reason=reason)
    verdict, reason = finding.verdict, _reason(way, finding)
    if is_drowned and verdict is not Verdict.ROUNDING and finding.leak is None:
        verdict, reason = (
            Verdict.INCONCLUSIVE,
            "the model differs from run to run, so this does too",
        )
    fault = finding.place if verdict is Verdict.MISMATCH else None
    arranged, alone = (tensor.double().numpy() for tensor in finding.outputs)
    dtype = finding.outputs[1].dtype
    return Outcome(
        label=way.label,
        execution="native",
        arithmetic=get_arithmetic(dtype).name,
        verdict=verdict,
        reason=reason,
        tensors=(
            compare_tensors("output", arranged, alone, format_of(dtype), cells=0, verdict=verdict),
        ),
        causes=_causes(way.label, finding) if fault else (),
        culprit=fault.layer if fault else None,
        notes=tuple(_notes(way, finding)),
        ledger=tuple(_ledger(way)),
        figures={
            "Outputs differ by": finding.differences.in_outputs,
            "First token": fault.token if fault else None,
        },
    )


def _with_caveats(outcome: Outcome, caveats: Sequence[str]) -> Outcome:
    if outcome.verdict is not Verdict.ROUNDING:
        return outcome
    return outcome.model_copy(update={"reason": "; ".join([outcome.reason, *caveats])})


def _with_known_leak(outcome: Outcome, outcomes: Sequence[Outcome]) -> Outcome:
    """A padded batch is a batch too, and a cache holds none of the future that a layer may see."""
    label = {"padding": "batch", "cache": "causality"}.get(outcome.label)
    other = next((each for each in outcomes if each.label == label and _is_leak(each)), None)
    if not other or not outcome.causes or _is_leak(outcome) or other.culprit != outcome.culprit:
        return outcome
    name, source, fix = _LEAKS[other.label]
    text = f"that layer has a leak from {source}, as {other.label} shows"
    return outcome.model_copy(update={"causes": (Cause(name=name, text=text, fix=fix),)})


def _is_leak(outcome: Outcome) -> bool:
    return any(cause.name.startswith("leak_") for cause in outcome.causes)


def _reason(way: Way, finding: Finding) -> str:
    name, place = finding.arrangement.name, finding.place
    if finding.verdict is Verdict.INCONCLUSIVE:
        return f"{name}, {finding.remark}"
    if place is None:
        subject = "its layers are" if finding.differences.lacks_output else "it is"
        return f"{subject} the same as alone, bit for bit"
    if finding.verdict is Verdict.ROUNDING:
        reason = f"it differs from alone only by rounding; {name}, the bits part at {place}"
        return f"{reason}; {finding.remark}" if finding.remark else reason
    index = way.sequences[name]
    subject = f"sequence {index}" if index else "the sequence"
    start = "" if place.token is None else f", from token {place.token} on"
    size = finding.differences.in_outputs
    change = f"differ by up to {_percent(size)}" if math.isfinite(size) else "are not finite"
    what = "last hidden states" if finding.differences.lacks_output else "outputs"
    return f"when {subject} is run {name}, its {what} {change}{start}"


def _causes(label: str, finding: Finding) -> tuple[Cause, ...]:
    if finding.leak is not None:
        name, source, fix = _LEAKS[label]
        moved = f" by {_percent(finding.leak)}" if math.isfinite(finding.leak) else ""
        text = f"it is a leak from {source}: changing only those tokens moves the outputs{moved}"
        return (Cause(name=name, text=text, fix=fix),)
    if known := tuple(cause for cause in finding.causes if cause.name not in _VAGUE):
        return known
    if finding.is_in_float64:
        text = "it differs in float64 too, so this is no rounding"
        return (Cause(name="unknown", text=text, fix=_UNEXPLAINED[label]),)
    fix = "Look for a cast to a narrower dtype that only this way meets, as of a cache."
    return (Cause(name="unknown", text="no known cause fits", fit=0, fix=fix),)


def _notes(way: Way, deciding: Finding) -> Iterator[str]:
    for name, finding in way.findings.items():
        if finding is not deciding and finding.verdict is Verdict.MISMATCH:
            yield f"It also differs {name}, at {finding.place}."
    for name, why in (way.refusals | way.gaps).items():
        yield f"It was not judged {name}, as {why}."


def _ledger(way: Way) -> Iterator[Entry]:
    for name, finding in way.findings.items():
        if finding.verdict is Verdict.INCONCLUSIVE:
            yield Entry(name=name, status="open", reason=finding.remark, advice="other ways=")
        else:
            yield Entry(name=name, allowance="reference_error" if finding.remark else "")
    for name, why in way.gaps.items():
        yield Entry(name=name, status="open", reason=why, advice="other ways=")
    for name, why in way.refusals.items():
        yield Entry(name=name, status="exempt", reason=why, allowance="unsupported_way")


def _answer(verdict: Verdict, outcomes: Sequence[Outcome]) -> str:
    ran = [outcome for outcome in outcomes if outcome.status == "ran"]
    deciding = [outcome for outcome in ran if outcome.verdict is verdict]
    if not deciding:
        answer = "the model takes none of these ways"
    elif verdict is Verdict.ROUNDING:
        answer = f"no way changes the outputs by more than rounding: {_labels(deciding)}"
    else:
        first = deciding[0]
        answer = first.reason
        if first.culprit:
            answer += f"; it enters at {first.culprit}"
        if first.causes:
            answer += f"; {first.causes[0]}"
        if deciding[1:]:
            answer += f"; also {verdict}: {_labels(deciding[1:])}"
    if refused := [outcome for outcome in outcomes if outcome.status != "ran"]:
        answer += f"; unsupported, and not tried: {_labels(refused)}"
    return answer


def _labels(outcomes: Sequence[Outcome]) -> str:
    return listed([outcome.label for outcome in outcomes], len(outcomes))


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _table(ways: Sequence[Way]) -> Table:
    rows: list[tuple[Any, ...]] = []
    for way in ways:
        for name, finding in way.findings.items():
            place, is_fault = finding.place, finding.verdict is Verdict.MISMATCH
            is_same = finding.verdict is Verdict.ROUNDING and not place
            verdict = "same bits" if is_same else str(finding.verdict)
            where = (str(place), place.token) if place else (None, None)
            what = _causes(way.label, finding)[:1] if is_fault else ()
            rows.append((way.label, name, verdict, *where, what[0].name if what else None))
        rows += [(way.label, n, "unsupported", None, None, why) for n, why in way.refusals.items()]
        rows += [(way.label, n, "inconclusive", None, None, why) for n, why in way.gaps.items()]
    return Table(
        name="ways",
        title="Every way that was tried",
        section="Ways",
        help="For a mismatch, the layer at which it enters. For rounding, that at which the bits "
        "first part from those of the sequence alone.",
        columns=("way", "run", "verdict", "layer", "first token", "cause"),
        rows=tuple(rows),
    )


def _by_token(ways: Sequence[Way], texts: Sequence[str]) -> Iterator[Grid]:
    """A panel for each way that is at fault or, if none is, for each that differs at all."""
    findings = {way.label: way.deciding for way in ways if way.deciding}
    faulty = {label: f for label, f in findings.items() if f.verdict is Verdict.MISMATCH}
    shown = faulty or {label: f for label, f in findings.items() if f.place} or findings
    if not shown:
        return
    length = max(len(finding.arrangement.sequence) for finding in shown.values())
    profiles = {label: _by_block(finding, length) for label, finding in shown.items()}
    blocks = list(dict.fromkeys(block for profile in profiles.values() for block in profile))
    empty = np.full(length, np.nan)
    yield Grid(
        name="tokens",
        title="How far each token is from the sequence alone",
        section="Ways",
        help="Layers run from top to bottom, and grey cells are equal. A fault begins in the "
        "first coloured row.",
        x_label="token",
        y_label="",
        value_label="RMS difference / RMS",
        scale="log",
        columns=tuple(texts[:length] or range(length)),
        rows=tuple(blocks),
        panels={
            label: np.array([profile.get(block, empty) for block in blocks]).reshape(-1, length)
            for label, profile in profiles.items()
        },
    )


def _by_block(finding: Finding, length: int) -> dict[str, Any]:
    """The difference in the last tensor of each numbered block, and of each layer outside those."""
    differences, profile = finding.differences, dict[str, Any]()
    baseline = differences.baseline
    floor = 1e-9 if finding.is_in_float64 else 0.0
    for name, sizes in differences.by_token.items():
        tap = baseline.taps[name]
        if len(sizes) != baseline.length or not tap.value.is_floating_point():
            continue
        if not tap.frame.layer and name not in baseline.outputs:
            continue  # it lies between the layers
        block = _BLOCK.match(tap.frame.layer)
        row = np.full(length, np.nan)
        row[: len(sizes)] = sizes.where(sizes > floor, math.nan).numpy()
        profile[block[0] if block else tap.frame.layer or "output"] = row  # its last tensor stays
    return profile
