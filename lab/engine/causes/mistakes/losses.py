"""A loss that is divided by the wrong count, as under gradient accumulation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lab.engine.causes.mistakes.site import Site
from lab.engine.causes.mistakes.table import Variant, known_mistake
from lab.engine.tape.tape import Node, Piece


@dataclass(frozen=True)
class _Terms:
    """The tokens whose losses one node adds up."""

    node: Node
    gradient: int | None  # the value that gives each token its share
    counted: Tensor  # flat
    batch: tuple[int, ...]  # sizes of the parts that they were joined from, if that shows


def _terms(site: Site) -> list[_Terms]:
    tape, found = site.piece.tape, []
    backward = {node.reads[1]: node for node in site.nodes("nll_loss_backward")}
    for node in (
        n for n in tape.nodes if n.name == "nll_loss_forward" and n.named_arguments["reduction"]
    ):
        targets = Piece.of(tape, {"": node.reads[1]}, {})()[""]
        counted = (targets != node.named_arguments["ignore_index"]).flatten()
        gradient = backward[node.reads[0]].results[0] if node.reads[0] in backward else None
        found.append(_Terms(node, gradient, counted, _parts(site, node.reads[0], len(counted))))
    for node in [] if found else site.nodes("sum", "mean"):
        source = node.reads[0]
        if (
            site.is_data(source)
            and not site.shape(node.results[0])
            and source in site.values
            and not node.is_backward
        ):
            counted = site.values[source].flatten() != 0
            found.append(
                _Terms(
                    node,
                    site.trace.gradients.get(source),
                    counted,
                    _parts(site, source, len(counted)),
                )
            )
    return found


def _parts(site: Site, value: int, rows: int) -> tuple[int, ...]:
    """From the nearest concatenation, or else the batch's first axis, on the way to the loss."""
    tape = site.piece.tape
    while True:
        shape, node = tape.shapes[value], tape.producers.get(value)
        if node and node.name == "cat":
            sizes = [tape.shapes[part].numel() * rows // shape.numel() for part in node.reads]
            return tuple(sizes)
        if len(shape) > 1 and shape[:2].numel() == rows and shape[0] < rows:
            return (shape[1],) * shape[0]
        if not node or not (earlier := [v for v in node.reads if v in tape.activations]):
            return ()
        value = earlier[0]


def _weighted(site: Site, terms: list[_Terms], weights: Tensor) -> Piece:
    def scaled(weight: Tensor, tensor: Tensor) -> Tensor:
        return (tensor.reshape(len(weight), -1) * weight[:, None]).reshape(tensor.shape)

    def reduce(node: Node, weight: Tensor, losses: Tensor, *args: Any, **kwargs: Any) -> Any:
        return node.op(scaled(weight, losses), *args, **kwargs)

    ops: dict[Node, Callable[..., Any]] = {}
    edits: dict[int, Callable[[Tensor], Tensor]] = {}
    for each, weight in zip(terms, weights.split([len(t.counted) for t in terms]), strict=True):
        ops[each.node] = partial(reduce, each.node, weight)
        if each.gradient is not None:
            edits[each.gradient] = partial(scaled, weight)
    return replace(site.piece, ops=ops, edits=edits)


@known_mistake(
    "loss_normalisation",
    "",
    "Sum the losses of all counted tokens, and divide once by their number.",
    backward=True,
)
def loss_normalisation(site: Site) -> Iterator[Variant]:
    if not site.nodes("nll_loss_forward", "nll_loss_backward", "sum", "mean") or not (
        terms := _terms(site)
    ):
        return
    counted = torch.cat([each.counted for each in terms]).double()
    rows, total = len(counted), float(counted.sum())
    splits = {site.losses, tuple(len(each.counted) for each in terms), terms[0].batch}
    for sizes in sorted(sizes for sizes in splits if sum(sizes) == rows and len(sizes) > 1):
        own = torch.cat(
            [part.sum().clamp(min=1).expand(len(part)) for part in counted.split(sizes)]
        )
        for weights, words in (
            (total / own / len(sizes), "the mean of the means"),
            (total / own, "the sum of the means"),
        ):
            text = f"its loss is normalised otherwise: it is {words} of {len(sizes)} parts"
            yield Variant(partial(_weighted, site, terms, weights), text)
    counts = {
        rows: "all positions, ignored ones included",
        1: "1",
        len(terms[0].batch): "the batch's size",
    }
    for count, words in counts.items():
        if count and count != total:
            text = f"its loss is normalised otherwise: by {words}, not by {total:.0f} tokens"
            yield Variant(
                partial(_weighted, site, terms, torch.full_like(counted, total / count)), text
            )
