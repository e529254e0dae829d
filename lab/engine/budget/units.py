"""The units in which a tensor's errors are squared and pooled.

Masks and outliers each get their own, so that they set no scale for the ordinary values. So do
float64 values whose squares would leave its range.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import frexp, inf, ldexp, sqrt

import numpy as np
import torch
from torch import Tensor

from lab.engine.budget.pooling import pooled
from lab.engine.thresholds import THRESHOLDS as T

_BIAS = 1023  # of float64's exponent field
_SAFE = 2.0**200  # squares and their products stay in range within this factor of 1


@dataclass(frozen=True, slots=True)
class Units:
    """Nearly every tensor is measured in units of 1, which cost nothing."""

    size: Tensor | None = None
    huge: Tensor | None = None  # where the masks and outliers are

    @classmethod
    def of(cls, values: Tensor) -> Units:
        if not values.is_floating_point() or not values.numel():
            return cls()
        sizes = values.double().abs().nan_to_num_(0, 0, 0)
        if (huge := outliers(values)) is None:
            unit = safe_unit(float(sizes.max()))
            return cls(None if unit == 1 else sizes.new_tensor(unit))
        return cls(sizes.where(huge, _binade(float(sizes[~huge].max()))), huge)

    def into(self, values: Tensor) -> Tensor:
        return values if self.size is None else values / self.size

    def out_of(self, values: Tensor) -> Tensor:
        return values if self.size is None else values * self.size

    def pooled(self, variance: Tensor) -> Tensor:
        """The huge values among themselves, and the ordinary ones likewise."""
        if self.huge is None:
            return pooled(variance)
        ordinary = pooled(variance.masked_fill(self.huge, self.mean(variance)))
        return ordinary.masked_fill(self.huge, float(variance[self.huge].mean()))

    def mean(self, variance: Tensor) -> float:
        """Over the ordinary values."""
        return float((variance if self.huge is None else variance[~self.huge]).mean())


def outliers(values: Tensor) -> Tensor | None:
    """Where the values lie that a gap in size sets apart: a few of any kind, or a mask's."""
    values = values.detach().double()
    binades = (values.reshape(-1).numpy().view(np.int64) >> 52) & 0x7FF
    counts = np.bincount(binades, minlength=0x800)[:-1]  # without infinities and NaNs
    used = np.flatnonzero(counts)
    for index in np.flatnonzero(np.diff(used) >= T.outlier_gap):
        least = ldexp(1.0, int(used[index + 1]) - _BIAS)
        below, above = counts[1 : used[index] + 1].sum(), counts[used[index + 1] :].sum()
        is_few = below >= T.few and above <= T.outlier_share * below
        if is_few or least >= T.mask_from:
            huge = (values.abs() >= least) & (values.abs() < inf)
            if is_few or _is_mask(values[huge]):
                return huge
    return None


def safe_unit(largest: float) -> float:
    """1, or a power of two near the largest value if squares could leave float64's range."""
    return 1.0 if 1 / _SAFE < largest < _SAFE else _binade(largest)


def rms(tensor: Tensor) -> float:
    """Over all elements, with those that are not finite taken as zero."""
    values, root = tensor.double().nan_to_num(0, 0, 0), sqrt(max(tensor.numel(), 1))
    if 1 / _SAFE < (norm := float(values.norm())) < _SAFE or not values.any():
        return norm / root
    unit = _binade(float(values.abs().max()))
    return float((values / unit).norm()) / root * unit


def subtract(first: Tensor, second: Tensor) -> Tensor:
    """In float64. Whole numbers go in halves, since it cannot tell large ones apart."""
    if first.is_floating_point() or second.is_floating_point():
        return first.double() - second
    first, second = first.long(), second.long()
    low = (first & 0xFFFFFFFF) - (second & 0xFFFFFFFF)
    return ((first >> 32) - (second >> 32)).double() * 2.0**32 + low


def _is_mask(values: Tensor) -> bool:
    """All negative, as attention's masks are, or all about one size."""
    lowest, highest = (float(each) for each in torch.aminmax(values))
    return highest < 0 or highest <= 2 * lowest


def _binade(size: float) -> float:
    return ldexp(0.5, frexp(size)[1]) if 0 < size < inf else 1.0
