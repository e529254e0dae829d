"""Positions that do not count, such as padding."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Mask:
    """True where a position counts. With no `kept`, all do."""

    kept: Tensor | None = None

    def __call__(self, tensor: Tensor) -> Tensor:
        """The tensor with zeros at the positions that do not count."""
        kept = self.fitted(tensor.shape)
        return tensor if kept is None else tensor.masked_fill(~kept.to(tensor.device), 0)

    def finite(self, tensor: Tensor) -> Tensor:
        """Without the NaNs at those positions, which a weight of zero would spread."""
        kept = self.fitted(tensor.shape)
        return tensor if kept is None else tensor.masked_fill(~kept & ~tensor.isfinite(), 0)

    def fitted(self, shape: torch.Size) -> Tensor | None:
        """The mask laid along the axes of a tensor that has its positions."""
        if (kept := self.kept) is None:
            return None
        if kept.ndim == 2 and len(shape) == 4 and (shape[0], shape[2]) == kept.shape:
            return kept[:, None, :, None]  # heads come before positions
        if shape[: kept.ndim] == kept.shape:
            return kept.reshape(*kept.shape, *[1] * (len(shape) - kept.ndim))
        if kept.ndim == 2 and len(shape) == 3 and shape[:2] == kept.T.shape:
            return kept.T[..., None]
        if kept.ndim > 1 and len(shape) == 2 and shape[0] == kept.numel():
            return kept.reshape(-1, 1)
        return None
