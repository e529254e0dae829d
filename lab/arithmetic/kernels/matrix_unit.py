"""The block step of a tensor core, after Khattak and Mikaitis and after MMA-Sim.

A block of exact products and the running sum are aligned to the largest of their exponents, cut
toward zero, added exactly, and rounded once. A product's exponent is the sum of its factors' stored
exponents, without normalising. `_exact_step` is that definition, in float64. `_quick_step` gives
the same bits in 32-bit lanes, and says when it cannot.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.arithmetic.kernels.tiles import locate
from lab.formats.kernels import NEAREST_EVEN, read_grid, round_lanes, round_nearest
from lab.formats.lanes import (
    WIDTH,
    Lanes,
    any_lane,
    as_float,
    as_signed,
    as_unsigned,
    convert,
    copysign,
    element,
    exponent,
    full,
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

_NONE = -2000  # the exponent of zero, which no product recovers from
_SPECIAL = 4000  # that of infinity and NaN, which stands out even beside _NONE
_HIGHEST_QUICK = 90  # leaves float32 room for carries and for `round_nearest`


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
    return where(x == 0, _NONE, max(exponent(x), least))


@inline
def _pack(into: Packed, row: int, values: Lanes, sizes: Lanes, least: int) -> None:
    exponents = where(magnitude(sizes) < np.inf, _exponents(sizes, least), _SPECIAL)
    store(into.values, (row, 0), values)
    store(into.exponents, (row, 0), convert(exponents, np.int16))


@inline
def _largest_exponent(c: Lanes, block: Block, unit: Unit) -> Lanes:
    a, b = block.a.exponents, block.b.exponents
    top = full(np.int16, _NONE)
    for k in range(block.start, block.stop):
        top = max(top, element(a, (block.row, k)) + load(b, (k, 0)))
    return max(convert(top, np.int32), _exponents(c, unit.sum_min_exponent))


@inline
def _exact_step(c: Lanes, top: Lanes, block: Block, unit: Unit, grid: Any) -> Lanes:
    # Infinities and NaNs need no care: float64 carries them through, and nothing else overflows.
    a, b = block.a.values, block.b.values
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
def _quick_step(c: Lanes, top: Lanes, block: Block, unit: Unit, grid: Any) -> tuple[Lanes, bool]:
    lowest = unit.alignment_bits - 125  # so that a product that underflows is cut to zero anyway
    if any_lane((top > _HIGHEST_QUICK) | ((top < lowest) & (top > _NONE // 2))):
        return c, False
    a, b = block.a.values, block.b.values
    shift = (unit.alignment_bits - max(top, max(unit.floor, lowest))) << 23
    scale = as_float((127 << 23) + shift)
    total, first = convert(c * scale, np.int32), block.start
    while first < block.stop:
        # So many products always fit 32 bits. Only adding them to the total can wrap.
        part, stop = full(np.int32, 0), min(first + (1 << (29 - unit.alignment_bits)), block.stop)
        for k in range(first, stop):
            part += convert(element(a, (block.row, k)) * load(b, (k, 0)) * scale, np.int32)
        before, total, first = total, total + part, stop
        may_wrap = (4 * unit.terms + 2) << unit.alignment_bits >= 1 << 31
        if may_wrap and any_lane((total ^ before) & (total ^ part) < 0):
            return c, False
    # With its 25th bit cleared, an integer converts to float32 toward zero.
    size = max(total, 0 - total)
    kept = convert(size ^ (size & as_signed(as_unsigned(size) >> 24)), np.float32)
    unscale = copysign(as_float((127 << 23) - shift), as_float(total))
    if unit.mode != NEAREST_EVEN:
        return magnitude(as_float(as_signed(kept) & (-1 << (23 - unit.sum_bits)))) * unscale, True
    # Rounding to odd first makes the second rounding correct.
    odd = where(convert(kept, np.int32) == size, kept, as_float(as_signed(kept) | 1))
    d = round_nearest(magnitude(odd) * unscale, grid.least, 1.5 * (1 << (23 - unit.sum_bits)))
    return d, not any_lane(magnitude(d) > grid.largest)


@inline
def _step(c: Lanes, block: Block, unit: Unit, grid: Any) -> Lanes:
    top = _largest_exponent(c, block, unit)
    if unit.quick:
        d, done = _quick_step(c, top, block, unit, grid)
        if done:
            return d
    return _exact_step(c, top, block, unit, grid)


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
    sums = square(np.float32)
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
            # Rows go innermost: a step waits for the last one of its own row, but for no other.
            for start in range(0, count, unit.terms):
                for i in range(height):
                    block = Block(left, right, i, start, start + unit.terms)
                    store(sums, (i, 0), _step(load(sums, (i, 0)), block, unit, fields))
        for i in range(height):
            store_some(out, (batch, row + i, column), width, load(sums, (i, 0)))
