"""A runtime's runs of a model: as deployed, with its nodes exposed, and after its fusions."""

from dataclasses import replace

import numpy as np

from lab.engine.judge.localise import Finding, localise
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError
from lab.frontends.onnx.budgets import covers, tensors
from lab.frontends.onnx.comparison import Arrays, Comparison, matched
from lab.frontends.onnx.examination import ExaminedRun, Refusal, examine_nodes, examine_outputs
from lab.frontends.onnx.interpreting.runs import Run
from lab.frontends.onnx.loading.graph import coarsest
from lab.frontends.onnx.measures import relative_error
from lab.frontends.onnx.nodes.inspection import NodeAlignment, stretch_of
from lab.frontends.onnx.nodes.regions import principal
from lab.frontends.onnx.quantised.quantisers import is_quantised
from lab.frontends.onnx.quantised.saturation import ELSEWHERE, may_saturate, saturated_nodes
from lab.frontends.onnx.references import overridden
from lab.frontends.onnx.runtimes.base import Runtime, with_draws_of
from lab.frontends.onnx.runtimes.refusals import refused
from lab.frontends.onnx.runtimes.session import RefusalError
from lab.progress import Progress
from lab.requests import Arithmetic
from lab.results import Cause, Verdict

_OPTIMISATION = "it comes from one of the runtime's graph optimisations"
_STORED_NARROW = (
    "As deployed, the outputs are right only because this runtime keeps 16-bit tensors in float32. "
    "The verdict is on a run that stores them as the file declares, as a 16-bit device does."
)


def examine_runtime(
    comparison: Comparison,
    runtime: Runtime,
    label: str,
    progress: Progress,
    *,
    has_run: bool = False,
    outputs_first: bool = False,
) -> ExaminedRun | Refusal:
    """Judge the model on a runtime. `has_run` says that it is known to run on other inputs.

    With `outputs_first`, its nodes are judged only if its outputs do not pass.
    """
    progress(0, f"Running {label}")
    graph = comparison.graph if runtime.draws_as_interpreter else with_draws_of(comparison.meaning)
    try:
        deployment = runtime.deploy(graph, comparison.feeds)
    except RefusalError as refusal:
        return refused(comparison, runtime, refusal, label, has_run, progress)
    outputs, arithmetic = deployment.outputs, comparison.arithmetic(deployment.formats)
    declared = coarsest(graph.formats(graph.nodes))
    used = coarsest({declared, *deployment.formats})
    caveats = [] if used == declared else [f"{runtime.name} chose {used} for this {declared} file"]

    if outputs_first:
        found = examine_outputs(comparison, label, outputs, arithmetic)
        if found.examination.verdict is Verdict.ROUNDING:
            return found.remarking(deployment.notes, caveats)
    try:
        observed = replace(runtime.observe(graph, comparison.feeds), graph=comparison.graph)
    except RefusalError as refusal:
        reason = f"the runtime does not show them ({refusal.reason})"
        found = examine_outputs(comparison, label, outputs, arithmetic, reason, explain=True)
    else:
        found = _examine_observed(
            comparison, runtime, label, outputs, observed, arithmetic, progress
        )
    return found.remarking(deployment.notes, caveats)


def _examine_observed(
    comparison: Comparison,
    runtime: Runtime,
    label: str,
    outputs: Arrays,
    observed: Run,
    arithmetic: Arithmetic,
    progress: Progress,
) -> ExaminedRun:
    """`outputs` are those of the deployed session, and `observed` ran without optimisations."""
    unoptimised, notes = {name: observed.values[name] for name in outputs}, []
    if _is_saved_by_float32(comparison, outputs, unoptimised, arithmetic):
        outputs, notes = unoptimised, [_STORED_NARROW]
    exact = _outputs_with_exact_sums(comparison, runtime, outputs)
    if not exact and may_saturate(comparison.graph):
        notes.append(ELSEWHERE)
    saturation = comparison.saturation(saturated_nodes(observed), outputs, exact) if exact else None
    facts = comparison, label, outputs, arithmetic, observed, saturation
    found = examine_nodes(*facts, progress.part(0.1, 0.9)).remarking(notes)

    change = max(relative_error(unoptimised[name], y) for name, y in outputs.items())
    is_spoilt = _is_spoilt_by_optimiser(comparison, found, outputs, unoptimised, arithmetic)
    is_changed = is_spoilt or (change > T.noticeable and is_quantised(comparison.graph))
    if is_changed:
        how = f"moves by {100 * change:.3g}%" if _is_finite(outputs) else "changes"
        note = f"With the runtime's optimisations off, the output {how}."
        found = found.remarking([f"{note} The verdict is on the session as deployed."])
    if is_spoilt:
        found = _with_optimiser_as_cause(found)
    # Outputs with too wide a budget vouch for no fusion, and fused nodes may saturate.
    is_blurred = found.examination.whole.verdict is Verdict.INCONCLUSIVE
    if (exact and not saturation) or ((is_changed or is_blurred) and not found.layers.faults):
        return _with_optimised_graph(comparison, runtime, found, outputs, exact, progress)
    return found


def _is_saved_by_float32(
    comparison: Comparison, deployed: Arrays, observed: Arrays, arithmetic: Arithmetic
) -> bool:
    """Whether a 16-bit file goes wrong once its tensors are really stored in 16 bits."""

    def is_wrong(outputs: Arrays) -> bool:
        found = examine_outputs(comparison, "", outputs, arithmetic)
        return found.examination.verdict is Verdict.MISMATCH

    is_narrow = coarsest(comparison.graph.formats(comparison.graph.nodes)) != "fp32"
    return is_narrow and is_wrong(observed) and not is_wrong(deployed)


def _outputs_with_exact_sums(
    comparison: Comparison, runtime: Runtime, outputs: Arrays
) -> Arrays | None:
    """The outputs with exact sums of int8 products, if that changes them: the proof of clipping."""
    if not may_saturate(comparison.graph):
        return None
    try:
        exact = runtime.unsaturated(comparison.graph, comparison.feeds)
    except RefusalError:
        return None
    is_same = exact is None or all(np.array_equal(exact[n], y, True) for n, y in outputs.items())
    return None if is_same else exact


def _is_spoilt_by_optimiser(
    comparison: Comparison,
    found: ExaminedRun,
    deployed: Arrays,
    unoptimised: Arrays,
    arithmetic: Arithmetic,
) -> bool:
    """Whether the outputs are wrong as deployed, and right with the optimisations off."""
    if found.examination.whole.verdict is Verdict.ROUNDING or found.layers.faults:
        return False
    if _is_finite(unoptimised) and not _is_finite(deployed):
        return True
    budget = comparison.subject(deployed, arithmetic).reference
    return covers(budget, tensors(unoptimised)) and not covers(budget, tensors(deployed))


def _is_finite(outputs: Arrays) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())


def _with_optimiser_as_cause(found: ExaminedRun) -> ExaminedRun:
    """It displaces an overflow, which an emulation suggests and no node of the runtime showed."""
    examination = found.examination.with_remarks(
        causes=[Cause(name="optimisation", text=_OPTIMISATION)]
    )
    causes = tuple(cause for cause in examination.whole.causes if cause.name != "overflow")
    whole = replace(examination.whole, causes=causes)
    return replace(found, examination=replace(examination, whole=whole))


def _with_optimised_graph(
    comparison: Comparison,
    runtime: Runtime,
    found: ExaminedRun,
    outputs: Arrays,
    exact: Arrays | None,
    progress: Progress,
) -> ExaminedRun:
    """Add what the runtime's optimised graph shows, in which no fusion is left to undo."""
    try:
        with runtime.optimised(comparison.graph) as graph:
            if graph is None:
                return found
            run = runtime.observe(overridden(graph, comparison.feeds), comparison.feeds)
            fused = comparison.saturation(saturated_nodes(run), outputs, exact) if exact else None
            found = replace(found, saturation=found.saturation or fused)
            if found.layers.faults:
                return found
            # Ranges and overflows were judged in the nodes as written.
            facts = matched(run, comparison.own_reference), comparison.check.seed, True
            for assumes_exact_sums in (True, False) if fused else (False,):
                alignment = NodeAlignment(*facts, lambda _: False, fused, assumes_exact_sums)
                layers = localise(alignment, comparison.check.waivers, progress.part(0.9, 1))
                if layers.faults:
                    is_saturated = fused is not None and fused.cause in layers.faults[0].causes
                    return _with_fused_fault(found, layers.faults[0], is_saturated)
    except LabError:
        return found
    return found


def _with_fused_fault(found: ExaminedRun, fault: Finding, is_saturated: bool) -> ExaminedRun:
    """List a fault of the optimised graph under the file's node that it came from."""
    stretch = stretch_of(fault)
    text = f"{_OPTIMISATION}, which runs it as {stretch.node.proto.op_type}"
    cause = Cause(name="optimisation", text=text)
    if is_saturated and found.saturation:
        cause = found.saturation.cause
    node, findings = principal(stretch.reference).name, list(found.layers.findings)
    fault = replace(fault, layer=node, causes=(cause,))
    if (place := next((i for i, f in enumerate(findings) if f.layer == node), None)) is None:
        findings.append(fault)
    else:
        findings[place] = replace(fault, region=findings[place].region)
    layers = replace(found.layers, findings=tuple(findings))
    examination = replace(found.examination.with_remarks(causes=()), layers=layers)
    return replace(found, examination=examination)
