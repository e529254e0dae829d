"""Each node's own error: what it adds, given the inputs that it really received."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from lab.graphs.budgets import GraphReference
from lab.graphs.causes import clipping, effect, explanations
from lab.graphs.differences import Difference, setting_differences
from lab.graphs.graph import Array, Node
from lab.graphs.interpreter import NodeError, carried
from lab.graphs.measures import gap, rms, size_of
from lab.graphs.regions import Alignment, Region
from lab.graphs.runs import arithmetic_of
from lab.progress import Progress
from lab.requests import Arithmetic
from lab.results import Cause, TensorDiff, Verdict
from lab.results.metrics import compare_tensors
from lab.verdict import Suspect, judge

_CELLS = 256
# In units of roundoff. Both lie within the least that a budget allows.
_SCREEN_RMS, _SCREEN_WORST = 1.25, 6.0
# A graph has millions of elements, and on smooth inputs such as photos the running sums of a few
# are larger than a budget assumes. So one element may stray this far, if the RMS is within budget.
_STRAY = 2.0
_CANCELLED = 10  # times smaller than its own error, a node's total error shows a false match
_FELT = 2.0**-21  # an attribute's effect that a float32 run would show
_RUINOUS = 0.25  # own error at which clipping is a fault, and no longer a quantiser's cost


@dataclass(frozen=True)
class Finding:
    """One region, judged. Errors are RMS, as shares of the reference tensor's RMS."""

    region: Region
    node: Node
    diff: TensorDiff  # of the own error
    error: Array | None  # the own error, element by element
    own: float
    inherited: float
    total: float
    causes: tuple[Cause, ...] = ()
    note: str = ""

    @property
    def is_flagged(self) -> bool:
        return self.diff.verdict is Verdict.MISMATCH

    @property
    def overflows(self) -> bool:
        return self.is_flagged and any(cause.name == "overflow" for cause in self.causes[:1])

    def excused(self, why: str) -> "Finding":
        return replace(self, diff=self.diff.model_copy(update={"verdict": None, "note": why}))


def examine(alignment: Alignment, seed: int, progress: Progress) -> list[Finding]:
    """Judge every region. Matches that the findings disprove are dropped, and the rest redone."""
    findings, regions = [], alignment.regions()
    for index, region in enumerate(regions):
        progress(index / len(regions), f"Judging {region.node.name}")
        try:
            findings.append(_examine(region, seed))
        except NodeError:
            continue  # an earlier fault has changed a shape
    if false := _false_matches(alignment, findings):
        kept = {name: partner for name, partner in alignment.pairs.items() if name not in false}
        return examine(replace(alignment, pairs=kept), seed, progress.part(1, 1))
    return findings


def _false_matches(alignment: Alignment, findings: list[Finding]) -> set[str]:
    """Where one node's error undoes an earlier one's, the two files only share out the work
    differently, as when a scale moves from one layer to the next."""
    graph, false = alignment.reference.graph, set[str]()
    flagged = {f.region.reference_tensor: f for f in findings if f.is_flagged and not f.overflows}
    for name, finding in flagged.items():
        if finding.total * _CANCELLED < finding.own and not alignment.is_alone:
            before = {
                t for node in graph.between(lambda _: False, [name])[:-1] for t in node.outputs
            }
            false |= graph.downstream(before & flagged.keys()) & before
    return (false & alignment.pairs.keys()) - set(graph.outputs)


def _examine(region: Region, seed: int) -> Finding:
    arithmetic = region.alignment.candidate.emulated or arithmetic_of(
        region.ours.graph.formats(region.ours.nodes),
        region.theirs.graph.formats(region.theirs.nodes),
    )
    actual, expected = region.actual, region.ours()[region.tensor]
    if not isinstance(expected, torch.Tensor):
        raise NodeError("not a tensor")
    finding = _measured(region, actual, expected.numpy(), arithmetic)
    settings = setting_differences(region, arithmetic.storage_format.unit_roundoff)
    if not settings and _is_plainly_rounding(finding, expected.numpy(), arithmetic):
        return finding
    finding = _judged(finding, settings, arithmetic, seed)
    if finding.is_flagged and _received_overflow(region):
        return finding.excused("it received a NaN or an infinity from an earlier node")
    if finding.is_flagged or (finding.own > _RUINOUS and clipping(region)):
        return _explained(finding, settings, arithmetic)
    if len(settings) != 1 or settings[0].cause.name != "attribute":
        return finding  # several differences may make up for each other
    # A wrong epsilon is no less wrong because fp16 rounds more coarsely than it shows.
    size = effect(region, settings[0])
    if _FELT < size < math.inf:
        return _explained(finding, settings, arithmetic)
    faint = f"In {settings[0].node.name}, {settings[0].cause}, to no visible effect."
    return replace(finding, note=faint) if size else finding


def _measured(region: Region, actual: Array, expected: Array, arithmetic: Arithmetic) -> Finding:
    format = arithmetic.storage_format if expected.dtype.kind == "f" else None
    diff = compare_tensors(region.tensor, actual, expected, format, cells=_CELLS)
    diff = diff.model_copy(update={"verdict": Verdict.ROUNDING})
    free = region.free_running
    if not actual.shape == expected.shape == free.shape:
        return Finding(region, region.node, diff, None, math.inf, math.nan, math.inf)
    own, inherited, total = gap(actual, expected), gap(expected, free), gap(actual, free)
    size = size_of(free)
    shares = rms(own) / size, rms(inherited) / size, rms(total) / size
    with np.errstate(over="ignore"):
        error = own.astype(np.float32) if expected.dtype.kind == "f" else None
    return Finding(region, region.node, diff, error, *shares)


def _is_plainly_rounding(finding: Finding, expected: Array, arithmetic: Arithmetic) -> bool:
    """A quick test that spares most nodes the drawing of a budget."""
    metrics = finding.diff.metrics
    if metrics is None or metrics.special_mismatches:
        return False
    if not metrics.max_error or finding.error is None:
        return not metrics.max_error
    summing = 0.2 * math.sqrt(finding.region.longest_sum) * 2.0**-24
    level = max(arithmetic.storage_format.unit_roundoff, summing)
    allowed = _SCREEN_WORST * level * np.maximum(np.abs(expected), metrics.rms_expected)
    is_small = metrics.rms_error <= _SCREEN_RMS * level * metrics.rms_expected
    return is_small and not (np.abs(finding.error) > allowed).any()


def _judged(
    finding: Finding, settings: list[Difference], arithmetic: Arithmetic, seed: int
) -> Finding:
    region = finding.region
    is_other, is_quantised = not region.alignment.is_alone, region.theirs.is_quantised
    rival = region.theirs if is_other and is_quantised else None
    suspects = [Suspect(d.cause.name, d.cause.text, d.imitation) for d in settings if d.imitation]
    actual = {region.tensor: carried(region.actual, torch.float64)}
    faces_float = is_other and not is_quantised
    reference = GraphReference(region.ours, arithmetic, seed, rival, faces_float, region.unit)
    if not suspects:  # which are looked for within the budget too
        reference.limit_samples(actual, thorough=True)
    outcome = judge(
        actual,
        reference,
        label=region.node.name,
        execution="supplied",
        suspects=suspects,
        cells=_CELLS,
    )
    diff, use = outcome.tensors[0], outcome.tensors[0].budget
    if any(cause.name == suspect.name for cause in outcome.causes for suspect in suspects):
        diff = diff.model_copy(update={"verdict": Verdict.MISMATCH})  # perhaps within the budget
    elif use and use.rms <= 1 < use.worst <= _STRAY:
        diff = diff.model_copy(update={"verdict": Verdict.ROUNDING})
    return replace(finding, diff=diff, causes=outcome.causes)


def _received_overflow(region: Region) -> bool:
    free = region.alignment.reference.values
    received = region.ours.feeds.items()
    return any(not np.isfinite(v).all() and np.isfinite(free[name]).all() for name, v in received)


def _explained(finding: Finding, settings: list[Difference], arithmetic: Arithmetic) -> Finding:
    """With what the graphs show ahead of what the error merely looks like."""
    found = explanations(finding.region, finding.diff, settings, arithmetic.storage_format)
    said = {difference.cause.text for difference in found}
    vague = ("unknown", "overflow") if found else ()
    looks = [
        cause for cause in finding.causes if cause.text not in said and cause.name not in vague
    ]
    return replace(
        finding,
        node=found[0].node if found else finding.node,
        diff=finding.diff.model_copy(update={"verdict": Verdict.MISMATCH}),
        causes=(*(difference.cause for difference in found), *looks),
    )
