"""What ONNX Runtime's optimisers fuse: norms with their sums, and layers with their activations."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from lab.frontends.onnx.rules.elementwise import gelu, swish
from lab.frontends.onnx.rules.indexing import gather
from lab.frontends.onnx.rules.layers import gemm, layer_norm, rms_norm
from lab.frontends.onnx.rules.table import rule, rule_for
from lab.frontends.onnx.rules.windows import convolve

_EPSILON = 9.999999960041972e-13  # the runtime's default: 1e-12 in float32


def sum_of(*terms: Tensor | None) -> Tensor:
    """Of those that are given."""
    return reduce(torch.add, [term for term in terms if term is not None])


@rule("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(x + bias)


@rule("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(sum_of(x, bias), "tanh")


@rule("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, alpha: float = 1.7020000219345093) -> Tensor:
    return swish(x, alpha)


@rule("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = _EPSILON,
) -> tuple[Tensor, ...]:
    total = sum_of(x, skip, bias)
    return *layer_norm(total, scale, shift, epsilon=epsilon), total


@rule("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, epsilon: float = _EPSILON
) -> tuple[Tensor | None, ...]:
    total = sum_of(x, skip, bias)
    return rms_norm(total, scale, epsilon=epsilon), None, None, total


@rule("com.microsoft.EmbedLayerNormalization")
def embed_and_normalise(
    ids: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    positions = torch.arange(ids.shape[1]) if positions is None else positions
    total = gather(word_table, ids) + gather(position_table, positions)
    if segments is not None and segment_table is not None:
        total = total + gather(segment_table, segments)
    lengths = (torch.zeros_like(ids) if mask is None else mask == 1).sum(1, dtype=torch.int32)
    return layer_norm(total, scale, shift, epsilon=epsilon)[0], lengths, total


@rule("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def operand(x: Tensor, is_transposed: int, has_rows_first: int) -> Tensor:
        x = x.movedim(0, -2) if has_rows_first else x
        return x.mT if is_transposed and x.ndim > 1 else x

    product = operand(a, transA, transBatchA) @ operand(b, transB, transBatchB)
    return product if alpha == 1 else alpha * product


def _activated(x: Tensor, op: str, parameters: Sequence[float]) -> Tensor:
    function = rule_for(op or "Identity", 1)
    if function is None:
        raise NotImplementedError(op)
    y: Tensor = function(x, *parameters)
    return y


@rule("com.microsoft.FusedGemm")
def fused_gemm(*inputs: Any, activation: str = "", **attributes: Any) -> Tensor:
    names = [f"activation_{name}" for name in ("alpha", "beta", "gamma")]
    parameters = [attributes.pop(name) for name in names if name in attributes]
    return _activated(gemm(*inputs, **attributes), activation, parameters)


@rule("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **place: Any,
) -> Tensor:
    return _activated(sum_of(convolve(x, w, bias, **place), skip), activation, activation_params)
