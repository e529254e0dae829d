"""A budget from trusted code's own error against a precise run, by row and by channel."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lab.diffing.lines import Lines, lower_median
from lab.diffing.local_error import LocalError, Yardstick
from lab.diffing.thresholds import LIMITS
from lab.engine.causes.samples import Array
from lab.results import BudgetUse, Tolerance


@dataclass(frozen=True, slots=True)
class LineUse:
    """The row or channel that is furthest along its budget."""

    kind: Literal["row", "channel"]
    index: int  # rows are counted over all axes but the last
    share: float  # 1 is the limit


@dataclass(frozen=True, slots=True)
class Budget:
    """The error that the baseline makes likely at each element, and how much more is allowed."""

    yardstick: Yardstick
    noise: float  # the baseline's relative error
    chance: float  # times the budget: what right code may reach, where rows are few
    hidden: float  # the largest relative error of the whole tensor that could pass
    hidden_in_row: float
    supported: Tolerance

    @classmethod
    def of(cls, baseline: Array, expected: Array, plain: Yardstick, error: LocalError) -> "Budget":
        """A line's noise is the baseline's `error` there, and at least that of a typical line."""
        least = LIMITS.least_noise * plain.allowance.unit
        rows = np.maximum(error.lines.rows, max(_typical(error, 0), least))
        ones = np.ones_like(error.lines.channels)
        rest = replace(plain, weights=Lines(rows, ones)).measure(baseline, expected)
        channels = np.maximum(rest.lines.channels / max(_typical(rest, 1), 1.0), 1.0)
        limit = _between(LIMITS.noise_rms, LIMITS.noise_line, rows.size)
        per_row = _rms(channels) / error.signal if error.signal else math.inf
        hidden = LIMITS.noise_rms * _rms(rows) * per_row
        in_row = min(LIMITS.noise_line * rows.max() * per_row, LIMITS.hidden_row_most)
        rtol = LIMITS.noise_element * rows.max() * channels.max() / 2
        return cls(
            yardstick=replace(plain, weights=Lines(rows, channels)),
            noise=error.relative,
            chance=float(limit / LIMITS.noise_rms),
            hidden=hidden,
            hidden_in_row=min(float(in_row), hidden * math.sqrt(rows.size)),
            supported=Tolerance(rtol=rtol, atol=rtol * (plain.scale.largest + plain.least)),
        )

    def use(self, actual: Array, expected: Array) -> tuple[BudgetUse, LineUse]:
        """How much of the budget the error takes."""
        error = self.yardstick.measure(actual, expected, LIMITS.noise_element)
        use = BudgetUse(
            worst=error.peak / LIMITS.noise_element,
            rms=error.rms / LIMITS.noise_rms,
            element=error.element,
            beyond=error.beyond,
            flips=0,
            hidden=self.hidden,
            supported=self.supported,
        )
        rows, channels = (
            rms / _between(LIMITS.noise_line, LIMITS.noise_element, np.maximum(count, 1))
            for rms, count in zip(error.lines, error.counts, strict=True)
        )
        grid, row, channel = self.yardstick.scale.grid, int(rows.argmax()), int(channels.argmax())
        if rows[row] >= channels[channel]:
            return use, LineUse("row", row << grid.row_shift, float(rows[row]))
        return use, LineUse("channel", channel << grid.channel_shift, float(channels[channel]))


def _typical(error: LocalError, axis: int) -> float:
    """The winsorised RMS of the lines' errors."""
    lines = error.lines[axis][error.counts[axis] > 0]
    return _rms(np.minimum(lines, LIMITS.noise_winsor * lower_median(lines)))


def _rms(values: Array) -> float:
    return math.sqrt(np.mean(np.square(values))) if values.size else 0.0


def _between(many: float, one: float, count: Array | int) -> Array | float:
    """The limit for the RMS of `count` things, which varies less the more there are."""
    return many + (one - many) / count
