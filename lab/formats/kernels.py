"""The compiled rounding loop. Importing it loads Numba, so `rounding` does that late."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.formats.lanes import (
    WIDTH,
    Lanes,
    as_float,
    as_signed,
    ceil,
    convert,
    copysign,
    floor,
    fma,
    full,
    inline,
    kernel,
    load,
    load_some,
    magnitude,
    rint,
    store_some,
    trunc,
    where,
)
from lab.formats.rounding import Grid

# Positions in `rounding.MODES`.
NEAREST_EVEN, NEAREST_AWAY, TOWARD_ZERO, TOWARD_POSITIVE, TOWARD_NEGATIVE, STOCHASTIC = range(6)

_LANE_NUMBERS = np.arange(WIDTH, dtype=np.uint32)


@inline
def binade(x: Lanes) -> Lanes:
    """The power of two at or below |x|. It is 0 for subnormals, and infinity for NaN."""
    return as_float(as_signed(x) & as_signed(full(x, np.inf)))


@inline
def two_over(power: Lanes) -> Lanes:
    """2 / power for a normal power of two. Unlike 1 / power, that is always normal too."""
    return as_float(as_signed(full(power, np.inf)) - as_signed(power))


@inline
def round_nearest(x: Lanes, least: float, shift: float) -> Lanes:
    """A short cut for finite values that cannot overflow. Zeros come out positive.

    `shift` is 1.5 times 2^(the bits to drop). Adding that many binades pushes those bits off the
    end of x, so that the processor's own rounding does the work.
    """
    power = max(binade(x), least)
    return fma(power, -shift, fma(power, shift, x))


@inline
def _uniform(like: Lanes, first: int, key: int) -> Lanes:
    """24 random bits in (0, 1] that depend only on each element's position and the key."""
    state = (load(_LANE_NUMBERS, (0,)) + first) * 0x9E3779B1 + key
    state = (state ^ (state >> 16)) * 0x7FEB352D
    state = (state ^ (state >> 15) ^ (key >> 32)) * 0x846CA68B
    return convert(as_signed(state >> 8) + 1, like) * 2.0**-24


@inline
def _to_integer(x: Lanes, mode: int, first: int, key: int) -> Lanes:
    if mode == NEAREST_EVEN:
        return rint(x)
    if mode == TOWARD_ZERO:
        return trunc(x)
    if mode == TOWARD_POSITIVE:
        return ceil(x)
    if mode == TOWARD_NEGATIVE:
        return floor(x)
    threshold = _uniform(x, first, key) if mode == STOCHASTIC else full(x, 0.5)
    whole = trunc(magnitude(x))
    return copysign(where(magnitude(x) - whole >= threshold, whole + 1, whole), x)


@inline
def read_grid(g: NDArray[Any]) -> Grid:
    """A `Grid` crosses into a kernel fastest as an array."""
    return Grid(g[0], g[1], g[2], g[3], g[4], g[5], g[6], g[7], g[8], g[9])


@inline
def round_lanes(x: Lanes, grid: Grid, mode: int, first: int, key: int) -> Lanes:
    """Scale the format's spacing at x to 1, round to an integer, and scale back: all exact."""
    power = min(max(binade(x), grid.least), grid.most)
    size = magnitude(_to_integer(x * two_over(power) * grid.up, mode, first, key))
    size = size * grid.down * power
    beyond = where(x < 0, full(x, grid.below), grid.above)
    beyond = where(magnitude(x) == np.inf, grid.infinite, beyond)
    size = where(size > grid.largest, beyond, where(size < grid.flush, 0, size))
    return copysign(size, x) + grid.zero


@kernel
def round_run(
    values: NDArray[Any], out: NDArray[Any], grid: NDArray[Any], mode: int, first: int, key: int
) -> None:
    """Round a contiguous run of values, which begins at position `first` of its tensor."""
    fields = read_grid(grid)
    for start in range(0, values.size, WIDTH):
        x = load_some(values, (start,), values.size - start)
        rounded = round_lanes(x, fields, mode, first + start, key)
        store_some(out, (start,), values.size - start, rounded)
