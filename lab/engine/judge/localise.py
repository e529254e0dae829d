"""The one localiser: each layer is judged on what it really received."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lab.engine.budget.reference import Reference
from lab.engine.judge.confirmation import misplaced_pins, rounded_copies
from lab.engine.judge.formula import formula_error
from lab.engine.judge.judgement import FIRST_LOOK, Judgement, Policy, measured
from lab.engine.judge.measures import (
    RowErrors,
    is_plainly_rounding,
    row_errors,
    slabs,
    with_masks_of,
)
from lab.engine.judge.regions import Alignment, Inspection, Region
from lab.engine.judge.slabs import assess_slabs
from lab.engine.judge.subject import Display, Subject
from lab.engine.thresholds import THRESHOLDS as T
from lab.progress import SILENT, Progress
from lab.results import Cause, Role, TensorDiff, Verdict
from lab.results.ledger import Waivers

_CELLS, _CULPRIT_CELLS = 256, 128 * 128
_ROWS = 2**14  # whose errors a finding keeps, at most
_MISPLACED = "later layers do not go on from it as the reference would"
_EXPLAINED = 3  # faults whose causes are sought
_CONFIRMED = 8  # faults that are confirmed; by then, the verdict stands


@dataclass(frozen=True)
class Finding:
    """One region, judged. Errors are relative, as `relative_error` takes them."""

    region: Region
    layer: str | None
    verdict: Verdict | None  # None where it was not judged
    own: float
    inherited: float
    hidden: float = 0.0  # the largest fault that could pass here, as a share of the tensor
    diff: TensorDiff | None = None  # of the own error
    causes: tuple[Cause, ...] = ()
    excuse: str = ""  # why it was not judged
    note: str = ""
    claim: str = ""
    formula: float = 0.0  # its error with no rounding at all, if only that shows the fault
    allowance: str = ""  # that it needed to pass
    is_dropped: bool = False  # its tap is not the reference's tensor, and is judged with the next
    is_waived: bool = False
    rows: tuple[RowErrors, ...] = ()  # own and inherited, where the rows could be tokens

    @property
    def is_fault(self) -> bool:
        return self.verdict is Verdict.MISMATCH

    @property
    def name(self) -> str:
        return self.layer or self.region.name

    def shown(self, name: str, role: Role) -> TensorDiff:
        """Its measurements, as a Result holds them."""
        assert self.diff is not None
        said = {
            "name": name,
            "role": role,
            "verdict": self.verdict,
            "note": self.excuse or self.diff.note,
        }
        return TensorDiff.model_validate(dict(self.diff) | said)


@dataclass(frozen=True)
class Layers:
    """The findings along one model."""

    findings: tuple[Finding, ...] = ()
    noun: str = "layer"
    together: tuple[tuple[str, str], ...] = ()  # parts with no match, and what each was judged with
    is_whole: bool = False  # whether every result of the model ends one of the regions

    @cached_property
    def faults(self) -> list[Finding]:
        """The first finding of each layer that is beyond its budget. The first is the culprit."""
        first: dict[str, Finding] = {}
        for finding in self.findings:
            if finding.is_fault:
                first.setdefault(finding.name, finding)
        return list(first.values())

    @property
    def vouch_for_outputs(self) -> bool:
        verdicts = {finding.verdict for finding in self.judged}
        return self.is_whole and verdicts == {Verdict.ROUNDING}

    @cached_property
    def judged(self) -> list[Finding]:
        return [f for f in self.findings if not (f.is_dropped or f.is_waived)]

    def tensors(self, taken: Sequence[str]) -> Iterator[TensorDiff]:
        """Own errors to show, each under its layer's name unless that is already in use."""
        uses = Counter(taken)
        for finding in self.findings:
            region = finding.region
            if finding.diff is None or not (finding.is_fault or region.is_reported):
                continue
            if region.role == "output" or not region.is_port:
                uses[finding.name] += 1
                count = f" ({uses[finding.name]})" if uses[finding.name] > 1 else ""
                yield finding.shown(finding.name + count, "node")
            elif region.name not in taken:  # a gradient that was judged only here
                yield finding.shown(region.name, region.role)


NO_LAYERS = Layers()


def localise(
    alignment: Alignment, waivers: Waivers, progress: Progress = SILENT, *, explain: bool = True
) -> Layers:
    """Judge each region in turn. An alarm that is not confirmed drops its pin instead."""
    keys, findings, faults = alignment.keys, list[Finding](), 0
    unpinned: frozenset[Any] = frozenset()
    ahead: dict[Any, Finding] = {}  # found while confirming, under the pins as they stand

    def is_fault(key: Any) -> bool:
        if key not in ahead:
            progress(position / len(keys), f"Confirming the fault in {region.name}")
            ahead[key] = _examine(alignment.region(key, unpinned), [], explain=False)
        return ahead[key].is_fault

    for position, key in enumerate(keys):
        if key in unpinned:
            continue
        region = alignment.region(key, unpinned)
        progress(position / len(keys), f"Judging {region.name}")
        budget: list[Reference] = []  # drawn once, for both examinations
        finding = ahead.pop(key, None) or _examine(region, budget, explain=False)
        if finding.is_fault and (copies := rounded_copies(alignment, key, unpinned)):
            unpinned, budget = unpinned | copies, []
            ahead.clear()
            region = alignment.region(key, unpinned)
            finding = _examine(region, budget, explain=False)
        unjudged = replace(finding, verdict=None, diff=None, causes=(), note="", claim="")
        if finding.name in waivers or region.name in waivers:
            finding = replace(unjudged, excuse="ignore leaves it out", is_waived=True)
        elif finding.is_fault and faults < _CONFIRMED:
            is_finite = math.isfinite(finding.own)  # nothing makes up for a NaN
            if is_finite and (
                pins := misplaced_pins(alignment, keys[position:], unpinned, is_fault)
            ):
                unpinned |= pins | alignment.tied(pins)
                ahead.clear()
                finding = replace(unjudged, excuse=_MISPLACED, is_dropped=True)
            elif explain and faults < _EXPLAINED:
                finding = _examine(region, budget, explain=True)
        faults += finding.is_fault
        findings.append(finding)
    alignment.release()
    return Layers(tuple(findings), alignment.noun, alignment.together, alignment.is_whole)


def _examine(region: Region, budget: list[Reference], *, explain: bool) -> Finding:
    """Measure a region's own error, and draw its budget unless that is plainly rounding."""
    if (values := region.values()) is None:
        excuse = "the reference cannot run on what it received"
        return Finding(region, region.layer, None, math.nan, math.nan, excuse=excuse)
    actual, expected = values
    if not region.is_port:
        actual = with_masks_of(actual, expected)
    own = row_errors(actual, expected)
    received = region.inherited(expected)
    inherited = received.relative if received else math.nan
    rows = tuple(filter(None, (own, received))) if own.error.numel() <= _ROWS else ()
    sized = Finding(region, region.layer, Verdict.ROUNDING, own.relative, inherited, rows=rows)
    suspects, level = region.suspects(), region.roundoff
    doubtful = [
        slab
        for slab in slabs(actual, expected)
        if suspects is not None or not is_plainly_rounding(actual, expected, slab, level)
    ]
    if not doubtful:
        sides = region.name, actual, expected, region.arithmetic
        diff = measured(*sides, cells=_CELLS) if region.is_reported else None
        hidden = T.scale * level if expected.is_floating_point() else 0.0
        return replace(sized, hidden=hidden, diff=diff)
    budget[:] = budget or [region.reference(expected)]
    subject = Subject(
        {region.name: actual},
        budget[0],
        suspects or (),
        region.explanations() if explain else (),
        region.rerun,
        display=Display(cells=_CULPRIT_CELLS if explain else _CELLS),
    )
    policy = Policy(explain, T.pairs if suspects else FIRST_LOOK, stray=T.stray)
    judgement = assess_slabs(subject, doubtful, policy)
    finding = _finding(sized, judgement, region.inspect(judgement, own.relative))
    if finding.is_fault or not (unrounded := region.unrounded()):
        return finding
    if (error := formula_error(region, values, unrounded, budget[0], finding.hidden)) is None:
        return finding
    causes = _examine(unrounded, [], explain=True).causes if explain else ()
    return replace(finding, verdict=Verdict.MISMATCH, causes=causes, formula=error)


def _finding(sized: Finding, judgement: Judgement, seen: Inspection) -> Finding:
    """Join what the numbers say of a region with what shows in how it is written."""
    verdict = None if seen.excuse else Verdict.MISMATCH if seen.is_fault else judgement.verdict
    said = {cause.text for cause in seen.causes}
    vague = ("unknown", "overflow") if seen.causes else ()
    fitted = [c for c in judgement.causes if c.text not in said and c.name not in vague]
    (diff,) = judgement.tensors
    return replace(
        sized,
        layer=seen.layer or sized.layer,
        verdict=verdict,
        hidden=diff.budget.hidden if diff.budget else 0.0,
        diff=diff,
        causes=(*seen.causes, *fitted),
        excuse=seen.excuse,
        note=seen.note,
        claim=seen.claim,
        allowance=judgement.allowances.get(diff.name, ""),
    )
