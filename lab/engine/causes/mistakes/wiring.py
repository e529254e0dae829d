"""The right steps on the wrong tensors."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from lab.engine.causes.mistakes.site import Site
from lab.engine.causes.mistakes.table import Variant, known_mistake
from lab.engine.tape.tape import PRODUCTS, Node, Piece

_MOST_SUMS, _MOST_SOURCES = 4, 8


def _known(site: Site, before: int, size: int) -> dict[int, Tensor]:
    """The latest activations of some size that the candidate had by then."""
    held = {**site.values, **{v: t.double() for v, t in site.nearby.items()}}
    held = {v: t for v, t in held.items() if v < before and t.numel() == size and site.is_data(v)}
    is_named = {*site.trace.layers.values(), *site.piece.tape.leaves, *site.nearby}.__contains__
    return {v: held[v] for v in sorted(held, key=lambda v: (is_named(v), v))[-_MOST_SOURCES:]}


@known_mistake(
    "residual_source", "", "Add the same tensor as the reference does: usually the block's input."
)
def residual_source(site: Site) -> Iterator[Variant]:
    def add(node: Node, slot: int, other: Tensor, *operands: Any, **options: Any) -> Tensor:
        given = list(operands)
        given[slot] = other.reshape(given[slot].shape)
        result: Tensor = node.op(*given, **options)
        return result

    names = {value: name for name, value in reversed(site.trace.layers.items())}
    sums = [n for n in site.nodes("add") if len(n.reads) == 2 and all(map(site.is_data, n.reads))]
    sums = [node for node in sums if site.shape(node.reads[0]) == site.shape(node.reads[1])]
    for node in [] if site.is_deep else sums[-_MOST_SUMS:]:
        slot = node.reads.index(min(node.reads))
        if node.reads[slot] not in site.ancestors(max(node.reads), bool) and not site.nearby:
            continue
        own = site.values.get(node.reads[slot], torch.zeros(()))
        for value, other in _known(site, max(node.reads), own.numel()).items():
            if value != node.reads[slot]:
                text = f"its residual comes from {names.get(value, 'another tensor')}"
                yield Variant(partial(site.with_ops, {node: partial(add, node, slot, other)}), text)
        lacking = {node: partial(add, node, slot, torch.zeros_like(own))}
        yield Variant(partial(site.with_ops, lacking), "it lacks the residual")


@known_mistake(
    "swapped_halves",
    "it has the two halves of a fused projection swapped, such as gate and up",
    "Swap the halves, in the weight or where its output is split.",
)
def swapped_halves(site: Site) -> Iterator[Piece | Variant]:
    splits = [n for n in site.nodes("split", "split_with_sizes", "unbind") if len(n.results) == 2]
    if splits := [n for n in splits if site.shape(n.results[0]) == site.shape(n.results[1])]:
        yield site.with_ops({n: partial(lambda op, *args: op(*args)[::-1], n.op) for n in splits})
    if site.are_exchanged:
        yield site.with_edits(site.held_edits)
    if site.is_deep:
        return
    held = {**site.values, **{value: tensor.double() for value, tensor in site.nearby.items()}}
    siblings: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for value in sorted(held.keys() & set(site.trace.layers.values())):
        if (source := _projected(site, value)) is not None:
            siblings.setdefault((source, site.shape(value)), []).append(value)
    for pair in (pair for each in siblings.values() for pair in combinations(each, 2)):
        first, second = sorted(pair, key=lambda value: value not in site.used)
        if second in site.used:
            text = (
                f"it has the projections {site.called(first)} and {site.called(second)} exchanged"
            )
        elif first in site.piece.feeds:
            text = f"it uses the projection {site.called(second)} for {site.called(first)}"
        else:
            continue
        edits = {a: partial(lambda t, _: t, held[b]) for a, b in (pair, pair[::-1])}
        fix = "Exchange their weights, or the halves of the weight that fuses them."
        yield Variant(partial(site.with_edits, edits), text, fix=fix)


def _projected(site: Site, value: int) -> int | None:
    """What a value is a linear layer's result of."""
    producers = site.piece.tape.producers

    def behind_views(value: int) -> int:
        while (node := producers.get(value)) and node.is_view:
            value = node.reads[0]
        return value

    node = producers.get(behind_views(value))
    return behind_views(node.reads[-2]) if node and node.name in PRODUCTS else None


@known_mistake(
    "upstream_gradient_ignored",
    "its backward pass ignores the upstream gradient",
    "Multiply by the gradient that backward is given.",
    backward=True,
)
def upstream_gradient_ignored(site: Site) -> Iterator[Piece]:
    tape = site.piece.tape
    given = [v for v in site.trace.gradients.values() if v in site.piece.feeds or v in tape.leaves]
    if upstream := [value for value in given if value in site.used]:
        yield site.with_edits(dict.fromkeys(upstream, torch.ones_like))
