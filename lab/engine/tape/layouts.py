"""Recognising one tensor in another: in any shape or order of axes, fused or permuted."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import permutations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lab.engine.thresholds import THRESHOLDS as T

Sketch = NDArray[np.float32]
_SAMPLES = 192
_ROWS = 8, 128  # the fewest that tell columns apart, and the most that are worth reading
_SAMPLED = 8
_WIDEST = 2**14  # columns; every pair is compared, and nobody permutes a vocabulary


def sketch(tensor: Tensor) -> Sketch:
    """The values at a few places that depend only on the size."""
    held = tensor.detach()
    if held.is_floating_point() and held.itemsize == 1:  # `take` has no kernel for float8
        held = held.view(torch.uint8)
    picked = held.take(_places(tensor.numel())).view(tensor.dtype).float()
    return picked.nan_to_num_().clamp_(-1e4, 1e4).numpy()  # masks are -1e4 here and -3e38 there


def distance(sketches: Sketch, other: Sketch) -> NDArray[np.float32]:
    """Canberra's, which a few huge activations cannot dominate. Zeros on both sides say nothing."""
    sizes = np.abs(sketches) + np.abs(other)
    used = np.count_nonzero(sizes, axis=-1)
    total = (np.abs(sketches - other) / np.maximum(sizes, 1e-37)).sum(-1)
    return np.where(used > 0, total / np.maximum(used, 1), 1).astype(np.float32)


class Sketches:
    """Sketches of tensors of one size, among which to look for those that are like another."""

    def __init__(self, sketches: Sequence[Sketch]) -> None:
        self._rows = np.stack(sketches)
        self._positive, self._negative = _packed(self._rows > 0), _packed(self._rows < 0)

    def nearest_first(self, other: Sketch) -> Iterator[tuple[int, float]]:
        """The indices of those within a loose match of a sketch, with their distances."""
        # Two values of opposite signs are as far apart as can be, so signs rule most rows out.
        opposite = self._positive & _packed(other < 0) | self._negative & _packed(other > 0)
        near = np.flatnonzero(np.bitwise_count(opposite).sum(-1) <= T.loose * len(other))
        if len(other) == _SAMPLES:  # a few of the values rule out most of the rest
            near = near[distance(self._rows[near, ::6], other[::6]) <= T.loose + 0.2]
        distances = distance(self._rows[near], other)
        for index in np.argsort(distances, kind="stable")[: (distances <= T.loose).sum()]:
            yield int(near[index]), float(distances[index])


def _packed(truths: NDArray[np.bool]) -> NDArray[np.uint64]:
    """A sketch's worth of truth values as the bits of three words."""
    padded = np.zeros((*truths.shape[:-1], _SAMPLES), bool)
    padded[..., : truths.shape[-1]] = truths
    return np.packbits(padded, axis=-1).view(np.uint64)


def are_correlated(first: Sketch, second: Sketch) -> bool:
    """By rank."""
    ranks = np.argsort(np.argsort([first, second]))
    return len(first) >= 4 * T.few and bool(np.asarray(np.corrcoef(ranks))[0, 1] > T.correlated)


@lru_cache(maxsize=512)
def _places(size: int) -> Tensor:
    if size <= _SAMPLES:
        return torch.from_numpy(np.arange(size))
    return torch.from_numpy(np.sort(np.random.default_rng(0).choice(size, _SAMPLES, replace=False)))


@dataclass(frozen=True)
class Layout:
    """How to read a tensor of the reference out of one of the candidate."""

    shape: torch.Size
    axes: tuple[int, ...] | None = None
    columns: Tensor | None = None  # of the last axis

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.axes is not None:
            tensor = tensor.squeeze().permute(self.axes)
        if self.columns is not None:
            tensor = tensor.index_select(-1, self.columns)
        return tensor.reshape(self.shape)

    @cached_property
    def key(self) -> Hashable:
        return self.axes, None if self.columns is None else self.columns.numpy().tobytes()

    @property
    def is_plain(self) -> bool:
        return self.axes is None and self.columns is None


def layouts(wanted: Tensor, held: Tensor, spare: Tensor | None, permuted: bool) -> Iterator[Layout]:
    """Ways in which one tensor may hold another, the cheapest first.

    `spare` lists the columns that are still unclaimed, if some have been. Columns in any order
    are sought only if `permuted`.
    """
    if not wanted.ndim or not held.ndim:
        return
    shape, own = wanted.squeeze().shape, held.squeeze().shape
    if spare is None and sorted(shape) == sorted(own) and 1 < len(own) <= 5:
        for axes in list(permutations(range(len(own))))[1:]:
            if all(own[axis] == size for axis, size in zip(axes, shape, strict=True)):
                yield Layout(wanted.shape, axes)
    width = wanted.shape[-1]
    spare = torch.arange(held.shape[-1]) if spare is None else spare
    if wanted.shape[:-1].numel() != held.shape[:-1].numel() or len(spare) < width:
        return
    if width < held.shape[-1]:
        yield Layout(wanted.shape, None, spare[:width])
        yield Layout(wanted.shape, None, spare[-width:])
    if permuted and (columns := _same_columns(_rows(wanted), _rows(held)[:, spare])) is not None:
        yield Layout(wanted.shape, None, spare[columns])


def _rows(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows[:: -(-len(rows) // _ROWS[1])].float().nan_to_num(0, 0, 0)


def _same_columns(wanted: Tensor, held: Tensor) -> Tensor | None:
    """For each wanted column, the held one that varies as it does, if each has one of its own."""
    if len(wanted) < _ROWS[0] or not 1 < wanted.shape[1] <= _WIDEST:
        return None
    scale = wanted.norm(dim=1, keepdim=True).clamp(min=1e-30)
    wanted, held = (_standardised(columns / scale) for columns in (wanted, held))
    sampled = wanted[:, :: -(-wanted.shape[1] // _SAMPLED)]
    is_in_order = (wanted * held[:, : wanted.shape[1]]).sum(0).gt(T.same_column).all()
    if is_in_order or (sampled.T @ held).amax(1).median() < T.same_column:
        return None
    columns = torch.cat([(part.T @ held).argmax(1) for part in wanted.split(1024, 1)])
    return columns if len(columns.unique()) == len(columns) else None


def _standardised(columns: Tensor) -> Tensor:
    centred = columns - columns.mean(0)
    return centred / centred.square().sum(0).sqrt().clamp(min=1e-30)
