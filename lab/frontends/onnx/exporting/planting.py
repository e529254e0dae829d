"""Faults that exporters and converters really make, planted in one node of a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from lab.errors import LabError
from lab.frontends.onnx.loading.graph import Array, Graph, Node
from lab.requests.base import suggestion

_WRONG_EPSILON = 1e-2
_WEIGHTED = ("Conv", "Gemm", "MatMul")


@dataclass(frozen=True)
class Edit:
    """New attributes for a node, and new constants for its inputs by slot."""

    attributes: dict[str, Any] = field(default_factory=dict)
    constants: dict[int, Array] = field(default_factory=dict)


def _padding(graph: Graph, node: Node) -> Edit | None:
    """All of it before, or if there is none, a window that starts one place early."""
    pads = node.attributes.get("pads", [])
    if node.op == "Conv" and any(pads):
        half = len(pads) // 2
        return Edit({"pads": [a + b for a, b in zip(pads, pads[half:], strict=False)] + [0] * half})
    if node.op == "MaxPool" and node.attributes.get("strides") == [2, 2] and not any(pads):
        return Edit({"pads": [1, 1, 0, 0]})
    return None


def _epsilon(graph: Graph, node: Node) -> Edit | None:
    if node.op.endswith("Normalization"):
        return Edit({"epsilon": _WRONG_EPSILON})
    # A norm that is written out adds its epsilon just before the square root.
    is_written_out = node.op == "Add" and [n.op for n in graph.users(node.outputs[0])] == ["Sqrt"]
    old = graph.weights.get(node.inputs[-1]) if is_written_out else None
    return None if old is None else Edit(constants={1: np.full_like(old, _WRONG_EPSILON)})


def _weight(graph: Graph, node: Node) -> Array | None:
    return graph.weights.get(node.inputs[1]) if node.op in _WEIGHTED else None


def _swapped_weight(graph: Graph, node: Node) -> Edit | None:
    """Another layer's weight of the same shape, or failing that, its own rows out of order."""
    if (own := _weight(graph, node)) is None:
        return None
    others = (_weight(graph, other) for other in graph.nodes if other is not node)
    fitting = (w for w in others if w is not None and w.shape == own.shape and (w != own).any())
    return Edit(constants={1: next(fitting, own[::-1])})


def _transposed_weight(graph: Graph, node: Node) -> Edit | None:
    own = _weight(graph, node)
    if own is None or own.ndim < 2 or not 1 < own.shape[-1] == own.shape[-2]:
        return None
    return Edit(constants={1: own.swapaxes(-1, -2)})


def _wrong_axis(graph: Graph, node: Node) -> Edit | None:
    if node.op == "Softmax":
        return Edit({"axis": -2})
    is_last_axis = node.op == "ReduceMean" and node.attributes.get("axes") == [-1]
    return Edit({"axes": [-2, -1]}) if is_last_axis else None


def _dropped_bias(graph: Graph, node: Node) -> Edit | None:
    slots = {
        "Conv": [2],
        "Gemm": [2],
        "Add": [0, 1],
        "LayerNormalization": [2],
        "BatchNormalization": [2],
    }
    for slot in slots.get(node.op, ()):
        bias = graph.weights.get((*node.inputs, "")[slot])
        if bias is not None and bias.size > 1 and bias.dtype.kind == "f" and bias.any():
            return Edit(constants={slot: np.zeros_like(bias)})
    return None


FAULTS: dict[str, Callable[[Graph, Node], Edit | None]] = {
    "padding": _padding,
    "epsilon": _epsilon,
    "swapped_weight": _swapped_weight,
    "transposed_weight": _transposed_weight,
    "wrong_axis": _wrong_axis,
    "dropped_bias": _dropped_bias,
}


def sites(graph: Graph, fault: str) -> dict[str, Edit]:
    """The nodes that can take a fault, in order, and what it does to each."""
    edits = {node.name: FAULTS[fault](graph, node) for node in graph.nodes}
    return {name: edit for name, edit in edits.items() if edit}


def plant(graph: Graph, fault: str, name: str | None = None) -> tuple[onnx.ModelProto, str]:
    """A copy of the model with a fault in one node, by default a middle one, and its name."""
    edits = sites(graph, fault)
    if not edits:
        fitting = ", ".join(other for other in FAULTS if sites(graph, other)) or "none"
        raise LabError(f"fault: no node of this model can take {fault}. Those that fit: {fitting}.")
    name = name or list(edits)[len(edits) // 2]
    if name not in edits:
        raise LabError(f"fault_node: {name!r} cannot take {fault}. {suggestion(name, edits)}")
    model = graph.self_contained()
    node = next(node for node in model.graph.node if node.name == name)
    for old in [a for a in node.attribute if a.name in edits[name].attributes]:
        node.attribute.remove(old)
    node.attribute.extend(helper.make_attribute(*item) for item in edits[name].attributes.items())
    for slot, values in edits[name].constants.items():
        node.input[slot] += "'"  # a constant of its own, since other nodes may share the old one
        model.graph.initializer.append(numpy_helper.from_array(values, node.input[slot]))
    return model, name
