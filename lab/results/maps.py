"""Shrinking a tensor to a heatmap in which the worst element survives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.formats.lanes import kernel
from lab.results.chunks import chunks

CELLS = 256 * 256  # a browser paints this many at once
_LARGEST = float(np.finfo(np.float32).max)


def choose_block(shape: Sequence[int], cells: int = CELLS) -> tuple[int, ...]:
    """Elements per cell along each axis, in powers of two, for a map of at most `cells` cells."""
    block = [1] * len(shape)
    while math.prod(counts := _cell_counts(shape, block)) > max(cells, 1):
        # The last two axes make the picture, so the others give way first.
        urgency = [(n - 1) * (1 if axis >= len(shape) - 2 else 4) for axis, n in enumerate(counts)]
        block[urgency.index(max(urgency))] *= 2
    return tuple(block)


def reduce_blocks(values: NDArray[Any], block: Sequence[int]) -> NDArray[np.float32]:
    """Each block's signed value of greatest magnitude. NaN outranks infinity, and that the rest."""
    reduced = BlockMaximum(values.shape, block)
    for start, (part,) in chunks(values):
        reduced.add(start, part)
    return reduced.cells


class BlockMaximum:
    """`reduce_blocks` for a tensor that arrives in flat stretches."""

    def __init__(self, shape: Sequence[int], block: Sequence[int]) -> None:
        self.cells = np.zeros(_cell_counts(shape, block), np.float32)
        self._shape, self._block = _merge_axes(shape, block)

    def add(self, start: int, values: NDArray[np.float64]) -> None:
        """Take in the elements from flat position `start` on."""
        _fold(values, start, self._shape, self._block, self.cells.reshape(-1))


def _cell_counts(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [-(-size // step) for size, step in zip(shape, block, strict=True)]


def _merge_axes(shape: Sequence[int], block: Sequence[int]) -> tuple[NDArray[np.int64], ...]:
    """The same cells over fewer, longer axes, since each row has a cost of its own."""
    axes = [(1, 1)]
    for size, step in zip(shape, block, strict=True):
        outer_size, outer_step = axes[-1]
        if step >= size:
            axes[-1] = (outer_size * size, outer_step * size)
        elif outer_step == 1 and size % step == 0:
            axes[-1] = (outer_size * size, step)
        else:
            axes.append((size, step))
    return tuple(np.array(column, np.int64) for column in zip(*axes, strict=True))


@kernel
def _fold(values: Any, start: int, shape: Any, block: Any, cells: Any) -> None:
    done = 0
    while done < values.size:
        position, cell, stride = start + done, 0, 1
        column = position % shape[-1]
        for axis in range(shape.size - 1, -1, -1):
            cell += position % shape[axis] // block[axis] * stride
            stride *= -(-shape[axis] // block[axis])
            position //= shape[axis]
        row_end = min(values.size, done + shape[-1] - column)
        cell_end = done + block[-1] - column % block[-1]
        while done < row_end:
            stop = min(cell_end, row_end)
            best = np.float64(cells[cell])
            for i in range(done, stop):
                if abs(values[i]) > abs(best) or values[i] != values[i]:
                    best = values[i]
            # A finite value must not turn infinite in float32.
            cells[cell] = min(max(best, -_LARGEST), _LARGEST) if np.isfinite(best) else best
            done, cell, cell_end = stop, cell + 1, cell_end + block[-1]
