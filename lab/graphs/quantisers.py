"""Where a graph quantises, and what its codes stand for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lab.graphs.graph import Array, Graph, Node

# Ops whose first output is rounded to a grid, and the input that is its scale. The zero point
# comes next. Dynamic quantisation returns both instead.
_OUTPUT_SCALE = {
    "QuantizeLinear": 1,
    "DynamicQuantizeLinear": None,
    "QLinearConv": 6,
    "QLinearMatMul": 6,
    "QLinearAdd": 6,
    "QLinearMul": 6,
    "QGemm": 7,
    "QLinearConcat": 0,
    "QLinearAveragePool": 3,
    "QLinearGlobalAveragePool": 3,
    "QLinearLeakyRelu": 3,
    "QLinearSigmoid": 3,
    "QLinearSoftmax": 3,
}
# Integer contractions, and the inputs that they multiply.
_OPERANDS = {
    "MatMulInteger": (0, 1),
    "ConvInteger": (0, 1),
    "QLinearMatMul": (0, 3),
    "QLinearConv": (0, 3),
    "QGemm": (0, 3),
    "MatMulIntegerToFloat": (0, 1),
    "DynamicQuantizeMatMul": (0, 1),
}
# Ops that only pick or arrange values, so codes pass through them and keep their scale.
_MOVING = ("Flatten", "MaxPool", "Reshape", "Split", "Squeeze", "Transpose", "Unsqueeze")
_PAIR_LIMIT = 2**15 - 1


def quantises(node: Node) -> bool:
    """Whether the node's first output is a code."""
    return node.proto.op_type in _OUTPUT_SCALE and (
        node.proto.op_type != "QGemm" or len(node.inputs) > 7
    )


def output_grid(node: Node) -> tuple[str, ...]:
    """The inputs that give the scale and zero point of a node's codes, as far as it has them."""
    slot = _OUTPUT_SCALE[node.proto.op_type] if quantises(node) else None
    return () if slot is None else tuple(node.inputs[slot : slot + 2])


def codes_read(node: Node) -> list[str]:
    """The inputs that a node takes for quantised values."""
    op = node.proto.op_type
    slots = (0,) if op == "DequantizeLinear" else _OPERANDS.get(op, ())
    return [node.inputs[slot] for slot in slots]


def is_stored(graph: Graph, name: str) -> bool:
    """Whether codes are a weight's, perhaps picked from it as an embedding's are."""
    node = graph.producers.get(name)
    while node and name in graph.activations and not quantises(node):
        name = node.inputs[0]
        node = graph.producers.get(name)
    return name not in graph.activations


def is_quantised(graph: Graph) -> bool:
    return any(quantises(node) or codes_read(node) for node in graph.nodes)


class Coding(NamedTuple):
    """A code stands for its distance from the zero point, times the scale."""

    scale: float
    zero_point: float


def coding_of(graph: Graph, name: str, values: Mapping[str, Array]) -> Coding | None:
    """For a tensor that holds codes with one scale."""
    node = graph.producers.get(name)
    while node and node.op in _MOVING:
        node = graph.producers.get(node.inputs[0])
    given = [values.get(part) for part in output_grid(node)] if node else []
    if not given or name in graph.outputs:
        return None
    scale, zero_point = (
        np.asarray(0 if part is None else part, np.float64) for part in (*given, None)[:2]
    )
    return Coding(scale.item(), zero_point.item()) if scale.size == 1 else None


def can_saturate(node: Node, values: Mapping[str, Any]) -> bool:
    """Whether two products of uint8 codes and this node's int8 weights can pass 16 bits."""
    if node.proto.op_type not in _OPERANDS:
        return False
    weights = values.get(codes_read(node)[1])
    if weights is None or weights.dtype != np.int8:
        return False
    return 2 * 255 * int(np.abs(weights.astype(np.int16)).max(initial=0)) > _PAIR_LIMIT
