"""Where two arrays differ, as samples small enough to try many patterns on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.results import Tolerance
from lab.results.chunks import chunks

Array = NDArray[Any]
Index = tuple[Array, ...]
Allowed = Array | float | Tolerance | Callable[[Array, Array], Array]
"""The error that rounding excuses: for each element, for all, or by the expected value.

A function is given flat positions and the values expected there.
"""


_SAMPLE = 8192


@dataclass(frozen=True, slots=True)
class Sample:
    """Some elements of both arrays, in float64."""

    index: Index
    actual: Array
    expected: Array
    allowed: Array

    def __len__(self) -> int:
        return self.actual.size


@dataclass(frozen=True, slots=True)
class Faults:
    """The elements whose error is more than is allowed, and the tensor around them."""

    actual: Array
    expected: Array
    count: int
    wrong: Sample  # all of them, or a random few thousand
    finite: Sample  # drawn from the whole tensor, right or wrong

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of both arrays."""
        return self.actual.shape


@np.errstate(all="ignore")
def differs(actual: Array, expected: Array, allowed: Array | float) -> Array:
    """Where the error is too large. NaNs on both sides agree, as do equal infinities."""
    error = np.abs(actual - expected)
    wrong: Array = error > allowed
    if not np.isfinite(error.max(initial=0.0)):
        agree = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        wrong |= ~np.isfinite(error) & ~agree
    return wrong


def sample_index(shape: tuple[int, ...]) -> Index:
    """A few thousand places in random order, the same each time."""
    size = math.prod(shape)
    flat = np.random.default_rng(0).choice(size, min(size, _SAMPLE), replace=False)
    return np.unravel_index(flat, shape)


def find_faults(actual: Array, expected: Array, allowed: Allowed) -> Faults:
    """Look at every element once. The same arrays always give the same samples."""
    fixed, rtol = (allowed.atol, allowed.rtol) if isinstance(allowed, Tolerance) else (allowed, 0)
    varying, fixed = (fixed, 0.0) if callable(fixed) else (None, fixed)
    random = np.random.default_rng(0)
    kept, count, share = np.empty(0, np.int64), 0, 1.0
    for start, (a, e, limit) in chunks(actual, expected, fixed):
        limit = varying(np.arange(start, start + e.size), e) if varying else limit
        found = start + np.flatnonzero(differs(a, e, limit + rtol * np.abs(e) if rtol else limit))
        count += found.size
        if share < 1:
            found = random.choice(found, random.binomial(found.size, share), replace=False)
        kept = np.concatenate([kept, found])
        while kept.size > _SAMPLE:
            kept, share = kept[random.random(kept.size) < 0.5], share / 2

    def sample(index: Index) -> Sample:
        arrays = (actual, expected, np.broadcast_to(fixed, actual.shape))
        a, e, limit = (array[index].astype(np.float64) for array in arrays)
        if varying:
            limit = varying(np.ravel_multi_index(index, actual.shape), np.nan_to_num(e))
        return Sample(index, a, e, limit + rtol * np.nan_to_num(np.abs(e)))

    wrong = sample(np.unravel_index(random.permutation(kept), actual.shape))
    anywhere = sample(sample_index(actual.shape))
    finite = np.isfinite(anywhere.actual - anywhere.expected)
    return Faults(actual, expected, count, wrong, sample(tuple(i[finite] for i in anywhere.index)))
