"""The compiled rounding loops. Importing them loads Numba, so their callers do that late."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.formats.blocks import Scaling
from lab.formats.lanes import (
    WIDTH,
    Lanes,
    any_lane,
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
    swapped,
    trunc,
    where,
)
from lab.formats.rounding import Grid

# Positions in `rounding.MODES`.
NEAREST_EVEN, NEAREST_AWAY, TOWARD_ZERO, TOWARD_POSITIVE, TOWARD_NEGATIVE, STOCHASTIC = range(6)

_FLOAT32_MAX = float(np.finfo(np.float32).max)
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
    if any_lane(size > grid.largest):
        beyond = where(x < 0, full(x, grid.below), grid.above)
        beyond = where(magnitude(x) == np.inf, grid.infinite, beyond)
        size = where(size > grid.largest, beyond, size)
    return copysign(where(size < grid.flush, 0, size), x) + grid.zero


@kernel
def round_run(
    values: NDArray[Any],
    out: NDArray[Any],
    grid: NDArray[Any],
    mode: int,
    key: int,
    first: int,
    stop: int,
) -> None:
    """Round a stretch of a flat array."""
    fields = read_grid(grid)
    shift = 1.5 * fields.down / np.finfo(grid.dtype).eps
    has_short_cut = mode == NEAREST_EVEN and not fields.flush and shift >= 6
    safe = full(grid, min(fields.largest, fields.most / shift))
    for start in range(first, stop, WIDTH):
        at, count = (start,), stop - start
        x = load_some(values, at, count)
        # Compared as integers, a NaN is larger than any number.
        if has_short_cut and not any_lane(as_signed(magnitude(x)) > as_signed(safe)):
            rounded = copysign(round_nearest(x, fields.least, shift), x) + fields.zero
            store_some(out, at, count, rounded)
        else:
            store_some(out, at, count, round_lanes(x, fields, mode, start, key))


@inline
def _largest_in_block(x: Lanes, size: int) -> Lanes:
    """For blocks of 16 or 32 lanes. Compared as integers, a NaN is larger than any number."""
    bits = as_signed(magnitude(x))
    bits = max(bits, swapped(bits, 1))
    bits = max(bits, swapped(bits, 2))
    bits = max(bits, swapped(bits, 4))
    bits = max(bits, swapped(bits, 8))
    return as_float(max(bits, swapped(bits, 16)) if size == 32 else bits)


@inline
def _scale_block(x: Lanes, scaling: Scaling, scale_grid: Grid) -> tuple[Lanes, Lanes]:
    """The values in units of their block's scale, and that scale."""
    largest = _largest_in_block(x, scaling.size)
    if scaling.gain:  # in float32 and in this order, since another order changes rare last bits
        scale = round_lanes(largest / scaling.most * scaling.gain, scale_grid, NEAREST_EVEN, 0, 0)
        scaled = x * min(1 / (scale * scaling.step), _FLOAT32_MAX)
    else:
        scale = max(binade(largest) * scaling.per_binade, 2.0**-127)
        if scaling.never_clips:
            scale = where(largest > scale * scaling.most, scale * 2, scale)
        scale = min(scale, 2.0**127)
        scaled = x / scale
    return scaled, where(largest < np.inf, scale, np.nan)


@kernel
def round_block_run(
    values: NDArray[Any],
    out: NDArray[Any],
    scales: NDArray[Any],
    grids: tuple[NDArray[Any], NDArray[Any]],
    scaling: Scaling,
    mode: int,
    key: int,
    first: int,
    stop: int,
) -> None:
    """Round whole blocks. If there is room for `scales`, keep them and leave the step out."""
    grid, scale_grid = read_grid(grids[0]), read_grid(grids[1])
    for start in range(first, stop, WIDTH):
        at, count = (start,), stop - start
        scaled, scale = _scale_block(load_some(values, at, count), scaling, scale_grid)
        rounded = round_lanes(min(max(scaled, scaling.least), scaling.most), grid, mode, start, key)
        store_some(out, at, count, rounded * scale * (1.0 if scales.size else scaling.step))
        if scales.size:
            store_some(scales, at, count, scale)
