"""The block step of a tensor core, after Khattak and Mikaitis and after MMA-Sim.

A block of exact products and the running sum are aligned to the largest of their exponents, cut
toward zero, added exactly, and rounded once. A product's exponent is the sum of its factors' stored
exponents, without normalising. `_exact_step` is that definition, in float64. `_quick_step` gives
the same bits in 32-bit lanes, and says when it cannot.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.arithmetic.kernels.tiles import locate, square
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
    exponent,
    full,
    inline,
    kernel,
    load,
    load_some,
    magnitude,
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


@inline
def _exponents(x: Lanes, least: int) -> Lanes:
    stored = where(magnitude(x) < np.inf, max(exponent(x), least), _SPECIAL)
    return convert(where(x == 0, _NONE, stored), np.int16)


@inline
def _exact_step(c: Lanes, top: Lanes, a: Any, b: Any, start: int, unit: Unit, grid: Any) -> Lanes:
    # Infinities and NaNs need no care: float64 carries them through, and nothing else overflows.
    shift = unit.alignment_bits - convert(min(max(top, unit.floor), 600), np.int64)
    scale = as_float((1023 + shift) << 52)
    total = trunc(convert(c, np.float64) * scale)
    for first in range(start, start + unit.terms, unit.group):
        term = full(np.float64, 0)
        for k in range(first, first + unit.group):
            term += convert(load(b, (k, 0)), np.float64) * a[k]
        total += trunc(term * scale)
    total *= as_float((1023 - shift) << 52)
    return convert(round_lanes(total, grid, unit.mode, 0, 0), np.float32) + 0.0  # never -0


@inline
def _quick_step(
    c: Lanes, top: Lanes, a: Any, b: Any, start: int, unit: Unit, grid: Any
) -> tuple[Lanes, bool]:
    lowest = unit.alignment_bits - 125  # so that a product that underflows is cut to zero anyway
    if any_lane((top > _HIGHEST_QUICK) | ((top < lowest) & (top > _NONE // 2))):
        return c, False
    shift = (unit.alignment_bits - convert(max(top, max(unit.floor, lowest)), np.int32)) << 23
    scale = as_float((127 << 23) + shift)
    total = convert(c * scale, np.int32)
    wrapped = full(np.int32, 0)
    run = min(unit.terms, 1 << (29 - unit.alignment_bits))  # this many products cannot wrap
    for first in range(start, start + unit.terms, run):
        part = full(np.int32, 0)
        for k in range(first, min(first + run, start + unit.terms)):
            part += convert(load(b, (k, 0)) * a[k] * scale, np.int32)
        before, total = total, total + part
        wrapped |= (total ^ before) & (total ^ part)
    # With its 25th bit cleared, an integer converts to float32 toward zero.
    size = max(total, 0 - total)
    kept = convert(size ^ (size & as_signed(as_unsigned(size) >> 24)), np.float32)
    unscale = copysign(as_float((127 << 23) - shift), as_float(total))
    if unit.mode != NEAREST_EVEN:
        d = as_float(as_signed(kept) & (-1 << (23 - unit.sum_bits))) * unscale
        return d, not any_lane(wrapped < 0)
    # Rounding to odd first makes the second rounding correct.
    odd = where(convert(kept, np.int32) == size, kept, as_float(as_signed(kept) | 1))
    d = round_nearest(odd * unscale, grid[0], 1.5 * (1 << (23 - unit.sum_bits)))
    return d, not any_lane((wrapped < 0) | (magnitude(d) > grid[4]))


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
    fields, least = read_grid(grid), unit.operand_min_exponent
    row, row_exponents = np.empty(WIDTH, np.float32), np.empty(WIDTH, np.int16)
    panel, panel_exponents = square(np.float32), square(np.int16)
    span = WIDTH - WIDTH % unit.terms
    for tile in range(*tiles):
        batch, first_row, end_row, column, width = locate(tile, out)
        for first in range(terms[0], terms[1], span):
            count = min(span, terms[1] - first)
            for k in range(-(-count // unit.terms) * unit.terms):
                at, some = (batch, first + k, column), width if k < count else 0
                store(panel, (k, 0), load_some(b, at, some))
                store(panel_exponents, (k, 0), _exponents(load_some(b_sizes, at, some), least))
            for i in range(first_row, end_row):
                at = (batch, i, first)
                store(row, (0,), load_some(a, at, count))
                store(row_exponents, (0,), _exponents(load_some(a_sizes, at, count), least))
                c = load_some(out, (batch, i, column), width)
                for start in range(0, count, unit.terms):
                    top = full(np.int16, _NONE)
                    for k in range(start, start + unit.terms):
                        top = max(top, load(panel_exponents, (k, 0)) + row_exponents[k])
                    top = max(top, _exponents(c, unit.sum_min_exponent))
                    d, done = c, False
                    if unit.quick:
                        d, done = _quick_step(c, top, row, panel, start, unit, fields)
                    c = d if done else _exact_step(c, top, row, panel, start, unit, fields)
                store_some(out, (batch, i, column), width, c)
