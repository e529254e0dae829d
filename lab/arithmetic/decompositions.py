"""Whole kernels, written out as the steps that they stand for."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.calls import Call
from lab.arithmetic.internals import OpOverload, decomposition_table

aten = torch.ops.aten
_SCORES_AT_ONCE = 2**21


@cache
def steps_of(op: OpOverload) -> Callable[..., Any] | None:
    """A function that computes the op from simpler ones, if one is known."""
    return _MOMENTS.get(op) or decomposition_table.get(op)


def _var_mean(
    x: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    # torch's own decomposition ends in another whole kernel.
    axes = list(dim or range(x.ndim))
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    variance = (centred * centred).mean(axes, keepdim=keepdim)
    count = x.numel() // max(mean.numel(), 1)
    freedom = count - (1 if correction is None else correction)
    if freedom != count:
        variance = variance * (count / freedom if freedom > 0 else math.inf)
    return variance, mean.reshape(variance.shape)


def _std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _var_mean(*args, **kwargs)
    return variance.sqrt(), mean


_MOMENTS: dict[OpOverload, Callable[..., Any]] = {
    aten.var_mean.correction: _var_mean,
    aten.std_mean.correction: _std_mean,
    aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    aten.std.correction: lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
}


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """One matmul for each expert. `offs` ends each group along the axis of a matrix operand."""
    if offs is None:
        return a @ b
    groups = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if a.ndim == b.ndim:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    rest = slice(groups[-1].stop, None)  # of no expert
    if a.ndim == 2:
        parts = [a[group] @ each for group, each in zip(groups, b, strict=True)]
        return torch.cat([*parts, a.new_zeros(len(a[rest]), b.shape[-1])])
    parts = [each @ b[:, group] for group, each in zip(groups, a, strict=True)]
    return torch.cat([*parts, a.new_zeros(a.shape[1], b[:, rest].shape[1])], 1)


def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """`nn.Bilinear` and its gradients. `axes` lists those that each lacks, then those summed."""
    every = range(a.ndim + len(axes[0]))
    kept = [[i for i in every if i not in {j % len(every) for j in gone}] for gone in axes[:4]]
    return torch.einsum(a, kept[0], b, kept[1], c, kept[2], kept[3])


WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "_efficientzerotensor": torch.zeros,  # which has no memory
    "_grouped_mm": grouped_mm,
    "_trilinear": trilinear,
}
"""Kernels that have no float64 form, or none that a mode can follow."""


def attention_scale(call: Call) -> float:
    """The factor on the scores in a call of the fused kernel."""
    return float(call["query"].shape[-1] ** -0.5 if call["scale"] is None else call["scale"])


def _per_head(call: Call, name: str) -> Tensor:
    """Keys or values, repeated where several query heads share them."""
    shared: Tensor = call[name]
    return shared.repeat_interleave(call["query"].shape[1] // shared.shape[1], dim=1)


def _scores(call: Call, rows: slice = slice(0, None)) -> Tensor:
    scores: Tensor = call["query"][..., rows, :] @ _per_head(call, "key").mT * attention_scale(call)
    if call["is_causal"]:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + rows.start)
        scores = scores.masked_fill(future, -math.inf)
    if (mask := call["attn_mask"]) is None:
        return scores
    added: Tensor = mask if mask.shape[-2] == 1 else mask[..., rows, :]
    return scores + added


def _weights(scores: Tensor) -> Tensor:
    weights: Tensor = aten._safe_softmax(scores, -1)  # zeros for a row that is wholly masked
    return weights


def _attention(call: Call) -> tuple[Tensor, ...]:
    """A block of queries at a time, so that memory grows only with the length."""
    query, outputs, logsumexps = call["query"], [], []
    step = max(_SCORES_AT_ONCE // max(query.shape[:-2].numel() * call["key"].shape[-2], 1), 1)
    for start in range(0, query.shape[-2], step):
        scores = _scores(call, slice(start, start + step))
        outputs.append(_weights(scores) @ _per_head(call, "value"))
        logsumexps.append(scores.logsumexp(-1))
    # Callers may rely on the kernel's layout, which is the query's.
    return torch.empty_like(query).copy_(torch.cat(outputs, -2)), torch.cat(logsumexps, -1)


def _attention_backward(call: Call) -> tuple[Tensor, ...]:
    gradient, heads = call["grad_out"], call["key"].shape[1]
    weights = _weights(_scores(call))
    to_weights = gradient @ _per_head(call, "value").mT
    to_scores = weights * (to_weights - (gradient * call["out"]).sum(-1, keepdim=True))

    def shared(per_head: Tensor) -> Tensor:
        return per_head if per_head.shape[1] == heads else per_head.unflatten(1, (heads, -1)).sum(2)

    return (
        to_scores @ _per_head(call, "key") * attention_scale(call),
        shared(to_scores.mT @ call["query"] * attention_scale(call)),
        shared(weights.mT @ gradient),
    )


ATTENTION: dict[str, Callable[[Call], tuple[Tensor, ...]]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}
