"""A small decoder that takes masks, packed positions and a cache, with one bug to choose.

Each block has a short causal convolution and attention, as hybrid language models do.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lab.requests.consistency import Flaw

BLOCKS, BUGGY_BLOCK = 3, 1
_WORDS, _WIDTH, _HEAD = 256, 32, 16

Cache = dict[nn.Module, Tensor]  # what each layer has seen so far


@dataclass(frozen=True)
class _Context:
    """Of all tokens so far, the new ones last."""

    positions: Tensor
    is_real: Tensor
    cache: Cache

    def extended(self, layer: nn.Module, x: Tensor) -> Tensor:
        self.cache[layer] = torch.cat([self.cache[layer], x], 1) if layer in self.cache else x
        return self.cache[layer]


class _Convolution(nn.Module):
    def __init__(self, bug: Flaw) -> None:
        super().__init__()
        self.bug, self.weight = bug, nn.Parameter(torch.randn(2, _WIDTH) / 2)

    def forward(self, x: Tensor, context: _Context) -> Tensor:
        seen = context.extended(self, x) * context.is_real[..., None]
        before = F.pad(seen, (0, 0, 1, -1))
        if self.bug != "convolution_crosses_sequences":
            before = before * (context.positions > 0)[..., None]
        return (self.weight[0] * before + self.weight[1] * seen)[:, -x.shape[1] :]


class _Attention(nn.Module):
    def __init__(self, bug: Flaw) -> None:
        super().__init__()
        self.bug = bug
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor, context: _Context) -> Tensor:
        new, total = x.shape[1], context.positions.shape[1]
        positions = context.positions[:, -new:]
        if self.bug == "cache_restarts_positions" and new < total:
            positions = torch.arange(new)[None]
        q, k, v = (2 * self.qkv(x)).unflatten(-1, (3, -1, _HEAD)).unbind(2)
        k, v = context.extended(self, torch.stack([_rotary(k, positions), v], 2)).unbind(2)
        queries, keys = torch.arange(total - new, total)[:, None], torch.arange(total)
        start = keys.where((context.positions == 0) & context.is_real, 0).cummax(1).values
        sees = keys <= queries + (self.bug == "mask_off_by_one")
        if self.bug == "padding_not_masked":
            sees = sees & ((keys >= start[:, -new:, None]) | ~context.is_real[:, None])
        else:
            sees = sees & (keys >= start[:, -new:, None]) & context.is_real[:, None]
        q, k, v = (each.transpose(1, 2) for each in (_rotary(q, positions), k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, (sees | (keys == queries))[:, None])
        result: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return result


def _rotary(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[..., None, None] * torch.pow(100.0, -torch.arange(0, _HEAD, 2) / _HEAD)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class _Norm(nn.Module):
    def __init__(self, bug: Flaw = "none") -> None:
        super().__init__()
        self.axes = (0, 2) if bug == "batch_statistics" else (2,)

    def forward(self, x: Tensor) -> Tensor:
        return x * (x.float().square().mean(self.axes, keepdim=True) + 1e-5).rsqrt().to(x.dtype)


class _Block(nn.Module):
    def __init__(self, bug: Flaw) -> None:
        super().__init__()
        self.conv, self.norm, self.attn = _Convolution(bug), _Norm(bug), _Attention(bug)

    def forward(self, x: Tensor, context: _Context) -> Tensor:
        x = x + self.conv(x, context)
        result: Tensor = x + self.attn(self.norm(x), context)
        return result


class Decoder(nn.Module):
    """Returns its logits and its cache. A position of 0 starts a sequence."""

    def __init__(self, bug: Flaw = "none") -> None:
        super().__init__()
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(0)
            self.embed = nn.Embedding(_WORDS, _WIDTH)
            bugs = (bug if index == BUGGY_BLOCK else "none" for index in range(BLOCKS))
            self.blocks = nn.ModuleList(map(_Block, bugs))
            self.norm, self.head = _Norm(), nn.Linear(_WIDTH, _WORDS)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
    ) -> tuple[Tensor, Cache]:
        cache = dict(cache or {})
        earlier, new = cache.get(self, input_ids[:, :0]), input_ids.shape[1]  # their positions
        if attention_mask is None:
            attention_mask = input_ids.new_ones(len(input_ids), earlier.shape[1] + new)
        is_real = attention_mask.bool()
        if position_ids is None:
            position_ids = is_real.cumsum(1)[:, -new:] - 1
        positions = cache[self] = torch.cat([earlier, position_ids], 1)
        x, context = self.embed(input_ids), _Context(positions, is_real, cache)
        for block in self.blocks:
            x = block(x, context)
        return self.head(self.norm(x)), cache
