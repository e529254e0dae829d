"""Stored values against their source, in steps of their format.

Rounding moves no value much further than half a step, and leans neither way. The lean shows a
wrong scale or zero point long before any one value does.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from lab.files.layout import Array
from lab.frontends.weights.grids import Grid
from lab.frontends.weights.stored import Decoded, by_group

Standing = Literal["rounded", "fitted", "wrong"]
"""`fitted` is beyond rounding, but small, even and unbiased, as GPTQ and clipping leave weights."""

_SIGMAS = 8.0  # a checkpoint has a million rows, and their errors are not quite independent
_WHOLE_SIGMAS = 6.0  # for a test that each weight takes once
_UNIFORM = 1 / 12  # the variance of a rounding error, in steps
_CLIPPED = 1.1  # steps, since a grid of 16 levels reaches one less far on one side
_RUN = 32  # neighbouring values, whose errors may under compensation reach
_RUN_RMS, _RUN_MEAN = 2.0, 0.75  # so many steps
_FITTED_RMS = 0.9  # steps, over a whole tensor
_SHRUNK = 0.7  # of its source's RMS, below which a run has lost more than noise takes
_FEW_COLUMNS = 0.01  # the share of them that may have grown


class Sums(NamedTuple):
    """For each line, over its values that cannot have been clipped. `x` is the source, in steps."""

    size: Array
    error: Array
    error_squared: Array
    error_x: Array
    x_squared: Array
    beyond_half: Array
    outward: Array  # error times x, over the other values, where they were rounded away from zero

    @classmethod
    def of(cls, error: Array, x: Array, inner: Array, outward: Array) -> "Sums":
        """The first three are zero where a value may have been clipped. Else `inner` is one."""
        pairs = (inner, inner), (error, inner), (error, error), (error, x), (x, x)
        sums = [np.einsum("ij,ij->i", *pair) for pair in pairs]
        return cls._make([*sums, np.abs(error).max(1) > 0.51, outward.sum(1)])

    def total(self) -> "Sums":
        return Sums(*(each.sum(keepdims=True, dtype=np.float64) for each in self))

    @np.errstate(all="ignore")
    def growth(self, grid: Grid) -> Array:
        """Each line's error of scale over its limit, which is negative where it has shrunk.

        A quantiser that minimises its error shrinks the values by the square of that error.
        Leaving out the edges shrinks them too, by what went outward, in the next level's steps.
        """
        slope = self.error_x / self.x_squared
        left = np.maximum(self.error_squared - slope * self.error_x, 0)
        chance = _SIGMAS * np.sqrt(np.maximum(left / self.size, _UNIFORM) / self.x_squared)
        noise = left / self.x_squared
        left_out = self.outward / self.x_squared / (1 - grid.relative) ** 2
        shrunk = np.maximum(1.5 * noise, left_out)
        allowed = np.where(slope < 0, shrunk, noise / 2 + grid.gain) + chance + grid.roundoff
        return np.where(self.beyond_half > 0, np.nan_to_num(slope / allowed), 0)

    @np.errstate(all="ignore")
    def lean(self, grid: Grid) -> float:
        """The worst error of scale or offset over its limit, where values are not the nearest."""
        mean = self.error / self.size
        variance = np.maximum(self.error_squared / self.size - mean**2, _UNIFORM)
        offset = np.abs(mean) / (0.1 + _SIGMAS * np.sqrt(variance / self.size))
        used = np.fmax(np.abs(self.growth(grid)), offset)[self.beyond_half > 0]
        return float(np.fmax.reduce(used, initial=0))


@dataclass
class Tally:
    """Running totals over the lines of one weight."""

    grid: Grid
    count: int = 0
    beyond: int = 0  # values past their limit
    not_finite: int = 0  # where the source differs
    worst: float = 0.0  # the largest error over its limit
    worst_at: tuple[int, int] = (0, 0)  # line and position
    worst_pair: tuple[float, float] = (0.0, 0.0)  # stored and expected
    max_error: float = 0.0
    max_steps: float = 0.0
    max_limit: float = 0.0
    is_even: bool = True  # no run of neighbours is far off
    squares: Array = field(default_factory=lambda: np.zeros(4))  # stored, source, error, in steps
    _lines: list[Sums] = field(default_factory=list)
    _columns: Sums | None = None  # over the stretches of lines that rounding does not explain
    _products: Array = field(default_factory=lambda: np.zeros(5))  # see `_drifts`
    _is_dense: bool = False  # whether the source has many levels, unlike one that was quantised
    _done: int = 0

    @np.errstate(all="ignore")
    def add(self, decoded: Decoded, expected: Array) -> Array:
        """Take in some lines, and give each value's error over its limit."""
        values, steps, edges = decoded
        errors = values - expected
        if odd := not np.isfinite(_dot(errors, errors)):
            special = ~(np.isfinite(values) & np.isfinite(expected))
            differs = special & (values != expected) & ~(np.isnan(values) & np.isnan(expected))
            self.not_finite += int(differs.sum())
            given = values, expected
            values, expected, errors = (np.where(special, 0, a) for a in (values, expected, errors))
            steps = np.where(np.isfinite(steps), steps, np.inf)
        moved = errors / steps
        used = np.abs(moved)
        self.max_steps = max(self.max_steps, float(used.max()))
        used /= self.grid.reach
        if self.grid.format is None:
            self._allow_clipping(used, Decoded(values, steps, edges), expected)
            inner = (~edges).astype(moved.dtype)
            source = expected * inner
            outward = np.maximum(errors * (expected - source), 0)
            in_steps = moved * inner, source / steps, inner, outward / steps / steps
            self._add_lean(*in_steps, is_beyond=used.max() > 1)
            self._add_drift(errors, expected, source, float(outward.sum()))
        self.squares += [_dot(each, each) for each in (values, expected, errors, moved)]
        self.max_error = max(self.max_error, float(errors.max()), -float(errors.min()))
        self.max_limit = max(self.max_limit, float(steps.max()) * self.grid.reach)
        if odd:
            used[differs], (values, expected) = np.inf, given
        line, position = divmod(int(used.argmax()), used.shape[1])
        if (worst := float(used[line, position])) > self.worst:
            self.worst, self.worst_at = worst, (self._done + line, position)
            self.worst_pair = float(values[line, position]), float(expected[line, position])
        if worst > 1:
            self.beyond += int(np.count_nonzero(used > 1))
            self.is_even = self.is_even and _is_even(decoded, expected, moved)
        self.count, self._done = self.count + used.size, self._done + len(used)
        return np.asarray(used)

    def _allow_clipping(self, used: Array, decoded: Decoded, expected: Array) -> None:
        """Lower `used` for the values that were cut at an end of their group."""
        at = np.flatnonzero(decoded.edges & (used > 0.8))
        sizes, steps = np.abs(decoded.values.take(at)), decoded.steps.take(at)
        reach = max(_CLIPPED, self.grid.reach) + self.grid.clip * sizes / steps
        is_cut = np.abs(expected.take(at)) > sizes
        used.put(at, used.take(at) * np.where(is_cut, self.grid.reach / reach, 1))

    def _add_lean(self, *parts: Array, is_beyond: bool) -> None:
        self._lines.append(Sums.of(*parts))
        if is_beyond:
            columns = Sums.of(*(part.T for part in parts))
            self._columns = Sums(*map(np.add, self._columns, columns)) if self._columns else columns

    def _add_drift(self, errors: Array, expected: Array, inner: Array, outward: float) -> None:
        products = errors * expected
        pairs = (errors, expected), (errors, inner), (inner, inner), (products, products)
        self._products += [*(_dot(*pair) for pair in pairs), outward]
        if not self._done:
            gaps = np.diff(np.sort(expected[:_RUN, :_RUN]), axis=1)
            self._is_dense = bool(gaps.size and np.mean(gaps > 0) > 0.75)

    @property
    def _sums(self) -> Sums:
        return Sums(*(np.concatenate(each) for each in zip(*self._lines, strict=True)))

    @property
    def rms_steps(self) -> float:
        return math.sqrt(self.squares[3] / self.count)

    @property
    def rms_limit(self) -> float:
        """Values that all lie midway between two levels are half a step off."""
        return max(0.55, self.grid.reach / 2)

    @property
    def relative_error(self) -> float:
        """The RMS error over the source's RMS."""
        signal, noise = self.squares[1:3]
        return math.sqrt(noise / signal) if signal else math.inf if noise else 0.0

    @property
    def lean(self) -> float:
        """Over its limit, in the whole weight, in its worst line or in many of its columns.

        Small columns shrink as they round to zero, and compensation may enlarge a few others.
        """
        if not self._lines:
            return 0.0
        leans = [sums.lean(self.grid) for sums in (self._sums, self._sums.total())]
        if self._columns:
            leans.append(float(np.quantile(self._columns.growth(self.grid), 1 - _FEW_COLUMNS)))
        return max(*leans, *(drift / limit for drift, limit in self._drifts()))

    @property
    def hidden(self) -> float:
        """The largest error in the scale of the whole weight that could pass."""
        if self.grid.format:
            return self.grid.format.unit_roundoff
        margins = [limit - drift for drift, limit in self._drifts()]
        return (
            max([0.0, *margins]) if margins else min(self.grid.absolute + self.grid.relative, 1.0)
        )

    def _drifts(self) -> list[tuple[float, float]]:
        """How much the whole weight has grown and has shrunk, each with its limit.

        This needs no value to be beyond half a step, but it needs a source whose rounding errors
        are independent. Clipping can only shrink, so growth is measured on every value.

        On any levels, rounding enlarges a flat distribution by half its noise. The inner values
        shrink by up to what was rounded outward to the edges, a lot where the last gap is wide.
        """
        grown, inner_grown, inner_signal, spread, outward = self._products
        signal, noise = self.squares[1:3]
        if not (self._is_dense and inner_signal > 0):
            return []
        chance = _WHOLE_SIGMAS * math.sqrt(spread) + max(self.grid.roundoff, 1e-6) * signal
        return [
            (grown / signal, (noise / 2 + chance) / signal + self.grid.gain),
            (-inner_grown / inner_signal, (max(2 * noise, outward) + chance) / inner_signal),
        ]

    @property
    def is_nearest(self) -> bool:
        """Whether it looks like plain rounding to the nearest level, with nothing clipped."""
        return self.worst <= 1 and not (self._lines and self._sums.beyond_half.any())

    @property
    def standing(self) -> Standing:
        if self.not_finite or self.lean > 1:
            return "wrong"
        if self.worst <= 1 and self.rms_steps <= self.rms_limit:
            return "rounded"
        is_small = self.is_even and self.rms_steps <= _FITTED_RMS
        return "fitted" if self.grid.absolute and is_small else "wrong"


def _dot(first: Array, second: Array) -> float:
    """In float64 only where float32 may have overflowed or underflowed."""
    total = float(np.vdot(first, second))
    if 1e-30 < abs(total) < 1e30 or not first.any():
        return total
    return float(np.vdot(first.astype(float), second))


def _is_even(decoded: Decoded, expected: Array, moved: Array) -> bool:
    """A value at a group's end may have been cut to a third, and the rest must stay near.

    Compensation passes errors along a row, so a group with a fine step takes in those of coarser
    ones. It is measured in its row's steps, unless it has shrunk, which added errors do not cause.
    """
    values, steps, edges = decoded
    sizes = np.abs(expected), np.abs(values)
    is_cut = edges & (sizes[0] > sizes[1]) & (sizes[0] < 3 * sizes[1]) & (values * expected > 0)
    moved = moved * ~is_cut
    runs = np.arange(moved.shape[1]) // _RUN

    def rms(each: Array) -> Array:
        return np.sqrt(by_group(np.add, each**2, runs) / _RUN)

    used = np.maximum(abs(by_group(np.add, moved, runs)) / _RUN / _RUN_MEAN, rms(moved) / _RUN_RMS)
    if used.max() > 1:
        fineness = rms(steps) / np.sqrt(np.mean(steps**2, axis=1, keepdims=True))
        used *= np.where(rms(values) < _SHRUNK * rms(expected), 1, np.minimum(fineness, 1))
    return bool(used.max() <= 1)


def tally(grid: Grid, decoded: Decoded, expected: Array) -> Tally:
    """Of lines that are all at hand."""
    total = Tally(grid)
    total.add(decoded, expected)
    return total
