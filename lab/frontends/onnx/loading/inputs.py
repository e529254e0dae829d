"""The user's inputs, checked against a graph."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lab.errors import LabError, first_line
from lab.files import limits
from lab.frontends.onnx.loading.graph import Array, Graph, Port
from lab.frontends.onnx.rules.table import is_float
from lab.requests.base import suggestion

Feeds = dict[str, Array]
Sizes = dict[str, int]  # of dynamic axes, by name


def checked_inputs(graph: Graph, inputs: Any) -> Feeds:
    """The user's inputs as arrays by name. Only float32 for a 16-bit input is converted."""
    if not isinstance(inputs, Mapping):
        is_several = isinstance(inputs, tuple) or _lists_arrays(inputs)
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


def checked_samples(graph: Graph, inputs: Any) -> list[Feeds] | None:
    """Each of a list of inputs, or None if they are one set of inputs."""
    if not isinstance(inputs, list) or not inputs:
        return None
    are_sets = all(isinstance(each, Mapping) or _lists_arrays(each) for each in inputs)
    if not are_sets and not (len(graph.inputs) == 1 < len(inputs) and _lists_arrays(inputs)):
        return None
    return [checked_inputs(graph, each) for each in inputs]


def _lists_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(hasattr(each, "shape") for each in value)
