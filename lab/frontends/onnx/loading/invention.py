"""Inputs made to suit a graph, for a user who gives none."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from lab.errors import LabError, LimitError
from lab.files import limits
from lab.frontends.onnx.interpreting.runs import Run, attempt
from lab.frontends.onnx.loading.graph import Array, Graph, Node, Port
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.loading.sizes import (
    batch_axes,
    holds_lengths,
    holds_positions,
    is_mask,
    past_axes,
)
from lab.frontends.onnx.rules.table import is_float

Shapes = dict[str, list[int]]

# A sequence's length and an image's side. Audio needs long ones, and a decoder may take one token.
_GUESSES = ((16, 224), (256, 64), (16_000, 32), (1, 512))
_ATTEMPTS = 16
_PASSING = (
    *("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"),
    *("Expand", "Slice", "Tile", "Transpose"),
)
_KEEPING_AXES = (
    *("Cast", "Identity", "Add", "Sub", "Mul", "Div", "Pad", "Transpose"),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
)
_NEEDS_POSITIVE = ("Log", "Sqrt", "Reciprocal")


def generated_inputs(graph: Graph, seed: int, like: Graph | None = None) -> Feeds:
    """The inputs of `generated_run`."""
    return generated_run(graph, seed, like).feeds


def generated_run(graph: Graph, seed: int, like: Graph | None = None) -> Run:
    """The graph's meaning on the first inputs that suit it, or else its failure on the likeliest.

    Floats are normal, indices are valid rows, and masks have padding at the end. `like` is a
    second graph that must accept them, and may fix a size that this one leaves open.
    """
    failed = None
    for shapes in islice(_guesses(graph, like), _ATTEMPTS):
        try:
            run = attempt(graph, _feeds(graph, shapes, seed, positive=False))
        except LimitError:
            if failed is None:
                raise
            continue
        if run.failure is None and not _is_finite(run):
            other = attempt(graph, _feeds(graph, shapes, seed, positive=True))
            return other if other.failure is None and _is_finite(other) else run
        if run.failure is None:
            return run
        failed = failed or run
    assert failed is not None
    return failed


def _is_finite(run: Run) -> bool:
    return all(np.isfinite(run.values.get(name, 0)).all() for name in run.graph.outputs)


def _guesses(graph: Graph, like: Graph | None) -> Iterator[Shapes]:
    """Each once. A decoder's mask covers its past and its new tokens together."""
    ports = [graph.ports[name] for name in graph.inputs]
    if unshaped := [port.name for port in ports if port.shape is None]:
        raise LabError(f"The model does not give the shape of {unshaped[0]!r}. Supply inputs.")
    known = dict.fromkeys(batch_axes(graph), 1) | _fixed_by_weights(graph)
    others = [like.ports[name] for name in like.inputs] if like else []
    for port, other in zip(ports, others, strict=False):
        fixed = zip(port.shape or (), other.shape or (), strict=False)
        known |= {axis: n for axis, n in fixed if isinstance(axis, str) and isinstance(n, int)}
    past = past_axes(graph)
    images = [p for p in ports if len(p.shape or ()) > 3 and not is_mask(p) and not past]
    sides = {axis for port in images for axis in port.shape or ()}
    ends = [p for p in ports if p.shape and p.shape[-1] not in known and p.shape[-1] not in past]
    open_ended = [port for port in ends if isinstance((port.shape or ())[-1], str)]
    totals = [[port for port in open_ended if _spans_past(port)], [], *([p] for p in open_ended)]
    seen = []
    for length, side in _GUESSES:
        for spanning in totals if past else [[]]:
            shapes = {
                port.name: [
                    a if isinstance(a, int) else known.get(a, side if a in sides else length)
                    for a in port.shape or ()
                ]
                for port in ports
            }
            rest = (p for p in ports if p not in spanning and past.isdisjoint(p.shape or ()))
            new = next((shapes[port.name][:2][-1] for port in rest if port.shape), 0)
            for port in spanning:
                shapes[port.name][-1] = length + new
            if shapes not in seen:
                seen.append(shapes)
                yield shapes


def _spans_past(port: Port) -> bool:
    axis = str((port.shape or ("",))[-1])
    return (is_mask(port) and "encoder" not in port.name) or "total" in axis or "+" in axis


def _fixed_by_weights(graph: Graph) -> dict[str, int]:
    """Dynamic axes that meet a first layer's weights, as an image's channels do."""
    fixed = {}
    pending = [(name, graph.ports[name].shape or ()) for name in graph.inputs]
    seen = set(graph.inputs)
    while pending:
        name, axes = pending.pop()
        for node in graph.users(name) if len(axes) > 1 else ():
            weight = graph.shapes.get((*node.inputs, "")[1], ()) if node.inputs[0] == name else ()
            if node.op in ("Conv", "ConvInteger") and len(weight) > 2:
                fixed[axes[1]] = weight[1] * node.attributes.get("group", 1)
            elif node.op in ("MatMul", "MatMulInteger", "Gemm") and len(weight) == 2:
                fixed[axes[-1]] = weight[node.attributes.get("transB", 0) % 2]
            elif node.op in _KEEPING_AXES and node.outputs[0] not in seen:
                order = node.attributes.get("perm") or range(len(axes))
                seen.add(node.outputs[0])
                pending.append((node.outputs[0], tuple(axes[i % len(axes)] for i in order)))
    return {axis: size for axis, size in fixed.items() if isinstance(axis, str) and size > 0}


def _feeds(graph: Graph, shapes: Shapes, seed: int, *, positive: bool) -> Feeds:
    random, feeds, past = np.random.default_rng(seed), {}, past_axes(graph)
    sizes = {
        axis: size
        for name, shape in shapes.items()
        for axis, size in zip(graph.ports[name].shape or (), shape, strict=True)
    }
    start = max((sizes[axis] for axis in past), default=0)
    length = next((shape[1] for shape in shapes.values() if len(shape) > 1), 0)
    for name, shape in shapes.items():
        port = graph.ports[name]
        limits.check_elements(math.prod(shape), f"The input {name!r}")
        if is_mask(port):
            values = _mask(shape, is_padded=not past)
        elif holds_positions(port) and shape:
            values = np.broadcast_to(start + np.arange(shape[-1]), shape)
        elif holds_lengths(port) and length:
            values = np.full(shape, length)
        else:
            values = _random(graph, port, shape, random, positive)
        feeds[name] = np.asarray(values).astype(port.dtype, order="C")
    return feeds


def _mask(shape: list[int], *, is_padded: bool) -> Array:
    mask = np.ones(shape)
    if is_padded and shape and shape[-1] > 1:
        mask[..., -max(shape[-1] // 4, 1) :] = 0
    return mask


def _random(
    graph: Graph, port: Port, shape: list[int], random: np.random.Generator, positive: bool
) -> Any:
    uses = list(_uses(graph, port.name))
    if is_float(port.dtype):
        values = random.standard_normal(shape)
        positive |= any(node.op in _NEEDS_POSITIVE for node, _ in uses)
        return np.abs(values) + 0.1 if positive else values
    tables = [
        graph.shapes.get(node.inputs[0], ())[node.attributes.get("axis", 0) :][:1]
        for node, name in uses
        if node.op in ("Gather", "GatherElements") and node.inputs[1] == name
    ]
    if tables:  # a table of unknown size has at least one row
        return random.integers(0, min(size[0] if size and size[0] else 1 for size in tables), shape)
    if port.dtype.itemsize == 1:  # pixels or codes
        return random.integers(np.iinfo(port.dtype).min, np.iinfo(port.dtype).max + 1, shape)
    if "type_ids" in port.name:  # a fused embedding hides its table, which has one or two rows
        return np.zeros(shape)
    return random.integers(1, 5, shape)  # no zero, since it may be a divisor or a length


def _uses(graph: Graph, name: str) -> Iterator[tuple[Node, str]]:
    """The nodes that a tensor's values reach unchanged, and under which name."""
    pending, seen = [name], {name}
    while pending:
        current = pending.pop()
        for node in graph.users(current):
            if node.op not in _PASSING:
                yield node, current
            elif node.inputs[0] == current and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])
