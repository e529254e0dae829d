"""Dense layers, norms and attention. Each uses torch's whole kernel, as a device would."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lab.graphs.rules.layout import flatten
from lab.graphs.rules.table import Rule, rule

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


@rule("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    axes = list(range(axis % x.ndim, x.ndim))
    length: Tensor = torch.linalg.vector_norm(
        x, 2, axes, keepdim=True
    )  # squares stay in the kernel
    root_mean_square = length / math.sqrt(math.prod(x.shape[axis:]))
    return x / torch.hypot(root_mean_square, x.new_tensor(math.sqrt(epsilon))) * scale


@rule("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    valid_keys: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    is_packed = query.ndim == 3
    if is_packed:
        query = query.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        key, value = (t.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for t in (key, value))
    if past_key is not None and past_value is not None:
        key, value = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    keys, values = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    raw = query * (query.shape[3] ** -0.5 if scale is None else scale) @ keys.mT
    capped = softcap * torch.tanh(raw / softcap) if softcap else raw

    # Each query's place among the keys: after the cache, or at the end of the valid ones.
    place, column = torch.arange(query.shape[2])[:, None], torch.arange(key.shape[2])
    hidden = torch.zeros(raw.shape, dtype=torch.bool)
    if valid_keys is not None:
        hidden |= column >= valid_keys.reshape(-1, 1, 1, 1)
        place = place + valid_keys.reshape(-1, 1, 1, 1) - query.shape[2]
    elif past_key is not None:
        place = place + past_key.shape[2]
    if is_causal or right_window_size >= 0:
        hidden |= column > place + (0 if is_causal else right_window_size)
    if left_window_size >= 0:
        hidden |= column < place - left_window_size
    scores = _masked(capped, mask).masked_fill(hidden, -math.inf)

    weights = torch.ops.aten._safe_softmax(scores, -1)  # zeros for a row that is wholly masked
    y = weights @ values
    y = y.transpose(1, 2).flatten(2) if is_packed else y
    return y, key, value, (raw, capped, scores, weights)[qk_matmul_output_mode]


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    if mask.dtype == torch.bool:
        mask = scores.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
    return scores + functional.pad(mask, (0, scores.shape[-1] - mask.shape[-1]), value=-math.inf)
