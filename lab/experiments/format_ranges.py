"""How a tensor, and a single number, fare in some formats."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.formats import FORMATS, BlockFormat, Format, round_to
from lab.formats.scaled import largest_finite
from lab.results import Curves, Series, Table
from lab.results.metrics import measure

Array = NDArray[Any]

_SECTION = "The tensor"
_ONE_BIT = 6.02  # decibels
_FEW = 0.01  # of the values, which any format may round to zero
_SAMPLE = 1 << 15  # values behind the curve of each format against scale
_MARGIN = 12  # binades shown on each side of the data


class Fit(NamedTuple):
    """What rounding to a format does to a tensor. Shares are of all its values."""

    format: Format | BlockFormat
    overflow: float
    underflow: float  # not zero before, and zero after
    subnormal: float | None
    snr_db: float  # with overflows saturated
    best_snr_db: float  # if the range had no ends
    zeroed: float  # the underflow again, as a share of the values that were not zero

    @property
    def holds(self) -> bool:
        """Whether nothing overflows, the range costs under one bit, and few values become zero.

        An SNR sees only the largest values, though the smallest may be divisors, as Adam's are.
        A bell-shaped tensor loses a share near zero that is about the format's relative error.
        """
        usual = max(_FEW, 2 * 10 ** (-self.best_snr_db / 20))
        keeps_precision = self.snr_db >= self.best_snr_db - _ONE_BIT
        return not self.overflow and keeps_precision and self.zeroed <= usual


def fit(values: Array, format: Format | BlockFormat) -> Fit:
    """Round finite values to nearest, and count what is lost."""
    rounded = round_to(values, format, saturate=True)
    underflow, snr = _share((rounded == 0) & (values != 0)), _snr(rounded, values)
    zeroed = underflow and underflow / _share(values != 0)
    if isinstance(format, BlockFormat):
        # Scales end about where float32 does. Far from those ends, the range costs nothing.
        centred = np.ldexp(values, -math.frexp(largest_finite(values))[1])
        overflow = _share(np.abs(values) > FORMATS["fp32"].max_value)
        best_snr = _snr(round_to(centred, format), centred)
        return Fit(format, overflow, underflow, None, snr, best_snr, zeroed)
    unlimited = round_to(values, f"e11m{format.mantissa_bits}", saturate=True)
    overflow = _share(np.abs(unlimited) > format.max_value)
    subnormal = _share((rounded != 0) & (np.abs(rounded) < format.min_normal))
    return Fit(format, overflow, underflow, subnormal, snr, _snr(unlimited, values), zeroed)


def fitting_power(values: Array, format: Format) -> int:
    """The k for which 2^k times the values ends one binade below the format's largest."""
    return format.max_exponent - math.frexp(largest_finite(values))[1]


def fit_table(fits: Sequence[Fit], sums: Mapping[str, float]) -> Table:
    """The table that a short report shows, and so it has the SNR of some long sums too."""
    of_formats = [
        (
            f.format.name,
            f.format.bits,
            100 * f.overflow,
            100 * f.underflow,
            None if f.subnormal is None else 100 * f.subnormal,
            f.snr_db,
            f.best_snr_db,
        )
        for f in fits
    ]
    of_sums = [(label, None, None, None, None, snr_db, None) for label, snr_db in sums.items()]
    return Table(
        name="fit",
        title="What each format and accumulator loses" if sums else "What each format loses",
        help="The SNR is with overflows held at the largest value. Each bit is worth 6 dB.",
        section=_SECTION,
        columns=(
            "Format",
            "Bits",
            "Overflow (%)",
            "Underflow to zero (%)",
            "Subnormal (%)",
            "SNR (dB)",
            "SNR with endless range (dB)",
        ),
        rows=(*of_formats, *of_sums),
    )


def distribution(values: Array, formats: Sequence[Format]) -> Curves:
    """The share of the values in each binade, under a line for each format's range."""
    exponents = np.frexp(values[values != 0])[1] - 1
    low, high = (int(exponents.min()), int(exponents.max())) if exponents.size else (0, 0)
    shares = 100 * np.bincount(exponents - low, minlength=1) / values.size
    series = [Series(label="values", x=np.arange(low, high + 1) + 0.5, y=shares, style="bars")]
    # Wide enough for the near end of every range, while the far ends of bf16 are cut off.
    left = min([low, *(f.max_exponent for f in formats)]) - _MARGIN
    right = max([high, *(f.min_exponent for f in formats)]) + _MARGIN
    for level, format in enumerate(formats):
        height = np.full(2, max(shares.max(), 1) * (1 + 0.1 * (len(formats) - level)))
        ends = (format.min_subnormal, format.min_normal, format.max_value)
        x, hover = np.clip(np.log2(ends), left, right), ("least", "least normal", "largest")
        texts = tuple(f"{what}: {end:.5g}" for what, end in zip(hover, ends, strict=True))
        series.append(Series(label=format.name, x=x[1:], y=height, hover=texts[1:]))
        series.append(Series(label=format.name, x=x[:2], y=height, hover=texts[:2], style="dashed"))
    return Curves(
        name="distribution",
        title="Magnitudes against each format's range",
        help="A solid line spans the normal values, and a dashed one the subnormals. Bars to the "
        "left of a line become zero, and bars to its right overflow. Distant ends are cut off.",
        section=_SECTION,
        x_label="log2 of the magnitude",
        y_label="Share of the values (%)",
        series=tuple(series),
    )


def snr_against_scale(values: Array, formats: Sequence[Format | BlockFormat]) -> Curves:
    """What multiplying by a power of two first would do, on the rows around the largest value."""
    start = int(np.abs(values).argmax()) // _SAMPLE * _SAMPLE
    sample = values.ravel()[max(min(start, values.size - _SAMPLE), 0) :][:_SAMPLE]
    centre = int(np.clip(-math.frexp(largest_finite(sample))[1], -200, 200))
    powers = np.arange(min(centre - 16, -4), max(centre + 24, 4) + 1)
    powers = powers[:: 1 + len(powers) // 64]
    with np.errstate(over="ignore"):
        scaled = [np.ldexp(sample, power) for power in powers]
    series = []
    for format in formats:
        snr = np.array([_snr(round_to(x, format, saturate=True), x) for x in scaled])
        series.append(Series(label=format.name, x=powers, y=np.where(np.isinf(snr), np.nan, snr)))
    return Curves(
        name="scale",
        title="What a scale would do",
        help="Choose a scale on a format's plateau: to its left values underflow, and to its "
        "right they overflow. Block formats scale themselves.",
        section=_SECTION,
        x_label="log2 of a further scale",
        y_label="SNR (dB)",
        series=tuple(series),
    )


def neighbours(number: float, formats: Sequence[Format]) -> Table:
    """What one number becomes in each format."""
    return Table(
        name="number",
        title=f"{number!r} in each format",
        help="Bits are the sign, the exponent and the mantissa of the nearest value. For a number "
        "that a format holds, below and above are the next values.",
        section="A number",
        columns=("Format", "Nearest", "Bits", "Below", "Above", "Relative error", "Kind"),
        rows=tuple(_neighbours(number, format) for format in formats),
    )


def _neighbours(number: float, format: Format) -> tuple[str | float | None, ...]:
    nearest = round_to(number, format)
    below = round_to(math.nextafter(number, -math.inf), format, "toward_negative")
    above = round_to(math.nextafter(number, math.inf), format, "toward_positive")
    bits = f"{format.encode(nearest):0{format.bits}b}"
    kinds = {
        "overflows": fit(np.array([number]), format).overflow,
        "underflows": number and not nearest,
        "subnormal": 0 < abs(nearest) < format.min_normal,
        "exact": nearest == number,
        "rounded": True,
    }
    return (
        format.name,
        repr(nearest),  # as text, so that every digit is shown
        f"{bits[0]} {bits[1 : -format.mantissa_bits]} {bits[-format.mantissa_bits :]}",
        repr(below) if below < number else None,
        repr(above) if above > number else None,
        (nearest - number) / number if number else 0.0,
        next(kind for kind, applies in kinds.items() if applies),
    )


def _share(chosen: Array) -> float:
    return int(np.count_nonzero(chosen)) / chosen.size


def _snr(rounded: Array, values: Array) -> float:
    return measure(rounded, values, FORMATS["fp64"]).snr_db
