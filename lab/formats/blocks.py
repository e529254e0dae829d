"""Block formats: short runs of narrow values that share a scale.

They follow the OCP Microscaling Formats specification 1.0, and the NVFP4 recipe of NVIDIA's
Transformer Engine.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.formats.rounding import round_array
from lab.formats.scalar import FORMATS, Format
from lab.formats.scaled import largest_finite

_FLOAT32_MAX = np.float32(FORMATS["fp32"].max_value)
# The multiples of 2^-6 below 2 are the subnormals and the first binade of this format.
_MXINT8_ELEMENT = Format("int8", 2, 6)


@dataclass(frozen=True, slots=True)
class BlockFormat:
    """`size` values of the `element` format under one scale.

    With the "floor" rule the scale is the power of two that puts the largest value in the
    element's top binade, where it may be clipped. With "ceil" it is the least power of two that
    clips nothing. With "e4m3" it is an e4m3 value, under one float32 scale for the tensor.
    """

    name: str
    element: Format
    size: int = 32
    rule: Literal["floor", "ceil", "e4m3"] = "floor"

    @property
    def bits(self) -> float:
        """The cost of a value, with its share of the scale."""
        return (8 if self.element is _MXINT8_ELEMENT else self.element.bits) + 8 / self.size

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest element."""
        if self.element is _MXINT8_ELEMENT:
            return -2.0, 127 / 64
        return -self.element.max_value, self.element.max_value


class Blocks(NamedTuple):
    """A tensor as `elements * scales * step`, with its last axis padded and cut into blocks."""

    elements: NDArray[Any]  # (..., blocks, size)
    scales: NDArray[Any]  # (..., blocks, 1)
    step: float

    def decode(self, length: int) -> NDArray[Any]:
        """The values, with the last axis `length` long again."""
        with np.errstate(over="ignore"):
            values = self.elements * self.scales * self.step
        *leading, blocks, size = values.shape
        return np.asarray(values.reshape(*leading, blocks * size)[..., :length])


_MX_ELEMENTS = {
    "mxfp8": FORMATS["e4m3"],
    "mxfp8-e5m2": FORMATS["e5m2"],
    "mxfp6": FORMATS["e3m2"],
    "mxfp6-e2m3": FORMATS["e2m3"],
    "mxfp4": FORMATS["e2m1"],
    "mxint8": _MXINT8_ELEMENT,
}
BLOCK_FORMATS = {
    format.name: format
    for format in (
        *(BlockFormat(name, element) for name, element in _MX_ELEMENTS.items()),
        BlockFormat("nvfp4", FORMATS["e2m1"], 16, "e4m3"),
        *(BlockFormat(f"{name}-ceil", e, rule="ceil") for name, e in _MX_ELEMENTS.items()),
    )
}


def quantise_blocks(
    values: NDArray[Any], format: BlockFormat, mode: str = "nearest_even", seed: int = 0
) -> Blocks:
    """Quantise along the last axis. A block that holds a NaN or an infinity becomes all NaN."""
    *leading, length = values.shape
    count = -(-length // format.size)
    padded = np.zeros((*leading, count * format.size), values.dtype)
    padded[..., :length] = values
    blocks = padded.reshape(*leading, count, format.size)
    largest = np.abs(blocks).max(axis=-1, keepdims=True)
    with np.errstate(all="ignore"):
        if format.rule == "e4m3":
            scales, step = _e4m3_scales(largest.astype(np.float32), format)
            scaled = blocks.astype(np.float32) * np.minimum(1 / (scales * step), _FLOAT32_MAX)
        else:
            scales, step = _power_scales(largest, format), 1.0
            scaled = blocks / scales
    elements = round_array(scaled, format.element, mode, saturate=True, seed=seed, out=scaled)
    np.clip(elements, *format.limits, out=elements)
    return Blocks(elements, np.where(np.isfinite(largest), scales, np.nan), step)


def _power_scales(largest: NDArray[Any], format: BlockFormat) -> NDArray[Any]:
    fractions, exponents = np.frexp(largest)
    top_fraction, top_exponent = np.frexp(format.limits[1])
    exponents -= top_exponent
    if format.rule == "ceil":
        exponents += fractions > top_fraction
    exponents = np.where(largest == 0, -127, np.clip(exponents, -127, 127))
    return np.asarray(np.ldexp(np.ones_like(largest), exponents))


def _e4m3_scales(largest: NDArray[Any], format: BlockFormat) -> tuple[NDArray[Any], float]:
    # In float32 and in this order, since another order changes rare last bits.
    scale_format, top = FORMATS["e4m3"], format.limits[1]
    gain = np.float32(scale_format.max_value * top) / np.float32(largest_finite(largest))
    gain = np.minimum(gain, _FLOAT32_MAX)
    return round_array(largest / top * gain, scale_format, saturate=True), float(1 / gain)
