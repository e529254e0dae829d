"""From pairs of noisy runs to the error that each element may have.

Each pair gets the same noise with opposite signs, amplified by `gain`. Half their difference is
what the noise does smoothly. What they have in common comes from kinks, such as a ReLU, that
flipped in one of them. Amplifying brings into view the flips that rounding makes only rarely.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import sqrt

import torch
from torch import Tensor

from lab.formats import Format
from lab.verdict.pooling import pooled

# These were set on the tuning families of benchmarks/verdict.py.
_WORST = 9.0  # standard deviations that one element may be off
_WORST_ONE_OP = 16.0  # the same, in typical single roundings of the elements around it
_RMS = 1.7  # times the noise's RMS that a large tensor may be off
_RMS_ONE_OP = 3.2  # the same, against a single rounding: a sum split in eight gets near to it
_RMS_FLIPS = 1.3  # times the energy of all the flips within reach, if every one of them happens
_RARE = 4.3  # standard deviations by which a small tensor's RMS may be unlucky
_WIDENING = 1.5  # times the error that the reference itself makes in the arithmetic


class Spread:
    """Running sums over pairs, in memory that does not grow with their number."""

    def __init__(self, expected: Tensor, gain: float) -> None:
        self.expected = expected
        self.gain = gain
        self.smooth = torch.zeros(expected.shape, dtype=torch.float64)
        self.flips = torch.zeros_like(self.smooth)
        self.pairs = torch.zeros(expected.shape, dtype=torch.int16)  # that were finite
        self.energies: list[float] = []  # of each pair's smooth part

    def add(self, plus: Tensor, minus: Tensor) -> None:
        if not plus.shape == minus.shape == self.expected.shape:
            return  # a shape that depends on the data, as `nonzero` gives
        up, down = plus.double() - self.expected, minus.double() - self.expected
        flips = up + down
        self.pairs += flips.isfinite()
        smooth = up.sub_(down).nan_to_num_(0, 0, 0).div_(2 * self.gain).square_()
        self.flips += flips.nan_to_num_(0, 0, 0).square_()
        self.smooth += smooth
        self.energies.append(float(smooth.sum()))

    def budget(self, storage: Format) -> Budget:
        pairs = self.pairs.clamp(min=1)
        flips = self.flips / pairs
        # A flip in one run of a pair shows in their difference as well.
        smooth = (self.smooth / pairs - flips / (2 * self.gain) ** 2).clamp_(min=0)
        rounding = _rounding_variance(self.expected, storage)
        smooth = torch.maximum(smooth, rounding)
        # The flips within reach of a pair are 2 * gain times as many as rounding makes.
        variance = smooth + flips / (2 * self.gain)
        steady = torch.maximum(variance, pooled(variance))
        weights = steady.reciprocal().nan_to_num_(0, 0, 0)
        if (
            not self.expected.is_floating_point()
        ):  # an index is right, or else within a flip's reach
            steady = torch.where(flips > 0, torch.inf, 0.0).double()
            weights = torch.zeros_like(weights)
        luck = _luck(self._freedom())
        allowed = max(
            max(_RMS, 1.3 * luck) ** 2 * _mean(smooth, weights),
            (_RMS_ONE_OP * min(luck, 1.3)) ** 2 * _mean(rounding, weights),
        )
        energy = allowed + _RMS_FLIPS * _mean(flips, weights)
        return Budget(
            limit=_WORST * steady.sqrt(),
            smooth_limit=_WORST * torch.maximum(smooth, pooled(smooth)).sqrt(),
            weights=weights,
            energy=energy,
            noise=sqrt(float(variance.mean())) if energy else 0.0,
            slack=min(sqrt(energy / _mean(variance, weights)), _WORST) if energy else 0.0,
            is_known=bool((self.pairs > 0)[self.expected.isfinite()].all()),
        )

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
    energy: float  # the limit on the mean of the weighted squared errors
    noise: float  # the RMS error to expect
    slack: float  # the limit on the RMS error, over `noise`
    is_known: bool  # false if some element was not finite in any sample

    def use(self, error: Tensor) -> tuple[Tensor, float]:
        """Each element's error and the RMS error, as shares of their limits."""
        shares = (error / self.limit).nan_to_num_(0, 1e30, -1e30)
        energy = _mean(error.square(), self.weights)
        return shares, sqrt(energy / self.energy) if self.energy else 0.0

    def covers(self, error: Tensor) -> bool:
        shares, rms = self.use(error)
        return rms <= 1 and float(shares.abs().max()) <= 1

    def largest_hidden(self, signal: float) -> float:
        """The RMS of the largest fault that would pass, as a share of the signal's."""
        return self.noise * self.slack / signal if signal else 0.0

    def widened(self, error: Tensor) -> Budget:
        """A budget that also covers this error, and others of its kind."""
        squares = error.square()
        limit = torch.maximum(_WIDENING * error.abs(), self.limit)
        if error.numel() > 1:
            limit = torch.maximum(limit, _WORST * pooled(squares).sqrt())
        return replace(
            self,
            limit=limit,
            smooth_limit=torch.where(limit > self.limit, limit, self.smooth_limit),
            energy=self.energy + _WIDENING**2 * _mean(squares, self.weights),
            noise=sqrt(self.noise**2 + float(squares.mean())),
        )


def _rounding_variance(expected: Tensor, storage: Format) -> Tensor:
    """Of storing each value once."""
    if not expected.is_floating_point():
        return torch.zeros(expected.shape, dtype=torch.float64)
    size = expected.abs().nan_to_num_(0, 0, 0)
    size[size > storage.max_value] = 0
    spacing = torch.as_tensor(storage.spacing(size.numpy()), dtype=torch.float64)
    return spacing.square() / 12


def _mean(values: Tensor, weights: Tensor) -> float:
    return float(torch.dot(values.reshape(-1), weights.reshape(-1))) / values.numel()


def _luck(freedom: float) -> float:
    """How far chance can raise an RMS: a chi-squared quantile, after Wilson and Hilferty."""
    variance = 2 / (9 * freedom)
    return float((1 - variance + _RARE * sqrt(variance)) ** 1.5)
