"""The candidate's taps that are still to be matched, and the nearest of them to any value."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import torch
from torch import Tensor

from lab.engine.tape.layouts import Layout, Sketch, Sketches, distance, layouts, sketch
from lab.engine.tape.masks import Mask
from lab.engine.tape.tape import PRODUCTS
from lab.engine.tape.taps import Tap, numbered
from lab.engine.tape.trace import Trace
from lab.engine.thresholds import THRESHOLDS as T

_SAME = 4e-3  # about one rounding in 16 bits, below which no place is much better
_SEARCHES = 4  # for permuted columns that come to nothing, before a kind of value is given up
_NEARBY = 4  # taps in which to look for another layout


@dataclass(frozen=True)
class Match:
    """A value of the reference, and where the candidate holds it."""

    value: int
    tap: Tap
    layout: Layout
    distance: float
    is_named: bool = False
    first: Match | None = None  # of the same tap, if the candidate skips the steps since


class TapIndex:
    def __init__(
        self, trace: Trace, taps: Sequence[Tap], named: Mapping[int, Tap], mask: Mask
    ) -> None:
        self.trace, self.shapes, self.mask = trace, trace.tape.shapes, mask
        self.order = {tap: i for i, tap in enumerate(taps) if tap.value.is_floating_point()}
        # Of a fused tensor that is partly matched, the columns that are left.
        self.spare: dict[Tap, Tensor | None] = dict.fromkeys(self.order)
        self.claimed: list[Match] = []
        self.boundaries = sorted(trace.sketches.keys() & {*trace.layers.values(), *named})
        self.is_dense = len(self.order) >= sum(n.name in PRODUCTS for n in trace.tape.nodes) / 3
        self._is_boundary = set(self.boundaries).__contains__
        self._sketches = {tap: sketch(mask(tap.value)) for tap in self.order}
        self._by_size: dict[int, list[Tap]] = {}
        self._by_sketch: dict[bytes, list[Tap]] = {}
        for tap in self.order:
            self._by_size.setdefault(tap.value.numel(), []).append(tap)
            self._by_sketch.setdefault(self._sketches[tap].tobytes(), []).append(tap)
        self._sized = {
            size: Sketches([self._sketches[tap] for tap in taps])
            for size, taps in self._by_size.items()
        }
        self._first_plain: dict[Tap, Match] = {}
        self._nearest_free: dict[Tap, tuple[float, int]] = {}
        self._usual: dict[tuple[Hashable, torch.Size], Layout] = {}
        self._searches = Counter[Hashable]()
        self.named = dict(self._trusted(named))
        self._due = {tap: value for value, tap in sorted(self.named.items(), reverse=True)}
        self._earliest = dict(self._later_calls()) | self._due

    def could_hold(self, value: int) -> bool:
        is_sized = self.shapes[value].numel() in self._by_size
        return value in self.trace.sketches and (is_sized or self._is_boundary(value))

    def nearest(self, value: int, tensor: Tensor, tight: float) -> Match | None:
        """The tap that is likest a value: within `tight` if any is, else its namesake."""
        own, plain = sketch(self.mask(tensor)), Layout(self.shapes[value])
        named, tap = None, self.named.get(value)
        first = self._first_plain.get(tap) if tap else None
        if tap and (first or self._is_whole(tap)):
            named = Match(value, tap, plain, float(distance(self._sketches[tap], own)), True, first)
        laid_out = self._laid_out(value, tensor, own) if self._is_boundary(value) else ()
        found = []
        for each in chain(
            [named] if named else [], islice(self._alike(value, own, plain), 1), laid_out
        ):
            if each.distance <= tight:
                return each
            found.append(each)
        near = [
            each for each in found if each.distance <= T.loose and (not named or each.tap is tap)
        ]
        return min(near, key=lambda match: match.distance, default=named)

    def claim(self, found: Match) -> None:
        tap, columns = found.tap, found.layout.columns
        self.claimed.append(found)
        if found.layout.is_plain:
            self._first_plain.setdefault(tap, found)
        spare = self.spare.pop(tap, None)
        if columns is not None:
            self._usual[self._kind(found.value), tap.value.shape] = found.layout
            self._searches[self._kind(found.value)] = 0
        if columns is not None and found.first is None:
            spare = torch.arange(tap.value.shape[-1]) if spare is None else spare
            if len(left := spare[~torch.isin(spare, columns)]):
                self.spare[tap] = left
        for copy in self._by_sketch[self._sketches[tap].tobytes()]:
            if copy is not tap and copy not in self._due and copy.fingerprint == tap.fingerprint:
                self.spare.pop(copy, None)
        for part in tap.parts:
            self.spare.pop(part, None)

    def lost(self, waiting: Sequence[Tap], ahead: int) -> list[Tap]:
        """Those that wait, layers' results that were passed over, and some of the next."""
        cursor = self._cursor
        passed = [t for t in self.spare if self.order[t] < cursor and t.is_layer]
        passed = [tap for tap in passed if self._could_match(tap)]
        following = sorted(
            (t for t in self.spare if self.order[t] >= cursor), key=self.order.__getitem__
        )
        following = list(islice(filter(self._could_match, following), ahead))
        return sorted({*waiting, *passed[-_NEARBY:], *following}, key=self.order.__getitem__)

    def matched_before(self, tap: Tap) -> list[Match]:
        earlier = [match for match in self.claimed if self.order[match.tap] <= self.order[tap]]
        return sorted(earlier, key=lambda match: self.order[match.tap])

    def precedes(self, first: Tap, second: Tap) -> bool:
        return self.order[first] < self.order[second]

    def plain_layout(self, tap: Tap, value: int) -> Layout | None:
        """All that is left of a tap as the value, if it is of that size."""
        shape, spare = self.shapes[value], self.spare.get(tap)
        fits = self._size_left(tap) == shape.numel() and (spare is None or len(spare) == shape[-1])
        return Layout(shape, None, spare) if fits else None

    @property
    def _cursor(self) -> int:
        return max((self.order[match.tap] for match in self.claimed[-2:]), default=0)

    def _alike(self, value: int, own: Sketch, plain: Layout) -> Iterator[Match]:
        size = self.shapes[value].numel()
        if size < T.few or size not in self._by_size:
            return
        for index, gap in self._sized[size].nearest_first(own):
            tap = self._by_size[size][index]
            is_due = self._is_whole(tap) and self._earliest.get(tap, 0) <= value
            if is_due and self._better_place(tap, gap) is None:
                yield Match(value, tap, plain, gap)

    def _laid_out(self, value: int, tensor: Tensor, own: Sketch) -> Iterator[Match]:
        size, rows, cursor = tensor.numel(), tensor.shape[:-1].numel(), self._cursor

        def fits(tap: Tap) -> bool:
            has_rows = tap.value.shape[:-1].numel() == rows and self._size_left(tap) >= size
            return (has_rows or tap.value.numel() == size) and self._earliest.get(tap, 0) <= value

        if size < 4 * T.few:
            return
        wanted, kind = self.mask(tensor), self._kind(value)
        by_nearness = sorted(self.spare, key=lambda tap: abs(self.order[tap] - cursor - 1))
        for tap in list(islice(filter(fits, by_nearness), _NEARBY)):
            held, spare = self.mask(tap.value), self.spare[tap]
            usual = self._usual.get((kind, held.shape))
            columns = None if usual is None or spare is None else usual.columns
            if usual and (spare is None or columns is None or torch.isin(columns, spare).all()):
                yield Match(value, tap, usual, float(distance(sketch(usual(held)), own)))
            for layout in layouts(wanted, held, spare, self._searches[kind] < _SEARCHES):
                yield Match(value, tap, layout, float(distance(sketch(layout(held)), own)))
        self._searches[kind] += 1

    def odd_ones(self) -> Iterator[tuple[int, Layout]]:
        """Values laid out otherwise than in most blocks, each with the layout that is usual."""
        kinds: dict[Hashable, list[Match]] = {}
        for match in self.claimed:
            kinds.setdefault((self._kind(match.value), match.tap.value.shape), []).append(match)
        for matches in kinds.values():
            keys = [match.layout.key for match in matches]
            usual, count = Counter(keys).most_common(1)[0]
            if count > max(len(keys) / 2, 1):
                layout = matches[keys.index(usual)].layout
                yield from ((m.value, layout) for m in matches if m.layout.key != usual)

    def _kind(self, value: int) -> Hashable:
        """The same for a value in every block, since a port lays them all out alike."""
        node = self.trace.tape.producers[value]
        return re.sub(r"\d+", "", node.scope) or value, node.name, self.shapes[value]

    def _is_whole(self, tap: Tap) -> bool:
        return tap in self.spare and self.spare[tap] is None

    def _size_left(self, tap: Tap) -> int:
        spare = self.spare.get(tap)
        return tap.value.numel() if spare is None else tap.value.shape[:-1].numel() * len(spare)

    def _could_match(self, tap: Tap) -> bool:
        return self._size_left(tap) in self._free_sketches

    def _later_calls(self) -> Iterator[tuple[Tap, int]]:
        """A tap that is like its namesake is no value of the call before, however like it is."""
        layers, sketches = self.trace.layers, self.trace.sketches
        for name, tap in numbered([tap for tap in self.order if not tap.parts]).items():
            label, _, call = name.rpartition("#")
            value = layers.get(name, -1)
            if not (call.isdigit() and value in sketches) or self.shapes[value] != tap.value.shape:
                continue
            before = layers.get(label if call == "2" else f"{label}#{int(call) - 1}", value)
            if before < value and distance(sketches[value], self._sketches[tap]) <= T.tight_most:
                yield tap, self._end_of_call(before, value) + 1

    def _end_of_call(self, start: int, limit: int) -> int:
        """The last value of the submodule's call that made one, if that ends before the limit."""
        producers = self.trace.tape.producers
        scope = f"{producers[start].scope}." if start in producers else "."
        for value in range(start, limit):
            if value in producers and not f"{producers[value].scope}.".startswith(scope):
                return max(value - 1, start)
        return start

    def _trusted(self, named: Mapping[int, Tap]) -> Iterator[tuple[int, Tap]]:
        """A name is not, if its tap is much nearer to a value that no other tap accounts for.

        But a layer that gives one of its own earlier values has left out the steps since.
        """
        gaps = {
            value: float(distance(self.trace.sketches[value], self._sketches[tap]))
            for value, tap in named.items()
            if tap in self.order and value in self.trace.sketches
            if tap.value.numel() == self.shapes[value].numel()
        }
        producers = self.trace.tape.producers
        for value, gap in gaps.items():
            tap = named[value]
            if (better := self._better_place(tap, gap)) is not None:
                scope = producers[value].scope
                is_inside = bool(scope) and f"{producers[better].scope}.".startswith(f"{scope}.")
                is_skipped = better < value and (named.get(better) is tap or is_inside)
                is_taken = named.get(better) is not tap and gaps.get(better, 1) < gap / 2
                if not (is_skipped or is_taken):
                    continue
            yield value, tap

    def _better_place(self, tap: Tap, gap: float) -> int | None:
        """A value that is twice as near even with no pins, as a residual stream's next one is."""
        if gap > _SAME and tap not in self._nearest_free:
            values, others = self._free_sketches[tap.value.numel()]
            index, nearest = next(others.nearest_first(self._sketches[tap]), (0, 1.0))
            self._nearest_free[tap] = nearest, values[index]
        nearest, value = self._nearest_free.get(tap, (1.0, 0))
        return value if gap > max(_SAME, 2 * nearest) else None

    @cached_property
    def _free_sketches(self) -> dict[int, tuple[list[int], Sketches]]:
        by_size: dict[int, list[int]] = {}
        for value in self.trace.sketches:
            by_size.setdefault(self.shapes[value].numel(), []).append(value)
        sketches = self.trace.sketches
        return {n: (each, Sketches([sketches[v] for v in each])) for n, each in by_size.items()}
