"""Sums that are rounded after every add, and integer sums whose pairs saturate."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.arithmetic.kernels.tiles import locate
from lab.formats.kernels import read_grid, round_lanes, round_nearest
from lab.formats.lanes import (
    WIDTH,
    Lanes,
    any_lane,
    as_float,
    as_signed,
    convert,
    element,
    fma,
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
    where,
)
from lab.formats.rounding import Grid


@inline
def _add(x: Lanes, y: Lanes, grid: Grid, mode: int) -> Lanes:
    """x + y with one rounding. The float64 sum is rounded to odd, which keeps what it lost."""
    total = x + y
    from_y = total - x
    lost = (x - (total - from_y)) + (y - from_y)  # Knuth's TwoSum; NaN beside an infinity
    toward_zero = as_signed(total) + ((as_signed(total) ^ as_signed(lost)) >> 63)
    odd = where(magnitude(lost) > 0, as_float(toward_zero | 1), total)
    return round_lanes(odd, grid, mode, 0, 0)


@inline
def _wide(array: NDArray[Any], index: Any, count: int) -> Lanes:
    return convert(load_some(array, index, count), np.float64)


@kernel
def sum_in_sequence(
    a: NDArray[Any],
    b: NDArray[Any],
    out: NDArray[Any],
    grid: NDArray[Any],
    mode: int,
    shift: float,
    terms: tuple[int, int],
    tiles: tuple[int, int],
) -> None:
    """A chain of fused multiply-adds. A non-zero `shift` allows `round_nearest`."""
    fields = read_grid(grid)
    left, right = square(np.float64), square(np.float64)
    for tile in range(*tiles):
        batch, row, height, column, width = locate(tile, out)
        for first in range(terms[0], terms[1], WIDTH):
            count = min(WIDTH, terms[1] - first)
            reach = full(np.float64, 0)
            for k in range(count):
                factors = _wide(b, (batch, first + k, column), width)
                store(right, (k, 0), factors)
                reach += max(magnitude(factors), 0)  # a NaN must not hide the others
            # A rounded add moves a sum by at most twice the term, so these factors overflow none.
            safe = fields.largest / 4 / greatest(reach)
            for i in range(row, row + height):
                factors, c = (
                    _wide(a, (batch, i, first), count),
                    _wide(out, (batch, i, column), width),
                )
                store(left, (0, 0), factors)
                risky = (magnitude(factors) >= safe) | (magnitude(c) >= fields.largest / 2)
                if shift and not any_lane(risky):
                    for k in range(count):
                        c = fma(element(left, (0, k)), load(right, (k, 0)), c)
                        c = round_nearest(c, fields.least, shift)
                else:
                    for k in range(count):
                        c = _add(c, element(left, (0, k)) * load(right, (k, 0)), fields, mode)
                store_some(out, (batch, i, column), width, convert(c, np.float32) + 0.0)


@kernel
def sum_pairwise(
    a: NDArray[Any],
    b: NDArray[Any],
    out: NDArray[Any],
    grid: NDArray[Any],
    mode: int,
    terms: tuple[int, int],
    tiles: tuple[int, int],
) -> None:
    """Round the products, add neighbours level by level, and add the result to `out`."""
    fields, length = read_grid(grid), terms[1] - terms[0]
    waiting = square(np.float64)  # by level: like the digits of a binary counter of the terms
    for tile in range(*tiles):
        batch, row, height, column, width = locate(tile, out)
        for i in range(row, row + height):
            for done in range(length):
                k = terms[0] + done
                product = _wide(b, (batch, k, column), width) * a[batch, i, k]
                total, level = round_lanes(product, fields, mode, 0, 0), 0
                while done >> level & 1 or (done == length - 1 and done >> level):
                    if done >> level & 1:
                        total = _add(load(waiting, (level, 0)), total, fields, mode)
                    level += 1
                store(waiting, (level, 0), total)
            total = _add(_wide(out, (batch, i, column), width), total, fields, mode)
            store_some(out, (batch, i, column), width, convert(total, np.float32) + 0.0)


@kernel
def add_part(total: NDArray[Any], part: NDArray[Any], grid: NDArray[Any], mode: int) -> None:
    """total += part with one rounding, for flat float32 arrays."""
    fields = read_grid(grid)
    for start in range(0, total.size, WIDTH):
        at, count = (start,), total.size - start
        both = _add(_wide(total, at, count), _wide(part, at, count), fields, mode)
        store_some(total, at, count, convert(both, np.float32))


@kernel
def sum_saturating(
    a: NDArray[Any], b: NDArray[Any], out: NDArray[Any], tiles: tuple[int, int]
) -> None:
    """Clip each pair of products of 8-bit integers to 16 bits, and add them up in float64."""
    length = a.shape[2]
    for tile in range(*tiles):
        batch, row, height, column, width = locate(tile, out)
        for i in range(row, row + height):
            total = load_some(out, (batch, i, column), width)
            for first in range(0, length, 2):
                pair = full(np.float32, 0)
                for k in range(first, min(first + 2, length)):
                    pair += load_some(b, (batch, k, column), width) * a[batch, i, k]
                clipped = where(magnitude(pair) < np.inf, min(max(pair, -32768), 32767), pair)
                total += convert(clipped, np.float64)
            store_some(out, (batch, i, column), width, total)
