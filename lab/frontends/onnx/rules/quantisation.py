"""Casts, and the ops that go between floats and codes.

A cast between fp16, bf16, fp32 and fp64 changes nothing here: the arithmetic of the run decides
how floats round. A cast to a narrower float is a quantiser, and really rounds.
"""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from lab.frontends.onnx.loading.graph import FLOAT_FORMATS
from lab.frontends.onnx.rules.table import carried_type, is_float, rule, to_tensor


def _numpy_type(code: int) -> np.dtype[Any]:
    if not code:
        raise NotImplementedError("an output of unknown type")
    dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(code)
    return dtype


@rule("Cast")
def cast(
    x: Tensor, to: int, saturate: int = 1, round_mode: str = "up", *, compute_dtype: torch.dtype
) -> Tensor:
    dtype = _numpy_type(to)
    held = carried_type(dtype, compute_dtype)
    if to in FLOAT_FORMATS or to in (TensorProto.DOUBLE, TensorProto.BOOL):
        return x.to(held)
    values = x.detach().numpy()
    with np.errstate(all="ignore"):
        if to == TensorProto.FLOAT8E8M0:
            values = _power_of_two(values, round_mode, saturate)
        elif not is_float(dtype):
            limit = ml_dtypes.iinfo(dtype)
            if x.is_floating_point() and limit.bits < 8:
                # Out of range the result is undefined, and onnx.reference gives 0.
                values = np.where((values > limit.min - 1) & (values < limit.max + 1), values, 0)
            values = values.astype(np.int64)  # from which narrower integers wrap around
        elif saturate:
            largest = float(ml_dtypes.finfo(dtype).max)
            values = values.clip(-largest, largest)
        return to_tensor(np.asarray(values).astype(dtype), compute_dtype)


def _power_of_two(values: Any, round_mode: str, saturate: int) -> Any:
    fraction, exponent = np.frexp(np.abs(values).astype(np.float64))  # the fraction is in [0.5, 1)
    goes_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    powers = np.where(
        np.isfinite(values) & (values != 0), np.ldexp(0.5, exponent + goes_up), abs(values)
    )
    return powers.clip(2.0**-127, 2.0**127) if saturate else powers


@rule("CastLike")
def cast_like(
    x: Tensor,
    like: Tensor,
    saturate: int = 1,
    round_mode: str = "up",
    *,
    compute_dtype: torch.dtype,
    output_type: int,
) -> Tensor:
    if not output_type:
        return x.to(like.dtype)
    return cast(x, output_type, saturate, round_mode, compute_dtype=compute_dtype)


def aligned(values: Tensor | None, x: Tensor, axis: int, block_size: int = 0) -> Tensor | int:
    """A scale or zero point for the tensor, an axis or blocks, ready to broadcast against it."""
    if values is None:
        return 0
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if values.numel() == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim == 1 else values


def nearest_codes(steps: Tensor, zero_point: Tensor | int, code: int) -> Tensor:
    """Ties go to even, and values past the type's range saturate."""
    dtype = _numpy_type(code)
    limit = ml_dtypes.iinfo(dtype)
    nearest = steps.round().nan_to_num().clamp(-(2.0**40), 2.0**40).long() + zero_point
    return nearest.clamp(int(limit.min), int(limit.max)).to(carried_type(dtype, steps.dtype))


@rule("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    compute_dtype: torch.dtype,
    output_type: int,
) -> Tensor:
    steps, offset = (
        x / aligned(scale, x, axis, block_size),
        aligned(zero_point, x, axis, block_size),
    )
    code = output_dtype or output_type or type_of(zero_point)
    if is_float(_numpy_type(code)):
        return cast(steps + offset, code, saturate, compute_dtype=compute_dtype)
    return nearest_codes(steps, offset, code)


def type_of(zero_point: Tensor | None) -> int:
    known = {torch.int8: TensorProto.INT8, torch.uint8: TensorProto.UINT8}
    return TensorProto.UINT8 if zero_point is None else known.get(zero_point.dtype, 0)


def centred(codes: Tensor, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    """Codes less their zero point. They may be floats: fp8, or integers that a budget dithers."""
    wide = codes if codes.is_floating_point() else codes.long()
    return wide - aligned(zero_point, codes, axis, block_size)


@rule("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantise(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    return centred(x, zero_point, axis, block_size) * aligned(scale, x, axis, block_size)


@rule("DynamicQuantizeLinear")
def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero_point = nearest_codes(-low / scale, 0, TensorProto.UINT8)
    return nearest_codes(x / scale, zero_point, TensorProto.UINT8), scale, zero_point
