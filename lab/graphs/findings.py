"""Each node's own error: what it adds, given the inputs that it really received."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from lab.errors import LabError
from lab.graphs.budgets import GraphReference, unclipped
from lab.graphs.differences import Difference, other_differences, setting_differences
from lab.graphs.graph import Array, Node
from lab.graphs.interpreter import NodeError, carried
from lab.graphs.quantisers import can_saturate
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
_MASK = 1e30  # larger values are left out of a tensor's size, which they would swamp
_CANCELLED = 10  # times smaller than its own error, a node's total error shows a false match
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
    if finding.is_flagged or (finding.own > _RUINOUS and _clipping(region)):
        return _explained(finding, settings, arithmetic)
    felt = [difference for difference in settings if _has_effect(region, difference)]
    if felt and finding.diff.verdict is Verdict.ROUNDING:
        return replace(
            finding, note=f"In {felt[0].node.name}, {felt[0].cause}, but rounding hides it."
        )
    return finding


def _measured(region: Region, actual: Array, expected: Array, arithmetic: Arithmetic) -> Finding:
    format = arithmetic.storage_format if expected.dtype.kind == "f" else None
    diff = compare_tensors(region.tensor, actual, expected, format, cells=_CELLS)
    diff = diff.model_copy(update={"verdict": Verdict.ROUNDING})
    free = region.free_running
    if not actual.shape == expected.shape == free.shape:
        return Finding(region, region.node, diff, None, math.inf, math.nan, math.inf)
    own, inherited, total = gap(actual, expected), gap(expected, free), gap(actual, free)
    scale = rms(free[np.abs(free) < _MASK]) or 1.0
    with np.errstate(over="ignore"):
        error = own.astype(np.float32) if expected.dtype.kind == "f" else None
    return Finding(
        region, region.node, diff, error, *(rms(e) / scale for e in (own, inherited, total))
    )


def gap(actual: Array, expected: Array) -> Array:
    """The difference: zero where both have the same NaN or infinity, infinite where one has."""
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.asarray(np.subtract(actual, expected, dtype=np.float64))
    if np.isfinite(difference).all():
        return difference
    agree = (actual == expected) | ((actual != actual) & (expected != expected))
    return np.where(agree, 0, np.where(np.isnan(difference), np.inf, difference))


def rms(values: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(values.ravel())) / math.sqrt(max(values.size, 1))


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
    outcome = judge(
        {region.tensor: carried(region.actual, torch.float64)},
        GraphReference(region.ours, arithmetic, seed, rival, is_other and not is_quantised),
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
    """With what is written differently ahead of what the error merely looks like."""
    region = finding.region
    found = [difference for difference in settings if _has_effect(region, difference)]
    found = found or other_differences(region, arithmetic.storage_format.unit_roundoff)
    written = [d for d in found if d.cause.name != "structure"]
    found = (
        written
        or _overflow(finding, arithmetic)
        or _clipping(region)
        or _saturation(region)
        or found
    )
    texts = {difference.cause.text for difference in found}
    looks = [
        c
        for c in finding.causes
        if c.text not in texts and not (found and c.name in ("unknown", "overflow"))
    ]
    return replace(
        finding,
        node=found[0].node if found else finding.node,
        diff=finding.diff.model_copy(update={"verdict": Verdict.MISMATCH}),
        causes=(*(difference.cause for difference in found), *looks),
    )


def _has_effect(region: Region, difference: Difference) -> bool:
    """Two ways to write one thing, such as the axes -1 and 2, have none."""
    if difference.imitation is None:
        return True
    try:
        changed, plain = (
            side()[region.tensor].numpy() for side in (difference.imitation, region.ours)
        )
    except LabError:
        return True
    return changed.shape != plain.shape or bool(gap(changed, plain).any())


def _overflow(finding: Finding, arithmetic: Arithmetic) -> list[Difference]:
    metrics, region = finding.diff.metrics, finding.region
    if metrics is None or not metrics.special_mismatches or metrics.worst is None:
        return []
    values, storage = region.alignment.candidate.values, arithmetic.storage_format
    broken = [n for n in region.theirs.nodes if not np.isfinite(values.get(n.outputs[0], 0)).all()]
    node = broken[0] if broken else region.node
    sizes = [np.abs(np.nan_to_num(v, posinf=0, neginf=0)).max(initial=0) for v in _around(region)]
    if (largest := float(max(sizes))) <= storage.max_value:
        return []
    is_square = node.op == "Mul" and len(node.reads) == 1
    is_square |= node.op == "Pow" and np.all(
        region.alignment.candidate.everything[node.inputs[1]] == 2
    )
    text = (
        f"{'the square' if is_square else node.op} overflows {storage.name}: it meets "
        f"{largest:.6g}, and the largest finite value is {storage.max_value:.6g}"
    )
    return [Difference(node, Cause(name="overflow", text=text, estimate=largest))]


def _around(region: Region) -> list[Array]:
    """What the reference's side reads and computes."""
    values = region.alignment.reference.everything
    names = [name for node in region.ours.nodes for name in (*node.reads, *node.outputs)]
    return [np.zeros(1), *(values[n].astype(np.float64) for n in names if n in values)]


def _clipping(region: Region) -> list[Difference]:
    """The quantisers whose range is too narrow for what reaches them."""
    values, interpreter = region.alignment.candidate.everything, region.theirs.interpreter
    found = []
    for node in region.theirs.nodes:
        if node.op != "QuantizeLinear" or not values.keys() >= {*node.reads, node.outputs[0]}:
            continue
        free = unclipped(
            interpreter, node, {n: carried(values[n], torch.float64) for n in node.reads}
        )
        if free is not None and (lost := np.abs(free.numpy() - values[node.outputs[0]]) > 1).any():
            text = (
                f"int8 saturation: {100 * lost.mean():.3g}% of the values that reach {node.name} lie "
                "outside its range; calibrate it on data like these inputs"
            )
            found.append(Difference(region.node, Cause(name="saturation", text=text)))
    return found


def _saturation(region: Region) -> list[Difference]:
    """An integer contraction is exact, unless the hardware sums its products in pairs of 16 bits."""
    text = (
        "int8 saturation: pairs of products are clipped to 16 bits, as on x86 without VNNI; set "
        "session.x64quantprecision, or quantise with reduce_range"
    )
    values = region.alignment.candidate.everything
    nodes = [node for node in region.theirs.nodes if can_saturate(node, values)]
    is_own_meaning = region.ours.is_quantised
    return [
        Difference(node, Cause(name="saturation", text=text)) for node in nodes if is_own_meaning
    ]
