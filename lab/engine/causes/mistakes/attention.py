"""Mistakes in attention, whether the reference calls one kernel or writes it out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.calls import Call
from lab.engine.causes.mistakes.site import Site
from lab.engine.causes.mistakes.table import Variant, known_mistake
from lab.engine.tape.tape import Node, Piece

_KERNEL = "_scaled_dot_product_flash_attention_for_cpu"
_SOFTMAXES = ("_softmax", "_safe_softmax")
_BETWEEN = ("mul", "div", "add", "where", "masked_fill", "tanh")  # the scores and their softmax
_HIDDEN = -5e3  # a score below this was masked


@dataclass(frozen=True)
class Change:
    """What is done otherwise. Scores are (..., queries, keys), and heads (batch, heads, ...)."""

    scores: Callable[[Tensor], Tensor] = lambda scores: scores
    visible: Callable[[Tensor], Tensor] = lambda visible: visible
    keys: Callable[[Tensor], Tensor] = lambda heads: heads
    values: Callable[[Tensor], Tensor] = lambda heads: heads
    empty_row: float | None = None  # the weight of each key for a query that sees none


@dataclass(frozen=True)
class _WrittenOut:
    scores: Node  # the matmul of queries and keys
    steps: list[Node]
    softmax: Node
    mix: Node | None  # the matmul with the values


def _written_out(site: Site) -> Iterator[_WrittenOut]:
    def is_step(node: Node) -> bool:
        return node.is_view or node.name in _BETWEEN

    for softmax in site.nodes(*_SOFTMAXES):
        size = math.prod(site.shape(softmax.results[0]))
        made = [n for v in site.ancestors(softmax.reads[0], is_step) if (n := site.producer(v))]
        made = [node for node in made if math.prod(site.shape(node.results[0])) == size]
        if scores := next((n for n in made if n.name in ("bmm", "baddbmm")), None):
            uses = (
                n
                for n in site.nodes("bmm")
                if softmax.results[0] in site.ancestors(n.reads[0], is_step)
            )
            yield _WrittenOut(
                scores, [n for n in made if n is not scores], softmax, next(uses, None)
            )


def scalings(site: Site) -> list[Node]:
    """The nodes that hold attention's scale."""
    steps = [node for each in _written_out(site) for node in each.steps]
    return [*site.nodes(_KERNEL), *(node for node in steps if node.name in ("mul", "div"))]


def _changed(site: Site, change: Change) -> Piece:
    ops: dict[Node, Callable[..., Any]] = {
        n: partial(_kernel, change, n.op) for n in site.nodes(_KERNEL)
    }
    for each in _written_out(site):
        ops |= _written_ops(site, change, each)
    return site.with_ops(ops)


def _has_attention(site: Site) -> bool:
    return bool(site.nodes(_KERNEL)) or any(True for _ in _written_out(site))


def _weights(change: Change, scores: Tensor, visible: Tensor, empty: Tensor | float) -> Tensor:
    visible = change.visible(visible)
    weights = change.scores(scores).masked_fill(~visible, -math.inf).softmax(-1)
    empty = empty if change.empty_row is None else change.empty_row / scores.shape[-1]
    return torch.where(visible.any(-1, keepdim=True), weights, empty)


def _kernel(change: Change, op: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    call = Call(op, args, kwargs)
    query, mask = call["query"], call["attn_mask"]
    key, value = (
        changed(call[name].repeat_interleave(query.shape[1] // call[name].shape[1], 1))
        for name, changed in (("key", change.keys), ("value", change.values))
    )
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"])
    visible = torch.ones_like(scores, dtype=torch.bool)
    visible = visible.tril() if call["is_causal"] else visible
    if mask is not None:
        visible, scores = visible & (mask > _HIDDEN), scores + mask.where(mask > _HIDDEN, 0)
    return _weights(change, scores, visible, 0.0) @ value, scores.logsumexp(-1)


def _written_ops(site: Site, change: Change, each: _WrittenOut) -> dict[Node, Callable[..., Any]]:
    shape, products = site.shape(each.softmax.results[0]), []

    def matmul(node: Node, *args: Tensor, **kwargs: Any) -> Tensor:
        *others, shared = args
        if len(shape) == 4:
            changed = change.keys if node is each.scores else change.values
            shared = changed(shared.unflatten(0, shape[:2])).flatten(0, 1)
        product: Tensor = node.op(*others, shared, **kwargs)
        if node is each.scores:
            products.append(product)
        return product

    def softmax(masked: Tensor, *args: Any) -> Tensor:
        raw, visible = products.pop().reshape(shape), masked > _HIDDEN
        scale = (masked * raw)[visible].sum() / raw[visible].square().sum()
        return _weights(
            change, masked.where(visible, scale * raw), visible, each.softmax.op(masked, *args)
        )

    ops = {node: partial(matmul, node) for node in (each.scores, each.mix) if node}
    return {**ops, each.softmax: softmax}


def _variant(site: Site, text: str = "", **change: Any) -> Iterator[Variant]:
    if _has_attention(site):
        yield Variant(partial(_changed, site, Change(**change)), text)


def _fitted(
    site: Site, text: str, guesses: tuple[float, ...], change: Callable[[float], Change]
) -> Iterator[Variant]:
    if _has_attention(site):
        yield Variant(
            lambda p: _changed(site, change(p)),
            text,
            guesses,
        )


def _ahead(visible: Tensor) -> Tensor:
    """How far each key is ahead of its query. The last query is at the last key."""
    queries, keys = visible.shape[-2:]
    return torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]


def _real_keys(visible: Tensor) -> Tensor:
    """Those that are no padding, since some query sees them."""
    return visible.any(-2, keepdim=True)


def _is_causal(visible: Tensor) -> bool:
    return not bool((visible & (_ahead(visible) > 0)).any())


@known_mistake(
    "attention_scale", "", "Scale the scores as the reference does, usually by 1/sqrt(head size)."
)
def attention_scale(site: Site) -> Iterator[Variant]:
    sizes = [site.shape(node.reads[0])[-1] for node in site.nodes(_KERNEL)]
    sizes += [site.shape(each.scores.reads[-2])[-1] for each in _written_out(site)]
    root = math.sqrt(sizes[0]) if sizes else 1.0
    text = "it scales attention's scores by {} times the reference's scale"
    return _fitted(
        site,
        text,
        (root, 1 / root, 0.5, 2.0),
        lambda factor: Change(scores=partial(torch.mul, factor)),
    )


@known_mistake("soft_cap", "", "Cap attention's scores as the reference does, or not at all.")
def soft_cap(site: Site) -> Iterator[Variant]:
    if caps := [node for each in _written_out(site) for node in each.steps if node.name == "tanh"]:
        uncapped = site.with_ops(dict.fromkeys(caps, torch.clone))
        yield Variant(lambda: uncapped, "it lacks the soft cap on attention's scores")
    else:
        text = "it caps attention's scores softly at {}, which the reference does not"
        yield from _fitted(
            site,
            text,
            (50.0, 30.0, 10.0),
            lambda cap: Change(scores=lambda s: cap * (s / cap).tanh()),
        )


@known_mistake(
    "head_order",
    "its grouped heads share keys and values in the other order",
    "Swap repeat for repeat_interleave, or the reverse, where keys and values are shared out.",
)
def head_order(site: Site) -> Iterator[Variant]:
    def reordered(heads: Tensor) -> Tensor:
        count = heads.shape[1]
        same = [h for h in range(count) if torch.equal(heads[:, h], heads[:, 0])]
        groups = count // len(same)
        if same == list(range(len(same))):
            return heads[:, torch.arange(count) % groups * len(same)]
        return heads[:, torch.arange(count) // len(same)]

    yield from _variant(site, keys=reordered, values=reordered)
    for part in ("keys", "values"):
        text = f"its grouped heads share {part} in the other order"
        yield from _variant(site, text, **{part: reordered})


@known_mistake(
    "causal_mask",
    "only one side's attention is causal",
    "Mask future positions as the reference does.",
)
def causal_mask(site: Site) -> Iterator[Variant]:
    def flipped(visible: Tensor) -> Tensor:
        return (
            _real_keys(visible).expand_as(visible)
            if _is_causal(visible)
            else visible & (_ahead(visible) <= 0)
        )

    return _variant(site, visible=flipped)


@known_mistake(
    "causal_offset", "", "Let each query see the keys up to its own position, and no further."
)
def causal_offset(site: Site) -> Iterator[Variant]:
    text = "its causal mask is off by one: each query "
    yield from _variant(
        site,
        text + "also sees the next position",
        visible=lambda v: v | (_ahead(v) == 1) & _real_keys(v),
    )
    for empty in (None, 1.0, math.nan):
        yield from _variant(
            site,
            text + "does not see itself",
            visible=lambda v: v & (_ahead(v) != 0),
            empty_row=empty,
        )
    text = "its causal mask starts at the first key, though the queries come after cached ones"
    yield from _variant(site, text, visible=lambda v: v.tril())


@known_mistake("sliding_window", "", "Give attention the reference's window, or none.")
def sliding_window(site: Site) -> Iterator[Variant]:
    def windowed(width: float, visible: Tensor) -> Tensor:
        reach = (_ahead(visible) <= 0) | (not _is_causal(visible))
        return _real_keys(visible) & reach & (_ahead(visible).abs() < round(width))

    lengths = [site.shape(node.reads[1])[-2] for node in site.nodes(_KERNEL)]
    lengths += [site.shape(each.softmax.results[0])[-1] for each in _written_out(site)]
    keys = max(lengths, default=0)
    widths = {2**n + d for n in range(keys.bit_length()) for d in (-1, 0, 1)} | {
        *range(min(keys, 33))
    }
    if not site.is_deep and keys > 2:
        guesses = tuple(float(w) for w in sorted(widths) if 1 < w < keys)
        yield from _fitted(
            site,
            "its attention has a sliding window of {} positions",
            guesses,
            lambda width: Change(visible=partial(windowed, width)),
        )
        yield from _variant(
            site, "its attention lacks the sliding window", visible=partial(windowed, keys)
        )


@known_mistake("padding_mask", "it attends to padding", "Mask the padded keys before the softmax.")
def padding_mask(site: Site) -> Iterator[Variant]:
    def unpadded(visible: Tensor) -> Tensor:
        ahead = _ahead(visible)
        in_reach = torch.isin(ahead, ahead.expand_as(visible)[visible]) | (not _is_causal(visible))
        return visible | ~_real_keys(visible) & in_reach

    return _variant(site, visible=unpadded)


@known_mistake(
    "masked_row", "", "Treat such rows as the reference does, or pass mask= if they do not count."
)
def masked_row(site: Site) -> Iterator[Variant]:
    for weight, gives in ((0.0, "zeros"), (1.0, "the mean of all values"), (math.nan, "NaN")):
        yield from _variant(
            site, f"a query whose keys are all masked gets {gives}", empty_row=weight
        )
