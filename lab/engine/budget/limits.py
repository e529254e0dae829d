"""From pairs of noisy runs to the error that each element may have.

Each pair gets the same noise with opposite signs, amplified by `gain`. Half their difference is
what the noise does smoothly. What they have in common comes from kinks, such as a ReLU, that
flipped in one of them. Amplifying brings into view the flips that rounding makes only rarely.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import hypot, inf, sqrt

import torch
from torch import Tensor

from lab.engine.budget.units import Units, rms, subtract
from lab.engine.thresholds import THRESHOLDS as T
from lab.formats import Format


class Spread:
    """Running sums over pairs, in memory that does not grow with their number."""

    def __init__(self, expected: Tensor, gain: float) -> None:
        self.expected = expected
        self.gain = gain
        self.units = Units.of(expected)
        self.smooth = torch.zeros(expected.shape, dtype=torch.float64)
        self.flips = torch.zeros_like(self.smooth)
        self.pairs = torch.zeros(expected.shape, dtype=torch.int16)  # that were finite
        self.energies: list[float] = []  # of each pair's smooth part
        self.scales: list[tuple[float, float]] = []  # each pair's two parts, along the signal
        signal = self.units.into(expected.double().nan_to_num(0, 0, 0))
        self.along = (signal / signal.square().sum()).nan_to_num_(0, 0, 0)

    def add(self, plus: Tensor, minus: Tensor) -> None:
        if not plus.shape == minus.shape == self.expected.shape:
            return  # a shape that depends on the data, as `nonzero` gives
        up, down = (self.units.into(subtract(run, self.expected)) for run in (plus, minus))
        flips = up + down
        self.pairs += flips.abs() < torch.inf
        flips.nan_to_num_(0, 0, 0)
        smooth = up.sub_(down).nan_to_num_(0, 0, 0).div_(2 * self.gain)
        self.energies.append(_dot(smooth, smooth))
        self.scales.append((_dot(smooth, self.along), _dot(flips, self.along)))
        self.flips.addcmul_(flips, flips)
        self.smooth.addcmul_(smooth, smooth)

    def budget(self, storage: Format) -> Budget:
        pairs = self.pairs.clamp(min=1)
        flips = self.flips / pairs
        is_known = bool(((self.pairs > 0) | ~self.expected.isfinite()).all())
        if not self.expected.is_floating_point():
            return _for_whole_numbers(flips > 0, is_known)
        units, spacing = self.units, _spacing(self.expected, storage)
        rounding = units.into(spacing).square() / 12  # of storing each value once
        # A flip in one run of a pair shows in their difference as well.
        smooth = torch.maximum(self.smooth / pairs - flips / (2 * self.gain) ** 2, rounding)
        # The flips within reach of a pair are 2 * gain times as many as rounding makes.
        variance = smooth + flips / (2 * self.gain)
        steady = _steadied(variance, units)
        # The floor keeps elements that are exactly zero from outweighing all the others.
        floored = steady.clamp(min=T.weight_floor * units.mean(steady))
        if units.huge is not None:
            floored = steady.where(units.huge, floored)
        weights = floored.reciprocal_().nan_to_num_(0, 0, 0)
        luck = luck_of(self._freedom())
        energy = T.rms_flips * _dot(flips, weights) + max(
            max(T.rms, T.small_tensor * luck) ** 2 * _dot(smooth, weights),
            (T.rms_one_op * min(luck, T.small_tensor)) ** 2 * _dot(rounding, weights),
        )
        worst = T.worst if storage.bits < 32 else T.worst_wide
        least = units.out_of(T.worst_one_op * units.pooled(rounding).sqrt())
        noise = sqrt(float(variance.mean()))
        if units.size is not None:  # the squares of the smallest values may have underflowed
            least = torch.maximum(least, worst / sqrt(12) * spacing)
            noise = rms(units.out_of(variance.sqrt()))
        return Budget(
            limit=torch.maximum(units.out_of(worst * steady.sqrt()), least),
            smooth_limit=torch.maximum(
                units.out_of(worst * _steadied(smooth, units).sqrt()), least
            ),
            weights=weights,
            energy=energy,
            along=self.along,
            scale=self._scale_limit(float(smooth.sum()), storage),
            noise=noise,
            slack=min(sqrt(energy / _dot(variance, weights)), T.worst) if energy else 0.0,
            is_known=is_known,
            units=units,
        )

    def _scale_limit(self, smooth_energy: float, storage: Format) -> float:
        """Flips widen the RMS limit a lot, but they hardly scale a tensor, as many bugs do."""
        if self.expected.numel() < T.few or not self.scales:
            return inf
        smooth, flips = torch.tensor(self.scales).square().mean(0).sqrt().tolist()
        # Equal values round alike, so much of the smooth error may point one way.
        coherent = T.scale_coherent * sqrt(smooth_energy * _dot(self.along, self.along))
        constants = (T.scale if storage.bits < 32 else T.scale_wide) * storage.unit_roundoff
        return float(hypot(max(constants, coherent), T.rare_scale * smooth) + T.scale_flips * flips)

    def _freedom(self) -> float:
        """How many independent errors make up the tensor's RMS, from how much it varies."""
        energies = torch.tensor(self.energies, dtype=torch.float64)
        size = float(self.expected.numel())
        if len(energies) < 2 or not energies.var() > 0:
            return size
        return min(max(float(2 * energies.mean() ** 2 / energies.var()), 1.0), size)


@dataclass(frozen=True, slots=True)
class Budget:
    """How far rounding can be expected to move one tensor."""

    limit: Tensor  # for each element
    smooth_limit: Tensor  # the same, if no kink flips
    weights: Tensor  # one over each element's variance
    energy: float  # the limit on the sum of the weighted squared errors
    along: Tensor  # an error's inner product with this is the factor by which it scales the tensor
    scale: float  # the limit on that
    noise: float  # the RMS error to expect
    slack: float  # the limit on the RMS error, over `noise`
    is_known: bool  # false if some element was not finite in any sample
    units: Units = field(default_factory=Units)  # of the errors that `weights` and `along` take

    def use(self, error: Tensor) -> tuple[Tensor, float]:
        """Each element's error and the error as a whole, as shares of their limits."""
        shares = (error / self.limit).nan_to_num_(0, 1e30, -1e30)
        scaling = abs(_dot(self.units.into(error), self.along))
        return shares, max(self.rms_share(error), scaling / self.scale)

    def rms_share(self, error: Tensor) -> float:
        return sqrt(self.dot(error, error) / self.energy) if self.energy else 0.0

    def dot(self, first: Tensor, second: Tensor) -> float:
        """The inner product of two errors, in units of each element's noise."""
        return _dot(self.units.into(first) * self.weights, self.units.into(second))

    def covers(self, error: Tensor) -> bool:
        shares, whole = self.use(error)
        return whole <= 1 and float(shares.abs().max()) <= 1

    def largest_hidden(self, signal: float) -> float:
        """The RMS of the largest fault that would pass, as a share of the signal's."""
        return self.noise * self.slack / signal if signal else 0.0

    def widened(self, error: Tensor) -> Budget:
        """A budget that also covers this error, and others of its kind."""
        units, squares = self.units, self.units.into(error).square()
        limit = torch.maximum(T.widening * error.abs(), self.limit)
        if error.numel() > 1 and self.energy:
            limit = torch.maximum(limit, units.out_of(T.worst * units.pooled(squares).sqrt()))
        return replace(
            self,
            limit=limit,
            smooth_limit=torch.where(limit > self.limit, limit, self.smooth_limit),
            energy=max(self.energy, T.widening**2 * _dot(squares, self.weights)),
            scale=self.scale + T.widening * abs(_dot(units.into(error), self.along)),
            noise=max(self.noise, rms(error)),
        )


def _for_whole_numbers(may_flip: Tensor, is_known: bool) -> Budget:
    """An index or a count is exactly right, unless a flip is within reach of it."""
    none = torch.zeros(may_flip.shape, dtype=torch.float64)
    return Budget(none.masked_fill(may_flip, inf), none, none, 0.0, none, inf, 0.0, 0.0, is_known)


def _steadied(variance: Tensor, units: Units) -> Tensor:
    return torch.maximum(variance, units.pooled(variance))


def _spacing(expected: Tensor, storage: Format) -> Tensor:
    size = expected.abs().nan_to_num_(0, 0, 0)
    size[size > storage.max_value] = 0
    return torch.as_tensor(storage.spacing(size.numpy()), dtype=torch.float64)


def _dot(first: Tensor, second: Tensor) -> float:
    return float(torch.dot(first.reshape(-1), second.reshape(-1)))


def luck_of(freedom: float) -> float:
    """How far chance can raise an RMS: a chi-squared quantile, after Wilson and Hilferty."""
    variance = 2 / (9 * freedom)
    return float((1 - variance + T.rare * sqrt(variance)) ** 1.5)
