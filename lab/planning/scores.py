"""A model's loss on some samples, and the margin that other samples need."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_STANDARD_ERRORS = 1.8  # new samples exceed this margin about once in twenty plans
_LEAST_MARGIN_DB, _GREATEST_MARGIN_DB = 0.2, 2.0
_FEW_PARTS = 4  # fewer say nothing of the spread, and get the greatest margin


@dataclass(frozen=True)
class Score:
    """The loss of one output, where less is better, in parts such as the rows of each batch."""

    totals: Tensor  # each part's loss times its weight
    weights: Tensor
    samples: Tensor  # the index of the sample that each part is from

    @property
    def loss(self) -> float:
        """The loss over all the samples together."""
        total = self.totals.sum()
        return float((total / self.weights.sum()).nan_to_num(math.inf, math.inf)) if total else 0.0

    def bound(self, new_samples: int, is_power: bool) -> float:
        """The loss that so many other samples are unlikely to exceed.

        The margin on a noise power is limited, since one freak row would cost many decibels.
        """
        loss = self.loss
        if not math.isfinite(loss):
            return math.inf
        count = int(self.samples.max()) + 1
        of_parts = self.totals - loss * self.weights
        of_samples = of_parts.new_zeros(count).index_add(0, self.samples, of_parts)
        # A few batches may agree by luck, which their many rows do not. The rows of one batch
        # share their scales, and so may understate how far batches differ.
        variance = max(self._variance(of_parts), self._variance(of_samples))
        margin = _STANDARD_ERRORS * math.sqrt(variance * (1 + count / new_samples))
        if not is_power:
            return loss + margin
        least, greatest = (loss * 10 ** (db / 10) for db in (_LEAST_MARGIN_DB, _GREATEST_MARGIN_DB))
        if len(of_parts) < _FEW_PARTS:
            return float(greatest)
        return float(min(max(loss + margin, least), greatest))

    def _variance(self, residuals: Tensor) -> float:
        """The variance of the pooled loss, if these residuals were independent."""
        if len(residuals) < 2 or not residuals.any():
            return 0.0
        return float(len(residuals) * torch.var(residuals) / self.weights.sum() ** 2)
