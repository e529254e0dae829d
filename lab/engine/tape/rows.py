"""Computing only some rows of a piece's results, so that a vocabulary's logits are never whole."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lab.engine.tape.tape import Node, Piece


def on_rows(piece: Piece, rows: Mapping[str, slice]) -> Piece | None:
    """A piece that gives just these rows of some results, as matrices. None if it cannot.

    It can where a result is a product with only reshapes and steps on single values after it.
    """
    ops, product_rows = dict(piece.ops), dict[Node, slice]()
    uses = Counter([*piece.results.values(), *(v for node in piece.nodes for v in node.reads)])
    for name, picked in rows.items():
        value = piece.results[name]
        width = piece.tape.shapes[value][-1]
        while True:
            node = None if value in piece.feeds else piece.tape.producers.get(value)
            if node is None or uses[value] > 1:
                return None
            if node.name in ("mm", "addmm") and piece.tape.shapes[value][-1] == width:
                product_rows[node] = picked
                break
            if node.name in ("view", "_unsafe_view"):
                ops[node] = _unchanged
            elif len(node.reads) != 1 or torch.Tag.pointwise not in getattr(node.op, "tags", ()):
                return None
            value = node.reads[0]
    return replace(piece, ops=ops, product_rows=product_rows)


def _unchanged(tensor: Tensor, *_: Any) -> Tensor:
    return tensor
