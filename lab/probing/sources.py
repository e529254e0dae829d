"""What kind of thing each input is, and how to draw another like it in any shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import ceil, inf
from typing import Any

import torch
from torch import Generator, Tensor

from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError
from lab.probing.axes import require_input
from lab.probing.thresholds import LIMITS

_QUANTILES = 2**14  # of a large example, which describe it well enough


class Kind(Enum):
    REAL = auto()
    MASK = auto()  # two values: truth values, 0 and 1, or 0 and a huge negative number
    WHOLE = auto()  # indices, lengths, labels or integer data
    OTHER = auto()  # complex, or no longer finite: only its shape is varied


@dataclass(frozen=True)
class Source:
    """One input. Real values are drawn in float64, whole ones in int64, and a mask's as truths."""

    example: Tensor
    kind: Kind
    bounds: tuple[float, float] | None  # the user's
    structure: Callable[[Tensor], Tensor] | None  # restores what the example has by design
    quantiles: Tensor

    @classmethod
    def of(cls, name: str, example: Tensor, bounds: tuple[float, float] | None) -> Source:
        kind = _kind(name, example)
        if kind is Kind.OTHER:
            return cls(example, kind, bounds, None, example)
        values = example.double() if example.is_floating_point() else example.long()
        ordered = values.flatten().sort().values
        quantiles = ordered[_spaced(len(ordered), min(len(ordered), _QUANTILES))]
        return cls(example, kind, bounds, _structure(values, kind), quantiles)

    def cut(self, shape: Sequence[int]) -> Tensor:
        """The example's own first values, repeated where the shape is larger."""
        values = self._working(self.example)
        for axis, size in enumerate(shape):
            values = values.index_select(axis, torch.arange(size) % values.shape[axis])
        return values

    def draw(self, shape: Sequence[int], generator: Generator) -> Tensor:
        """Values that are distributed as the example's. A mask keeps its pattern."""
        if self.kind in (Kind.MASK, Kind.OTHER) or (self.kind is Kind.WHOLE and self.structure):
            values = self._working(self.example)
            for axis, size in enumerate(shape):
                values = values.index_select(axis, _spaced(values.shape[axis], size))
            return values
        if self.kind is Kind.WHOLE:
            low, high = int(self.quantiles[0]), int(self.quantiles[-1])
            if low >= 0 or high - low < 2 * len(self.quantiles.unique()):
                return torch.randint(low, min(high + 1, 2**63 - 1), shape, generator=generator)
        places = torch.rand(shape, generator=generator, dtype=torch.float64)
        if self.kind is Kind.WHOLE:  # it holds padding, such as -100, and nothing between
            return self.quantiles[(places * len(self.quantiles)).long()]
        places *= len(self.quantiles) - 1
        below, above = self.quantiles[places.floor().long()], self.quantiles[places.ceil().long()]
        return below.lerp(above, places.frac())

    def finished(self, values: Tensor) -> Tensor:
        """With the example's structure and dtype, and within the bounds."""
        dtype = self.example.dtype
        if self.kind is Kind.MASK:
            return self._mask(values)
        if self.kind is Kind.OTHER:
            return values
        values = self.structure(values) if self.structure else values
        info = torch.finfo(dtype) if self.kind is Kind.REAL else torch.iinfo(dtype)
        low, high = self.bounds or (-inf, inf)
        low, high = (_inside(max(low, info.min), dtype, 1), _inside(min(high, info.max), dtype, -1))
        return values.clamp(low, high).where(values.isfinite(), values).to(dtype)

    def _working(self, values: Tensor) -> Tensor:
        if self.kind is Kind.MASK:
            return values == 0 if self._is_additive else values != 0
        return values if self.kind is Kind.OTHER else values.to(self.quantiles.dtype)

    def _mask(self, kept: Tensor) -> Tensor:
        if not self._is_additive:
            return kept.to(self.example.dtype)
        off = float(self.quantiles[0]) or torch.finfo(self.example.dtype).min
        return torch.zeros(kept.shape, dtype=self.example.dtype).masked_fill(~kept, off)

    @property
    def _is_additive(self) -> bool:
        return self.example.is_floating_point() and float(self.quantiles[-1]) <= 0


def read_ranges(ranges: Any, tensors: Mapping[str, Tensor]) -> dict[str, tuple[float, float]]:
    """The `ranges` argument, checked."""
    form = 'Give the least and the greatest value of an input, as in {"p": (0, 1)}.'
    if not isinstance(ranges, Mapping):
        raise LabError(f"ranges: {ranges!r:.80} is not understood. {form}")
    for name, given in ranges.items():
        require_input("ranges", name, tensors)
        match given:
            case (int() | float() as low, int() | float() as high):
                values = tensors[name]
            case _:
                raise LabError(f"ranges: {given!r:.80} is not understood. {form}")
        if values.is_complex():
            raise LabError(f"ranges: {name} is complex, and its values are not varied.")
        least, most = float(values.double().min()), float(values.double().max())
        if not low <= least <= most <= high:
            raise LabError(
                f"ranges: {name} runs from {least:g} to {most:g} in the inputs, which "
                f"{given!r} does not allow."
            )
    return {name: (low, high) for name, (low, high) in ranges.items()}


def _kind(name: str, example: Tensor) -> Kind:
    if example.is_complex() or example.is_quantized:
        return Kind.OTHER
    values, is_named = example.double(), "mask" in name.lower()
    is_off, is_on = values == 0, values == 1
    is_additive = example.is_floating_point() and not is_on.any()
    is_two_valued = (is_off | (values <= -T.mask_from if is_additive else is_on)).all()
    has_both = bool(is_off.any() and not is_off.all())
    if example.dtype == torch.bool or (is_two_valued and (is_named or has_both)):
        return Kind.MASK
    if not example.is_floating_point():
        return Kind.WHOLE
    return Kind.REAL if values.isfinite().all() else Kind.OTHER


def _structure(x: Tensor, kind: Kind) -> Callable[[Tensor], Tensor] | None:
    """Code may rely on it without saying so, and a constant has all of it by accident."""
    if kind is Kind.MASK or x.min() == x.max():
        return None
    if x.numel() >= LIMITS.ordered and x.shape[-1] > 2 and (x.diff() >= 0).all():
        return lambda y: y.sort().values
    if kind is not Kind.REAL:
        return None
    if x.ndim > 1 and x.shape[-1] == x.shape[-2] > 2:
        for restore in (Tensor.tril, Tensor.triu, _symmetric):
            if torch.equal(restore(x), x):
                return restore
    if x.shape[-1] > 1 and x.min() >= 0 and (x.sum(-1) - 1).abs().max() < 0.01:
        return _probabilities
    return None


def _symmetric(x: Tensor) -> Tensor:
    return x.tril() + x.tril(-1).mT if x.shape[-1] == x.shape[-2] else x


def _probabilities(x: Tensor) -> Tensor:
    weights = x.abs() + (x == 0).all(-1, keepdim=True)
    return weights / weights.sum(-1, keepdim=True)


def _spaced(size: int, count: int) -> Tensor:
    """Evenly spaced indices, the first and the last among them."""
    return torch.linspace(0, size - 1, count, dtype=torch.float64).round().long()


def _inside(bound: float, dtype: torch.dtype, towards: int) -> float:
    """The nearest value that the dtype holds and that is no further out."""
    if not dtype.is_floating_point:
        return ceil(bound * towards) * towards
    held = torch.tensor(bound, dtype=torch.float64).to(dtype)
    if (float(held) - bound) * towards < 0 and dtype.itemsize > 1:
        held = held.nextafter(torch.tensor(towards * inf, dtype=dtype))
    return float(held)
