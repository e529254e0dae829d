"""Batches of matmuls in the accumulators that torch lacks: which kernel runs, and on what."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.arithmetic.kernels import matrix_unit, stepwise
from lab.arithmetic.kernels.tiles import count_tiles
from lab.formats import FORMATS, INTEGER_BITS, MODES, BlockFormat, Format
from lab.formats.lanes import WIDTH
from lab.formats.rounding import grid_for
from lab.formats.threads import in_parallel
from lab.requests import Arithmetic, MatrixUnit

Array = NDArray[Any]
Summation = Callable[[Array, tuple[int, int]], None]
"""Continues the sums in an array over a stretch of the terms."""

_PRODUCTS_PER_THREAD = 1 << 22  # fewer are done sooner than a thread starts


class Factors(NamedTuple):
    """One side of a batch of matmuls."""

    values: Array
    sizes: Array | None = None  # what a matrix unit takes exponents from, if not from the values

    def map(self, change: Callable[[Array], Array]) -> "Factors":
        return Factors(change(self.values), None if self.sizes is None else change(self.sizes))


def multiply(a: Factors, b: Factors, c: Array, arithmetic: Arithmetic) -> Array:
    """c + a @ b, with shapes (batch, rows, terms) and (batch, terms, columns). May overwrite c."""
    _, rows, columns = c.shape
    # Lanes run across columns, so a tall, thin product is better done as its transpose.
    if 2 * columns * -(-rows // WIDTH) <= rows * -(-columns // WIDTH) and c.size:
        return multiply(b.map(_transpose), a.map(_transpose), _transpose(c), arithmetic).mT
    a, b = (_packed(side) for side in (a, b))
    out = np.ascontiguousarray(c, np.float64 if arithmetic.saturate_pairs else np.float32)
    length = a.values.shape[2]
    if not (length and out.size):
        return out
    if arithmetic.saturate_pairs:
        _over_tiles(partial(stepwise.sum_saturating, a.values, b.values, out), out, length)
        return out
    if arithmetic.unit:
        summation = _matrix_unit(a, b, arithmetic.unit, arithmetic)
    elif arithmetic.order == "pairwise":
        summation = _pairwise(a.values, b.values, arithmetic)
    else:
        summation = _in_sequence(a.values, b.values, arithmetic)
    if arithmetic.promote_every:
        summation = _in_parts(summation, arithmetic.promote_every, FORMATS["fp32"])
    summation(out, (0, length))
    return out


def _matrix_unit(a: Factors, b: Factors, unit: MatrixUnit, arithmetic: Arithmetic) -> Summation:
    format, operands = arithmetic.accumulator_format, arithmetic.operand_format
    truncates = arithmetic.accumulator_truncates
    parameters = matrix_unit.Unit(
        terms=unit.terms,
        group=unit.group,
        alignment_bits=unit.alignment_bits,
        floor=unit.floor,
        operand_min_exponent=operands.min_exponent if isinstance(operands, Format) else -300,
        sum_min_exponent=format.min_exponent,
        sum_bits=format.mantissa_bits,
        mode=MODES.index(arithmetic.accumulator_rounding),
        quick=(
            _operand_bits(arithmetic) <= 12
            and unit.group == 1
            and unit.terms % 4 == 0
            and unit.alignment_bits <= 27
            and (format.exponent_bits == 8 if truncates else format.mantissa_bits <= 21)
        ),
    )
    grid = _grid(format, "nearest_even")  # a unit overflows to infinity even when it truncates

    def run(a: Factors, b: Factors, out: Array, terms: tuple[int, int]) -> None:
        sizes = (side.values if side.sizes is None else side.sizes for side in (a, b))
        arguments: Any = (a.values, b.values, *sizes, out, parameters, grid, terms)
        _over_tiles(partial(matrix_unit.sum_blocks, *arguments), out, terms[1] - terms[0])

    def by_warp(out: Array, terms: tuple[int, int]) -> None:
        k = np.arange(terms[1] - terms[0])
        places = k // 2 % 2 * unit.terms + k // 4 * 2 + k % 2  # pairs go to the two blocks in turn
        left = np.zeros((*out.shape[:2], 2 * unit.terms), np.float32)
        right = np.zeros((len(out), 2 * unit.terms, out.shape[2]), np.float32)
        left[:, :, places] = a.values[:, :, slice(*terms)]
        right[:, places] = b.values[:, slice(*terms)]
        run(Factors(left), Factors(right), out, (0, 2 * unit.terms))

    return _in_parts(by_warp, 2 * unit.terms, format) if unit.warp else partial(run, a, b)


def _in_sequence(a: Array, b: Array, arithmetic: Arithmetic) -> Summation:
    format, mode = arithmetic.accumulator_format, arithmetic.accumulator_rounding
    # In a narrow format, whatever a float64 sum loses is too small to decide a tie.
    quick = (
        2 * _operand_bits(arithmetic) + format.mantissa_bits <= 49
        and format.max_value / format.min_subnormal < 2.0**50
    )
    rounding = _rounding(format, mode, np.float64, quick)
    chunk = min(arithmetic.chunk, a.shape[2]) if arithmetic.order == "split" else 0

    def run(out: Array, terms: tuple[int, int]) -> None:
        work = partial(stepwise.sum_in_sequence, a, b, out, *rounding, chunk, terms)
        _over_tiles(work, out, terms[1] - terms[0])

    return run


def _pairwise(a: Array, b: Array, arithmetic: Arithmetic) -> Summation:
    format, mode = arithmetic.accumulator_format, arithmetic.accumulator_rounding
    rounding = _rounding(
        format, mode, _compute_dtype(format, arithmetic.operand_format), quick=True
    )

    def tree(like: Array, first: int, stop: int) -> Array:
        if stop - first > WIDTH:
            middle = first + 2 ** ((stop - first - 1).bit_length() - 1)
            return _add_to(tree(like, first, middle), tree(like, middle, stop), format, mode)
        part = np.empty_like(like)
        work = partial(stepwise.sum_pairwise, a, b, part, *rounding, (first, stop))
        _over_tiles(work, part, stop - first)
        return part

    def run(out: Array, terms: tuple[int, int]) -> None:
        _add_to(out, tree(out, *terms), format, mode)

    return run


def _compute_dtype(*formats: Format | BlockFormat | None) -> Any:
    """float32 is twice as quick, and holds the product of two values of fp16 or less exactly."""
    is_narrow = all(isinstance(f, Format) and FORMATS["fp16"].holds(f) for f in formats)
    return np.float32 if is_narrow else np.float64


def _rounding(format: Format, mode: str, dtype: Any, quick: bool) -> tuple[Array, int, float]:
    """A stepwise kernel's `grid`, `mode` and `shift`."""
    dropped = np.finfo(dtype).nmant - format.mantissa_bits
    shift = 1.5 * 2.0**dropped if quick and mode == "nearest_even" else 0.0
    return _grid(format, mode, dtype), MODES.index(mode), shift


def _in_parts(summation: Summation, every: int, format: Format) -> Summation:
    """Start from zero every so many terms, and add the parts up in order."""

    def run(out: Array, terms: tuple[int, int]) -> None:
        part = np.empty_like(out)
        for first in range(*terms, every):
            part.fill(0)
            summation(part, (first, min(first + every, terms[1])))
            _add_to(out, part, format, "nearest_even")

    return run


def _add_to(total: Array, part: Array, format: Format, mode: str) -> Array:
    grid = _grid(format, mode, _compute_dtype(format))
    stepwise.add_part(total.ravel(), part.ravel(), grid, MODES.index(mode))
    return total


def _over_tiles(work: Callable[[tuple[int, int]], None], out: Array, length: int) -> None:
    tiles = count_tiles(out)
    least = tiles * _PRODUCTS_PER_THREAD // (out.size * length)
    in_parallel(lambda start, stop: work((start, stop)), tiles, least)


def _operand_bits(arithmetic: Arithmetic) -> int:
    """The most significant bits that a factor has."""
    format = arithmetic.operand_format
    if isinstance(format, BlockFormat):
        return 24 if format.rule == "e4m3" else format.element.mantissa_bits + 1
    return format.mantissa_bits + 1 if format else INTEGER_BITS[arithmetic.operands]


def _grid(format: Format, mode: str, dtype: Any = np.float64) -> Array:
    return np.asarray(grid_for(format, np.dtype(dtype), mode))


def _transpose(array: Array) -> Array:
    return array.mT


def _packed(side: Factors) -> Factors:
    # In float32 the smallest sizes would be subnormal, and lose their exponents.
    sizes = None if side.sizes is None else np.ascontiguousarray(side.sizes, np.float64)
    return Factors(np.ascontiguousarray(side.values, np.float32), sizes)
