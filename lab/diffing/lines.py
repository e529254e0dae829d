"""A tensor as rows and channels. A row runs along the last axis, which counts the channels."""

import math
from typing import Any, NamedTuple

import numpy as np

from lab.engine.causes.samples import Array
from lab.formats.lanes import inline

_LINES = 1 << 18  # a figure for each of this many takes little memory, whatever the tensor
_ELEMENTS_PER_LINE = 128  # and so do figures for more, if each stands for this many elements


class Lines(NamedTuple):
    """One figure for each row, and one for each channel."""

    rows: Array
    channels: Array


class Grid(NamedTuple):
    """Where the elements lie. Where lines are very many, 2**shift neighbours count as one."""

    height: int
    width: int
    row_shift: int
    channel_shift: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "Grid":
        """Trailing axes of size 1 are ignored."""
        size = max(math.prod(shape), 1)
        width = next((n for n in reversed(shape) if n > 1), 1)
        height, most = max(size // width, 1), max(_LINES, size // _ELEMENTS_PER_LINE)
        return cls(height, width, *(((n - 1) // most).bit_length() for n in (height, width)))

    def full(self, value: float) -> Lines:
        """The same figure for every line."""
        rows = ((self.height - 1) >> self.row_shift) + 1
        channels = ((self.width - 1) >> self.channel_shift) + 1
        return Lines(np.full(rows, value), np.full(channels, value))

    def product(self, lines: Lines, positions: Array) -> Array:
        """The row's figure times the channel's, at flat positions."""
        rows, channels = np.divmod(positions, self.width)
        found: Array = (
            lines.rows[rows >> self.row_shift] * lines.channels[channels >> self.channel_shift]
        )
        return found


@inline
def next_place(grid: Any, row: int, channel: int) -> tuple[int, int]:
    """The row and channel of the following element, for kernels."""
    return (row + 1, 0) if channel + 1 == grid.width else (row, channel + 1)


def lower_median(values: Array) -> float:
    """Of two values it is the smaller, so that one large line of two is not taken as typical."""
    return float(np.quantile(values, 0.5, method="lower")) if values.size else 0.0
