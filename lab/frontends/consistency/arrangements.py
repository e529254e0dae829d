"""The ways in which one sequence can be given to a model, as the calls that each makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap

import torch
from torch import Tensor

EXTRA = 5  # tokens of padding or of another sequence; no block or chunk has an odd size
_MOST_ROWS = 8
_MOST_STEPS = 32
_BATCHED_STEPS = 3
_PACKED_BEFORE = 2, EXTRA - 2  # two sequences, since the first boundary is also a length
_SHORT_CHUNKS = 0, 2, 5, 7  # their edges; a convolution's state is longer than such chunks


@dataclass(frozen=True)
class Call:
    """One call of the model. The sequence under test lies at `tokens` of `row`."""

    ids: Tensor
    tokens: range
    row: int = 0
    foreign: Tensor | None = None  # true at the tokens that must not matter to the sequence
    attention_mask: Tensor | None = None
    position_ids: Tensor | None = None


@dataclass(frozen=True)
class Arrangement:
    """Calls that should give a sequence the numbers that it gets alone."""

    name: str  # completes "the sequence is run ...", as in "padded on the left"
    sequence: Tensor
    calls: tuple[Call, ...]
    is_cached: bool = False

    @property
    def gives_positions(self) -> bool:
        return self.calls[0].position_ids is not None

    @property
    def has_foreign_tokens(self) -> bool:
        return any(call.foreign is not None for call in self.calls)

    @property
    def longest(self) -> int:
        return max(call.ids.shape[1] for call in self.calls)


def alone(sequence: Tensor, *, gives_positions: bool) -> Arrangement:
    """The baseline. Models whose own positions do not start at 0 need the same convention."""
    positions = torch.arange(len(sequence))[None] if gives_positions else None
    call = Call(sequence[None], range(len(sequence)), position_ids=positions)
    return Arrangement("alone", sequence, (call,))


def _decoded(whole: Arrangement) -> Arrangement:
    """A batch as `generate` runs it: a prompt, then single steps."""
    (call,) = whole.calls
    prompt = call.tokens.start + max(2, len(call.tokens) - _BATCHED_STEPS)

    def part(start: int, stop: int) -> Call:
        def cut(tensor: Tensor | None, first: int = start) -> Tensor | None:
            return None if tensor is None else tensor[:, first:stop]

        tokens = range(max(call.tokens.start - start, 0), stop - start)
        given = cut(call.foreign), cut(call.attention_mask, 0), cut(call.position_ids)
        return Call(call.ids[:, start:stop].contiguous(), tokens, call.row, *given)

    calls = tuple(starmap(part, pairwise([0, *range(prompt, call.ids.shape[1] + 1)])))
    return Arrangement(f"{whole.name}, from a cache", whole.sequence, calls, is_cached=True)


class Arranger:
    """Other tokens are drawn from the user's own, since those are sure to be in the vocabulary."""

    def __init__(
        self,
        sequences: Sequence[Tensor],
        seed: int,
        pad: int | None,
        *,
        has_positions: bool,
        has_cache: bool,
    ) -> None:
        self._known = torch.cat(list(sequences)).unique()
        self._rows = min(max(len(sequences), 3), _MOST_ROWS)
        self._generator = torch.Generator().manual_seed(seed)
        self._pad = int(self._known[0]) if pad is None else pad
        self._has_positions, self._has_cache = has_positions, has_cache

    def arrangements(self, way: str, sequence: Tensor) -> list[Arrangement]:
        builders: dict[str, Callable[[Tensor], Iterator[Arrangement]]] = {
            "batch": self._batch,
            "padding": self._padding,
            "packing": self._packing,
            "cache": self._cache,
            "causality": self._causality,
            "repeat": self._repeat,
        }
        return list(builders[way](sequence))

    def altered(self, arrangement: Arrangement) -> Arrangement:
        """The same calls with another token at every place that must not matter."""

        def alter(call: Call) -> Call:
            if call.foreign is None:
                return call
            following = torch.searchsorted(self._known, call.ids, right=True) % len(self._known)
            return replace(call, ids=self._known[following].where(call.foreign, call.ids))

        return replace(arrangement, calls=tuple(map(alter, arrangement.calls)))

    def _drawn(self, *shape: int) -> Tensor:
        places = torch.randint(len(self._known), shape, generator=self._generator)
        return torch.take(self._known, places)

    def _batch(self, sequence: Tensor) -> Iterator[Arrangement]:
        ids, row = self._drawn(self._rows, len(sequence)), self._rows - 1
        ids[row] = sequence
        foreign = (torch.arange(self._rows) != row)[:, None].expand_as(ids)
        call = Call(ids, range(len(sequence)), row, foreign)
        yield (whole := Arrangement("in a batch", sequence, (call,)))
        if self._has_cache:
            yield _decoded(whole)

    def _padding(self, sequence: Tensor) -> Iterator[Arrangement]:
        """Beside a longer sequence. On the left, positions are counted as `generate` does."""
        for side, start in (("left", EXTRA), ("right", 0)):
            ids = self._drawn(2, len(sequence) + EXTRA)
            tokens = range(start, start + len(sequence))
            mask = torch.ones_like(ids)
            ids[1], mask[1] = self._pad, 0
            ids[1, tokens], mask[1, tokens] = sequence, 1
            positions = None
            if side == "left" and self._has_positions:
                positions = (mask.cumsum(1) - 1).clamp(min=0)
            call = Call(ids, tokens, 1, mask == 0, mask, positions)
            yield (whole := Arrangement(f"padded on the {side}", sequence, (call,)))
            if side == "left" and self._has_cache:
                yield _decoded(whole)

    def _packing(self, sequence: Tensor) -> Iterator[Arrangement]:
        ids = torch.cat([self._drawn(EXTRA), sequence])[None]
        positions = torch.cat([torch.arange(n) for n in (*_PACKED_BEFORE, len(sequence))])[None]
        foreign = torch.arange(ids.shape[1])[None] < EXTRA
        call = Call(ids, range(EXTRA, ids.shape[1]), 0, foreign, position_ids=positions)
        yield Arrangement("packed after others", sequence, (call,))

    def _cache(self, sequence: Tensor) -> Iterator[Arrangement]:
        length = len(sequence)
        prompt = max(2, length // 4, length - _MOST_STEPS)
        first = max(2, length // 3)
        edges = {
            "steps": [0, *range(prompt, length + 1)],
            "chunks": sorted({0, first, min(2 * first + 1, length), length}),
            "short chunks": [*(edge for edge in _SHORT_CHUNKS if edge < length), length],
        }
        for name, places in edges.items():
            parts = (sequence[None, start:stop] for start, stop in pairwise(places))
            calls = tuple(Call(part, range(part.shape[1])) for part in parts)
            yield Arrangement(f"from a cache in {name}", sequence, calls, is_cached=True)

    def _causality(self, sequence: Tensor) -> Iterator[Arrangement]:
        """A start of the sequence is under test, and what follows must not matter to it."""
        length = len(sequence)
        for cut in sorted({1, length // 2 | 1, length - 1}):
            call = Call(sequence[None], range(cut), 0, torch.arange(length)[None] >= cut)
            yield Arrangement(f"with the text after token {cut - 1}", sequence[:cut], (call,))

    def _repeat(self, sequence: Tensor) -> Iterator[Arrangement]:
        other = self._drawn(1, len(sequence))
        calls = (
            Call(sequence[None], range(0)),
            Call(other, range(0), foreign=torch.ones_like(other, dtype=torch.bool)),
            Call(sequence[None], range(len(sequence))),
        )
        yield Arrangement("a second time", sequence, calls)
