"""Rotary position embeddings, and the split of a hidden axis into heads."""

import torch
from torch import Tensor

from lab.frontends.onnx.rules.table import rule


def split_heads(x: Tensor, heads: int) -> Tensor:
    """As (batch, head, position, feature), which a tensor of four axes is already."""
    return x if x.ndim == 4 else x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn each head's first features in pairs. The angles are (batch, position, pair)."""
    cos, sin, width = cos[:, None], sin[:, None], 2 * cos.shape[-1]
    turned, kept = x[..., :width], x[..., width:]
    real, imaginary = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pairs = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    return torch.cat([torch.stack(pairs, -1 if interleaved else -2).flatten(-2), kept], -1)


@rule("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = ((t if positions is None else t[positions])[..., :pairs] for t in (cos, sin))
    y = rotate(heads, cos, sin, interleaved)
    return y if x.ndim == 4 else merge_heads(y)


@rule("com.microsoft.RotaryEmbedding")
def runtime_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    if is_packed_batching or scale != 1:
        raise NotImplementedError
    if positions.ndim < 2:  # of the first token
        positions = (positions + torch.arange(x.shape[-2]))[None]
    num_heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return rotary_embedding(x, cos, sin, positions, interleaved, num_heads, rotary_embedding_dim)
