"""The size of the values around each element, which a few huge values do not set."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lab.diffing.default_tolerance import Allowance
from lab.diffing.lines import Grid, Lines, lower_median, next_place
from lab.diffing.thresholds import LIMITS
from lab.engine.causes.samples import Array
from lab.formats.lanes import kernel
from lab.results.chunks import chunks

_BIAS = 1023  # of float64's exponent field
_BINADES = 2048


@dataclass(frozen=True, slots=True)
class Scale:
    """The RMS of a tensor's ordinary values, and how far each row and channel stands above it."""

    typical: float
    grid: Grid
    gains: Lines | None = None  # None if there are no outliers or masks
    masks: float = math.inf  # values of this size or more are masks

    @property
    def largest(self) -> float:
        """The scale where the largest row and channel cross."""
        return self.typical * math.prod(float(gains.max()) for gains in self.gains or ())

    def at(self, positions: Array) -> Array | float:
        """The scale at flat positions."""
        return self.typical * (self.grid.product(self.gains, positions) if self.gains else 1.0)


def scale_of(expected: Array, allowance: Allowance) -> Scale:
    """Masks such as -1e9 and outliers are left out. NaNs and infinities are ignored.

    The errors of a matrix product grow with its row and its column, so a row or channel that is
    large as a whole keeps a scale of its own.
    """
    grid = Grid.of(expected.shape)
    counts, squares = np.zeros((2, _BINADES))
    for _, (part,) in chunks(expected):
        _by_binade(part.view(np.int64), counts, squares)
    used = np.flatnonzero(counts[1:-1]) + 1  # neither zeros, infinities nor NaNs
    if not used.size:
        return Scale(0.0, grid)

    def rms(binades: Array) -> float:
        energy = np.ldexp(squares[binades], 2 * (binades - binades[-1])).sum()
        mean = energy / (counts[0] + counts[binades].sum())
        return math.sqrt(mean) * 2.0 ** int(binades[-1] - _BIAS)

    unmasked = _without_masks(used, counts)
    whole, bulk = rms(unmasked), rms(_without_outliers(unmasked, counts))
    # What cancellation leaves, as beside the diagonal of Q^T Q, is no scale either.
    typical = bulk if allowance.cancelled * whole < bulk < whole / LIMITS.dominance else whole
    masks = 2.0 ** int(used[unmasked.size] - _BIAS) if unmasked.size < used.size else math.inf
    if typical < whole:
        return Scale(typical, grid, _gains(expected, grid, typical, int(unmasked[-1])), masks)
    return Scale(whole, grid, grid.full(1.0) if masks < math.inf else None, masks)


def _without_masks(used: Array, counts: Array) -> Array:
    below = np.cumsum(counts[used])
    gaps = (
        (np.diff(used) >= LIMITS.mask_gap)
        & (used[1:] >= _BIAS + math.log2(LIMITS.mask_from))
        & (below[:-1] >= below[-1] * LIMITS.unmasked_share)
    )
    return used[: np.argmax(gaps) + 1] if gaps.any() else used


def _without_outliers(used: Array, counts: Array) -> Array:
    below = np.cumsum(counts[used])
    top = min(
        used[np.searchsorted(below, share * below[-1])] + binades
        for share, binades in LIMITS.outliers
    )
    kept: Array = used[used <= top]
    return kept


def _gains(expected: Array, grid: Grid, typical: float, last_binade: int) -> Lines:
    """Each line's geometric mean over the median line's, without its largest value; at least 1."""
    sums, counts, tops = (grid.full(0.0) for _ in range(3))
    level = math.log2(typical) + _BIAS
    for start, (part,) in chunks(expected):
        _by_line(part.view(np.int64), start, grid, level, last_binade, sums, counts, tops)
    gains = []
    for total, count, top in zip(sums, counts, tops, strict=True):
        means = (total - top) / np.maximum(count - 1, 1)
        excess = np.maximum(means - lower_median(means[count > 0]), 0)
        # The RMS of normal values is about twice their geometric mean.
        gains.append(np.exp2(excess + np.minimum(excess, 1)))
    return Lines(*gains)


@kernel
def _by_binade(bits: Any, counts: Any, squares: Any) -> None:
    for value in bits:
        exponent = (value >> 52) & 0x7FF
        significand = 1.0 + (value & (2**52 - 1)) * 2.0**-52
        counts[exponent] += 1
        squares[exponent] += significand * significand


@kernel
def _by_line(
    bits: Any, start: int, grid: Any, level: float, last: int, sums: Any, counts: Any, tops: Any
) -> None:
    """Add up the binades by which values exceed `level`, skipping zeros and those past `last`."""
    row, channel = divmod(start, grid.width)
    for value in bits:
        if 0 < (value >> 52) & 0x7FF <= last:
            excess = max((value & (2**63 - 1)) * 2.0**-52 - level, 0.0)  # log2, within 0.09
            i, j = row >> grid.row_shift, channel >> grid.channel_shift
            sums.rows[i] += excess
            sums.channels[j] += excess
            counts.rows[i] += 1
            counts.channels[j] += 1
            tops.rows[i] = max(tops.rows[i], excess)
            tops.channels[j] = max(tops.channels[j], excess)
        row, channel = next_place(grid, row, channel)
