"""Weights too large to hold in float64, such as a vocabulary's, are read a part at a time."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.frontends.onnx.loading.graph import FLOAT_FORMATS, Graph, Node
from lab.frontends.onnx.loading.weights import Stored
from lab.frontends.onnx.rules.table import to_tensor

LARGE = 2**25  # elements
SLAB = 2**24  # the allocator gives blocks this large back to the system, and keeps smaller ones

Values = dict[str, Any]


@dataclass(frozen=True)
class Large:
    """A matrix of floats that is still on the disk."""

    stored: Stored
    compute_dtype: torch.dtype
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[:: -1 if self.is_transposed else 1]

    def read(self, axis: int = 0, part: Any = slice(None)) -> Tensor:
        array = self.stored.read()
        index = (slice(None), part) if axis != self.is_transposed else part
        tensor = to_tensor(array[index], self.compute_dtype)
        return tensor.T if self.is_transposed else tensor


def large_weight(graph: Graph, name: str, compute_dtype: torch.dtype) -> Large | None:
    weight = graph.weights.data.get(name)
    if not isinstance(weight, Stored) or weight.size <= LARGE or len(weight.shape) != 2:
        return None
    return Large(weight, compute_dtype) if weight.proto.data_type in FLOAT_FORMATS else None


def whole(value: Any) -> Any:
    return value.read() if isinstance(value, Large) else value


def in_slabs(node: Node, inputs: Values, step: Callable[[Values], Values]) -> Values:
    """The outputs of a node that reads a `Large`. `step` runs it on tensors."""
    first, second = (*node.inputs, "")[:2]
    large = {name: value for name, value in inputs.items() if isinstance(value, Large)}
    if node.op == "Transpose" and node.attributes.get("perm", [1, 0]) == [1, 0]:
        return {
            node.outputs[0]: replace(large[first], is_transposed=not large[first].is_transposed)
        }
    if node.op == "Identity" or (node.op == "Cast" and node.attributes["to"] in FLOAT_FORMATS):
        return {node.outputs[0]: large[first]}
    if node.op == "Gather" and [*large] == [first] and not node.attributes.get("axis"):
        rows, places = np.unique(inputs[second].numpy(), return_inverse=True)
        if np.all((-large[first].shape[0] <= rows) & (rows < large[first].shape[0])):
            indices = torch.from_numpy(places).reshape(inputs[second].shape)
            return step({first: large[first].read(0, rows), second: indices})
    if node.op in ("MatMul", "Gemm") and [*large] == [second] != [first]:
        return {node.outputs[0]: _by_columns(node, inputs, large[second], step)}
    return step({name: whole(value) for name, value in inputs.items()})


def _by_columns(
    node: Node, inputs: Values, weight: Large, step: Callable[[Values], Values]
) -> Tensor:
    axis = 0 if node.attributes.get("transB") else 1
    count, width = weight.shape[axis], max(SLAB // weight.shape[1 - axis], 1)
    biases = [name for name in node.inputs[2:] if name and inputs[name].shape[-1:] == (count,)]
    results = []
    for part in (slice(start, start + width) for start in range(0, count, width)):
        slab = weight.read(axis, part)
        cut = {node.inputs[1]: slab} | {name: inputs[name][..., part] for name in biases}
        with read_again({slab: partial(weight.read, axis, part)}):
            results.append(step(inputs | cut)[node.outputs[0]])
    return torch.cat(results, -1)


def read_again(weights: Mapping[Tensor, Callable[[], Tensor]]) -> AbstractContextManager[None]:
    """Autograd keeps none of these weights. A backward pass reads each one anew."""
    readers = {weight.untyped_storage().data_ptr(): read for weight, read in weights.items()}

    def pack(saved: Tensor) -> Any:
        read = readers.get(saved.untyped_storage().data_ptr())
        return (
            (read, saved.shape, saved.stride(), saved.storage_offset()) if read else saved.detach()
        )

    def unpack(packed: Any) -> Any:
        return packed if isinstance(packed, Tensor) else packed[0]().as_strided(*packed[1:])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
