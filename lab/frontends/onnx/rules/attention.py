"""Attention: ONNX's own op, and the four that ONNX Runtime adds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from lab.frontends.onnx.rules.fused import sum_of
from lab.frontends.onnx.rules.integer import matmul_to_float
from lab.frontends.onnx.rules.layers import rms_norm
from lab.frontends.onnx.rules.rotary import merge_heads, rotate, split_heads
from lab.frontends.onnx.rules.table import rule

_MASK_FILTER = -10000.0  # what the runtime adds to the score of a padded key
_NEARLY = 0.98  # of a mask's value, which a score and its rounding may leave


class _Attended(NamedTuple):
    """The result, and the stages on the way to it."""

    y: Tensor
    stages: tuple[Tensor, Tensor, Tensor, Tensor]  # scores: raw, capped, masked, and as weights


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    hidden: Tensor,
    biases: Sequence[Tensor | None],
    scale: float | None,
    softcap: float = 0.0,
    sink: Tensor | None = None,
    lowest: float = -math.inf,
) -> _Attended:
    """On (batch, head, position, feature). A `sink` is one more score, which has no value.

    A row gives zeros if it is wholly masked, by minus infinity or by the `lowest` finite value.
    """
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    raw = query * (query.shape[3] ** -0.5 if scale is None else scale) @ key.mT
    capped = softcap * torch.tanh(raw / softcap) if softcap else raw
    scores = sum_of(capped, *biases).masked_fill(hidden, -math.inf)
    every = scores if sink is None else torch.cat([scores, sink.expand(*raw.shape[:3], 1)], 3)
    weights = torch.ops.aten._safe_softmax(every, -1)[..., : key.shape[2]]
    weights = weights.masked_fill((scores <= _NEARLY * lowest).all(-1, keepdim=True), 0)
    return _Attended(weights @ value, (raw, capped, scores, weights))


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else torch.cat([past, new], 2)


def _lead(query: Tensor, key: Tensor, first: Tensor | int) -> Tensor:
    """How far each key lies ahead of each query, given the first query's place among the keys."""
    return torch.arange(key.shape[2]) - (torch.arange(query.shape[2])[:, None] + first)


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
    output_type: int = 0,
) -> tuple[Tensor, ...]:
    heads = split_heads(query, q_num_heads)
    key = _after(past_key, split_heads(key, kv_num_heads))
    value = _after(past_value, split_heads(value, kv_num_heads))
    if valid_keys is None:
        lead = _lead(heads, key, 0 if past_key is None else past_key.shape[2])
        hidden = torch.zeros(lead.shape, dtype=torch.bool)
    else:  # the queries are the last of the valid ones
        valid = valid_keys.reshape(-1, 1, 1, 1)
        lead = _lead(heads, key, valid - heads.shape[2])
        hidden = torch.arange(key.shape[2]) >= valid
    if is_causal or right_window_size >= 0:
        hidden = hidden | (lead > (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        hidden = hidden | (lead < -left_window_size)
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = query.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
        mask = functional.pad(mask, (0, key.shape[2] - mask.shape[-1]), value=-math.inf)
    lowest = torch.finfo(torch.half if output_type == TensorProto.FLOAT16 else torch.float).min
    y, stages = _attend(heads, key, value, hidden, [mask], scale, softcap, lowest=lowest)
    return y if query.ndim == 4 else merge_heads(y), key, value, stages[qk_matmul_output_mode]


def _padded_keys(mask: Tensor, batch: int, length: int) -> Tensor:
    """From ones and zeros, or from each sequence's end and then perhaps its start."""
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) <= 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise NotImplementedError("a mask in this form")
    end, *start = mask.reshape(-1, batch, 1, 1, 1)
    column = torch.arange(length)
    is_padded: Tensor = (column >= end) | (column < (start[0] if start else 0))
    return is_padded


@rule("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *shared_buffer: Tensor | None,
    num_heads: int,
    mask_filter_value: float = _MASK_FILTER,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    if any(part is not None for part in shared_buffer):
        raise NotImplementedError("a cache that is written in place")
    if key is None:
        query, key, value = query.movedim(3, 0).flatten(3)
    elif value is None:
        key, value = key.movedim(3, 0).flatten(3)
    if bias is not None:
        biases = bias.tensor_split([query.shape[2], 2 * query.shape[2]])
        query = query + biases[0]
        if key.ndim == 3:  # else they are a cross-attention's cache, and have their biases
            key, value = key + biases[1], value + biases[2]
    query, key, value = (split_heads(part, num_heads) for part in (query, key, value))
    key, value = _after(past_key, key), _after(past_value, value)
    lead = _lead(query, key, 0 if past_key is None else past_key.shape[2])
    hidden = (lead > 0) & bool(unidirectional and query.shape[2] > 1)
    if mask is not None:
        padded = _padded_keys(mask, len(query), key.shape[2])
        mask = query.new_zeros(padded.shape).masked_fill(padded, mask_filter_value)
    y, _ = _attend(query, key, value, hidden, [mask, score_bias], scale or None)
    return merge_heads(y), key, value


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None = None,
    *,
    qkv_hidden_sizes: Sequence[int] | None = None,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **attributes: Any,
) -> tuple[Tensor | None, ...]:
    if do_rotary or past_present_share_buffer:
        raise NotImplementedError("what the runtime has no kernel for on a CPU")
    query, key, value = projected.split(qkv_hidden_sizes or projected.shape[2] // 3, 2)
    cache = () if past is None else past.unbind()
    y, key, value = multi_head_attention(
        query, key, value, None, mask, score_bias, *cache, **attributes
    )
    return y, torch.stack([key, value]) if key.shape == value.shape else None


@rule("com.microsoft.Attention")
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor | None, ...]:
    return _self_attention(sum_of(x @ weights, bias), mask, past, score_bias, **attributes)


@rule("com.microsoft.QAttention")
def quantised_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor | None, ...]:
    projected = matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(projected, mask, past, **attributes)


def _cache(past: Tensor | None, new: Tensor, starts: Tensor, size: int) -> Tensor:
    """Each sequence's new rows straight after its own past ones, and zeros from there on."""
    rows = []
    for index, start in enumerate(starts.tolist()):
        used = _after(None if past is None else past[None, index, :, :start], new[None, index])
        rows.append(functional.pad(used, (0, 0, 0, size - used.shape[2])))
    return torch.cat(rows)


@rule("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    longest: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 9.999999974752427e-07,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    **cache_form: Any,
) -> tuple[Tensor, ...]:
    is_plain = all(setting in (0, "NONE") for setting in cache_form.values())
    if not is_plain or any(part is not None for part in (key_scale, value_scale, query_lengths)):
        raise NotImplementedError("a quantised or windowed cache, or padded chunks")
    if key is None or value is None:
        every = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = every.split([num_heads, kv_num_heads, kv_num_heads], 1)
    query = split_heads(query, num_heads)
    key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    count, lengths = query.shape[2], last_keys.reshape(-1).long() + 1
    if key.shape[2] != count:
        raise NotImplementedError("keys that another layer has cached")
    is_first_prompt = count == int(longest)
    starts = lengths * 0 if is_first_prompt else lengths - count  # a first prompt may be padded
    if query_norm is not None and key_norm is not None:
        query = rms_norm(query, query_norm, epsilon=qk_norm_epsilon)
        key = rms_norm(key, key_norm, epsilon=qk_norm_epsilon)
    if do_rotary and cos is not None and sin is not None:
        places = starts[:, None] + torch.arange(count)
        if positions is not None:  # of a first prompt's, the op reads only the first
            places = places + positions.flatten()[0] if is_first_prompt else positions
        query, key = (rotate(t, cos[places], sin[places], rotary_interleaved) for t in (query, key))
    size = max(int(longest), 0 if past_key is None else past_key.shape[2])
    key, value = _cache(past_key, key, starts, size), _cache(past_value, value, starts, size)

    lead = _lead(query, key, starts.reshape(-1, 1, 1, 1))
    hidden = (torch.arange(size) >= lengths.reshape(-1, 1, 1, 1)) | ((lead > 0) & bool(causal))
    if local_window_size >= 0:
        hidden = hidden | (lead <= -local_window_size)
    if score_bias is not None:
        score_bias = functional.pad(score_bias, (0, size - score_bias.shape[3]))
    if sinks is None and smooth_softmax == 1:
        sinks = query.new_zeros(1)
    sink = None if sinks is None else sinks[:, None, None]
    lowest = torch.finfo(torch.float).min  # the runtime's scores are float32 in any file
    y, _ = _attend(query, key, value, hidden, [score_bias], scale or None, softcap, sink, lowest)
    return merge_heads(y), key, value
