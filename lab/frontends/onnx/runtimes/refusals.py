"""Whose fault it is that a runtime refuses a model: its own, the inputs' or the file's."""

from lab.engine.judge.localise import NO_LAYERS, localise
from lab.errors import LabError, LimitError
from lab.frontends.onnx.comparison import Comparison, matched
from lab.frontends.onnx.examination import Refusal
from lab.frontends.onnx.loading.graph import FLOAT_FORMATS, Graph, Node
from lab.frontends.onnx.loading.inputs import check_shared_axes, dynamic_sizes
from lab.frontends.onnx.loading.reading import defect_of
from lab.frontends.onnx.nodes.inspection import NodeAlignment
from lab.frontends.onnx.runtimes.base import OnnxRuntime, Runtime
from lab.frontends.onnx.runtimes.session import RefusalError
from lab.progress import Progress

_SHAPING = ("Reshape", "Expand")
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Where", "Concat")


def refused(
    comparison: Comparison,
    runtime: Runtime,
    refusal: RefusalError,
    label: str,
    has_run: bool,
    progress: Progress,
) -> Refusal:
    """The file is blamed only if ONNX's checker or the interpreter rejects it too.

    Raises a `LabError` where the inputs may be to blame.
    """
    place = f" at {refusal.node}" if refusal.node else ""
    if refusal.is_lacking or _runs_elsewhere(comparison, runtime):
        reason = f"it lacks what this model needs{place} ({refusal.reason})"
        return Refusal(label, reason, is_at_fault=False)
    defect, failure = defect_of(comparison.graph), comparison.meaning.failure
    if failure is None and not defect:
        reason = f"it refuses the model{place}, which the lab can run ({refusal.reason})"
        return Refusal(label, reason, is_at_fault=False)
    if not defect:
        check_shared_axes(comparison.graph, comparison.feeds)
    has_reference = reference_runs(comparison)
    is_proven = defect or has_reference
    if failure and not (is_proven or _is_files_fault(comparison, failure.node, has_run)):
        shapes = ", ".join(f"{name} {x.shape}" for name, x in [*comparison.feeds.items()][:6])
        raise LabError(
            f"inputs: none that the lab made up suit this model, so give real ones. On {shapes}, "
            f"it fails{place}: {refusal.reason}."
            if comparison.is_generated
            else f"inputs: the model does not run on {shapes}. It fails{place}: {refusal.reason}. "
            "Check their sizes and values, or give a reference that runs on them."
        )
    layers = NO_LAYERS
    if has_reference:
        runs, check = matched(comparison.meaning, comparison.reference), comparison.check
        layers = localise(NodeAlignment(runs, check.seed), check.waivers, progress)
    what = "the file is malformed" if defect else "it refuses the model"
    node = refusal.node or (failure.node.name if failure else None)
    return Refusal(label, f"{what}{place} ({refusal.reason})", node, layers, feeds=comparison.feeds)


def reference_runs(comparison: Comparison) -> bool:
    """Whether another model is the reference, and takes these inputs."""
    try:
        return comparison.has_reference and bool(comparison.expected)
    except LimitError:
        raise
    except LabError:
        return False


def holds_a_size(graph: Graph, node: Node) -> bool:
    """Whether a node holds its input to a size that is written in the file."""
    constants = [name for name in node.reads if name not in graph.downstream(graph.inputs)]
    if node.op in _SHAPING and node.inputs[1] in graph.weights:
        return bool((graph.weights[node.inputs[1]] > 0).all())
    return node.op in _BROADCASTING and bool(constants)


def _is_files_fault(comparison: Comparison, node: Node, has_run: bool) -> bool:
    """An index may be the inputs' fault, and so may a size that they were free to choose."""
    graph = comparison.graph
    has_whole_inputs = any(comparison.feeds[name].dtype.kind != "f" for name in graph.inputs)
    indices = (
        n for n in node.reads if n in graph.activations and graph.types.get(n) not in FLOAT_FORMATS
    )
    if has_whole_inputs and any(indices):
        return False
    if not dynamic_sizes(graph, comparison.feeds):
        return True
    return not comparison.is_generated and (
        holds_a_size(graph, node) or (has_run and len(graph.inputs) == 1)
    )


def _runs_elsewhere(comparison: Comparison, runtime: Runtime) -> bool:
    """Only ONNX Runtime on the CPU tells a gap of its own from a file's fault."""
    plain = OnnxRuntime()
    if runtime.name == plain.name:
        return False
    try:
        plain.deploy(comparison.graph, comparison.feeds)
    except RefusalError as refusal:
        return refusal.is_lacking
    return True
