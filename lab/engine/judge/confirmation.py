"""Confirming an alarm: whether the candidate really went on from a tap as the reference would.

A tap is paired with a tensor of the reference by value, which is a guess. Let d be what pinning it
changes in a later tap, and e how far the candidate's later tap is from the reference without that
pin. If the tap is a faulty copy of the reference's tensor, e follows d with a slope of 1. If it is
something else, such as other rows or a layer whose scale has moved to another, the slope is 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from lab.engine.judge.measures import relative_error, row_weights
from lab.engine.judge.regions import Alignment
from lab.engine.thresholds import THRESHOLDS as T

# Later taps to ask: the next few, and then some that fail too. Each costs two runs up to it.
_NEAREST, _FAILING = 4, 3


def misplaced_pins(
    alignment: Alignment,
    keys: Sequence[Any],
    unpinned: frozenset[Any],
    is_fault: Callable[[Any], bool],
) -> set[Any]:
    """The pins to drop if the first of `keys` is a false alarm. It is empty if the fault stands."""
    suspect = alignment.region(keys[0], unpinned)
    if suspect.is_port:
        return set()
    sources = {keys[0]: set[Any]()}  # of the suspect, and of each tap that is computed from it
    passed = set[Any]()  # every pin since the suspect, any of which may be misplaced too

    def descendants() -> Iterator[Any]:
        for key in keys[1:]:
            region = alignment.region(key, unpinned)
            if key in unpinned or region.role != suspect.role or region.is_choice:
                continue
            if read := sources.keys() & set(region.sources):
                sources[key] = read
                yield key
            if not region.is_port:
                passed.add(key)

    later = descendants()
    for witness in chain(islice(later, _NEAREST), islice(filter(is_fault, later), _FAILING)):
        if _ignores(alignment, witness, unpinned | passed, {keys[0]}):
            is_contradicted = any(map(is_fault, list(sources)[1:]))
            if is_contradicted or _cancels(alignment, witness, unpinned | passed, keys[0]):
                return _ancestors(witness, sources) & {keys[0], *passed}
    return set()


def rounded_copies(alignment: Alignment, key: Any, unpinned: frozenset[Any]) -> set[Any]:
    """The narrower pins before a region, if the candidate went on from their unrounded values.

    An engine may round only the copy that it dumps.
    """
    bits = alignment.region(key, unpinned).arithmetic.storage_format.bits
    narrower, pending = set[Any](), [key]
    while pending:
        for source in set(alignment.region(pending.pop(), unpinned).sources) - narrower:
            if alignment.region(source, unpinned).arithmetic.storage_format.bits < bits:
                narrower.add(source)
                pending.append(source)
    return narrower if narrower and _ignores(alignment, key, unpinned, narrower) else set()


def _ancestors(key: Any, sources: dict[Any, set[Any]]) -> set[Any]:
    found, pending = set[Any](), [key]
    while pending:
        new = sources[pending.pop()] - found
        found |= new
        pending += new
    return found


def _ignores(alignment: Alignment, witness: Any, unpinned: frozenset[Any], pins: set[Any]) -> bool:
    """Whether a tap clearly does not follow some pins. One that is too weak to tell does."""
    region = alignment.region(witness, unpinned)
    pinned, free = region.values(), alignment.region(witness, unpinned | pins).values()
    if pinned is None or free is None or not free[0].shape == free[1].shape == pinned[1].shape:
        return False
    slope, uncertainty = regression(free[0], pinned[1], free[1], region.roundoff)
    return abs(slope) + T.significant * uncertainty < 0.5


def _cancels(alignment: Alignment, witness: Any, unpinned: frozenset[Any], pin: Any) -> bool:
    """Whether next to nothing of a pin's effect is left in a later tap.

    A scale that has moved from the keys to the queries cancels so. A wrong rotation of both does
    only in part, which also brings the slope down.
    """
    region = alignment.region(witness, unpinned)
    pinned, free = region.values(), alignment.region(witness, unpinned | {pin}).values()
    if pinned is None or free is None:
        return False
    effect = relative_error(pinned[1], free[1])
    return relative_error(*free) <= max(T.cancelled * effect, T.tight * region.roundoff)


def regression(
    actual: Tensor, pinned: Tensor, free: Tensor, roundoff: float
) -> tuple[float, float]:
    """The slope of `actual - free` on `pinned - free`, and its standard error."""
    free = free.double()
    weights = row_weights(free)
    error, change, signal = (
        torch.atleast_1d(values.nan_to_num(0, 0, 0) * weights)
        for values in (actual.double() - free, pinned.double() - free, free)
    )
    energy = float(change.square().sum())
    if not energy > roundoff**2 * float(signal.square().sum()):  # storing may have erased it
        return 1.0, math.inf
    slope = float((error * change).sum()) / energy
    # White's estimate, by element and by row, since the errors of one token move together.
    scores = (error - slope * change) * change
    return slope, max(float(scores.norm()), float(scores.sum(-1).norm())) / energy
