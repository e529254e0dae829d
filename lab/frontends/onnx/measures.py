"""Quick sizes of errors, for tensors that may hold NaNs, infinities and masks."""

import math

import numpy as np

from lab.frontends.onnx.loading.graph import Array

_MASK = 1e30


def gap(actual: Array, expected: Array) -> Array:
    """The difference: zero where both have the same NaN or infinity, infinite where one has."""
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.asarray(np.subtract(actual, expected, dtype=np.float64))
    if np.isfinite(difference).all():
        return difference
    agree = (actual == expected) | ((actual != actual) & (expected != expected))
    return np.where(agree, 0, np.where(np.isnan(difference), np.inf, difference))


def rms(values: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(values.ravel())) / math.sqrt(max(values.size, 1))


def size_of(values: Array) -> float:
    """The RMS without a mask's huge values, which would swamp it; 1 for a tensor of zeros."""
    wide = np.asarray(values, np.float64)
    return rms(wide[np.abs(wide) < _MASK]) or 1.0


def relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return math.inf
    return rms(gap(actual, expected)) / size_of(expected)
