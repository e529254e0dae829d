"""Weights of a few bits, packed into bytes, with a scale for each block."""

import numpy as np
import torch
from torch import Tensor

from lab.frontends.onnx.rules.fused import sum_of
from lab.frontends.onnx.rules.indexing import gather
from lab.frontends.onnx.rules.quantisation import aligned, dequantise
from lab.frontends.onnx.rules.table import Codes, rule, to_tensor

_IN_INT8 = 4  # the accuracy level that lets a runtime quantise the activations too
_FP4 = [size / 12 for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
]
_BNB4 = ([*_FP4, *(-size for size in _FP4)], _NF4)  # the value of each code, by `quant_type`


def _unpacked(packed: Tensor, bits: int) -> Tensor:
    """The fields of each byte along the last axis, lowest first."""
    if 8 % bits:
        raise NotImplementedError("fields that straddle bytes")
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, -1).flatten(-2)


@rule("com.microsoft.MatMulNBits")
def matmul_n_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
    codes: Codes,
) -> Tensor:
    if weight_prepacked or not packed.numel():
        raise NotImplementedError
    stored = codes.stored(_unpacked(packed.reshape(N, -1), bits)).to(x.dtype)
    scales = scales.reshape(N, -1)
    if zero_points is None:
        zeros = torch.full(scales.shape, 2 ** (bits - 1))
    elif zero_points.is_floating_point():
        zeros = zero_points.reshape(N, -1)
    else:
        zeros = _unpacked(zero_points.reshape(N, -1), bits)[:, : scales.shape[1]]
    if groups is None:
        blocks = stored.unflatten(1, (-1, block_size)) - zeros[..., None].to(x.dtype)
        weights = (blocks * scales[..., None]).flatten(1)[:, :K]
    else:
        weights = (stored[:, :K] - zeros[:, groups[:K]]) * scales[:, groups[:K]]
    if accuracy_level == _IN_INT8:
        x = with_int8_blocks(x, block_size, codes)
    return sum_of(x @ weights.T, bias)


def with_int8_blocks(x: Tensor, block_size: int, codes: Codes) -> Tensor:
    """A runtime may round these values to int8 or not, so only a budget moves them."""
    if codes.made is Codes().made or not x.numel():
        return x
    largest = torch.stack([block.abs().amax(-1) for block in x.split(block_size, -1)], -1)
    return x + codes.made(torch.zeros_like(x)) * aligned(largest / 127, x, -1, block_size)


@rule("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    x: Tensor,
    packed: Tensor,
    largest: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
    codes: Codes,
) -> Tensor:
    """The formats of bitsandbytes. A byte's high half comes first, and blocks run across rows."""
    levels = np.array(_BNB4[quant_type])
    ordered = np.unique(levels)
    steps = np.gradient(ordered)[np.searchsorted(ordered, levels)]
    stored = torch.stack([packed >> 4, packed & 15], -1).flatten()[: N * K].long()
    values = to_tensor(levels, x.dtype)[stored]
    values = values + codes.stored(torch.zeros_like(values)) * to_tensor(steps, x.dtype)[stored]
    weights = (values * aligned(largest.flatten(), values, 0, block_size)).reshape(N, K)
    return x @ (weights.T if transB else weights)


@rule("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    codes: Codes,
) -> Tensor:
    """A table of bytes is packed. ONNX's own four-bit types arrive unpacked."""
    if table.is_floating_point() or (gather_axis - quantize_axis) % table.ndim == 0:
        raise NotImplementedError
    axis, picked = gather_axis % table.ndim, indices.flatten()
    rows, scales = gather(table, picked, axis), gather(scales, picked, axis)
    zeros = None if zero_points is None else gather(zero_points, picked, axis)
    if table.dtype == torch.uint8:
        rows, middle = _unpacked(rows, bits), torch.full(scales.shape, 2 ** (bits - 1))
        zeros = middle if zeros is None else _unpacked(zeros, bits)[..., : scales.shape[-1]]
    y = dequantise(codes.stored(rows), scales, zeros, quantize_axis, block_size)
    return y.reshape((*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :]))
