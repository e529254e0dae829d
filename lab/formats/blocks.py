"""Block formats: short runs of narrow values that share a scale.

They follow the OCP Microscaling Formats specification 1.0, and the NVFP4 recipe of NVIDIA's
Transformer Engine.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.formats.rounding import MODES, grid_for, in_stretches, key_of
from lab.formats.scalar import FORMATS, Format
from lab.formats.scaled import largest_finite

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
    size: Literal[16, 32] = 32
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


class Scaling(NamedTuple):
    """A block format's rule for one tensor, as the numbers that the kernel needs."""

    size: int
    least: float
    most: float
    per_binade: float  # a power-of-two scale, over the binade of its block's largest value
    never_clips: bool
    gain: float  # brings the whole tensor into the range of e4m3 scales; 0 under other rules
    step: float  # undoes the gain


class Blocks(NamedTuple):
    """A tensor as `values * step`, where each value is an element times its block's scale."""

    values: NDArray[Any]
    scales: NDArray[Any]  # one for each value
    step: float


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


def round_blocks(
    values: NDArray[Any], format: BlockFormat, mode: str = "nearest_even", seed: int = 0
) -> NDArray[Any]:
    """Round along the last axis. A block that holds a NaN or an infinity becomes all NaN."""
    return _run(values, format, mode, seed, in_parts=False).values


def quantise_blocks(
    values: NDArray[Any], format: BlockFormat, mode: str = "nearest_even"
) -> Blocks:
    """`round_blocks`, in the parts that a matrix unit takes."""
    return _run(values, format, mode, 0, in_parts=True)


def _run(values: NDArray[Any], format: BlockFormat, mode: str, seed: int, in_parts: bool) -> Blocks:
    from lab.formats.kernels import round_block_run

    length, dtype = (
        values.shape[-1],
        np.dtype(np.float32 if format.rule == "e4m3" else values.dtype),
    )
    with np.errstate(over="ignore"):
        padded = np.ascontiguousarray(values, dtype)
    if length % format.size:
        padded = np.pad(padded, [(0, 0)] * (values.ndim - 1) + [(0, -length % format.size)])
    out = np.empty_like(padded)
    scales = np.empty_like(padded if in_parts else padded[..., :0])
    grids = (
        grid_for(format.element, dtype, mode, saturate=True),
        grid_for(FORMATS["e4m3"], dtype, "nearest_even", saturate=True),
    )
    scaling = _scaling(padded, format)
    settings: Any = (grids, scaling, MODES.index(mode), key_of(seed))
    run = partial(round_block_run, padded.ravel(), out.ravel(), scales.ravel(), *settings)
    in_stretches(run, padded.size, format.size)
    out, scales = (part[..., :length].astype(values.dtype, copy=False) for part in (out, scales))
    return Blocks(out, scales, scaling.step)


def _scaling(values: NDArray[Any], format: BlockFormat) -> Scaling:
    (least, most), gain, step = format.limits, 0.0, 1.0
    if format.rule == "e4m3":
        with np.errstate(divide="ignore", over="ignore"):
            top = np.float32(FORMATS["e4m3"].max_value * most) / np.float32(largest_finite(values))
        gain = min(float(top), FORMATS["fp32"].max_value)
        step = float(1 / np.float32(gain))
    per_binade = math.ldexp(1.0, 1 - math.frexp(most)[1])
    return Scaling(format.size, least, most, per_binade, format.rule == "ceil", gain, step)
