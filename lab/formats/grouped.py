"""Formats in which weights are stored: few bits for each value, and a scale for each group."""

import re
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from lab.errors import LabError
from lab.formats.blocks import BLOCK_FORMATS
from lab.formats.scalar import get_format

_GROUPED = re.compile(r"(int[2-8]|nf4)(?:-([1-9][0-9]{0,5}))?")
_BLOCKS = {"int8": 0, "nf4": 64}  # where the name gives none; other integers have 32
_SCALE_BITS = 32


def _normal_levels() -> tuple[float, ...]:
    """Quantiles of the normal distribution, seven below zero and eight above, scaled to ±1."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (
        [NormalDist().inv_cdf(float(share)) for share in np.linspace(0.5, outermost, count)]
        for count in (8, 9)
    )
    return tuple(level / above[-1] for level in sorted([-each for each in below[1:]] + above))


NF4_LEVELS = _normal_levels()
"""NormalFloat, of Dettmers and others' QLoRA (arXiv 2305.14314)."""


class WeightSpec(NamedTuple):
    """Values under one float32 scale for each `block` of a row, or for each row if that is 0."""

    name: str
    bits: float
    block: int = 0

    @classmethod
    def of(cls, name: str) -> Self:
        """From a name such as `int8`, `int4`, `int4-128`, `nf4`, `e4m3` or `mxfp4`."""
        if name in BLOCK_FORMATS:
            return cls(name, BLOCK_FORMATS[name].bits)
        if match := _GROUPED.fullmatch(str(name)):
            return cls(name, int(match[1][-1]), int(match[2] or _BLOCKS.get(match[1], 32)))
        try:
            return cls(name, get_format(name).bits)
        except LabError:
            raise LabError(
                f"{name!r:.80} is no format for weights. Try int8, int4, int4-128, nf4, e4m3 or "
                "mxfp4."
            ) from None

    @property
    def is_integer(self) -> bool:
        return self.name.startswith("int")

    @property
    def is_normal_float(self) -> bool:
        return self.name.startswith("nf4")

    @property
    def is_scaled(self) -> bool:
        """Whether it has float32 scales. A block format's own are counted in its bits."""
        return self.bits <= 8 and self.name not in BLOCK_FORMATS

    def with_block(self, block: int) -> Self:
        """The same codes, in groups of another size."""
        return self.of(f"{self.name.partition('-')[0]}-{block}")

    def size(self, rows: int, length: int) -> float:
        """The bytes of a matrix, with its scales."""
        scales = -(-length // (self.block or length or 1)) if self.is_scaled else 0
        return rows * (length * self.bits + scales * _SCALE_BITS) / 8


def weights_only(name: str) -> WeightSpec | None:
    """The format of a name that speaks of weights alone: `int4`, `nf4-32` or `int8-weights`."""
    if name.endswith("-weights") or (name != "int8" and _GROUPED.fullmatch(name)):
        return WeightSpec.of(name.removesuffix("-weights"))
    return None
