"""A tensor as a checkpoint stores it, decoded a few rows at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from lab.files.layout import Array
from lab.formats import format_of
from lab.frontends.weights.grids import EXACT, Grid, cast_to

Index = slice | Array

CHUNK = 1 << 17  # elements, so that the arrays of one comparison stay in the cache


class View(NamedTuple):
    """A tensor seen as a matrix. Its axes are put in `order`, and the first `split` count lines."""

    order: tuple[int, ...]
    split: int

    @property
    def is_transposed(self) -> bool:
        return list(self.order) != sorted(self.order)

    def shape(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many lines a tensor of this shape has, and how long they are."""
        sizes = [shape[axis] for axis in self.order]
        return math.prod(sizes[: self.split]), math.prod(sizes[self.split :])

    def of(self, values: Array) -> Array:
        return values.transpose(self.order).reshape(self.shape(values.shape))

    def undone(self, matrix: Array, shape: tuple[int, ...]) -> Array:
        """The tensor of which this matrix is the view."""
        return matrix.reshape([shape[i] for i in self.order]).transpose(np.argsort(self.order))


class Decoded(NamedTuple):
    """Stored values, the step of the format at each, and which lie at an end of their group."""

    values: Array
    steps: Array
    edges: Array


class Family(StrEnum):
    """The ways in which checkpoints lay out a layer's codes."""

    GPTQ = "GPTQ's codes"
    AWQ = "AWQ's codes"
    PACKED = "compressed-tensors' packed integers"
    NVFP4 = "compressed-tensors' NVFP4"
    MXFP4 = "compressed-tensors' MXFP4"
    MODEL_OPTIMIZER = "ModelOpt's NVFP4"
    BITSANDBYTES = "bitsandbytes' codes"
    TORCHAO = "torchao's codes"
    MLX = "MLX's codes"
    INT8 = "int8 bytes"
    FP8 = "fp8 bytes"


class Packing(NamedTuple):
    """How a weight was put together from the tensors of its layer."""

    family: Family
    zero_points: tuple[float, float] | None = None  # the least and the greatest, from the middle
    parts: Mapping[str, Array] = {}  # all of the layer's tensors, by the last part of their names


@dataclass(eq=False)
class Stored:
    """One tensor. `read` decodes rows of `width` values, along which its groups run."""

    name: str
    shape: tuple[int, ...]
    grid: Grid
    width: int
    read: Callable[[Index], Array]
    array: Array | None = None  # all of it, where it needs no decoding
    input_scales: Array | None = None  # by which its layer multiplies the activations first
    packing: Packing | None = None
    on_release: Callable[[], None] = lambda: None
    _kept: dict[Any, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def plain(cls, name: str, array: Array) -> "Stored":
        """An array of floats or integers, with no scale."""
        grid = EXACT if array.dtype.kind in "biu" else cast_to(format_of(array.dtype))
        width = array.size if _is_vector(array.shape) else array.shape[-1]
        rows = array.reshape(-1, width)
        return cls(name, array.shape, grid, width, lambda index: _wide(rows[index]), array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        return _is_vector(self.shape)

    @property
    def flat(self) -> View:
        """The view in which each element is a line, as a vector's are paired."""
        return View(tuple(range(len(self.shape))), len(self.shape))

    def views(self) -> list[View]:
        """The ways in which another framework may have laid it out, its own first."""
        if self.is_vector:
            return [self.flat]
        n = len(self.shape)
        axes = tuple(range(n))
        *front, before, last = axes
        ways = [
            *(View(axes, split) for split in (n - 1, 1)),
            View((last, *front, before), 1),
            View((*axes[1:], 0), n - 1),
            View((*front, last, before), n - 1),  # a stack of transposed matrices
            View((last, before, *front), 1),  # a kernel as HWIO
            View((0, last, *axes[1:-1]), 1),  # a kernel as OHWI
        ]
        usable = [view for view in dict.fromkeys(ways) if min(view.shape(self.shape)) > 1]
        return sorted(usable or ways[:1], key=lambda view: not self.is_own(view))

    def is_own(self, view: View) -> bool:
        """Whether the view's lines are the rows that are stored."""
        return not view.is_transposed and view.shape(self.shape)[1] == self.width

    def lines(self, view: View, index: Index = slice(None), first: int | None = None) -> Array:
        """The values of some lines, or only the `first` few of each."""
        if self.array is not None:
            array = self.array
            return _wide(self._keep(view, lambda: view.of(array))[index, :first])
        if self.is_own(view):
            parts = chunks(np.arange(self.size // self.width)[index], self.width)
            return np.concatenate([self.read(rows)[:, :first].copy() for rows in parts])
        if first and view == View((1, 0), 1):
            return self.read(slice(first)).T[index]
        whole = self._keep(view, lambda: view.of(self.read(slice(None)).reshape(self.shape)))
        return np.asarray(whole[index, :first])

    def decoded(self, view: View, index: Index) -> Decoded:
        """Some lines, with their steps."""
        if self.grid.format or self.grid is EXACT:
            values, format = self.lines(view, index), self.grid.format
            steps = format.spacing(values) if format else np.zeros(values.shape)
            if self.grid.floor:
                steps += self.grid.floor
            return Decoded(values, steps.astype(values.dtype), np.zeros(values.shape, bool))
        if self.is_own(view):
            return self._on_grid(index)
        whole = self._keep(
            (view, Decoded),
            lambda: [view.of(part.reshape(self.shape)) for part in self._on_grid(slice(None))],
        )
        return Decoded(*(part[index] for part in whole))

    def release(self) -> None:
        """Give back the memory that reading took. It can be read again."""
        self._kept.clear()
        self.on_release()

    def _keep(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    @np.errstate(all="ignore")
    def _on_grid(self, index: Index) -> Decoded:
        grid, values = self.grid, self.read(index)
        if grid.block[0] == 1:
            low, high = self._ranges(values)
        else:
            low, high = (each[index] for each in self._keep("ranges", self._ranges_across_rows))
        top = np.maximum(-low, high)
        steps = np.maximum(top * grid.absolute, grid.floor)
        if grid.outer:
            nested = top.reshape(len(top), -1, grid.outer[0] // grid.block[1])
            least = nested.max(-1).repeat(nested.shape[-1], 1) * grid.outer[1]
            steps = np.maximum(steps, least)
        steps = grid.spread(steps, self.width)
        if grid.relative:
            steps += grid.relative * np.abs(values)
        margin = (high - low) * grid.edge if grid.edge else -np.inf
        edges = values >= grid.spread(high - margin, self.width)
        edges |= values <= grid.spread(low + margin, self.width)
        return Decoded(values, steps, edges)

    def _ranges(self, values: Array) -> tuple[Array, Array]:
        groups = self.grid.groups_of(self.width)
        return by_group(np.fmin, values, groups), by_group(np.fmax, values, groups)

    def _ranges_across_rows(self) -> tuple[Array, Array]:
        rows = np.arange(self.size // self.width)
        parts = [self._ranges(self.read(index)) for index in chunks(rows, self.width)]
        lows, highs = (np.concatenate(each).T for each in zip(*parts, strict=True))
        groups = rows // (self.grid.block[0] or len(rows))
        low, high = by_group(np.fmin, lows, groups), by_group(np.fmax, highs, groups)
        return low.T[groups], high.T[groups]


def by_group(reduction: np.ufunc, values: Array, groups: Array) -> Array:
    """Each row reduced over the columns of each group. Every group from 0 up must have one."""
    if np.any(groups[1:] < groups[:-1]):
        order = np.argsort(groups, kind="stable")
        values, groups = values[:, order], groups[order]
    starts = np.searchsorted(groups, np.arange(groups[-1] + 1))
    # For short groups, halving whole rows is four times as fast as `reduceat`.
    while values.shape[1] % 2 == 0 and not np.any(starts % 2):
        values, starts = reduction(values[:, ::2], values[:, 1::2]), starts // 2
    return values if values.shape[1] == len(starts) else reduction.reduceat(values, starts, axis=1)


@np.errstate(all="ignore")
def slope(values: Array, source: Array, axis: int | None = None) -> Array:
    """The factor from the source to the values, by least squares. NaN where the source is zero."""
    wide = source.astype(np.float64)
    return np.asarray(np.sum(values * wide, axis) / np.sum(wide**2, axis))


def chunks(lines: Array, length: int) -> Iterator[Array]:
    """The lines, a few at a time."""
    count = max(CHUNK // length, 1)
    return (lines[start : start + count] for start in range(0, len(lines), count))


def _is_vector(shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape) < 2


def _wide(values: Array) -> Array:
    is_wide = values.itemsize == 8 or values.dtype.kind in "iu"
    return np.asarray(values, np.float64 if is_wide else np.float32)
