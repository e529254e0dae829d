"""The ways in which one sequence can be given to a model, as the calls that each makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

EXTRA = 5  # tokens of padding or of another sequence; no block or chunk has an odd size
_MOST_ROWS = 8
_MOST_STEPS = 32
_PADDED_STEPS = 3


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


def _decoded(padded: Call, prompt: int) -> Iterator[Call]:
    """A batch that is padded on the left, as `generate` runs it: a prompt, then single steps."""
    ids, mask, positions = padded.ids, padded.attention_mask, padded.position_ids
    assert mask is not None
    for start, stop in pairwise([0, *range(prompt, ids.shape[1] + 1)]):
        tokens = range(max(padded.tokens.start - start, 0), stop - start)
        new, foreign = ids[:, start:stop].contiguous(), mask[:, start:stop] == 0
        places = None if positions is None else positions[:, start:stop]
        yield Call(new, tokens, padded.row, foreign, mask[:, :stop], places)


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
        yield Arrangement("in a batch", sequence, (call,))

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
            yield Arrangement(f"padded on the {side}", sequence, (call,))
            if side == "left" and self._has_cache:
                steps = _decoded(call, EXTRA + max(2, len(sequence) - _PADDED_STEPS))
                name = "padded on the left, from a cache"
                yield Arrangement(name, sequence, tuple(steps), is_cached=True)

    def _packing(self, sequence: Tensor) -> Iterator[Arrangement]:
        ids = torch.cat([self._drawn(EXTRA), sequence])[None]
        positions = torch.cat([torch.arange(EXTRA), torch.arange(len(sequence))])[None]
        foreign = torch.arange(ids.shape[1])[None] < EXTRA
        call = Call(ids, range(EXTRA, ids.shape[1]), 0, foreign, position_ids=positions)
        yield Arrangement("packed after another", sequence, (call,))

    def _cache(self, sequence: Tensor) -> Iterator[Arrangement]:
        length = len(sequence)
        prompt = max(2, length // 4, length - _MOST_STEPS)
        first = max(2, length // 3)
        edges = {
            "steps": [0, *range(prompt, length + 1)],
            "chunks": sorted({0, first, min(2 * first + 1, length), length}),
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
