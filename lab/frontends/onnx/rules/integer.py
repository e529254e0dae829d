"""Ops that compute on codes: integer contractions, and the QLinear family."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.emulation import Emulation
from lab.arithmetic.internals import without_dispatch, without_function_modes
from lab.arithmetic.matmul import matmul
from lab.arithmetic.mode import active_mode
from lab.frontends.onnx.rules.elementwise import leaky_relu
from lab.frontends.onnx.rules.fused import embed_and_normalise
from lab.frontends.onnx.rules.quantisation import (
    aligned,
    centred,
    dequantise,
    nearest_codes,
    quantise_dynamically,
    type_of,
)
from lab.frontends.onnx.rules.table import Codes, rule, rule_for
from lab.frontends.onnx.rules.windows import average_pool, convolve, global_average_pool


def _exactly(function: Any, *operands: Tensor, **attributes: Any) -> Tensor:
    """An integer contraction, in float64 for speed, where no arithmetic mode rounds it."""
    with without_dispatch(), without_function_modes():
        sums: Tensor = function(*(operand.double() for operand in operands), **attributes)
        return sums.round().to(torch.int32)


@rule("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    sums = _exactly(torch.matmul, centred(a, a_zero, -2), centred(b, b_zero, -1))
    mode = active_mode()
    if isinstance(mode, Emulation) and mode.arithmetic.saturate_pairs and b.dtype == torch.int8:
        # The unit multiplies the codes as stored, and takes the zero points off afterwards.
        clipped = matmul(a, b, arithmetic=mode.arithmetic).long()
        sums += clipped - matmul(a, b, arithmetic="int8").long()
    return sums


@rule("ConvInteger")
def convolve_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **place: Any
) -> Tensor:
    return _exactly(convolve, centred(x, x_zero, 1), centred(w, w_zero, 0), **place)


@rule("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = matmul_integer(a, b, a_zero, b_zero) * (a_scale * b_scale)
    return y if bias is None else y + bias


@rule("com.microsoft.DynamicQuantizeMatMul")
def matmul_dynamically(
    x: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    codes: Codes,
) -> Tensor:
    a, a_scale, a_zero = quantise_dynamically(x)
    return matmul_to_float(codes.made(a), b, a_scale, b_scale, a_zero, b_zero, bias)


@rule("QLinearMatMul")
def matmul_quantised(*inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    sums = matmul_integer(a, b, a_zero, b_zero)
    scale = aligned(a_scale, sums, -2) * b_scale / y_scale
    return nearest_codes(sums * scale, y_zero, type_of(y_zero))


@rule("QLinearConv")
def convolve_quantised(*inputs: Tensor, **place: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = convolve_integer(x, w, x_zero, w_zero, **place)
    sums = sums + aligned(next(iter(bias), None), sums, 1)
    scale = x_scale * aligned(w_scale, sums, 1) / y_scale
    return nearest_codes(sums * scale, y_zero, type_of(y_zero))


@rule("com.microsoft.QGemm")
def gemm_quantised(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, *optional = inputs
    bias, y_scale, y_zero = (*optional, None, None, None)[:3]
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    y: Tensor = (sums + aligned(bias, sums, 1)) * (alpha * a_scale * b_scale)
    if y_scale is None:
        return y
    return nearest_codes(y / y_scale, aligned(y_zero, y, 1), type_of(y_zero))


def _between_quantisers(function: Callable[..., Tensor], *inputs: Any, **attributes: Any) -> Tensor:
    """A float op on codes. Its inputs are codes, scale and zero point in turn, then its grid."""
    end = (len(inputs) - 1) // 3 * 3
    scale, zero_point = inputs[end], (*inputs, None)[end + 1]
    y = function(*(dequantise(*inputs[at : at + 3]) for at in range(0, end, 3)), **attributes)
    code = type_of(inputs[0] if zero_point is None else zero_point)
    return nearest_codes(y / scale, aligned(zero_point, y, 0), code)


def _pool(
    function: Callable[..., Tensor], x: Tensor, channels_last: int = 0, **rest: Any
) -> Tensor:
    if channels_last:
        return function(x.movedim(-1, 1), **rest).movedim(1, -1)
    return function(x, **rest)


def _softmax(x: Tensor, opset: int, axis: int = -1) -> Tensor:
    y: Tensor = (rule_for("Softmax", opset) or torch.softmax)(x, axis)
    return y


_QLINEAR: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Mul": torch.mul,
    "Sigmoid": torch.sigmoid,
    "LeakyRelu": leaky_relu,
    "Softmax": _softmax,
    "AveragePool": partial(_pool, average_pool),
    "GlobalAveragePool": partial(_pool, global_average_pool),
}
for _op, _function in _QLINEAR.items():
    rule(f"com.microsoft.QLinear{_op}")(partial(_between_quantisers, _function))


@rule("com.microsoft.QLinearConcat")
def concatenate_quantised(scale: Tensor, zero_point: Tensor, *parts: Tensor, axis: int) -> Tensor:
    return _between_quantisers(lambda *xs: torch.cat(xs, axis), *parts, scale, zero_point)


@rule("com.microsoft.QLinearWhere")
def where_quantised(condition: Tensor, *inputs: Tensor) -> Tensor:
    return _between_quantisers(lambda a, b: a.where(condition, b), *inputs)


@rule("com.microsoft.QEmbedLayerNormalization")
def embed_quantised(ids: Tensor, segments: Tensor | None, *inputs: Any, **rest: Any) -> Any:
    """Its three tables, scale and bias are codes. Their scales and zero points follow the mask."""
    stored, mask, scales, zero_points = inputs[:5], inputs[5], inputs[6:11], inputs[11:16]
    weights: list[Any] = [
        None if codes is None else dequantise(codes, scale, zero_point)
        for codes, scale, zero_point in zip(stored, scales, zero_points, strict=True)
    ]
    return embed_and_normalise(ids, segments, *[*weights, mask], **rest)[:2]
