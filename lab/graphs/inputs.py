"""A graph's inputs: the user's, checked, or else made to suit it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lab.errors import LabError, first_line
from lab.files import limits
from lab.graphs.graph import Array, Graph, Node, Port
from lab.graphs.rules.table import is_float
from lab.requests.base import suggestion

Feeds = dict[str, Array]
Sizes = dict[str, int]  # of dynamic axes, by name

_IMAGE = (1, 3, 224, 224)
_LENGTH = 16
_PASSING = (
    "Cast",
    "Identity",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Expand",
    "Slice",
    "Tile",
    "Transpose",
)
_NEEDS_POSITIVE = ("Log", "Sqrt", "Reciprocal")


def checked_inputs(graph: Graph, inputs: Any) -> Feeds:
    """The user's inputs as arrays by name. Only float32 for a 16-bit input is converted."""
    if not isinstance(inputs, Mapping):
        is_several = isinstance(inputs, tuple) or (
            isinstance(inputs, list) and all(hasattr(value, "shape") for value in inputs)
        )
        listed = list(inputs) if is_several else [inputs]
        if len(listed) != len(graph.inputs):
            raise LabError(f"inputs: give a dict with the keys {', '.join(graph.inputs)}.")
        inputs = dict(zip(graph.inputs, listed, strict=True))
    for name in inputs:
        if name not in graph.ports:
            hint = suggestion(str(name), graph.inputs)
            if name in graph.weights:
                hint = "It is a weight: export with weights as inputs to override it."
            raise LabError(f"inputs: the model has no input {name!r}. {hint}")
    if missing := [name for name in graph.inputs if name not in inputs]:
        raise LabError(f"inputs: {', '.join(map(repr, missing))} must be given too.")
    return {name: _as_array(graph.ports[name], value) for name, value in inputs.items()}


def check_shared_axes(graph: Graph, feeds: Feeds) -> None:
    """For feeds that were refused: files that reuse an axis's name loosely may well run."""
    sizes = dynamic_sizes(graph, feeds)
    for name in graph.inputs:
        for axis, size in zip(graph.ports[name].shape or (), feeds[name].shape, strict=False):
            if isinstance(axis, str) and size != sizes[axis]:
                raise LabError(
                    f"inputs: the axis {axis!r} has the size {size} in {name!r}, but "
                    f"{sizes[axis]} elsewhere, and the model does not run. Give it one size."
                )


def _as_array(port: Port, value: Any) -> Array:
    try:
        if isinstance(value, torch.Tensor):
            value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LabError(f"inputs: {port.name!r} is not an array: {first_line(error)}") from None
    is_narrowed = (
        array.dtype.name == "float32" and is_float(port.dtype) and port.dtype.itemsize == 2
    )
    is_literal = isinstance(value, list | int | float) and np.can_cast(
        array.dtype, port.dtype, "same_kind"
    )
    if array.dtype.name != port.dtype.name and not (is_narrowed or is_literal):
        raise LabError(
            f"inputs: {port.name!r} has the type {array.dtype.name}, but the model takes "
            f"{port.dtype.name}. Convert it."
        )
    shape = array.shape if port.shape is None else port.shape
    fixed = [(a, b) for a, b in zip(shape, array.shape, strict=False) if isinstance(a, int)]
    if len(shape) != array.ndim or any(a != b for a, b in fixed):
        raise LabError(
            f"inputs: {port.name!r} has the shape {array.shape}, but the model takes {shape}. "
            "Reshape it, or export with dynamic axes."
        )
    limits.check_elements(array.size, f"The input {port.name!r}")
    with np.errstate(over="ignore"):
        return array.astype(port.dtype, order="C")


def dynamic_sizes(graph: Graph, feeds: Feeds) -> Sizes:
    """The size that the feeds give each dynamic axis."""
    sizes: Sizes = {}
    for name in graph.inputs:
        for axis, size in zip(graph.ports[name].shape or (), feeds[name].shape, strict=False):
            if isinstance(axis, str):
                sizes[axis] = max(size, sizes.get(axis, 0))
    return sizes


def other_sizes(graph: Graph, feeds: Feeds) -> Iterator[Feeds]:
    """The feeds cut or repeated along their dynamic axes: smaller first, which is quicker."""
    sizes = dynamic_sizes(graph, feeds)
    smaller = {axis: size // 2 if size > 1 else 2 for axis, size in sizes.items()}
    larger = {axis: 2 * size for axis, size in sizes.items()}
    can_resize = bool(sizes) and all(sizes.values())
    for new in [smaller, larger][: 1 if smaller == larger else 2] if can_resize else []:
        yield feeds | {name: _resized(graph.ports[name], feeds[name], new) for name in graph.inputs}


def _resized(port: Port, array: Array, sizes: Sizes) -> Array:
    for index, axis in enumerate(port.shape or ()):
        if isinstance(axis, str) and (size := array.shape[index]):
            # Equal copies would hide a model that mixes up its batch, so later ones are turned.
            copies = [np.roll(array, turn, -1) for turn in range(math.ceil(sizes[axis] / size))]
            array = np.concatenate(copies, index).take(range(sizes[axis]), index)
    return array


def generated_inputs(graph: Graph, seed: int, like: Graph | None = None) -> Feeds:
    """Normal values for floats, valid rows for indices, and padding at the end for masks.

    `like` is a second graph that must accept them, and may fix a size that this one leaves open.
    """
    ports = [graph.ports[name] for name in graph.inputs]
    others = [like.ports[name] for name in like.inputs] if like else []
    sizes: Sizes = {}
    for port, other in zip(ports, others, strict=False):
        fixed = zip(port.shape or (), other.shape or (), strict=False)
        sizes |= {axis: n for axis, n in fixed if isinstance(axis, str) and isinstance(n, int)}
    random = np.random.default_rng(seed)
    feeds = {}
    for port in ports:
        if port.shape is None:
            raise LabError(f"The model does not give the shape of {port.name!r}. Supply inputs.")
        usual = _IMAGE if len(port.shape) == len(_IMAGE) else (1, *[_LENGTH] * len(port.shape))
        usual = (_LENGTH,) if len(port.shape) == 1 else usual
        shape = [
            axis if isinstance(axis, int) else sizes.setdefault(axis, size)
            for axis, size in zip(port.shape, usual, strict=False)
        ]
        limits.check_elements(math.prod(shape), f"The input {port.name!r}")
        feeds[port.name] = np.asarray(_values(graph, port, shape, random)).astype(port.dtype)
    return feeds


def _values(graph: Graph, port: Port, shape: list[int], random: np.random.Generator) -> Any:
    uses = list(_uses(graph, port.name))
    ops = {node.op for node, _ in uses}
    if "mask" in port.name.lower() or port.dtype == bool:
        mask = np.ones(shape)
        if shape and shape[-1] > 1:
            mask[..., -max(shape[-1] // 4, 1) :] = 0
        return mask
    if is_float(port.dtype):
        values = random.standard_normal(shape)
        return np.abs(values) + 0.1 if ops.intersection(_NEEDS_POSITIVE) else values
    tables = [
        graph.shapes.get(node.inputs[0], ())[node.attributes.get("axis", 0) :][:1]
        for node, name in uses
        if node.op in ("Gather", "GatherElements") and node.inputs[1] == name
    ]
    if tables:  # a table of unknown size has at least one row
        return random.integers(0, min(size[0] if size and size[0] else 1 for size in tables), shape)
    if port.dtype.itemsize == 1:  # pixels or codes
        return random.integers(np.iinfo(port.dtype).min, np.iinfo(port.dtype).max + 1, shape)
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
