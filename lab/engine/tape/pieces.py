"""Joining the calls of a layer that a candidate made on pieces of a batch."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import accumulate, islice

import torch
from torch import Tensor

from lab.engine.tape.lineage import Lineage
from lab.engine.tape.taps import Tap


@dataclass(frozen=True)
class Cut:
    """How one tensor was seen to be cut into pieces along an axis, in any order."""

    axis: int
    shapes: tuple[torch.Size, ...]  # of the pieces
    is_stacked: bool  # each piece is one slice, and lacks the axis
    order: tuple[int, ...]  # where each slice of the whole is among those of the pieces

    def fits(self, pieces: Sequence[Tensor]) -> bool:
        """Whether another layer's calls are cut alike. Only the first axis is one in any layer."""
        if len(pieces) != len(self.shapes):
            return False
        end = self.axis + (not self.is_stacked)
        is_cut_alike = all(
            piece.shape[:end] == shape[:end] and (not self.axis or piece.ndim == len(shape))
            for piece, shape in zip(pieces, self.shapes, strict=True)
        )
        return is_cut_alike and len({piece.shape[end:] for piece in pieces}) == 1

    def __call__(self, pieces: Sequence[Tensor]) -> Tensor:
        joined = (torch.stack if self.is_stacked else torch.cat)(list(pieces), self.axis)
        is_in_order = self.order == tuple(range(joined.shape[self.axis]))
        return joined if is_in_order else joined.index_select(self.axis, torch.tensor(self.order))


def cuts_among(
    taps: Sequence[Tap], ends: Collection[Tensor], batches: Collection[int]
) -> list[Cut]:
    """The cuts that show at a tap beside the pieces, or at the model's inputs and outputs."""
    by_count: dict[int, list[list[Tap]]] = {}
    for calls in _calls(taps).values():
        by_count.setdefault(len(calls), []).append(calls)
    single = {calls[0] for calls in by_count.pop(1, [])}
    found = list[Cut]()
    for groups in by_count.values():
        start = taps.index(groups[0][0])
        last = max(groups, key=lambda calls: taps.index(calls[-1]))
        beside = (*taps[max(start - 1, 0) : start], *taps[taps.index(last[-1]) + 1 :][:1])
        wholes = [*ends, *(tap.value for tap in beside if tap in single)]
        anchors = ([tap.value for tap in calls] for calls in (last, groups[0]))
        cuts = (cut for pieces in anchors for w in wholes for cut in _cuts(pieces, w, batches))
        found += islice(cuts, 1)
    return found


def with_calls_joined(taps: list[Tap], batches: Collection[int], cuts: Sequence[Cut]) -> list[Tap]:
    """Also each submodule's calls joined, as micro-batches or cached decoding cut them up.

    Where none of the `cuts` fits, they are joined along the first axis if that gives one of the
    `batches`, else along the tokens.
    """
    calls, joined = _calls([tap for tap in taps if tap.value.is_floating_point()]), []
    for tap in taps:
        parts = calls.get(_layer(tap), [])
        if len(parts) > 1 and tap is parts[0] and (whole := _joined(parts, batches, cuts)):
            joined.append(whole)
        joined.append(tap)
    return joined


def _layer(tap: Tap) -> Hashable:
    """Outside any submodule, a layer is known by its weight."""
    weight = tap.weight() if tap.weight and not tap.frame.layer else None
    return tap.name if weight is None else (id(weight), tap.is_result)


def _calls(taps: Sequence[Tap]) -> dict[Hashable, list[Tap]]:
    calls: dict[Hashable, list[Tap]] = {}
    for tap in (tap for tap in taps if tap.value.ndim):
        calls.setdefault(_layer(tap), []).append(tap)
    return calls


def _joined(parts: list[Tap], batches: Collection[int], cuts: Sequence[Cut]) -> Tap | None:
    values = [part.value for part in parts]
    if not (cut := next((c for c in (*cuts, *_usual(values, batches)) if c.fits(values)), None)):
        return None
    gradients = [part.gradient for part in parts if part.gradient is not None]
    return replace(
        parts[0],
        value=cut(values),
        gradient=cut(gradients) if len(gradients) == len(parts) else None,
        parts=tuple(parts),
        lineage=Lineage.joined([part.lineage for part in parts]),
    )


def _usual(pieces: Sequence[Tensor], batches: Collection[int]) -> Iterator[Cut]:
    """In order, along the batch or else the tokens."""
    shapes = tuple(piece.shape for piece in pieces)
    if len({len(shape) for shape in shapes}) == 1 and (ndim := len(shapes[0])) > 1:
        for axis in (0, ndim - 2) if sum(map(len, pieces)) in batches else (ndim - 2,):
            if len({shape[:axis] for shape in shapes}) == 1:
                yield Cut(axis, shapes, False, tuple(range(sum(s[axis] for s in shapes))))


def _cuts(pieces: Sequence[Tensor], whole: Tensor, batches: Collection[int]) -> Iterator[Cut]:
    """Each slice of the whole is in a piece, and each piece holds one. The rest pads a batch."""
    if whole.is_nested or whole.layout != torch.strided or whole.is_complex() or not whole.numel():
        return
    is_stacked = whole.ndim == pieces[0].ndim + 1
    for axis in range(max(whole.ndim - 1, 1) if whole.ndim else 0):
        rest, end = whole.select(axis, 0).shape, axis + (not is_stacked)
        if any(
            p.ndim + is_stacked != whole.ndim or p.shape[:axis] + p.shape[end:] != rest
            for p in pieces
        ):
            continue
        slices = [[piece] if is_stacked else piece.unbind(axis) for piece in pieces]
        places: dict[bytes, list[int]] = {}
        for place, each in enumerate(each for own in slices for each in own):
            places.setdefault(_digest(each), []).append(place)
        order = []
        for each in whole.detach().unbind(axis):
            if not (free := places.get(_digest(each.to(pieces[0])))):
                break
            order.append(free.pop(0))
        starts = list(accumulate(map(len, slices), initial=0))
        used = {bisect(starts, place) for place in order}
        is_complete = len(order) == starts[-1] or (axis == 0 and len(order) in batches)
        if is_complete and len(order) == whole.shape[axis] and len(used) == len(pieces):
            yield Cut(axis, tuple(piece.shape for piece in pieces), is_stacked, tuple(order))


def _digest(tensor: Tensor) -> bytes:
    return blake2b(tensor.reshape(-1).clone().view(torch.uint8).numpy().data).digest()
