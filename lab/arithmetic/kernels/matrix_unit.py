"""The block step of a tensor core, after Khattak and Mikaitis and after MMA-Sim.

A block of exact products and the running sum are aligned to the largest of their exponents, cut
toward zero, added exactly, and rounded once. A product's exponent is the sum of its factors' stored
exponents, without normalising. `_exact_step` is that definition, in float64. `_quick_step` gives
the same bits in 32-bit lanes, for exponents far from float32's ends, and says when it cannot.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.arithmetic.kernels.tiles import locate
from lab.formats.kernels import NEAREST_EVEN, binade, read_grid, round_lanes, round_nearest
from lab.formats.lanes import (
    WIDTH,
    Lanes,
    any_lane,
    as_float,
    as_signed,
    convert,
    copysign,
    element,
    exponent,
    full,
    greatest,
    inline,
    kernel,
    load,
    load_some,
    magnitude,
    square,
    store,
    store_some,
    trunc,
    where,
)
from lab.formats.rounding import Grid

_NONE = -2000  # the exponent of zero, which no product recovers from
_SPECIAL = 4000  # that of infinity and NaN, which stands out even beside _NONE
_HIGHEST_QUICK = 80  # leaves float32 room for a piece's carries and for `round_nearest`
_STRIDE = 4  # terms that `_quick_step` takes at a time


class Unit(NamedTuple):
    """A matrix unit and its formats, as the kernel needs them."""

    terms: int
    group: int
    alignment_bits: int
    floor: int
    operand_min_exponent: int
    sum_min_exponent: int
    sum_bits: int
    mode: int
    quick: bool  # whether `_quick_step` covers this unit at all


class Packed(NamedTuple):
    """A square piece of one operand."""

    values: NDArray[np.float32]
    exponents: NDArray[np.int16]


class Block(NamedTuple):
    """The terms `a[row, k] * b[k, :]` for k from `start` up to `stop`."""

    a: Packed
    b: Packed
    row: int
    start: int
    stop: int


@inline
def _exponents(x: Lanes, least: int) -> Lanes:
    stored = where(magnitude(x) < np.inf, max(exponent(x), least), _SPECIAL)
    return convert(where(x == 0, _NONE, stored), np.int16)


@inline
def _pack(into: Packed, row: int, values: Lanes, sizes: Lanes, least: int) -> None:
    store(into.values, (row, 0), values)
    store(into.exponents, (row, 0), _exponents(sizes, least))


@inline
def _exact_step(c: Lanes, block: Block, unit: Unit, grid: Grid) -> Lanes:
    # Infinities and NaNs need no care: float64 carries them through, and nothing else overflows.
    a, b = block.a.values, block.b.values
    top = _exponents(c, unit.sum_min_exponent)
    for k in range(block.start, block.stop):
        top = max(top, element(block.a.exponents, (block.row, k)) + load(block.b.exponents, (k, 0)))
    shift = convert(unit.alignment_bits - min(max(top, unit.floor), 600), np.int64) << 52
    scale = as_float((1023 << 52) + shift)
    total = trunc(convert(c, np.float64) * scale)
    for first in range(block.start, block.stop, unit.group):
        term = full(np.float64, 0)
        for k in range(first, first + unit.group):
            term += element(a, (block.row, k)) * convert(load(b, (k, 0)), np.float64)
        total += trunc(term * scale)
    total *= as_float((1023 << 52) - shift)
    return convert(round_lanes(total, grid, unit.mode, 0, 0), np.float32) + 0.0  # never -0


@inline
def _exponent_range(b: Packed, count: int) -> tuple[float, float]:
    """The least and the greatest exponent in the first rows, apart from those of zeros."""
    low, high = full(np.int16, _SPECIAL), full(np.int16, _NONE)
    for k in range(count):
        exponents = load(b.exponents, (k, 0))
        low, high = min(low, where(exponents == _NONE, low, exponents)), max(high, exponents)
    return -greatest(convert(0 - low, np.float32)), greatest(convert(high, np.float32))


@inline
def _is_tame(c: Lanes, of_a: Lanes, of_b: tuple[float, float], unit: Unit) -> bool:
    """Whether a row's sums stay where float32 can align them, given its factors' exponents."""
    # Cancellation can leave one last bit of a product, and the next block aligns to that.
    lowest, of_c = 2 * unit.alignment_bits - 123, _exponents(c, -127)
    large = max(of_c, of_a + of_b[1]) > _HIGHEST_QUICK
    small_c = (of_c > _NONE) & (of_c < lowest)
    return not any_lane(large | small_c | (of_a > _NONE) & (of_a + of_b[0] < lowest))


@inline
def _quick_alignment(c: Lanes, block: Block, unit: Unit) -> Lanes:
    """The bits of 2^(the largest exponent) as a float32."""
    a, b, lowest = block.a.exponents, block.b.exponents, unit.alignment_bits - 125
    top = full(np.int16, max(unit.floor, lowest))
    for first in range(block.start, block.stop, _STRIDE):
        for k in range(_STRIDE):
            top = max(top, element(a, (block.row, first + k)) + load(b, (first + k, 0)))
    power = convert(top + 127, np.int32) << 23
    if unit.sum_min_exponent > lowest:
        power = where(c == 0, power, max(power, (unit.sum_min_exponent + 127) << 23))
    return max(power, as_signed(binade(c)))


@inline
def _quick_step(c: Lanes, block: Block, unit: Unit, grid: Grid) -> tuple[Lanes, bool]:
    a, b = block.a.values, block.b.values
    step = _quick_alignment(c, block, unit) - (unit.alignment_bits << 23)
    scale = as_float((254 << 23) - step)  # 1 / step
    may_wrap = (4 * unit.terms + 2) << unit.alignment_bits >= 1 << 31
    total, start = convert(c * scale, np.int32), block.start
    while start < block.stop:
        # The sum of so many products fits 32 bits, so a wrap of the total shows in the signs.
        before, stop = total, min(start + (1 << (29 - unit.alignment_bits)), block.stop)
        for first in range(start, stop, _STRIDE):
            for k in range(_STRIDE):
                product = element(a, (block.row, first + k)) * load(b, (first + k, 0))
                total += convert(product * scale, np.int32)
        if may_wrap and any_lane(_wrapped(before, total)):
            return c, False
        start = stop
    return _quick_rounding(total, as_float(step), unit, grid)


@inline
def _wrapped(before: Lanes, total: Lanes) -> Lanes:
    return ((total ^ before) & (total ^ (total - before)) < 0) | (total == -(1 << 31))


@inline
def _quick_rounding(total: Lanes, step: Lanes, unit: Unit, grid: Grid) -> tuple[Lanes, bool]:
    """total * step in the accumulator's format, and whether that is in its range."""
    size, signed_step = max(total, 0 - total), copysign(step, as_float(total))
    # With its 25th bit cleared, an integer converts to float32 toward zero.
    kept = convert(size ^ (size & (size >> 24)), np.float32)
    if unit.mode != NEAREST_EVEN:
        return as_float(as_signed(kept) & (-1 << (23 - unit.sum_bits))) * signed_step, True
    # Rounding to odd first makes the second rounding correct.
    odd = where(convert(kept, np.int32) == size, kept, as_float(as_signed(kept) | 1))
    d = round_nearest(odd * signed_step, grid.least, 1.5 * (1 << (23 - unit.sum_bits)))
    return d, not any_lane(magnitude(d) > grid.largest)


@inline
def _step(c: Lanes, block: Block, unit: Unit, grid: Grid, is_tame: bool) -> tuple[Lanes, bool]:
    """The new sum, and whether the row is still known to be tame."""
    if is_tame:
        d, done = _quick_step(c, block, unit, grid)
        if done:
            return d, True
    return _exact_step(c, block, unit, grid), False


@kernel
def sum_blocks(
    a: NDArray[Any],
    b: NDArray[Any],
    a_sizes: NDArray[Any],
    b_sizes: NDArray[Any],
    out: NDArray[Any],
    unit: Unit,
    grid: NDArray[Any],
    terms: tuple[int, int],
    tiles: tuple[int, int],
) -> None:
    """Run a stretch of the terms through the unit. Exponents are read from the `sizes`."""
    fields, least, span = read_grid(grid), unit.operand_min_exponent, WIDTH - WIDTH % unit.terms
    left = Packed(square(np.float32), square(np.int16))
    right = Packed(square(np.float32), square(np.int16))
    sums, tame = square(np.float32), square(np.int16)
    for tile in range(*tiles):
        batch, row, height, column, width = locate(tile, out)
        for i in range(height):
            store(sums, (i, 0), load_some(out, (batch, row + i, column), width))
        for first in range(terms[0], terms[1], span):
            count = min(span, terms[1] - first)
            for i in range(height):
                at = (batch, row + i, first)
                _pack(left, i, load_some(a, at, count), load_some(a_sizes, at, count), least)
            for k in range(count + -count % unit.terms):
                at, some = (batch, first + k, column), width if k < count else 0
                _pack(right, k, load_some(b, at, some), load_some(b_sizes, at, some), least)
            of_b = _exponent_range(right, count)
            for i in range(height):
                of_a = load(left.exponents, (i, 0))
                tame[0, i] = unit.quick and _is_tame(load(sums, (i, 0)), of_a, of_b, unit)
            # Rows go innermost: a step waits for the last one of its own row, but for no other.
            for start in range(0, count, unit.terms):
                for i in range(height):
                    block = Block(left, right, i, start, start + unit.terms)
                    d, tame[0, i] = _step(load(sums, (i, 0)), block, unit, fields, tame[0, i] > 0)
                    store(sums, (i, 0), d)
        for i in range(height):
            store_some(out, (batch, row + i, column), width, load(sums, (i, 0)))
