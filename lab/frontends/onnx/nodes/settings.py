"""The attributes and small constants in which the two sides of a stretch differ."""

import math
from collections.abc import Container, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx

from lab.frontends.onnx.budgets import Piece
from lab.frontends.onnx.interpreting.draws import is_random
from lab.frontends.onnx.interpreting.runs import Run
from lab.frontends.onnx.loading.graph import Graph, Node
from lab.frontends.onnx.nodes.differences import (
    Constant,
    Difference,
    as_number,
    constant_differences,
    constant_inputs,
    counterparts,
    shown,
    with_constant,
)
from lab.frontends.onnx.nodes.regions import Stretch
from lab.frontends.onnx.rules import rule_for
from lab.results import Cause

_HALF_CLAMP = 1.3e-7
_IMPLIED = {"pads": 0, "strides": 1, "dilations": 1, "output_padding": 0}  # along every axis
_IGNORED = ("kernel_shape@Conv", "kernel_shape@ConvTranspose", "momentum@BatchNormalization")


def setting_differences(stretch: Stretch, roundoff: float) -> list[Difference]:
    """Attributes and small constants that differ by more than rounding. Quick to find."""
    if stretch.runs.is_alone:
        return []
    found: list[Difference] = []
    for reference, candidate in counterparts(stretch):
        if reference.op == candidate.op:
            found += _attributes(stretch, reference, candidate)
            found += constant_differences(stretch, reference, candidate, roundoff, large=False)
    return [*found, *_written_out_epsilon(stretch)]


def _attributes(stretch: Stretch, reference: Node, candidate: Node) -> Iterator[Difference]:
    expected = _settings(stretch.reference.graph, reference)
    actual = _settings(stretch.candidate.graph, candidate)
    # What one opset has as an attribute, a later one may take as an input.
    expected_inputs = _named_inputs(stretch.runs.reference, reference, actual)
    actual_inputs = _named_inputs(stretch.runs.candidate, candidate, expected)
    expected = expected | {name: each.values for name, each in expected_inputs.items()}
    given = {name: each.values.tolist() for name, each in actual_inputs.items()}
    actual, opset = actual | given, _redefining_opset(stretch, candidate)
    for name in sorted(expected.keys() & actual.keys()):
        is_ignored = f"{name}@{reference.op}" in _IGNORED
        is_type_of_noise = name == "dtype" and is_random(reference)
        is_same = _same_setting(expected[name], actual[name])
        is_redefined = opset and not _same_setting(actual[name], -1)  # the last axis never was
        if is_ignored or is_type_of_noise or (is_same and not is_redefined):
            continue
        cause = _other_setting(name, actual[name], expected[name])
        if is_same:
            text = f"its {name} {shown(actual[name])} has another meaning in its opset, {opset}"
            cause = Cause(name="attribute", text=text, estimate=cause.estimate)
        if name in expected_inputs:
            _, slot, values = expected_inputs[name]
            imitate = with_constant(stretch, reference, slot, np.array(actual[name], values.dtype))
        else:
            value = (candidate.attributes | given).get(name)
            imitate = partial(
                Piece.with_attribute, node=reference, name=name, value=value, opset=opset
            )
        yield Difference(candidate, cause, imitate, name)


def _named_inputs(run: Run, node: Node, names: Container[str]) -> dict[str, Constant]:
    """A node's axes, pads and other whole numbers that are inputs with one of these names."""
    formal = schema.inputs if (schema := _schema(run.graph, node)) else []
    return {
        formal[slot].name: Constant(node, slot, values)
        for slot, values in constant_inputs(run, node).items()
        if slot < len(formal) and formal[slot].name in names and values.dtype.kind == "i"
    }


def _redefining_opset(stretch: Stretch, node: Node) -> int | None:
    """The candidate's opset, if the op means something else there, as `Softmax` does from 13."""
    opsets = [side.graph.opsets.get("", 1) for side in (stretch.reference, stretch.candidate)]
    expected, actual = (rule_for(node.op, opset) for opset in opsets)
    return opsets[1] if expected and actual and expected is not actual else None


def _other_setting(name: str, actual: Any, expected: Any) -> Cause:
    text = f"it has {name} {shown(actual)} where the reference has {shown(expected)}"
    return Cause(name="attribute", text=text, estimate=as_number(actual))


def _written_out_epsilon(stretch: Stretch) -> Iterator[Difference]:
    """One side's norm is one node, and the other's adds its epsilon just before a square root."""
    sides = _epsilons(stretch.reference), _epsilons(stretch.candidate)
    if any(len(side) != 1 for side in sides):
        return
    (reference, expected), (candidate, actual) = *sides[0].items(), *sides[1].items()
    # Converters raise a tiny one to fp16's least value, which is judged as a clamp.
    if (reference.op == "Add") == (candidate.op == "Add") or math.isclose(
        actual, expected, rel_tol=2.0**-7, abs_tol=_HALF_CLAMP
    ):
        return
    if reference.op == "Add":
        imitate = with_constant(stretch, reference, 1, np.asarray(actual))
    else:
        imitate = partial(Piece.with_attribute, node=reference, name="epsilon", value=actual)
    yield Difference(candidate, _other_setting("epsilon", actual, expected), imitate, "epsilon")


def _epsilons(piece: Piece) -> dict[Node, float]:
    graph, found = piece.graph, {}
    for node in piece.nodes:
        is_under_root = [user.op for user in graph.users(node.outputs[0])] == ["Sqrt"]
        if node.op.endswith("Normalization"):
            found[node] = _settings(graph, node).get("epsilon")
        elif node.op == "Add" and is_under_root and node.inputs[1] in graph.weights:
            found[node] = as_number(graph.weights[node.inputs[1]])
    return {node: value for node, value in found.items() if value is not None}


def _settings(graph: Graph, node: Node) -> dict[str, Any]:
    """A node's attributes, with the defaults of those that it leaves out."""
    if not (schema := _schema(graph, node)):
        return node.attributes
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.name]
    implied = {name: value for name, value in _IMPLIED.items() if name in schema.attributes}
    given = implied | Node.of(onnx.NodeProto(attribute=defaults)).attributes | node.attributes
    return {name: value for name, value in given.items() if not isinstance(value, onnx.GraphProto)}


def _schema(graph: Graph, node: Node) -> onnx.defs.OpSchema | None:
    domain = "" if node.op == node.proto.op_type else node.proto.domain
    key = node.proto.op_type, graph.opsets.get(domain, 1), domain
    return onnx.defs.get_schema(*key) if onnx.defs.has(*key) else None


def _same_setting(a: Any, b: Any) -> bool:
    first, second = np.asarray(a), np.asarray(b)
    is_comparable = first.shape == second.shape or not (first.ndim and second.ndim)
    return is_comparable and bool(np.all(first == second))
