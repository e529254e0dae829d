"""Mistakes in norms and variances, whether the reference calls one kernel or writes it out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lab.arithmetic.calls import Call
from lab.engine.causes.mistakes.site import Site
from lab.engine.causes.mistakes.table import Variant, known_mistake
from lab.engine.tape.tape import Node, Piece


@dataclass(frozen=True)
class _WrittenNorm:
    """A norm over the last axis, from the value `x` to the value `y`."""

    x: int
    y: int
    epsilon: float
    centres: bool


@known_mistake(
    "variance_correction",
    "one side takes the biased variance, and the other the unbiased",
    "Divide by n or by n - 1, as the reference does.",
)
def variance_correction(site: Site) -> Iterator[Piece]:
    yield from site.calling(_other_correction, "var", "std", "var_mean", "std_mean")
    yield from site.calling(
        _unbiased_norm, "native_layer_norm", "native_group_norm", "native_batch_norm"
    )
    sizes = site.piece.tape.shapes
    counts = {
        node.results[0]: sizes[node.reads[0]].numel() / sizes[node.results[0]].numel()
        for node in site.nodes("mean", "sum")
        if _is_square(site.producer(node.reads[0]))
    }
    for power in (1, -1) if counts else ():
        factors = {value: (n / max(n - 1, 1)) ** power for value, n in counts.items()}
        yield site.with_edits({v: partial(torch.mul, other=f) for v, f in factors.items()})
    if norms := list(_written_norms(site)):
        yield site.with_formulas(
            (n.x, n.y, partial(_normalised, n.epsilon, n.centres, correction=1)) for n in norms
        )


def _other_correction(op: Any, *args: Any, **kwargs: Any) -> Any:
    call = Call(op, args, kwargs)
    return call.with_argument("correction", int(call["correction"] == 0)).run()


def _unbiased_norm(op: Any, *args: Any) -> Any:
    """Dividing the variance by r equals multiplying epsilon by r, and the weight by its root."""
    call = Call(op, args, {})
    x, shape = call["input"], call["normalized_shape"]
    if shape:
        count = math.prod(shape)
    else:
        shape, groups = x.shape[1:2], call["group"]
        count = x.numel() // (len(x) * groups if groups else x.shape[1])
    ratio = (count - 1) / count
    weight = x.new_ones(shape) if call["weight"] is None else call["weight"]
    call = call.with_argument("weight", weight * math.sqrt(ratio))
    return call.with_argument("eps", call["eps"] * ratio).on_copies().run()


def _is_square(node: Node | None) -> bool:
    if node is None:
        return False
    return node.args[1] == 2 if node.name == "pow" else node.name == "mul"


@known_mistake("norm_kind", "it has another kind of norm", "Use the reference's kind of norm.")
def norm_kind(site: Site) -> Iterator[Variant]:
    as_rms = "it computes RMSNorm, which does not centre, where the reference has LayerNorm"
    as_layer_norm = "it computes LayerNorm, which centres, where the reference has RMSNorm"
    for piece in site.calling(_uncentred_layer_norm, "native_layer_norm"):
        yield Variant(partial(site.with_ops, piece.ops), as_rms)
    norms = list(_written_norms(site))
    for centres, text in ((True, as_layer_norm), (False, as_rms)):
        others = [norm for norm in norms if norm.centres != centres]
        if formulas := [(n.x, n.y, partial(_normalised, n.epsilon, centres)) for n in others]:
            yield Variant(partial(site.with_formulas, formulas), text)
    normalised = {norm.y for norm in norms}
    gains = {node.reads[1] for node in site.nodes("native_layer_norm") if len(node.reads) > 1}
    for node in site.nodes("mul"):
        if not normalised.isdisjoint(node.reads):
            gains |= set(node.reads) - normalised
    shifts = {1: "1 + weight", -1: "a weight that lacks the reference's 1 +"}
    for shift, words in shifts.items() if gains else ():
        edits = dict.fromkeys(gains, partial(torch.add, other=shift))
        yield Variant(partial(site.with_edits, edits), f"its norm scales by {words}")


def _normalised(epsilon: float, centres: bool, x: Tensor, correction: int = 0) -> Tensor:
    x = x - x.mean(-1, keepdim=True) if centres else x
    return x * (x.square().sum(-1, keepdim=True) / (x.shape[-1] - correction) + epsilon).rsqrt()


def _uncentred_layer_norm(
    op: Any, x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float
) -> Any:
    y = functional.rms_norm(x, shape, weight, eps)
    return (y if bias is None else y + bias), *op(x, shape, weight, bias, eps)[1:]


def _written_norms(site: Site) -> Iterator[_WrittenNorm]:
    """They are known by their values, however they are spelt."""
    for node in site.nodes("mul", "div"):
        y = node.results[0]
        earliest = site.ancestors(y, lambda n: n.name in ("mul", "div", "sub"))[:0:-1][:4]
        norms = (_as_norm(site, x, y, centres) for x in earliest for centres in (False, True))
        if norm := next(filter(None, norms), None):
            yield norm


def _as_norm(site: Site, x: int, y: int, centres: bool) -> _WrittenNorm | None:
    if not (x in site.values and y in site.values and site.shape(x) == site.shape(y) != ()):
        return None
    row, result = (site.values[v].reshape(-1, site.shape(y)[-1])[-1] for v in (x, y))
    given = row - row.mean() if centres else row
    epsilon = float(given.square().mean() * (1 / result.square().mean() - 1))
    is_small = -1e-9 < epsilon < 1e-2
    if is_small and len(row) > 2 and torch.allclose(_normalised(epsilon, centres, row), result):
        return _WrittenNorm(x, y, epsilon, centres)
    return None
