"""Ops that pick values, or put them in place, by index."""

import torch
from torch import Tensor

from lab.frontends.onnx.rules.layout import within_limit
from lab.frontends.onnx.rules.table import rule

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


@rule("Gather")
def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    rows = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return rows.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@rule("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@rule("GatherND")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batches, *indices.unbind(-1))]


@rule("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    places = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, places, updates)
    return x.scatter_reduce(axis, places, updates, _REDUCTIONS[reduction])


@rule("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    rows = indices.new_zeros(indices.shape[:-1])
    for size, index in zip(x.shape, indices.unbind(-1), strict=False):
        if ((index < -size) | (index >= size)).any():
            raise IndexError(f"an index is out of range for an axis of size {size}")
        rows = rows * size + _from_start(index, size)
    table = x.reshape(x.shape[:depth].numel(), x.shape[depth:].numel())
    new = updates.reshape(rows.numel(), table.shape[1])
    places = rows.reshape(-1, 1).expand_as(new)
    return scatter_elements(table, places, new, 0, reduction).reshape(x.shape)


@rule("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return torch.atleast_1d(x).nonzero().T  # type: ignore[no-any-return]


@rule("Compress")
def compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    return (x.flatten() if axis is None else x).index_select(axis or 0, condition.nonzero()[:, 0])


@rule("TopK")
def top_k(
    x: Tensor, k: Tensor | int, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    """Of equal values, the first comes first."""
    if not sorted:
        raise NotImplementedError("an order that the runtime chooses")
    ranked = x.sort(dim=axis, descending=bool(largest), stable=True)
    return tuple(part.narrow(axis, 0, int(k)) for part in ranked)


@rule("OneHot", since=11)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    _, size = within_limit([indices.numel(), int(depth)])
    is_hot = _from_start(indices.long(), size)[..., None] == torch.arange(size)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)
