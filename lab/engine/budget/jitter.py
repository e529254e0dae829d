"""The kernels that add noise. Random bits are hashed from seed and position, so runs repeat."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from lab.formats import Format
from lab.formats.lanes import cached_njit

_EXPONENT = np.int64(0x7FF << 52)
_SPARE_BITS = 4  # a result this much shorter than the format, such as 0.5 or 3, counts as exact


def jitter(tensor: Tensor, to: Format, gain: float, seed: int, *, by_value: bool = False) -> bool:
    """Move each value by up to half the format's spacing there, times `gain`, in place.

    With `by_value`, equal values move alike and those that the format holds stay. Values beyond the
    format's range always stay; the result says whether a finite one was met.
    """
    kept_bits = to.mantissa_bits if by_value else max(to.mantissa_bits - _SPARE_BITS, 0)
    with _flat(tensor) as values:
        beyond = _jitter(
            values,
            gain,
            2.0**-to.mantissa_bits,
            2.0**to.min_exponent,
            to.max_value,
            (1 << (52 - kept_bits)) - 1,
            _mix(seed),
            by_value,
        )
    return bool(beyond)


def scatter(tensor: Tensor, spread: Tensor, gain: float, seed: int) -> None:
    """Add noise whose standard deviation is `spread` times `gain`, in place."""
    noise = spread.to(tensor.dtype).expand(tensor.shape).clone()
    with _flat(noise) as values:
        _scale_randomly(values, gain * 12**0.5, _mix(seed))
    tensor.add_(noise)


@contextmanager
def _flat(tensor: Tensor) -> Iterator[NDArray[Any]]:
    """The values in the order of their memory, which is the same in both runs of a pair."""
    strides = tensor.stride()
    ordered = tensor.detach().permute(sorted(range(tensor.ndim), key=lambda i: -strides[i]))
    dense = ordered.contiguous()
    yield dense.numpy().reshape(-1)
    if dense is not ordered:
        ordered.copy_(dense)


def _mix(seed: int) -> np.uint32:
    return np.uint32((seed * 0x9E3779B97F4A7C15 >> 29) & 0xFFFFFFFF)


@njit(inline="always")  # type: ignore[untyped-decorator]
def _uniform(key: np.uint32, seed: np.uint32) -> float:
    """Uniform on [-1/2, 1/2). Each cast stops Numba from widening the lanes to 64 bits."""
    h = np.uint32(np.uint32(key * np.uint32(0x9E3779B1)) ^ seed)
    h = np.uint32(np.uint32(h ^ (h >> np.uint32(16))) * np.uint32(0x85EBCA6B))
    h = np.uint32(np.uint32(h ^ (h >> np.uint32(13))) * np.uint32(0xC2B2AE35))
    return float(np.int32(h ^ (h >> np.uint32(16)))) * 2.0**-32


@cached_njit
def _jitter(
    values: NDArray[Any],
    gain: float,
    epsilon: float,
    least_normal: float,
    largest: float,
    low_bits: int,
    seed: np.uint32,
    by_value: bool,
) -> int:
    beyond = 0
    for i in range(values.size):
        value = np.float64(values[i])
        size = abs(value)
        bits = np.float64(size).view(np.int64)
        binade = np.int64(bits & _EXPONENT).view(np.float64)
        # A value that underflows loses itself and no more: uniform noise of that RMS is this wide.
        width = min(max(binade, least_normal) * epsilon, 12**0.5 * size)
        key = np.uint32(bits ^ (bits >> 32)) if by_value else np.uint32(i)
        is_inexact = (bits & low_bits) != 0 or size < least_normal * epsilon * (1 << _SPARE_BITS)
        noise = gain * width * _uniform(key, seed)
        values[i] = value + noise if is_inexact and size < largest else value
        beyond += int(largest < size < np.inf)
    return beyond


@cached_njit
def _scale_randomly(values: NDArray[Any], width: float, seed: np.uint32) -> None:
    for i in range(values.size):
        values[i] *= width * _uniform(np.uint32(i), seed)
