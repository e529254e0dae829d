"""The definitions in exact rational arithmetic: slow, obvious, and sharing no code with kernels."""

import math
from fractions import Fraction

import numpy as np

from lab.formats import get_format

TO_INTEGER = {
    "nearest_even": round,
    "nearest_away": lambda t: math.floor(abs(t) + Fraction(1, 2)) * (1 if t > 0 else -1),
    "toward_zero": math.trunc,
    "toward_positive": math.ceil,
    "toward_negative": math.floor,
}


def same_bits(actual, expected):
    """Signs of zeros count, and the payloads of NaNs do not."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_array_equal(actual, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def stored_exponent(x, format):
    x = abs(Fraction(x))
    guess = x.numerator.bit_length() - x.denominator.bit_length()
    return max(guess - (x < Fraction(2) ** guess), format.min_exponent)


def multiple(x, exponent, mode):
    return TO_INTEGER[mode](Fraction(x) / Fraction(2) ** exponent) * Fraction(2) ** exponent


def rounded(x, format, mode="nearest_even", stops=True):
    """An exact value, rounded. `stops`: whether rounding toward zero stops at the largest."""
    if isinstance(x, float) and not math.isfinite(x):
        return x * format.overflow if math.isinf(format.overflow) else x
    result = multiple(x, stored_exponent(x, format) - format.mantissa_bits, mode)
    if abs(result) <= format.max_value:
        return float(result)
    inward = mode in ("toward_zero", "toward_negative" if x > 0 else "toward_positive")
    return (format.max_value if inward and stops else format.overflow) * (1 if x > 0 else -1)


def add(x, y, format, mode="nearest_even"):
    finite = math.isfinite(x) and math.isfinite(y)
    return rounded(Fraction(x) + Fraction(y) if finite else x + y, format, mode)


def aligned_sum(terms, c, arithmetic):
    """One block of (value, exponent) terms. Products of float32 values are exact as floats."""
    unit, format = arithmetic.unit, arithmetic.accumulator_format
    if not math.isfinite(plain := c + sum(value for value, _ in terms)):
        return plain
    terms = [*terms, (c, stored_exponent(c, format) if c else None)]
    top = max([unit.floor, *(exponent for _, exponent in terms if exponent is not None)])
    total = sum(multiple(value, top - unit.alignment_bits, "toward_zero") for value, _ in terms)
    return rounded(total, format, arithmetic.accumulator_rounding, stops=False)


def _term(x, y, format):
    ordinary = x and y and math.isfinite(x * y)
    return x * y, stored_exponent(x, format) + stored_exponent(y, format) if ordinary else None


def runs(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def _matrix_unit(pairs, c, arithmetic):
    unit = arithmetic.unit
    terms = [_term(x, y, arithmetic.operand_format) for x, y in pairs]
    for block in runs(terms, unit.terms * (2 if unit.warp else 1)):
        if unit.warp:
            first = aligned_sum([t for k, t in enumerate(block) if k % 4 < 2], 0.0, arithmetic)
            both = aligned_sum([t for k, t in enumerate(block) if k % 4 >= 2], first, arithmetic)
            c = add(both, c, arithmetic.accumulator_format)
        else:
            c = aligned_sum(block, c, arithmetic)
    return c


def _stepwise(pairs, c, arithmetic):
    rounding = arithmetic.accumulator_format, arithmetic.accumulator_rounding

    def chain(terms, total=0.0):
        for term in terms:
            total = add(total, term, *rounding)
        return total

    terms = [x * y for x, y in pairs]
    if arithmetic.order == "split":
        terms = [chain(part) for part in runs(terms, arithmetic.chunk)]
    if arithmetic.order == "pairwise":
        terms = [rounded(term, *rounding) for term in terms]
        while len(terms) > 1:
            terms = [chain(pair) for pair in runs(terms, 2)]
    return chain(terms, c)


def dot(a, b, c, arithmetic):
    """c + a . b, for operands that are in the operand format already."""
    pairs, c = list(zip(map(float, a), map(float, b), strict=True)), float(c)
    summation = _matrix_unit if arithmetic.unit else _stepwise
    if not arithmetic.promote_every:
        return summation(pairs, c, arithmetic)
    for part in runs(pairs, arithmetic.promote_every):
        c = add(c, summation(part, 0.0, arithmetic), get_format("fp32"))
    return c
