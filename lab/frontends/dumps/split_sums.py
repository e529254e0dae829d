"""Products that an engine added up from 16-bit parts, as under tensor parallelism or split-K.

Dumps do not show the parts. But rounding each part leaves an error that can be computed for any
number of them, whatever the order of their sum, and a fault does not follow that error.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lab.engine.judge.confirmation import regression
from lab.engine.layers.alignment import PASSING, TapeRegion
from lab.engine.tape.tape import Node, Piece
from lab.engine.thresholds import THRESHOLDS as T
from lab.formats import round_to

_COUNTS = range(4, 129)  # fewer parts are within any product's budget


class SplitSum(NamedTuple):
    value: int  # of the product, on the tape
    parts: int
    size: Tensor  # a number that rounds as all the parts and their running sums do together


def split_sums(region: TapeRegion) -> Iterator[SplitSum]:
    """Those of a region's last products whose parts' rounding is found in its error."""
    storage, products = region.arithmetic.storage_format, list(_last_products(region))
    if storage.bits != 16 or not products or not (values := region.values()):
        return
    for node in products:
        operands = Piece.of(
            region.piece.tape, {"x": node.reads[-2], "w": node.reads[-1]}, region.pins
        )
        x, weight = (round_to(t, storage.name) for t in operands(torch.float32).values())
        actual, expected = (side.reshape(len(x), -1) for side in values)
        rows = expected.any(1).nonzero()[:, 0]  # a masked row is all zeros
        rows = rows[:: max(len(rows) * weight.shape[1] // T.sample, 1)]
        for count in (count for count in _COUNTS if len(weight) % count == 0):
            errors = _errors(_parts(x[rows], weight, count), storage.name)
            if any(_shows(error, actual[rows], expected[rows]) for error in errors):
                yield SplitSum(node.results[0], count, _size(x, weight, count))
                break


def _errors(parts: Iterator[Tensor], storage: str) -> tuple[Tensor, Tensor]:
    """That of rounding the parts, and that of also adding them in turn, which few results show."""
    exact = rounded = running = torch.zeros((), dtype=torch.float64)
    for part in parts:
        stored = round_to(part, storage)
        exact, rounded = exact + part.double(), rounded + stored.double()
        running = round_to(running + stored, storage)
    return rounded - exact, running - exact


def _shows(error: Tensor, actual: Tensor, expected: Tensor) -> bool:
    slope, uncertainty = regression(actual, expected + error, expected, 0)
    return abs(slope - 1) <= T.significant * uncertainty < slope


def _last_products(region: TapeRegion) -> Iterator[Node]:
    """Those that only sums and reshapes part from the dump, so that their errors are in its own."""
    tape, pending = region.piece.tape, [region.site.value]
    size, seen = tape.shapes[region.site.value].numel(), set[int]()
    while pending:
        node = tape.producers.get(value := pending.pop())
        if node is None or value in seen or value in region.pins:
            continue
        seen.add(value)
        if node.name in ("mm", "addmm") and tape.shapes[value].numel() == size:
            yield node
        elif node.name in PASSING:
            pending += node.reads


def _parts(x: Tensor, weight: Tensor, count: int) -> Iterator[Tensor]:
    return map(torch.mm, x.chunk(count, 1), weight.chunk(count))


def _size(x: Tensor, weight: Tensor, count: int) -> Tensor:
    """In any order, a running sum has about 1/3 of the total's energy and 1/6 of the parts'."""
    energy = sum(part.square() for part in _parts(x, weight, count))
    return (count * ((x @ weight).square() / 3 + energy / 6) + energy).nan_to_num(0, 0, 0).sqrt()
