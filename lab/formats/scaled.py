"""Operands that share one scale over a whole tensor: int16, int8 and fp8."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.formats.rounding import round_array
from lab.formats.scalar import FORMATS, Format

INTEGER_BITS = {"int16": 16, "int8": 8}


class Scaled(NamedTuple):
    """A tensor as `codes * step`."""

    codes: NDArray[Any]
    step: float = 1.0

    def decode(self) -> NDArray[Any]:
        """The values that the codes stand for, in the codes' dtype."""
        if self.step == 1:
            return self.codes
        return np.asarray(self.codes * np.float64(self.step), self.codes.dtype)


def quantise_max_abs(values: NDArray[Any], bits: int = 16) -> Scaled:
    """Symmetric integers, ties to even, with the largest magnitude on the largest code.

    The codes keep the values' floating-point dtype. Zeros give zeros. An infinity or a NaN stays
    what it is and has no say in the scale.
    """
    top = 2 ** (bits - 1) - 1
    stretched, step = _stretch(values, top)
    return Scaled(np.rint(stretched, out=stretched), step)


def quantise_scaled(values: NDArray[Any], format: Format, top: float, mode: str) -> Scaled:
    """Values of a narrow format, with the largest magnitude scaled to `top`."""
    stretched, step = _stretch(values, top)
    codes = round_array(stretched, format, mode, saturate=True)
    np.copyto(codes, stretched, where=np.isinf(stretched))  # saturation must not hide an overflow
    return Scaled(codes, step)


def largest_finite(values: NDArray[Any]) -> float:
    """The largest finite magnitude, or 0."""
    largest = abs(float(np.maximum(values.max(initial=0), -values.min(initial=0))))
    return largest if np.isfinite(largest) else largest_finite(values[np.isfinite(values)])


def _stretch(values: NDArray[Any], top: float) -> tuple[NDArray[Any], float]:
    largest = largest_finite(values) or top
    # Devices form the factor and the product in float32, which decides values near a tie. Doing
    # so for float64 too gives a reference the same codes as the device.
    if 2.0**-100 < largest < FORMATS["fp32"].max_value:
        factor = np.float32(top) / np.float32(largest)
        stretched = values.astype(np.float32, copy=False) * factor
    else:
        stretched = values.astype(np.float64) / largest * top
    return np.asarray(stretched, values.dtype), largest / top
