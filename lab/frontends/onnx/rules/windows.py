"""Convolutions and pooling, over any number of spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from lab.frontends.onnx.rules.table import Ints, integers, rule

Pads = list[tuple[int, int]]  # before and after, along each spatial axis


@dataclass(frozen=True)
class Window:
    """Where a kernel falls on an input."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    pads: Pads

    @classmethod
    def on(
        cls,
        x: Tensor,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        **unknown: Any,
    ) -> Self:
        if unknown:
            raise NotImplementedError(", ".join(unknown))
        rank = len(kernel_shape)
        flat = list(pads or [0] * 2 * rank)
        window = cls(
            list(kernel_shape),
            list(strides or [1] * rank),
            list(dilations or [1] * rank),
            list(zip(flat[:rank], flat[rank:], strict=True)),
        )
        if auto_pad.startswith("SAME"):
            for axis, (size, stride, span) in enumerate(window.along(x)):
                total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
                window.pads[axis] = _halves(total, auto_pad)
        return window

    def along(self, x: Tensor) -> list[tuple[int, int, int]]:
        """For each spatial axis: the input's size, the stride, and the span of the kernel."""
        spans = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        return list(zip(x.shape[2:], self.strides, spans, strict=True))

    def gather(self, x: Tensor, ceil_mode: int, fill: float, beyond: float) -> Tensor:
        """Each window's elements along a last axis. Past the padding lies `beyond`."""
        along, overhang = self.along(x), []
        for (size, stride, span), (before, after) in zip(along, self.pads, strict=True):
            short = (span - before - size - after) % stride if ceil_mode else 0
            last_start = before + size + after + short - span
            # A last window must start inside the input or its leading padding.
            overhang.append(
                (0, short - stride if ceil_mode and last_start >= before + size else short)
            )
        x = _padded(_padded(x, self.pads, fill), overhang, beyond)
        for axis, (_, stride, span) in enumerate(along):
            x = x.unfold(2 + axis, span, stride)[..., :: self.dilations[axis]]
        return x.flatten(2 + len(along))


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _padded(x: Tensor, pads: Pads, fill: float = 0) -> Tensor:
    widths = [width for pair in reversed(pads) for width in pair]
    return functional.pad(x, widths, value=fill) if any(widths) else x


@rule("Conv")
def convolve(x: Tensor, w: Tensor, b: Tensor | None = None, group: int = 1, **place: Any) -> Tensor:
    window = Window.on(x, **{"kernel_shape": w.shape[2:], **place})
    even = [min(pair) for pair in window.pads]
    x = _padded(
        x,
        [
            (before - min(before, after), after - min(before, after))
            for before, after in window.pads
        ],
    )
    zeros = [0] * len(even)
    return torch.convolution(x, w, b, window.strides, even, window.dilations, False, zeros, group)


@rule("ConvTranspose")
def convolve_transposed(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **place: Any,
) -> Tensor:
    window = Window.on(x, **{"kernel_shape": w.shape[2:], **place})
    zeros = [0] * len(window.kernel)
    y = torch.convolution(x, w, None, window.strides, zeros, window.dilations, True, zeros, group)
    y = _padded(y, [(0, extra) for extra in output_padding or zeros])
    crops = window.pads
    if output_shape or auto_pad.startswith("SAME"):
        sizes = output_shape or [size * stride for size, stride, _ in window.along(x)]
        excess = [full - size for full, size in zip(y.shape[2:], sizes[-len(zeros) :], strict=True)]
        crops = [_halves(total, auto_pad) if total > 0 else (0, total) for total in excess]
    y = _padded(y, [(-before, -after) for before, after in crops])
    return y if b is None else y + b.reshape(-1, *[1] * len(zeros))


@rule("MaxPool")
def max_pool(
    x: Tensor, ceil_mode: int = 0, storage_order: int = 0, *, output_count: int, **place: Any
) -> tuple[Tensor, ...]:
    """Indices count through the whole tensor, and the first of equal maxima wins."""
    window = Window.on(x, **place)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    maxima, chosen = window.gather(x, ceil_mode, lowest, lowest).max(-1)
    if output_count == 1:
        return (maxima,)
    positions = torch.arange(x.numel()).reshape(x.shape)
    if storage_order:
        by_column = [0, 1, *range(x.ndim - 1, 1, -1)]
        positions = positions.reshape(x.permute(by_column).shape).permute(by_column)
    return maxima, window.gather(positions, ceil_mode, -1, -1).gather(-1, chosen[..., None])[..., 0]


@rule("MaxUnpool")
def max_unpool(
    x: Tensor, indices: Tensor, output_shape: Ints | None = None, **place: Any
) -> Tensor:
    """Indices are read against the output's own shape, which is that of the pooled tensor."""
    window = Window.on(x, **place)
    along = zip(window.along(x), window.pads, strict=True)
    sizes = [(size - 1) * stride + span - sum(pads) for (size, stride, span), pads in along]
    shape = [*x.shape[:2], *sizes] if output_shape is None else integers(output_shape)
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).reshape(shape)


@rule("AveragePool")
def average_pool(x: Tensor, ceil_mode: int = 0, count_include_pad: int = 0, **place: Any) -> Tensor:
    window = Window.on(x, **place)
    ones = torch.ones((1, 1, *x.shape[2:]), dtype=torch.int64)
    counted = window.gather(ones, ceil_mode, count_include_pad, 0)
    means = window.gather(x, ceil_mode, 0, 0).mean(-1)
    return means if counted.all() else means * counted.shape[-1] / counted.sum(-1)


@rule("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@rule("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)
