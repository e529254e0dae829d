"""Fourier transforms. A complex number is a last axis of two, and a real one of one."""

import math

import torch
from torch import Tensor

from lab.frontends.onnx.rules.layout import within_limit
from lab.frontends.onnx.rules.table import noisy_format, rule


def _numbers(x: Tensor) -> Tensor:
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


def _chirped(x: Tensor, axis: int, size: int) -> Tensor:
    """Unchanged, but for a budget's noise.

    Unless the size is a power of two, ONNX Runtime uses Bluestein's algorithm. That turns each term
    and each result by pi n^2 / size, an angle that grows large and is rounded to float32.
    """
    storage = noisy_format()
    if not storage or storage.bits != 32 or size.bit_count() <= 1:
        return x
    squares = torch.arange(x.shape[axis]).square().to(x.dtype)
    slip = squares * math.pi / size - squares / size * math.pi
    return x * (1 + slip).reshape(-1, *[1] * (x.ndim - 1 - axis))


@rule("DFT", since=20)
def dft(
    x: Tensor,
    length: Tensor | int | None = None,
    axis: Tensor | int = -2,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    size = None if length is None else int(length)
    along = int(axis) % x.ndim
    within_limit([x.numel() // max(x.shape[along], 1), size or 1])
    if inverse and onesided:
        size = size or 2 * (x.shape[along] - 1)
        real: Tensor = torch.fft.irfft(_numbers(_chirped(x, along, size)), size, along)
        return _chirped(real[..., None], along, size)
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    size = size or x.shape[along]
    y = transform(_numbers(_chirped(x, along, size)), size, along)
    return _chirped(torch.view_as_real(y.resolve_conj()), along, size)


@rule("DFT")
def dft_along_first(x: Tensor, length: Tensor | None = None, axis: int = 1, **rest: int) -> Tensor:
    return dft(x, length, axis, **rest)


@rule("STFT")
def stft(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    onesided: int = 1,
) -> Tensor:
    x = x[..., None] if x.ndim == 2 else x  # as torch's exporter writes it
    size = len(window) if window is not None else x.shape[1] if length is None else int(length)
    frames = x.unfold(1, size, int(step))
    within_limit(frames.shape)
    return dft((frames if window is None else frames * window).mT, onesided=onesided)
