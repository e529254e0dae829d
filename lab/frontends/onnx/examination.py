"""Handing one run of a model to the driver, and what became of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from lab.engine.judge.cost import OutputCost
from lab.engine.judge.driver import Examination, Execution, examine
from lab.engine.judge.localise import NO_LAYERS, Layers
from lab.engine.judge.subject import Remarks
from lab.frontends.onnx.budgets import covers, tensors
from lab.frontends.onnx.comparison import Arrays, Comparison, matched
from lab.frontends.onnx.exhibits import coverage_notes
from lab.frontends.onnx.interpreting.runs import Run, emulate_graph
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.nodes.inspection import OUT_OF_RANGE, NodeAlignment, NodeRegion
from lab.frontends.onnx.quantised.quantisers import is_quantised
from lab.frontends.onnx.quantised.saturation import Saturation, saturated_nodes
from lab.progress import Progress
from lab.requests import Arithmetic
from lab.results import Entry, Outcome, Verdict

_NO_ORIGINAL = "to see whether it is correctly quantised, and at what cost, give its float original"


@dataclass(frozen=True)
class ExaminedRun:
    """The driver's findings on a candidate that ran, and what quantising has cost it."""

    label: str
    execution: Execution
    examination: Examination
    costs: Mapping[str, OutputCost]  # by output
    has_generated_inputs: bool
    saturation: Saturation | None = None

    @property
    def layers(self) -> Layers:
        return self.examination.layers

    def remarking(self, notes: Sequence[str] = (), caveats: Sequence[str] = ()) -> "ExaminedRun":
        """A copy with more notes, and more clauses for the sentence of a pass."""
        remarks = self.examination.remarks
        added = {"notes": [*remarks.notes, *notes], "caveats": [*remarks.caveats, *caveats]}
        return replace(self, examination=self.examination.with_remarks(**added))

    @cached_property
    def outcome(self) -> Outcome:
        found, saturation = self.examination.with_remarks(opening=self._cost), self.saturation
        remarks, fault = found.remarks, found.first_fault
        if saturation and fault and saturation.cause not in fault.causes:
            opening = self._cost or "the outputs are off"
            opening += f", through a fault and through 16-bit saturation in {saturation.place}"
            found = found.with_remarks(opening=opening, further=[saturation.cause])
        elif saturation:
            caveats = [f"that includes {saturation.cause}", *remarks.caveats]
            found = found.with_remarks(causes=[saturation.cause, *remarks.causes], caveats=caveats)
        return found.outcome(self.label, self.execution)

    @property
    def _cost(self) -> str:
        """The clause that opens the sentence, since a correct file may be too coarse to use."""
        if not self.costs:
            return ""
        name, cost = next(iter(self.costs.items()))
        where = " on generated inputs" if self.has_generated_inputs else ""
        if self.examination.verdict is Verdict.ROUNDING:
            return f"correctly quantised, at a cost of {cost} in {name}{where}"
        return f"{name} is off by {cost}{where}"


@dataclass(frozen=True)
class Refusal:
    """A candidate with no numbers to judge. The failing node is often only the first to tell."""

    label: str
    reason: str
    node: str | None = None
    layers: Layers = NO_LAYERS
    is_at_fault: bool = True
    has_run: bool = False
    feeds: Feeds | None = None  # on which the file is at fault

    @property
    def outcome(self) -> Outcome:
        first = next(iter(self.layers.faults), None)
        return Outcome(
            label=self.label,
            execution="native",
            status="ran" if self.has_run else "failed" if self.is_at_fault else "unavailable",
            verdict=Verdict.MISMATCH if self.is_at_fault else Verdict.INCONCLUSIVE,
            reason=self.reason,
            tensors=tuple(self.layers.tensors(())),
            causes=first.causes if first else (),
            culprit=first.layer if first else self.node,
            notes=tuple(coverage_notes(self.layers.findings)),
        )


def examine_outputs(
    comparison: Comparison,
    label: str,
    outputs: Arrays,
    arithmetic: Arithmetic,
    reason: str = "the outputs agree",
    *,
    explain: bool = False,
) -> ExaminedRun:
    """Judge a runtime's outputs without its nodes, for the reason given."""
    nodes = Entry(name="nodes", status="exempt", reason=reason, allowance="outputs_only")
    if comparison.has_reference and is_quantised(comparison.graph):
        # Its outputs are held to its own meaning, so only its nodes would meet the reference.
        nodes = Entry(name="nodes", status="open", reason=reason)
    subject, remarks = comparison.subject(outputs, arithmetic), _remarks(comparison, [nodes])
    found = examine(subject, None, remarks, waivers=comparison.check.waivers, explain=explain)
    return ExaminedRun(label, "native", found, comparison.costs(outputs), comparison.is_generated)


def examine_nodes(
    comparison: Comparison,
    label: str,
    outputs: Arrays,
    arithmetic: Arithmetic,
    run: Run,
    saturation: Saturation | None,
    progress: Progress,
) -> ExaminedRun:
    """Judge some outputs, and the nodes of a run that shows every tensor."""
    progress(0, "Matching nodes")
    runs, check = matched(run, comparison.reference), comparison.check
    subject = comparison.subject(outputs, arithmetic, runs)

    @cache
    def has_sound_outputs() -> bool:
        return covers(subject.reference, tensors({n: run.values[n] for n in subject.results}))

    def moves_output(region: NodeRegion) -> bool:
        return not has_sound_outputs() and comparison.moves_output(region, subject.reference)

    facts = runs, check.seed, comparison.is_generated, moves_output, saturation
    # Saturation would hide a fault in its own node, so it is blamed only if there is none.
    for assumes_exact_sums in (True, False) if saturation else (False,):
        alignment = NodeAlignment(*facts, assumes_exact_sums)
        found = examine(subject, alignment, waivers=check.waivers, progress=progress)
        if found.first_fault:
            break
    findings = found.layers.findings
    out_of_range = [
        Entry(name=finding.name, status="open", reason=OUT_OF_RANGE, advice="real inputs")
        for finding in findings
        if finding.excuse == OUT_OF_RANGE
    ]
    approximate = [Entry(name="kernels", allowance="opaque_kernel")] if run.least_error else []
    remarks = _remarks(comparison, [*found.remarks.entries, *out_of_range, *approximate])
    return ExaminedRun(
        label,
        "emulated" if run.emulated else "native",
        replace(found, remarks=remarks),
        comparison.costs(outputs),
        comparison.is_generated,
        saturation,
    ).remarking(coverage_notes(findings))


def examine_emulation(
    comparison: Comparison, arithmetic: Arithmetic, progress: Progress
) -> ExaminedRun:
    """Judge the interpreter's run of the model in an arithmetic."""
    progress(0, f"Emulating {arithmetic.name}")
    run = emulate_graph(comparison.graph, comparison.feeds, arithmetic, comparison.check.seed)
    saturated = saturated_nodes(run) if arithmetic.saturate_pairs else ()
    saturation = comparison.saturation(saturated, run.values, comparison.meaning.values)
    label, progress = f"emulated {arithmetic.name}", progress.part(0.3, 1)
    return examine_nodes(comparison, label, run.values, arithmetic, run, saturation, progress)


def _remarks(comparison: Comparison, entries: Sequence[Entry]) -> Remarks:
    reference = comparison.reference
    lacks_original = is_quantised(comparison.graph) and not comparison.has_reference
    caveats = [_NO_ORIGINAL] if lacks_original else []
    return Remarks([*reference.entries, *entries], caveats=caveats, notes=reference.notes)
