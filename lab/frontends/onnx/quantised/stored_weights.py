"""Holding a product's stored codes against the reference's weight, by their own step."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from lab.frontends.onnx.budgets import Piece
from lab.frontends.onnx.interpreting.runs import Run
from lab.frontends.onnx.loading.graph import Array, Node
from lab.frontends.onnx.nodes.differences import (
    Difference,
    counterparts,
    is_stored_transposed,
    reference_constants,
    with_constant,
)
from lab.frontends.onnx.nodes.matching import family
from lab.frontends.onnx.nodes.regions import Stretch
from lab.results import Cause

# Integer products, and the inputs that hold their weight's codes, scale and zero point.
_SLOTS = {
    "QLinearConv": (3, 4, 5),
    "QLinearMatMul": (3, 4, 5),
    "QGemm": (3, 4, 5),
    "DynamicQuantizeMatMul": (1, 2, 3),
    "MatMulIntegerToFloat": (1, 3, 5),
}


class _Weight(NamedTuple):
    reference: Node
    candidate: Node
    actual: Array  # decoded
    expected: Array  # in the same layout
    step: float

    def is_like(self, other: Array) -> bool:
        return other.shape == self.actual.shape and np.abs(self.actual - other).max() < self.step


def scaled_weights(stretch: Stretch) -> Iterator[Difference]:
    """Weights whose codes are right and whose scale is not. Outliers do not hide that."""
    for weight in _differing_weights(stretch):
        # Fitted this way round, the factor is not biased by weights that round to zero.
        overlap = float((weight.actual * weight.expected).sum())
        factor = float(np.square(weight.actual).sum()) / overlap if overlap else 1.0
        if not weight.is_like(factor * weight.expected):
            continue
        name = weight.reference.inputs[1]
        scaled = factor * stretch.runs.reference.everything[name]
        text = f"its weight is the reference's times {factor:.3g}"
        fix = "Store the scale with which the weight's codes were made."
        cause = Cause(name="constant_factor", text=text, estimate=factor, fix=fix)
        imitate = partial(Piece.with_tensor, name=name, values=scaled)
        # A factor that was folded in from a neighbouring op does not show in the result.
        if _distance(stretch, imitate(stretch.reference)) < _distance(stretch, stretch.reference):
            yield Difference(weight.candidate, cause, imitate)


def other_weights(stretch: Stretch) -> Iterator[Difference]:
    """Weights that are not the reference's, for a node that is known to be wrong."""
    for weight in _differing_weights(stretch):
        is_transposed = weight.is_like(weight.expected.T)
        how = "the reference's, transposed" if is_transposed else "over a step from the reference's"
        cause = Cause(name="weight", text=f"its weight is {how}")
        is_turned = is_stored_transposed(weight.reference, weight.candidate)
        values = weight.actual.T if is_turned else weight.actual
        yield Difference(
            weight.candidate, cause, with_constant(stretch, weight.reference, 1, values)
        )


def _distance(stretch: Stretch, piece: Piece) -> float:
    """From the candidate's result to a piece's, in a measure that one outlier does not rule."""
    actual, expected = stretch.actual, piece()[stretch.tensor].numpy()
    return float(np.abs(actual - expected).mean()) if actual.shape == expected.shape else np.inf


def _differing_weights(stretch: Stretch) -> Iterator[_Weight]:
    if stretch.runs.is_alone or not stretch.candidate.is_quantised:
        return
    for reference, candidate in counterparts(stretch):
        if family(reference) not in ("Conv", "MatMul") or stretch.reference.is_quantised:
            continue
        expected = reference_constants(stretch, reference)[0].get(1)
        stored = _decoded_weight(stretch.runs.candidate, candidate)
        if expected is None or stored is None:
            continue
        if is_stored_transposed(reference, candidate):
            expected = expected.T
        weight = _Weight(reference, candidate, stored[0], expected, stored[1])
        if expected.shape == weight.actual.shape and not weight.is_like(expected):
            yield weight


def _decoded_weight(run: Run, product: Node) -> tuple[Array, float] | None:
    """The values that a product's stored codes stand for, and their largest step."""
    graph, values = run.graph, run.everything
    source = graph.producers.get(product.inputs[1])
    if source and source.proto.op_type == "DequantizeLinear":
        names = [source.outputs[0], source.inputs[1]]
    else:
        names = _grid_of(run, product)
    if not names or any(name in graph.activations or name not in values for name in names):
        return None
    codes, scale, *zero_point = (values[name].astype(np.float64) for name in names)
    if names[0] in graph.producers and not zero_point:
        return codes, float(scale.max())
    is_by_row = family(product) == "Conv" or product.attributes.get("transB")
    along = (-1, *[1] * (codes.ndim - 1)) if is_by_row else (-1,)
    steps = codes - zero_point[0].reshape(along) if zero_point else codes
    return steps * scale.reshape(along), float(scale.max())


def _grid_of(run: Run, product: Node) -> list[str]:
    """The names of an integer product's weight codes, their scale, and any zero point."""
    inputs, graph = (*product.inputs, "", ""), run.graph
    if slots := _SLOTS.get(product.proto.op_type):
        return [inputs[slot] for slot in slots if inputs[slot]]
    # The sums are cast, and multiplied by the input's scale times the weight's.
    for cast in graph.users(product.outputs[0]) if "Integer" in product.op else ():
        for scaling in graph.users(cast.outputs[0]):
            for scales in filter(None, map(graph.producers.get, scaling.reads)):
                if scales.op == "Mul":
                    return [name for name in (inputs[1], scales.inputs[1], inputs[3]) if name]
    return []
