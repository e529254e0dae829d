"""An fp16 culprit in float32, where a fault that its own rounding hides can show."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto

from lab.frontends.onnx.budgets import Piece
from lab.frontends.onnx.culprit import Culprit
from lab.frontends.onnx.interpreting.interpreter import Interpreter
from lab.frontends.onnx.loading.graph import Array, Node
from lab.requests import get_arithmetic

_STEP = 2.0**-10  # of fp16
_LEAST = 2.0**-23  # to which converters raise smaller values


def in_float32(culprit: Culprit) -> Culprit | None:
    """The reference takes the culprit's rounded weights, so that a mended culprit agrees with it.

    None unless each of its weights is there to take. Both pieces' feeds must hold theirs.
    """
    if culprit.arithmetic.name != "fp16" or culprit.coding:
        return None
    candidate, reference = _widened(culprit.candidate), _widened(culprit.reference)
    feeds = dict(reference.feeds)
    for name, values in reference.feeds.items():
        if values.dtype.kind == "f" and name not in reference.graph.activations:
            copies = (fed for fed in candidate.feeds.values() if _is_rounded(fed, values))
            if (rounded := next(copies, None)) is not None:
                feeds[name] = rounded
            elif values.size > 1:  # a lone constant may be the fault
                return None
    name = f"{culprit.name} in float32, since fp16 rounding hides its fault"
    return Culprit(name, candidate, replace(reference, feeds=feeds), get_arithmetic("fp32"))


def _is_rounded(rounded: Array, values: Array) -> bool:
    return rounded.shape == values.shape and np.allclose(rounded, values, _STEP, _LEAST)


def _widened(piece: Piece) -> Piece:
    nodes = {node: _without_narrowing(node) for node in piece.graph.nodes}
    halves = [name for name, kind in piece.graph.types.items() if kind == TensorProto.FLOAT16]
    types = piece.graph.types | dict.fromkeys(halves, TensorProto.FLOAT)
    graph = replace(piece.graph, nodes=tuple(nodes.values()), types=types)
    feeds = {
        n: x.astype(np.float32) if x.dtype == np.float16 else x for n, x in piece.feeds.items()
    }
    return Piece(Interpreter(graph), [nodes[node] for node in piece.nodes], feeds, piece.results)


def _without_narrowing(node: Node) -> Node:
    if node.op != "Cast" or node.attributes["to"] != TensorProto.FLOAT16:
        return node
    wide = onnx.helper.make_node("Cast", node.inputs, node.outputs, node.name, to=TensorProto.FLOAT)
    return Node.of(wide)
