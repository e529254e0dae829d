"""How the two sides of a stretch are written differently: their ops and their constants."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lab.frontends.onnx.budgets import Piece
from lab.frontends.onnx.clamps import clamp_of
from lab.frontends.onnx.interpreting.runs import Run
from lab.frontends.onnx.loading.graph import Array, Graph, Node
from lab.frontends.onnx.measures import gap, relative_error
from lab.frontends.onnx.nodes.matching import family
from lab.frontends.onnx.nodes.regions import Stretch, working_nodes
from lab.results import Cause

_FEW = 8  # elements; a constant no larger is a setting, such as an epsilon or the axes
_ROLES = {
    "Conv": ("input", "weight", "bias"),
    "MatMul": ("input", "weight", "bias"),
    "LayerNormalization": ("input", "scale", "bias"),
    "BatchNormalization": ("input", "scale", "bias", "mean", "variance"),
}

Change = Callable[[Piece], Piece]


@dataclass(frozen=True)
class Difference:
    """One thing that the candidate's node does otherwise."""

    node: Node
    cause: Cause
    imitate: Change = lambda piece: piece  # makes the reference's side do that one thing too
    attribute: str = ""


class Constant(NamedTuple):
    """A constant where a node reads it."""

    node: Node
    slot: int
    values: Array


def weight_differences(stretch: Stretch, roundoff: float) -> list[Difference]:
    """Large constants that differ by more than rounding."""
    return [
        difference
        for reference, candidate in ([] if stretch.runs.is_alone else counterparts(stretch))
        if reference.op == candidate.op or {reference.op, candidate.op} == {"Gemm", "MatMul"}
        for difference in constant_differences(stretch, reference, candidate, roundoff, large=True)
    ]


def unpaired_weights(stretch: Stretch, roundoff: float) -> list[Difference]:
    """Weights that have no equal on the other side, paired by shape whatever ops read them.

    A norm's bias is an input of one node in one file, and is added by an `Add` in another.
    """
    runs = stretch.runs
    if runs.is_alone or stretch.candidate.is_quantised or stretch.reference.is_quantised:
        return []
    expected = _weights(runs.reference, stretch.reference)
    actual = _weights(runs.candidate, stretch.candidate)

    def without_equal(side: list[Constant], other: list[Constant]) -> list[Constant]:
        forms = [form for each in other for form in (each.values, each.values.T)]
        return [w for w in side if not any(_same_values(w.values, f, roundoff) for f in forms)]

    found, left = [], without_equal(expected, actual)
    for node, slot, values in without_equal(actual, expected):
        shapes = [each.values.squeeze().shape for each in left]
        if values.squeeze().shape in shapes:
            reference, place, own = left.pop(shapes.index(values.squeeze().shape))
            given = values.reshape(own.shape)
            how = _describe(given, own, stretch.reference.graph, roundoff)
            cause = Cause(name="weight", text=f"its {_role(node, slot)} {node.inputs[slot]} {how}")
            imitate = partial(Piece.with_tensor, name=reference.inputs[place], values=given)
            found.append(Difference(node, cause, imitate))
    return found


def _weights(run: Run, piece: Piece) -> list[Constant]:
    return [
        Constant(node, slot, values)
        for node in _by_branch(piece)
        for slot, values in constant_inputs(run, node).items()
        if values.size > 1 and values.dtype.kind == "f"
    ]


def constant_inputs(run: Run, node: Node) -> dict[int, Array]:
    return {
        slot: run.everything[name]
        for slot, name in enumerate(node.inputs)
        if name in run.everything and name not in run.graph.activations
    }


def _role(node: Node, slot: int) -> str:
    return dict(enumerate(_ROLES.get(family(node) or "", ()))).get(slot, "constant")


def other_ops(stretch: Stretch) -> list[Difference]:
    """The ops between a shared start and end, unless weights of theirs could be at fault."""
    missing, extra = (
        _plain_nodes(stretch, side) for side in (stretch.reference, stretch.candidate)
    )
    for end in (0, -1):
        while missing and extra and family(missing[end]) == family(extra[end]):
            del missing[end], extra[end]
    runs = stretch.runs
    has_weights = _reads_weight(runs.reference, missing) and _reads_weight(runs.candidate, extra)
    if has_weights or Counter(map(family, missing)) == Counter(map(family, extra)):
        return []
    words = [" and ".join(node.op for node in side[:6]) or "nothing" for side in (extra, missing)]
    text = f"it computes {words[0]} where the reference computes {words[1]}"
    return [Difference(extra[0] if extra else stretch.node, Cause(name="structure", text=text))]


def _reads_weight(run: Run, nodes: list[Node]) -> bool:
    constants = {name for node in nodes for name in node.reads} - run.graph.activations
    return any(run.everything[name].size > _FEW for name in constants if name in run.everything)


def _plain_nodes(stretch: Stretch, side: Piece) -> list[Node]:
    """One side's working nodes, without those that a quantiser adds or takes in."""
    nodes = working_nodes(side.graph, side.nodes)
    if not stretch.candidate.is_quantised:
        return nodes
    left_out = set[str]()
    if any("Integer" in node.op for node in stretch.candidate.nodes):
        left_out |= {"Mul", "Add"}  # which apply the scales and the bias
    if stretch.actual.min(initial=0) >= 0:
        left_out.add("Relu")  # a range that starts at zero does its work
    return [node for node in nodes if node.op not in left_out]


def counterparts(stretch: Stretch) -> list[tuple[Node, Node]]:
    """Pairs of the reference's node and the candidate's that do the same job."""
    reference, candidate = _by_branch(stretch.reference), _by_branch(stretch.candidate)
    first, second = ([family(node) for node in side] for side in (reference, candidate))
    blocks = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()
    return [(reference[a + i], candidate[b + i]) for a, b, size in blocks for i in range(size)]


def _by_branch(piece: Piece) -> list[Node]:
    """Its working nodes, one branch after another, however the file interleaves them."""
    left, pending, found = set(piece.nodes), list(piece.nodes[-1:]), []
    while pending:
        if (node := pending.pop()) in left:
            left.remove(node)
            found.append(node)
            pending += filter(None, map(piece.graph.producers.get, node.reads))
    return working_nodes(piece.graph, found[::-1])


def constant_differences(
    stretch: Stretch, reference: Node, candidate: Node, roundoff: float, *, large: bool
) -> Iterator[Difference]:
    run = stretch.runs.candidate
    constants, is_folded = reference_constants(stretch, reference)
    for slot, expected in constants.items():
        name = (*candidate.inputs, *[""] * (slot + 1))[slot]
        if reference.op in ("Add", "Mul") and name in run.graph.activations:
            name = candidate.inputs[1 - slot]  # exporters differ on which side a bias goes
        if (expected.size > _FEW or is_folded) != large or name in run.graph.activations:
            continue
        role = _role(reference, slot)
        actual = run.everything.get(name, np.zeros_like(expected) if role == "bias" else None)
        if actual is None or (actual.dtype.kind in "iu") != (expected.dtype.kind in "iu"):
            continue  # codes say nothing without their scale
        if slot == 1 and is_stored_transposed(reference, candidate):
            actual = actual.T
        if _same_values(actual, expected, roundoff, stretch.candidate.is_quantised):
            continue
        if _is_within_its_step(run, name, expected):
            continue
        what = f"its {role} {name}" if large and name else f"its {role}"
        text = f"{what} {_describe(actual, expected, stretch.reference.graph, roundoff)}"
        kind = "weight" if large or role != "constant" else "attribute"
        cause = Cause(
            name=kind, text=text if name else "it has no bias", estimate=as_number(actual)
        )
        yield Difference(candidate, cause, with_constant(stretch, reference, slot, actual))


def is_stored_transposed(reference: Node, candidate: Node) -> bool:
    """Whether two products hold their weights the other way round."""
    return bool(reference.attributes.get("transB", 0) != candidate.attributes.get("transB", 0))


def _is_within_its_step(run: Run, name: str, expected: Array) -> bool:
    """Whether a constant is dequantised, and within one step of what it stands for."""
    node, values = run.graph.producers.get(name), run.everything
    if not node or node.proto.op_type != "DequantizeLinear" or node.inputs[1] not in values:
        return False
    step = values[node.inputs[1]].max()
    return values[name].shape == expected.shape and np.abs(values[name] - expected).max() < step


def reference_constants(stretch: Stretch, node: Node) -> tuple[dict[int, Array], bool]:
    """A node's constant inputs by slot, and whether a norm had to be folded in to compare them."""
    found = constant_inputs(stretch.runs.reference, node)
    if 1 not in found or not (norm := _folded_norm(stretch, node)):
        return found, False
    scale, shift = _affine_map(stretch, norm)
    return {1: (found[1].T * scale).T, 2: found.get(2, 0) * scale + shift}, True


def with_constant(stretch: Stretch, node: Node, slot: int, values: Array) -> Change:
    """The change after which `reference_constants` would give these values in that slot."""
    constants, name = reference_constants(stretch, node)[0], (*node.inputs, "")[slot]
    norm = _folded_norm(stretch, node)
    if norm and slot in constants and values.shape == constants[slot].shape:
        if slot == 1:
            scale = _affine_map(stretch, norm)[0]
            values = (values.T / np.where(scale, scale, 1)).T
        else:
            name = norm.inputs[2]
            values = stretch.runs.reference.everything[name] + (values - constants[slot])
    return partial(Piece.with_tensor, name=name, values=values)


def _folded_norm(stretch: Stretch, node: Node) -> Node | None:
    """The reference's batch norm after a convolution, if the candidate has none."""
    if node.op != "Conv" or any(n.op == "BatchNormalization" for n in stretch.candidate.nodes):
        return None
    norms = (n for n in stretch.reference.nodes if n.op == "BatchNormalization")
    return next((norm for norm in norms if norm.inputs[0] == node.outputs[0]), None)


def _affine_map(stretch: Stretch, norm: Node) -> tuple[Array, Array]:
    """The scale and the shift of each channel of the reference's batch norm."""
    values = stretch.runs.reference.everything
    gamma, beta, mean, variance = (values[name].astype(np.float64) for name in norm.inputs[1:])
    scale = gamma / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
    return scale, beta - mean * scale


def _same_values(a: Array, b: Array, roundoff: float, quantised: bool = False) -> bool:
    if a.size != b.size or (a.size > _FEW and a.squeeze().shape != b.squeeze().shape):
        return False
    first, second = a.astype(np.float64).ravel(), b.astype(np.float64).ravel()
    largest = np.abs(second[np.isfinite(second)]).max(initial=0)
    atol = largest * (1 / 127 if quantised and a.size > 1 else 8 * roundoff)
    atol += 2.0**-24 * (np.float16 in (a.dtype, b.dtype))  # its spacing among subnormals
    return bool(
        np.allclose(first, second, rtol=0, atol=atol if b.dtype.kind == "f" else 0, equal_nan=True)
    )


def _describe(actual: Array, expected: Array, reference: Graph, roundoff: float) -> str:
    if actual.size > 1 and actual.dtype.kind == "f" and not actual.any():
        return "is all zero, and the reference's is not"
    if (
        actual.dtype == np.float16
        and actual.shape == expected.shape
        and (clamp := clamp_of("", expected, actual))
    ):
        return f"was clamped to fit fp16 ({clamp.example})"
    if actual.size <= _FEW:
        return f"is {shown(actual)} where the reference has {shown(expected)}"
    for axes in ((-1, -2), (0, 1)) if expected.ndim > 1 else ():
        if _same_values(actual, expected.swapaxes(*axes), roundoff):
            return "is the reference's, transposed"
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape} where the reference's has {expected.shape}"
    for name, weight in reference.weights.items():
        if weight.shape == actual.shape and _same_values(actual, weight, roundoff):
            return f"is the reference's {name}, which belongs to another node"
    worst = np.abs(gap(actual, expected)).argmax()
    where = [int(i) for i in np.unravel_index(worst, expected.shape)]
    share = relative_error(actual, expected)
    return f"differs from the reference's by {100 * share:.3g}%, most at {where}"


def as_number(value: Any) -> float | None:
    array = np.asarray(value)
    return float(array.item()) if array.size == 1 and array.dtype.kind in "iuf" else None


def shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.item() if value.size == 1 else value.ravel()[:_FEW].tolist()
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
