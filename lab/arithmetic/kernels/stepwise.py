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
    """x + y with one rounding. The lanes' own sum is rounded to odd, which keeps what it lost."""
    total = x + y
    from_y = total - x
    lost = (x - (total - from_y)) + (y - from_y)  # Knuth's TwoSum; NaN beside an infinity
    toward_zero = as_signed(total) + min(max(as_signed(total) ^ as_signed(lost), -1), 0)
    odd = where(magnitude(lost) > 0, as_float(toward_zero | 1), total)
    return round_lanes(odd, grid, mode, 0, 0)


@inline
def _add_quickly(x: Lanes, y: Lanes, factor: float) -> Lanes:
    """The same to nearest, for two values of a format with under half the lanes' precision.

    Their sum is exact if it is subnormal, so only its length needs cutting. `factor` is 2^(the bits
    to drop): beside so many times itself, the sum loses just those.
    """
    total = x + y
    return fma(total, factor, fma(total, -factor, total))


@inline
def _wide(array: NDArray[Any], index: Any, count: int) -> Lanes:
    return convert(load_some(array, index, count), np.float64)


@inline
def _pack(into: NDArray[Any], b: NDArray[Any], at: Any, count: int, width: int) -> float:
    """Copy `count` rows of b, and give the largest sum of magnitudes down a column."""
    (batch, first, column), reach = at, full(np.float64, 0)
    for k in range(count):
        factors = _wide(b, (batch, first + k, column), width)
        store(into, (k, 0), convert(factors, into))
        reach += max(magnitude(factors), 0)  # a NaN must not hide the others
    return greatest(reach)  # type: ignore[no-any-return]


@inline
def _chain(c: Lanes, a: Any, b: Any, count: int, grid: Grid, mode: int, shift: float) -> Lanes:
    """c + the products a[0, k] * b[k], each fused with its add."""
    if shift:
        for k in range(count):
            c = round_nearest(fma(element(a, (0, k)), load(b, (k, 0)), c), grid.least, shift)
    else:
        for k in range(count):
            c = _add(c, element(a, (0, k)) * load(b, (k, 0)), grid, mode)
    return c


@inline
def _add_part(total: Lanes, part: Lanes, grid: Grid, mode: int, shift: float) -> Lanes:
    both = total + part
    if shift and not any_lane(magnitude(both) > grid.largest):
        return round_nearest(both, grid.least, shift)
    return _add(total, part, grid, mode)


@kernel
def sum_in_sequence(
    a: NDArray[Any],
    b: NDArray[Any],
    out: NDArray[Any],
    grid: NDArray[Any],
    mode: int,
    shift: float,
    chunk: int,
    terms: tuple[int, int],
    tiles: tuple[int, int],
) -> None:
    """A chain of fused multiply-adds, or with a `chunk`, parts of that length added in order.

    A non-zero `shift` allows `round_nearest`.
    """
    fields, length = read_grid(grid), chunk or terms[1] - terms[0]
    left, right, parts = square(np.float64), square(np.float64), square(np.float32)
    for tile in range(*tiles):
        batch, row, height, column, width = locate(tile, out)
        for start in range(terms[0], terms[1], length):
            stop = min(start + length, terms[1])
            for first in range(start, stop, WIDTH):
                count = min(WIDTH, stop - first)
                # A rounded add moves a sum by at most twice the term, so these overflow none.
                safe = fields.largest / 4 / _pack(right, b, (batch, first, column), count, width)
                for i in range(height):
                    at = (batch, row + i, column)
                    if first > start:
                        c = _wide(parts, (i, 0), WIDTH)
                    else:
                        c = full(np.float64, 0) if chunk else _wide(out, at, width)
                    factors = _wide(a, (batch, row + i, first), count)
                    store(left, (0, 0), factors)
                    risky = (magnitude(factors) >= safe) | (magnitude(c) >= fields.largest / 2)
                    c = _chain(c, left, right, count, fields, mode, 0 if any_lane(risky) else shift)
                    if first + count < stop:
                        store(parts, (i, 0), convert(c, np.float32))
                        continue
                    if chunk:
                        c = _add_part(_wide(out, at, width), c, fields, mode, shift)
                    store_some(out, at, width, convert(c, np.float32) + 0.0)


@inline
def _tree(a: Any, b: Any, sums: Any, count: int, grid: Grid, mode: int) -> Lanes:
    """Round the products a[0, k] * b[k], and add neighbours level by level in `sums`."""
    for k in range(count):
        store(sums, (k, 0), round_lanes(element(a, (0, k)) * load(b, (k, 0)), grid, mode, 0, 0))
    while count > 1:
        for k in range(count // 2):
            x, y = load(sums, (2 * k, 0)), load(sums, (2 * k + 1, 0))
            store(sums, (k, 0), _add(x, y, grid, mode))
        count = _carry(sums, count)
    return load(sums, (0, 0))


@inline
def _quick_tree(a: Any, b: Any, sums: Any, count: int, least: float, shift: float) -> Lanes:
    """The same to nearest, where nothing overflows. It reads up to a multiple of four terms."""
    factor, count = shift / 1.5, (count + 3) // 4
    for k in range(count):
        x, y = _pair(a, b, 4 * k, least, shift), _pair(a, b, 4 * k + 2, least, shift)
        store(sums, (k, 0), _add_quickly(x, y, factor))
    while count > 1:
        for k in range(count // 2):
            x, y = load(sums, (2 * k, 0)), load(sums, (2 * k + 1, 0))
            store(sums, (k, 0), _add_quickly(x, y, factor))
        count = _carry(sums, count)
    return load(sums, (0, 0))


@inline
def _pair(a: Any, b: Any, k: int, least: float, shift: float) -> Lanes:
    x = round_nearest(element(a, (0, k)) * load(b, (k, 0)), least, shift)
    y = round_nearest(element(a, (0, k + 1)) * load(b, (k + 1, 0)), least, shift)
    return _add_quickly(x, y, shift / 1.5)


@inline
def _carry(sums: Any, count: int) -> int:
    """Take a sum that has no neighbour up a level as it is, and count that level's sums."""
    if count % 2:
        store(sums, (count // 2, 0), load(sums, (count - 1, 0)))
    return (count + 1) // 2


@kernel
def sum_pairwise(
    a: NDArray[Any],
    b: NDArray[Any],
    out: NDArray[Any],
    grid: NDArray[Any],
    mode: int,
    shift: float,
    terms: tuple[int, int],
    tiles: tuple[int, int],
) -> None:
    """Set `out` to the sums of up to `WIDTH` terms, working in the type of `grid`."""
    fields, first, count = read_grid(grid), terms[0], terms[1] - terms[0]
    left, right, sums = square(grid), square(grid), square(grid)
    for k in range(count, WIDTH):
        store(right, (k, 0), full(grid, 0))
    for tile in range(*tiles):
        batch, row, height, column, width = locate(tile, out)
        # Rounding at most doubles a product, and the six levels raise a sum less than fourfold.
        safe = fields.largest / 8 / _pack(right, b, (batch, first, column), count, width)
        for i in range(row, row + height):
            factors = _wide(a, (batch, i, first), count)
            store(left, (0, 0), convert(factors, grid))
            if shift and not any_lane(magnitude(factors) >= safe):
                total = _quick_tree(left, right, sums, count, fields.least, shift)
            else:
                total = _tree(left, right, sums, count, fields, mode)
            store_some(out, (batch, i, column), width, convert(total, np.float32) + 0.0)


@kernel
def add_part(total: NDArray[Any], part: NDArray[Any], grid: NDArray[Any], mode: int) -> None:
    """total += part with one rounding, for flat float32 arrays, in the type of `grid`."""
    fields = read_grid(grid)
    for start in range(0, total.size, WIDTH):
        at, count = (start,), total.size - start
        x, y = load_some(total, at, count), load_some(part, at, count)
        both = _add(convert(x, grid), convert(y, grid), fields, mode)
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
