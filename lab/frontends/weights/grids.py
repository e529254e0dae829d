"""The step of each format that weights are stored in.

A step is worked out from the decoded values and never from a stored scale, so a scale that is far
too large cannot excuse the error that it causes.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lab.files.layout import Array
from lab.formats import Format, get_format

Block = tuple[int, int]  # the rows and columns under one scale; 0 stands for all of them

_FP16, _FP32 = get_format("fp16"), get_format("fp32")
_LEAST_SCALE = 2.0**-23  # where quantisers clamp their scales


@dataclass(frozen=True, eq=False)
class Grid:
    """A format whose step is `absolute` of a group's largest value, plus `relative` of each value.

    A plain cast has a `format` instead, whose spacing is the step.
    """

    name: str
    bits: float
    format: Format | None = None
    absolute: float = 0.0
    relative: float = 0.0
    block: Block = (1, 0)
    groups: Array | None = None  # each column's group, where those are not consecutive
    floor: float = _LEAST_SCALE  # the least step
    outer: tuple[int, float] | None = None  # no step is below this share of so many values' largest
    reach: float = 0.6  # steps that a value may move: half of one, and a little for the arithmetic
    clip: float = 0.0  # the share by which a group's extremes may also be cut
    # The share of a group's range, at each end, where a value may have been clipped and so cannot
    # show a wrong scale. Three levels have no such edges, since only zeros would be left.
    edge: float | None = 0.075
    roundoff: float = 0.0  # of the scales
    gain: float = 0.0  # the share by which its quantiser enlarges the scales on purpose
    calibrated: bool = False  # whether its tools commonly fit the weights to activations

    def groups_of(self, columns: int) -> Array:
        """The group that each column belongs to."""
        if self.groups is not None:
            return self.groups
        return np.arange(columns) // (self.block[1] or columns)

    def spread(self, by_group: Array, columns: int) -> Array:
        """Each group's number in each of its columns."""
        if self.groups is not None:
            return by_group.take(self.groups, 1)
        return by_group.repeat(self.block[1] or columns, 1)[:, :columns]


def cast_to(format: Format, floor: float = 0.0) -> Grid:
    """Floating-point values with no scale."""
    return Grid(format.name, format.bits, format, floor=floor)


EXACT = Grid("integers", 64, floor=2.0**-20)


def integers(bits: int, block: Block, scales: Format = _FP32, **fields: Any) -> Grid:
    """Evenly spaced codes, with or without a zero point."""
    name = f"int{bits}-{block[1]}" if block[0] == 1 and block[1] else f"int{bits}"
    top = max(2 ** (bits - 1) - 1, 1)
    grid = _scaled(name, bits, 1 / top, 0.0, block, scales, top)
    # A subnormal scale is off by up to half its spacing, which each of up to 2 * top codes repeats.
    # That must fit in what the reach leaves beyond half a step.
    floor = top * scales.min_subnormal / (grid.reach - 0.5)
    return replace(grid, **{"floor": max(floor, grid.floor), **fields})


def floats(element: Format, block: Block, scales: Format = _FP32, **fields: Any) -> Grid:
    """Codes of a narrow floating-point format. A scale may leave the top binade unused."""
    absolute = 2 * element.min_subnormal / element.max_value
    relative = 2.0**-element.mantissa_bits + 3 * scales.unit_roundoff
    grid = _scaled(element.name, element.bits, absolute, relative, block, scales, element.max_value)
    # A scale that is a power of two may cut the largest value by a quarter.
    clip = 0.34 if 0 < block[1] <= 32 else 0.0
    return replace(grid, **{"absolute": absolute, "clip": clip, **fields})


def nf4(block: Block, scales: Format = _FP32, **fields: Any) -> Grid:
    """Sixteen quantiles of the normal distribution, whose gaps grow from 0.08 to 0.304.

    The step must span the wider gap beside each level: 0.091 at zero, and 0.304 at -0.696.
    """
    return replace(_scaled("nf4", 4, 0.092, 0.305, block, scales, 1), **fields)


def _scaled(
    name: str, bits: int, absolute: float, relative: float, block: Block, scales: Format, top: float
) -> Grid:
    # A quantiser that works in its scales' format rounds the scale, the quotient and the product.
    roundoff = 3 * scales.unit_roundoff
    floor = max(scales.min_subnormal * top, _LEAST_SCALE)
    return Grid(
        name, bits, None, absolute + roundoff, relative, block, floor=floor, roundoff=roundoff
    )


def _searched(bits: int, group: int, scale_levels: int) -> Grid:
    """A K type: its scales are searched for, and then quantised under one for 256 values."""
    outer = (256, 1 / scale_levels)
    # The outer scale is often subnormal, and both kinds of code multiply its rounding.
    floor = max(2**bits * scale_levels * _FP16.min_subnormal, _FP16.min_normal)
    return integers(bits, (1, group), _FP16, outer=outer, reach=1.0, clip=0.25, floor=floor)


def _lattice(bits: int, gain: float = 0.0) -> Grid:
    """An I type codes eight values at once, so no one of them need be at its nearest level.

    The gains are the constants by which ggml-quants.c multiplies the scales that it has fitted.
    """
    return replace(_searched(bits, 32, 16), reach=2.0, clip=2.0, gain=gain)


_IQ4_FLOOR = 256 * _FP16.min_subnormal  # their levels are bytes, times a scale in fp16
_GGUF = {
    **{f"Q{bits}_{kind}": integers(bits, (1, 32), _FP16) for bits in (4, 5, 8) for kind in "01"},
    "Q2_K": replace(_searched(2, 16, 15), absolute=2 / 3),
    "Q3_K": _searched(3, 16, 32),
    "Q4_K": _searched(4, 32, 63),
    "Q5_K": _searched(5, 32, 63),
    "Q6_K": _searched(6, 16, 127),
    "IQ4_NL": nf4(
        (1, 32), _FP16, absolute=0.11, relative=0.12, reach=1.0, clip=0.25, floor=_IQ4_FLOOR
    ),
    "IQ4_XS": replace(_searched(4, 32, 32), absolute=0.11, relative=0.12, floor=32 * _IQ4_FLOOR),
    "IQ3_S": _lattice(3, gain=0.033),
    "IQ3_XXS": _lattice(3, gain=0.0125),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), _lattice(2)),
    "IQ1_M": replace(_lattice(2, gain=0.1125), edge=None),
    "IQ1_S": replace(_lattice(2, gain=0.125), edge=None),
    **dict.fromkeys(("TQ1_0", "TQ2_0"), integers(2, (1, 256), _FP16)),
    "MXFP4": floats(get_format("e2m1"), (1, 32)),
    "NVFP4": floats(get_format("e2m1"), (1, 16), floor=2.0**-9),
}


def gguf_grid(type: str, *, has_importance_matrix: bool) -> Grid | None:
    """With an importance matrix, the search for a scale gives up the columns that matter little."""
    if type not in _GGUF:
        return None
    grid = replace(_GGUF[type], name=type)
    if has_importance_matrix and grid.bits < 8:
        return replace(grid, reach=max(grid.reach, 1.5), clip=2.0, calibrated=True)
    return grid
