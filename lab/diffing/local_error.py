"""Each error as a share of the values around it, summed by row and by channel in one pass."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lab.diffing.default_tolerance import Allowance
from lab.diffing.lines import Lines
from lab.diffing.scales import Scale
from lab.diffing.thresholds import LIMITS
from lab.engine.causes.samples import Allowed, Array
from lab.formats.lanes import kernel
from lab.results import Element
from lab.results.chunks import chunks

_HUGE = 1e100  # a share whose square can still be summed


@dataclass(frozen=True, slots=True)
class LocalError:
    """Errors in a yardstick's lengths, over the elements that are finite on both sides."""

    rms: float
    signal: float  # the RMS of the expected values, in lengths without weights
    lines: Lines  # the RMS of each
    counts: Lines
    peak: float
    peak_row_rms: float
    element: Element  # where the peak is
    beyond: int  # elements over the limit
    special: int  # elements with a NaN or an infinity that the other side lacks

    @property
    def relative(self) -> float:
        """The error as a share of the values, for a yardstick without weights."""
        return self.rms / self.signal if self.signal else math.inf if self.rms else 0.0


@dataclass(frozen=True, slots=True)
class Yardstick:
    """A length for each element: the mean of |expected| and its scale, times its lines' weights.

    Subnormals add to that mean, so that `Allowance.local_limit` lengths are the default rule.
    """

    scale: Scale
    allowance: Allowance
    weights: Lines | None = None

    @property
    def least(self) -> float:
        """What subnormals add to the scale."""
        return self.allowance.floor / (LIMITS.element_units * self.allowance.unit)

    def allowed(self, limit: float) -> Allowed:
        """So many lengths at each element."""

        def at(positions: Array, expected: Array) -> Array:
            sizes: Array = np.abs(expected) / 2 + (self.scale.at(positions) + self.least) / 2
            weights = self.scale.grid.product(self.weights, positions) if self.weights else 1.0
            return limit * weights * sizes

        return at

    def measure(self, actual: Array, expected: Array, limit: float = math.inf) -> LocalError:
        """Of two arrays of one shape, which must not be empty."""
        grid = self.scale.grid
        ones, squares, counts = grid.full(1.0), grid.full(0.0), grid.full(0.0)
        scale = self.scale
        sizes = (scale.typical, scale.masks, self.least, scale.gains or ones, self.weights or ones)
        peak, position, beyond, special, energy = 0.0, 0, 0, 0, 0.0
        for start, (a, e) in chunks(actual, expected):
            top, at, over, unlike, part = _add(a, e, start, grid, sizes, limit, squares, counts)
            beyond, special, energy = beyond + over, special + unlike, energy + part
            if top > peak:
                peak, position = top, start + at
        count = max(counts.rows.sum(), 1)
        rms, signal = math.sqrt(squares.rows.sum() / count), math.sqrt(energy / count)
        lines = Lines(
            *(np.sqrt(s / np.maximum(n, 1)) for s, n in zip(squares, counts, strict=True))
        )
        index = tuple(int(i) for i in np.unravel_index(position, actual.shape))
        element = Element(index=index, actual=float(actual[index]), expected=float(expected[index]))
        in_row = float(lines.rows[position // grid.width >> grid.row_shift])
        return LocalError(rms, signal, lines, counts, peak, in_row, element, beyond, special)


@kernel
def _add(
    actual: Any,
    expected: Any,
    start: int,
    grid: Any,
    sizes: Any,
    limit: float,
    squares: Any,
    counts: Any,
) -> tuple[float, int, int, int, float]:
    """Row by row, so that a row's sums stay in registers."""
    typical, masks, least, gains, weights = sizes
    row, channel = divmod(start, grid.width)
    top, at, over, special, energy, done = 0.0, 0, 0, 0, 0.0, 0
    while done < actual.size:
        i, length = row >> grid.row_shift, min(grid.width - channel, actual.size - done)
        scale, weight, total, count = typical * gains.rows[i], weights.rows[i], 0.0, 0
        for n in range(length):
            # Unsigned indices spare the test for a negative one.
            k, j = np.uint64(done + n), np.uint64(channel + n >> grid.channel_shift)
            a, e = actual[k], expected[k]
            if not (np.isfinite(a) and np.isfinite(e)):
                special += a != e and (a == a or e == e)
                continue
            size = abs(e) / 2 + (scale * gains.channels[j] + least) / 2
            share = (
                min(abs(a - e) / size / (weight * weights.channels[j]), _HUGE) if a != e else 0.0
            )
            # Masks, and zeros that agree, would dilute the error of the other values.
            if abs(e) < masks and (a or e):
                total, count = total + share * share, count + 1
                squares.channels[j] += share * share
                counts.channels[j] += 1
                energy += (e / size) ** 2
            over += share > limit
            if share > top:
                top, at = share, done + n
        squares.rows[i] += total
        counts.rows[i] += count
        row, channel, done = row + 1, 0, done + length
    return top, at, over, special, energy
