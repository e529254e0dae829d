"""Dense layers and norms. Each uses torch's whole kernel, as a device would."""

import math
from functools import partial

import torch
from torch import Tensor

from lab.frontends.onnx.rules.layout import flatten
from lab.frontends.onnx.rules.table import Rule, rule

_EPSILON = 9.999999747378752e-06  # ONNX's default: 1e-5 in float32


@rule("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@rule("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    rows, shape = math.prod(a.shape[:-1]), (*a.shape[:-1], b.shape[1])
    bias = a.new_zeros(()) if c is None else c.expand(shape).reshape(rows, shape[-1])
    return torch.addmm(bias, a.reshape(rows, len(b)), b, alpha=alpha, beta=beta).reshape(shape)


@rule("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *inputs)


def _over_trailing_axes(function: Rule, x: Tensor, axis: int = 1) -> Tensor:
    result: Tensor = function(flatten(x, axis), 1)
    return result.reshape(x.shape)


for _op, _function in {"Softmax": torch.softmax, "LogSoftmax": torch.log_softmax}.items():
    rule(_op)(partial(_over_trailing_axes, _function))
    rule(_op, since=13)(lambda x, axis=-1, _function=_function: _function(x, axis))


@rule("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    if not training_mode:
        # The native op, since the functional one refuses an epsilon of 0.
        return torch.native_batch_norm(x, scale, bias, mean, variance, False, 0.0, epsilon)[:1]
    y = torch.native_batch_norm(x, scale, bias, None, None, True, 0.0, epsilon)[0]
    batch_variance, batch_mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    return y, batch_mean.lerp(mean, momentum), batch_variance.lerp(variance, momentum)


@rule("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = _EPSILON) -> Tensor:
    return group_norm(x, scale, bias, x.shape[1], epsilon)


@rule("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    num_groups: int,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> Tensor:
    repeats = x.shape[1] // len(scale)  # before opset 21 there is one scale for each group
    scale, bias = scale.repeat_interleave(repeats), bias.repeat_interleave(repeats)
    return torch.group_norm(x.contiguous(), num_groups, scale, bias, epsilon)


@rule("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return torch.native_layer_norm(x, shape, scale, bias, epsilon)
    y, *statistics = torch.native_layer_norm(x, shape, None, None, epsilon)
    return y * scale if bias is None else y * scale + bias, *statistics


@rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    axes = list(range(axis % x.ndim, x.ndim))
    # As a norm, so that the squares stay inside one kernel.
    length: Tensor = torch.linalg.vector_norm(x, 2, axes, keepdim=True)
    root_mean_square = length / math.sqrt(math.prod(x.shape[axis:]))
    return x / torch.hypot(root_mean_square, x.new_tensor(math.sqrt(epsilon))) * scale


@rule("LpNormalization")
def lp_norm(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / length.masked_fill(length == 0, 1)
