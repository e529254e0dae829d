"""Ops that move or make values, and compute none."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lab.files import limits
from lab.frontends.onnx.loading.graph import Array
from lab.frontends.onnx.rules.table import Ints, counting, integers, rule, to_tensor


@rule("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@rule("Constant")
def constant(*, compute_dtype: torch.dtype, **value: Any) -> Tensor:
    """Only met inside a branch or a loop: elsewhere a constant is one of the weights."""
    ((kind, given),) = value.items()
    if kind != "value" and not kind.startswith(("value_float", "value_int")):
        raise NotImplementedError(kind)
    return to_tensor(np.asarray(given), compute_dtype)


@rule("Dropout")
def dropout(
    x: Tensor, ratio: Tensor | float = 0.5, training_mode: Tensor | None = None, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode is not None and training_mode and ratio:
        raise NotImplementedError("random")
    return x, torch.ones(x.shape, dtype=torch.bool)


@rule("Shape")
def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


@rule("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel())


@rule("Reshape")
def reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    sizes = enumerate(integers(shape))
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


@rule("Flatten")
def flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@rule("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(integers(axes))


@rule("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    new = integers(axes)
    for axis in sorted(axis % (x.ndim + len(new)) for axis in new):
        x = x.unsqueeze(axis)
    return x


@rule("Transpose")
def transpose(x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


@rule("Concat")
def concatenate(*inputs: Tensor, axis: int) -> Tensor:
    return torch.cat(inputs, axis)


@rule("Split")
def split_up(
    x: Tensor, split: Ints | None = None, axis: int = 0, num_outputs: int = 0, *, output_count: int
) -> tuple[Tensor, ...]:
    if split is not None:
        return tuple(x.split(integers(split), axis))
    each = math.ceil(x.shape[axis] / output_count)
    return tuple(x.tensor_split([each * part for part in range(1, output_count)], axis))


@rule("Slice")
def slice_of(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    count = len(starts)
    along = range(count) if axes is None else integers(axes)
    strides = [1] * count if steps is None else integers(steps)
    for axis, start, end, step in zip(
        along, integers(starts), integers(ends), strides, strict=True
    ):
        start = max(start, -x.shape[axis])  # going backwards, Python would then take nothing
        taken = range(x.shape[axis])[start:end:step]
        x = x.index_select(axis, torch.tensor(taken, dtype=torch.int64))
    return x


@rule("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(within_limit(torch.broadcast_shapes(x.shape, integers(shape))))


@rule("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    within_limit([x.numel(), *integers(repeats)])
    return x.repeat(integers(repeats))


@rule("ConstantOfShape")
def constant_of_shape(
    shape: Ints, value: Array | None = None, *, compute_dtype: torch.dtype
) -> Tensor:
    fill = to_tensor(np.zeros(1) if value is None else value, compute_dtype)
    return fill.reshape(()).expand(within_limit(integers(shape)))


@rule("Range")
def range_of(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    with counting(torch.cat([t.flatten() for t in (start, limit, delta)])):
        return start + torch.arange(*within_limit([count]), dtype=start.dtype) * delta


def within_limit(shape: Sequence[int]) -> Sequence[int]:
    limits.check_elements(math.prod(shape), "A tensor of the model")
    return shape


@rule("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, 0 if k is None else int(k))


@rule("Pad", since=11)
def pad(
    x: Tensor,
    pads: Ints,
    constant_value: Tensor | None = None,
    axes: Ints | None = None,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Tensor:
    along = range(x.ndim) if axes is None else integers(axes)
    widths = integers(pads)
    for axis, before, after in zip(along, widths, widths[len(along) :], strict=False):
        size = x.shape[axis]
        within_limit([x.numel() // max(size, 1), size + before + after])
        if mode == "constant":  # the value goes one past the end, for the padding to point at
            fill = x.new_zeros(()) if constant_value is None else constant_value.reshape(())
            x = torch.cat([x, fill.expand_as(x.narrow(axis, 0, 1))], axis)
            sources = np.arange(-before, size + after)
            sources[(sources < 0) | (sources > size)] = size
        else:
            kept = np.arange(max(-before, 0), size - max(-after, 0))
            sources = np.pad(kept, (max(before, 0), max(after, 0)), mode)
        x = x.index_select(axis, torch.from_numpy(sources))
    return x


@rule("DepthToSpace")
def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize * blocksize, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, blocksize)
