"""Floating-point formats, as data."""

from __future__ import annotations

import difflib
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lab.errors import LabError


@dataclass(frozen=True, slots=True)
class Format:
    """A binary floating-point format with a sign and subnormals.

    `specials` says which codes are not numbers. "ieee" gives up the top exponent for infinities
    and NaNs, "fn" only the top code for NaN, "fnuz" only negative zero for NaN, "none" nothing.
    """

    name: str
    exponent_bits: int
    mantissa_bits: int  # stored bits, without the hidden one
    specials: Literal["ieee", "fn", "fnuz", "none"] = "ieee"

    def __str__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - (self.specials != "fnuz")

    @property
    def min_exponent(self) -> int:
        """The exponent of the least normal value."""
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        return (1 << self.exponent_bits) - 1 - self.bias - (self.specials == "ieee")

    @property
    def max_value(self) -> float:
        steps_below_two = 2 if self.specials == "fn" else 1
        return math.ldexp(2 - math.ldexp(steps_below_two, -self.mantissa_bits), self.max_exponent)

    @property
    def min_normal(self) -> float:
        return math.ldexp(1.0, self.min_exponent)

    @property
    def min_subnormal(self) -> float:
        return math.ldexp(1.0, self.min_exponent - self.mantissa_bits)

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of rounding a normal value to nearest."""
        return math.ldexp(1.0, -self.mantissa_bits - 1)

    @property
    def overflow(self) -> float:
        """What a value too large becomes without saturation."""
        return {"ieee": math.inf, "none": self.max_value}.get(self.specials, math.nan)

    def holds(self, other: Format) -> bool:
        """Whether every finite value of the other format is one of this format's."""
        return (
            self.mantissa_bits >= other.mantissa_bits
            and self.max_value >= other.max_value
            and self.min_subnormal <= other.min_subnormal
        )

    def exponent(self, values: ArrayLike) -> NDArray[np.int32]:
        """The exponent as stored: zero and subnormals have `min_exponent`."""
        # frexp, because log2 rounds up just below a power of two.
        magnitudes = np.maximum(np.abs(np.asarray(values, np.float64)), self.min_normal)
        return np.asarray(np.frexp(magnitudes)[1] - 1)

    def spacing(self, values: ArrayLike) -> NDArray[np.float64]:
        """The gap from each |value| to the next value up, in float64.

        It is constant among subnormals. Infinity, NaN and whatever else lies beyond the range
        get the gap of the largest values.
        """
        binades = (np.asarray(values, np.float64).view(np.int64) & (0x7FF << 52)).view(np.float64)
        binades = np.clip(binades, self.min_normal, math.ldexp(1.0, self.max_exponent))
        return np.asarray(binades * math.ldexp(1.0, -self.mantissa_bits))

    def encode(self, value: float) -> int:
        """The bit pattern of a value that the format holds."""
        sign = 1 << (self.bits - 1)
        if math.isnan(value):
            return sign if self.specials == "fnuz" else sign - 1
        if math.isinf(value):
            magnitude = sign - (1 << self.mantissa_bits)
        else:
            binade = int(self.exponent(value)) - self.min_exponent
            magnitude = (binade << self.mantissa_bits) + int(abs(value) / self.spacing(value))
        return magnitude | (sign if math.copysign(1, value) < 0 else 0)


FORMATS = {
    format.name: format
    for format in (
        Format("fp64", 11, 52),
        Format("fp32", 8, 23),
        Format("tf32", 8, 10),
        Format("bf16", 8, 7),
        Format("fp16", 5, 10),
        Format("e5m2", 5, 2),
        Format("e4m3", 4, 3, "fn"),
        Format("e5m2fnuz", 5, 2, "fnuz"),
        Format("e4m3fnuz", 4, 3, "fnuz"),
        Format("e3m2", 3, 2, "none"),
        Format("e2m3", 2, 3, "none"),
        Format("e2m1", 2, 1, "none"),
    )
}

# What NumPy, ml_dtypes and torch call them. Their float8_e4m3 is the one with infinities.
_ALIASES = {
    "float64": "fp64",
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2fnuz": "e5m2fnuz",
    "float8_e4m3fnuz": "e4m3fnuz",
    "float8_e4m3": "e4m3ieee",
    "float8_e3m4": "e3m4",
    "float6_e3m2fn": "e3m2",
    "float6_e2m3fn": "e2m3",
    "float4_e2m1fn": "e2m1",
}
_CUSTOM = re.compile(r"e([0-9]{1,3})m([0-9]{1,3})(ieee|fn|fnuz)?")


def get_format(name: str | Format) -> Format:
    """The scalar format with this name.

    Any other `eXmY` has X exponent and Y mantissa bits, and infinities as in IEEE 754 unless it
    ends in `fn` or `fnuz`.
    """
    if isinstance(name, Format):
        return name
    if not isinstance(name, str):
        raise LabError(f"A format is given by its name, such as 'bf16', not by {name!r:.80}.")
    return _named(name)


def format_of(dtype: Any) -> Format:
    """The format of a NumPy, ml_dtypes or torch floating-point dtype."""
    is_torch = type(dtype).__module__ == "torch"
    name = str(dtype).removeprefix("torch.") if is_torch else np.dtype(dtype).name
    if name not in _ALIASES:
        raise LabError(f"{name} is no floating-point type. Convert the values to float32 first.")
    return _named(name)


@lru_cache(maxsize=256)
def _named(given: str) -> Format:
    name = given.strip().lower()
    name = _ALIASES.get(name, name)
    if name in FORMATS:
        return FORMATS[name]
    if not (match := _CUSTOM.fullmatch(name)):
        close = difflib.get_close_matches(name, FORMATS, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(FORMATS)}."
        raise LabError(f"{given!r:.80} is no scalar format. {hint} Your own is written as 'e5m4'.")
    specials: Any = match[3] or "ieee"
    format = Format(name, int(match[1]), int(match[2]), specials)
    most_exponent_bits = 11 if specials == "ieee" else 10
    if not (2 <= format.exponent_bits <= most_exponent_bits and 1 <= format.mantissa_bits <= 52):
        raise LabError(
            f"The format {name} is out of range. Give it 2 to {most_exponent_bits} exponent bits "
            "and 1 to 52 mantissa bits, so that float64 can hold its values."
        )
    return format
