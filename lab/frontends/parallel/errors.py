"""Each finding's own error, shared out among the ranks and micro-batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lab.engine.judge.localise import Finding
from lab.frontends.parallel.splits import Part, Split

_LEFT = 0.3  # of an error, which a cause may leave, if that is also within the budget


@dataclass(frozen=True)
class Errors:
    """One tensor of the step, beside what the reference makes of its real inputs."""

    finding: Finding
    split: Split
    expected: Tensor  # in the shape of the split's value

    @classmethod
    def of(cls, finding: Finding, split: Split | None) -> Errors | None:
        """None where the reference holds the tensor in another layout, or not at all."""
        values = finding.region.values() if split and finding.verdict else None
        if split is None or values is None or not split.value.is_floating_point():
            return None
        actual, expected = (tensor.double().flatten() for tensor in values)
        held = split.value.double().flatten()
        if not actual.shape == expected.shape == held.shape:
            return None
        is_masked = (actual == 0) & (expected == 0)
        if not (is_masked | torch.isclose(actual, held, equal_nan=True)).all():
            return None
        return cls(
            finding, split, held.where(is_masked & (held != 0), expected).reshape(split.value.shape)
        )

    @cached_property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each part, and what it should be."""
        return self.split.beside(self.expected)

    @cached_property
    def sizes(self) -> list[float]:
        """Each part's RMS error, as a share of its RMS."""
        return [self.relative(actual, expected) for actual, expected in self.pairs]

    @property
    def allowed(self) -> float:
        return max(self.finding.hidden, 2 * self.finding.region.roundoff)

    @property
    def wrong(self) -> list[Part]:
        """The parts that hold a fault."""
        least = min(self.allowed, max(self.sizes) / 2)
        return [p for p, size in zip(self.split.parts, self.sizes, strict=True) if size > least]

    def relative(self, actual: Tensor, expected: Tensor) -> float:
        """A part that is all but zero is sized by the whole."""
        if not actual.numel():
            return 0.0
        error = (actual - expected).where(actual != expected, 0).square().mean().sqrt()
        scales = (
            t.nan_to_num(0, 0, 0).square().mean().sqrt() for t in (expected, self.expected / 10)
        )
        return float((error / max(*scales, torch.tensor(1e-30))).nan_to_num(math.inf, math.inf))

    def is_explained(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
        """Whether only rounding is left between each tensor and what a cause predicts for it."""
        limit = min(self.allowed, _LEFT * max(self.sizes))
        return all(self.relative(actual, predicted) <= limit for actual, predicted in pairs)


def factor_between(actual: Tensor, expected: Tensor) -> float:
    """By least squares. NaN if the expected values are all zero."""
    return float((actual * expected).sum() / expected.square().sum())
