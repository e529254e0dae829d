"""Where a graph quantises, and what its codes stand for."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lab.frontends.onnx.loading.bodies import at_any_depth
from lab.frontends.onnx.loading.graph import Array, Graph, Node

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
    "QLinearWhere": 7,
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
    "DynamicQuantizeLSTM": (0, 1, 2),
    "QAttention": (0, 1),
}
# Other ops, and the inputs that they decode.
_DECODED = {
    "DequantizeLinear": (0,),
    "QEmbedLayerNormalization": (2, 3, 4, 5, 6),
    "QLinearAdd": (0, 3),
    "QLinearMul": (0, 3),
    "QLinearWhere": (1, 4),
}
# Ops whose weights are packed, so that only their rules see the codes.
_UNPACKING = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")
# Ops that only pick or arrange values, so codes pass through them and keep their scale.
_MOVING = ("Flatten", "MaxPool", "Reshape", "Split", "Squeeze", "Transpose", "Unsqueeze")
_BLOCK = 32  # that the runtime chooses for weights with a scale for each tensor or column
_GLANCE = 1024  # values that are read of a weight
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


def output_type(graph: Graph, node: Node) -> int:
    """The ONNX type of a node's first output, or 0. A quantiser's is that of its zero point."""
    zero_point = (*output_grid(node), "", "")[1]
    return graph.types.get(node.outputs[0]) or graph.types.get(zero_point, 0)


def codes_read(node: Node) -> list[str]:
    """The inputs that a node takes for quantised values."""
    op = node.proto.op_type
    slots = _DECODED.get(op) or _OPERANDS.get(op, ())
    return [node.inputs[slot] for slot in slots if node.inputs[slot]]


def casts_codes(graph: Graph, node: Node) -> bool:
    """Whether the node begins a weight's dequantiser that is written as a cast and a product."""
    if node.op != "Cast" or {user.op for user in graph.users(node.outputs[0])} - {"Sub", "Mul"}:
        return False
    source = graph.producers.get(node.inputs[0])
    name = source.inputs[0] if source and source.op == "Gather" else node.inputs[0]
    if name not in graph.weights or graph.weights.data[name].dtype not in (np.int8, np.uint8):
        return False
    codes = graph.weights[name]
    return len(np.unique(codes.flat[:: codes.size // _GLANCE | 1])) > 2  # or it may be a mask


def is_stored(graph: Graph, name: str) -> bool:
    """Whether codes are a weight's, perhaps picked from it as an embedding's are."""
    node = graph.producers.get(name)
    while node and node.inputs and name in graph.activations and not quantises(node):
        name = node.inputs[0]
        node = graph.producers.get(name)
    return name not in graph.activations


def is_quantised(graph: Graph, nodes: Iterable[Node] | None = None) -> bool:
    """Whether a graph, or some of its nodes, make or read codes. Their bodies count too."""
    return any(
        quantises(node)
        or codes_read(node)
        or node.proto.op_type in _UNPACKING
        or picks_codes(holder, node)
        or casts_codes(holder, node)
        for holder, node in at_any_depth(graph, graph.nodes if nodes is None else nodes)
    )


def fused_block_size(graph: Graph, node: Node) -> int:
    """ONNX Runtime deploys a float matmul by dequantised weights as `MatMulNBits`.

    That rounds the activations to int8, in blocks of this size. For any other node it is 0.
    """
    if node.op not in ("MatMul", "Gemm"):
        return 0
    left, right = (graph.producers.get(name) for name in node.inputs[:2])
    while right and right.op in ("Cast", "Reshape", "Transpose"):
        right = graph.producers.get(right.inputs[0])
    if not right or not _dequantises(right) or right.outputs[0] in graph.activations:
        return 0
    return 0 if left and _dequantises(left) else right.attributes.get("block_size") or _BLOCK


def _dequantises(node: Node) -> bool:
    return node.proto.op_type == "DequantizeLinear"


class Coding(NamedTuple):
    """A code stands for its distance from the zero point, times the scale."""

    scale: float
    zero_point: float


def coding_of(graph: Graph, name: str, values: Mapping[str, Array]) -> Coding | None:
    """For a tensor that holds codes with one scale."""
    node = graph.producers.get(name)
    while node and node.op in _MOVING:
        node = graph.producers.get(node.inputs[0])
    grid = (output_grid(node) or _grid_as_read(graph, name)) if node else ()
    given = [values.get(part) for part in grid]
    if not given or name in graph.outputs:
        return None
    scale, zero_point = (
        np.asarray(0 if part is None else part, np.float64) for part in (*given, None)[:2]
    )
    return Coding(scale.item(), zero_point.item()) if scale.size == 1 else None


def picks_codes(graph: Graph, node: Node) -> bool:
    """Whether the node looks up an embedding that goes on in codes, with no dequantiser."""
    return node.op == "Gather" and bool(_grid_as_read(graph, node.outputs[0]))


def _grid_as_read(graph: Graph, name: str) -> tuple[str, ...]:
    """Codes that were picked from a table have the grid that their reader gives them."""
    for node in graph.users(name):
        if "QLinear" in node.op and name in graph.activations and is_stored(graph, name):
            slot = node.inputs.index(name)
            return node.inputs[slot + 1 : slot + 3]
    return ()


def can_saturate(node: Node, values: Mapping[str, Any]) -> bool:
    """Whether two products of uint8 codes and this node's int8 weights can pass 16 bits."""
    if node.proto.op_type not in _OPERANDS:
        return False
    weights = values.get(codes_read(node)[1])
    if weights is None or weights.dtype != np.int8:
        return False
    return 2 * 255 * int(np.abs(weights.astype(np.int16)).max(initial=0)) > _PAIR_LIMIT
