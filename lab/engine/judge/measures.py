"""Quick sizes of a layer's error, for tensors that may hold masks, NaNs and a few huge rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lab.engine.budget.pooling import pooled
from lab.engine.budget.residual import difference, special_mismatches
from lab.engine.budget.units import outliers
from lab.engine.tape.heap import release_heap
from lab.engine.thresholds import THRESHOLDS as T
from lab.requests import Arithmetic

_MASK = 1e30
_MASK_IN_FP16 = 1e4
_TYPICAL_ROWS = 10  # that one row may count for


def slabs(actual: Tensor, expected: Tensor) -> list[slice | None]:
    """Stretches of rows that are small enough to judge at once. None stands for all of them."""
    if actual.shape != expected.shape or actual.numel() <= T.slab or actual.ndim < 2:
        return [None]
    step = max(T.slab // actual.shape[-1], 1)
    return [slice(row, row + step) for row in range(0, actual.numel() // actual.shape[-1], step)]


def slab_of(tensor: Tensor, rows: slice | None) -> Tensor:
    """One of a tensor's `slabs`."""
    return tensor if rows is None else tensor.reshape(-1, tensor.shape[-1])[rows]


class RowErrors(NamedTuple):
    """Sums of squares along the last axis. Both are empty where the shapes differ."""

    error: Tensor
    signal: Tensor
    relative: float  # see `relative_error`


def row_errors(actual: Tensor, expected: Tensor) -> RowErrors:
    """In the shape of the other axes, or as one row if the last axis is too short to be one."""
    if actual.shape != expected.shape or not actual.numel():
        none = torch.zeros(0)
        return RowErrors(none, none, 0.0 if actual.shape == expected.shape else math.inf)
    parts = [
        [_by_row(each) for each in _error_and_signal(actual, expected, rows)]
        for rows in slabs(actual, expected)
    ]
    error, signal = (torch.cat(each) for each in zip(*parts, strict=True))
    if (used := signal[signal > 0]).numel():
        weights = 1 / signal.clamp(min=_TYPICAL_ROWS * float(used.median()))
        relative = math.sqrt(float(error @ weights / (signal @ weights)))
    else:
        relative = math.sqrt(float(error.sum()) / actual.numel())
    shape = actual.shape[:-1] if len(error) == actual.shape[:-1].numel() else (-1,)
    return RowErrors(error.reshape(shape), signal.reshape(shape), relative)


def row_weights(expected: Tensor) -> Tensor:
    """Factors that leave out masks, and let no row count for more than `relative_error` does."""
    is_plain = expected.abs() < _MASK
    signal = torch.atleast_1d(expected.double().where(is_plain, 0)).square().sum(-1, keepdim=True)
    typical = float(signal[signal > 0].median()) if signal.any() else 1.0
    return torch.where(is_plain, signal.clamp(min=_TYPICAL_ROWS * typical).rsqrt(), 0)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The RMS error over the RMS value, with no row counting for more than a typical one.

    A language model's first token has activations that dwarf all the others'.
    """
    return row_errors(actual, expected).relative


def scale_error(actual: Tensor, expected: Tensor) -> float:
    """The factor by which the actual values exceed the expected, less 1. Zero if it is chance."""
    if actual.shape != expected.shape or not expected.is_floating_point():
        return 0.0
    weights = row_weights(expected)
    error, signal = difference(actual, expected) * weights, expected.nan_to_num(0, 0, 0) * weights
    along = error * signal
    is_significant = float(along.sum().abs()) > T.significant * float(along.norm())
    return float(along.sum() / signal.square().sum()) if is_significant else 0.0


def with_masks_of(actual: Tensor, expected: Tensor) -> Tensor:
    """The actual values, but where both sides mask: -65504, -3e38 and -inf all do that alike."""
    if actual.shape != expected.shape or not actual.is_floating_point() or not actual.numel():
        return actual
    lowest = float(actual.min()), float(expected.min())
    if not (min(lowest) < -_MASK and max(lowest) <= -_MASK_IN_FP16):
        return actual
    return expected.where((actual <= -_MASK_IN_FP16) & (expected <= -_MASK_IN_FP16), actual)


def roundoff_level(arithmetic: Arithmetic, longest_sum: int) -> float:
    """The relative error of storing a result, or of its sum in float32 if that is more."""
    stored = arithmetic.storage_format.unit_roundoff
    return max(stored, T.sum_growth * math.sqrt(longest_sum) * min(stored, 2.0**-24))


def is_plainly_rounding(actual: Tensor, expected: Tensor, rows: slice | None, level: float) -> bool:
    """Whether the error is so like one rounding that no budget need be drawn."""
    if actual.shape != expected.shape:
        return False
    if not expected.is_floating_point() or not actual.numel():
        return torch.equal(actual.long(), expected.long())
    error, signal = _error_and_signal(actual, expected, rows)
    if not signal.any():
        return not (error.any() or difference(actual, expected).any() or expected.isnan().all())
    huge = outliers(slab_of(expected, rows))
    around = pooled(signal if huge is None else signal.masked_fill(huge, 0))
    shares = error.div_(torch.maximum(signal, around)).nan_to_num_(0, math.inf)
    is_small = float(shares.mean()) <= (T.screen_rms * level) ** 2
    return is_small and float(shares.max()) <= (T.screen_worst * level) ** 2


def error_in_roundoffs(
    actual: Tensor, expected: Tensor, arithmetic: Arithmetic, noise: float
) -> float:
    """A float64 difference, over what rounded constants or a library's approximations make.

    No value counts as smaller than its rounding `noise` implies, so a true zero is no exception.
    """
    roundoff = arithmetic.storage_format.unit_roundoff
    approximate = T.approximation if arithmetic.storage_format.bits >= 32 else 1.0
    sums, worst = torch.zeros(4, dtype=torch.float64), 0.0
    for rows in slabs(actual, expected):
        error, signal = _error_and_signal(actual, expected, rows)
        shares = (error / torch.maximum(signal, pooled(signal))).nan_to_num(0, math.inf)
        along = (slab_of(actual, rows) - slab_of(expected, rows)) * slab_of(expected, rows)
        along = along.nan_to_num(0, 0, 0).where(signal > 0, 0)
        sums += torch.stack([each.sum() for each in (error, signal, shares, along)])
        worst = max(worst, float(shares.max()))
    mean_error, mean_signal, mean_share, mean_along = sums / actual.numel()
    if mean_signal <= noise**2:
        return math.sqrt(mean_error) / noise if noise else 0.0
    sizes = (
        abs(float(mean_along / mean_signal))
        / (T.formula_scale if actual.numel() >= T.few else math.inf),
        math.sqrt(mean_share) / (T.formula_rms * approximate),
        math.sqrt(worst) / (T.formula_worst * approximate),
    )
    return max(sizes) / roundoff


def _error_and_signal(actual: Tensor, expected: Tensor, rows: slice | None) -> list[Tensor]:
    """Both squared. A mask is no signal, and a NaN on one side only is an infinite error."""
    actual, expected = slab_of(actual, rows), slab_of(expected, rows)
    release_heap(actual.numel())
    actual, expected = actual.double(), expected.double()
    error, signal = (actual - expected).square_(), expected.square()
    if float(error.sum() + signal.sum()) < _MASK**2:
        return [error, signal]
    is_plain = expected.abs() < _MASK
    is_alike = ~is_plain & ~((actual - expected).abs() > expected.abs() / 100)
    error = error.masked_fill(is_alike, 0).nan_to_num(0, 0)
    error[special_mismatches(actual, expected)] = math.inf
    return [error, signal.where(is_plain, 0)]


def _by_row(squares: Tensor) -> Tensor:
    is_matrix = squares.ndim > 1 and squares.shape[-1] >= T.few
    return (squares.sum(-1) if is_matrix else squares.sum()).reshape(-1)
