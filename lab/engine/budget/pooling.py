"""Steadying a variance that was estimated from a few samples."""

from torch import Tensor

from lab.engine.thresholds import THRESHOLDS as T


def pooled(variance: Tensor) -> Tensor:
    """The variance as a product of one profile per axis, such as per row times per column.

    It keeps the differences between channels and rows, and averages away those between neighbours.
    """
    mean = variance.mean()
    if not mean > 0:
        return variance
    axes = [i for i, size in enumerate(variance.shape) if 1 < size <= variance.numel() // T.few]
    if not axes:  # one large element must not excuse its small neighbours
        return variance.clamp(max=9 * variance.median()).mean().expand(variance.shape)
    model = mean
    for axis in axes:
        others = [i for i in range(variance.ndim) if i != axis]
        model = model * (variance.mean(others, keepdim=True) / mean)
    return model.expand(variance.shape)
