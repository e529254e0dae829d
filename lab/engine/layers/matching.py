"""Which value of the reference each of the candidate's taps is.

The reference runs from its tape. Where a value is as near to a tap as rounding leaves it, it is
pinned: it takes the tap's values, so that the next ops start from what the candidate really had.
A tap that is further off waits for a better match. One that is unlike anything is tried in each
place where it could belong, and stays where it brings a later tap back into step.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from statistics import median

import torch
from torch import Tensor

from lab.arithmetic.internals import without_autocast
from lab.engine.layers.tap_index import Match, TapIndex
from lab.engine.tape.layouts import Layout, are_correlated, distance, sketch
from lab.engine.tape.masks import Mask
from lab.engine.tape.tape import PRODUCTS, Node
from lab.engine.tape.taps import Tap
from lab.engine.tape.trace import Trace
from lab.engine.thresholds import THRESHOLDS as T
from lab.progress import Progress

_TRIED = 6  # taps to look for after step is lost, and places to try for each
_HORIZON = 3  # matmuls within which a right place shows: attention's two, and its projection
_KEPT = (
    2**20
)  # elements; a larger value is dropped after its last use, and computed again if need be


@dataclass(frozen=True)
class Matches:
    """By the reference's value."""

    matches: dict[int, Match]
    pins: dict[int, Tensor]
    expected: dict[int, Tensor]  # what the reference had there in float64, where that was kept
    usual: dict[int, Layout]  # how other blocks hold it, where that is otherwise

    def add(self, found: Match, mask: Mask) -> None:
        """Pin one more value. What later ones were expected to be no longer holds."""
        self.matches[found.value] = found
        self.pins[found.value] = mask.finite(found.layout(found.tap.value))
        for stale in [value for value in self.expected if value > found.value]:
            del self.expected[stale]


def match(
    trace: Trace,
    taps: Sequence[Tap],
    named: Mapping[int, Tap],
    mask: Mask,
    roundoff: float,
    progress: Progress,
) -> Matches:
    """`named` gives the taps that names suggest for some values. Values have the last word."""
    matcher = _Matcher(trace, TapIndex(trace, taps, named, mask), mask, roundoff)
    with torch.no_grad(), without_autocast():
        matcher.run(progress)
    return Matches(matcher.matches, matcher.pins, matcher.expected, dict(matcher.index.odd_ones()))


class _Matcher:
    def __init__(self, trace: Trace, index: TapIndex, mask: Mask, roundoff: float) -> None:
        self.trace, self.tape, self.index, self.mask = trace, trace.tape, index, mask
        self.nodes = [node for node in self.tape.nodes if not node.is_backward]
        self.clock = list(accumulate(node.name in PRODUCTS for node in self.tape.nodes))
        # The matmuls from one tap to the next, if they are evenly spread.
        self.gap = (
            self.clock[self.nodes[-1].position] / max(len(index.order), 1) if self.nodes else 0
        )
        self.patience = max(T.patience, 2.5 * self.gap)
        self.tight = min(max(T.tight * roundoff, T.tight_least), T.tight_most)
        self.matches: dict[int, Match] = {}
        self.pins: dict[int, Tensor] = {}
        self.values: dict[int, Tensor] = {}
        self.expected: dict[int, Tensor] = {}
        self.room = T.kept  # elements that `expected` may still take
        self.waiting: dict[Tap, Match] = {}
        self.searched: set[tuple[Tap, int]] = set()
        self.loose_run: list[float] = []  # distances of the latest matches, while none is tight

    def run(self, progress: Progress) -> None:
        position = settled = 0
        while self.nodes:
            is_over = position == len(self.nodes)
            node = self.nodes[position - is_over]
            if is_over or self.clock[node.position] - settled > T.patience:
                progress(position / len(self.nodes), f"Matching layers near {node.scope}")
                if (changed := self._settle(node, is_over)) is not None:
                    node = self.tape.producers[changed]
                    position = self.nodes.index(node)
                elif is_over:
                    return
                settled = self.clock[node.position]
                self._forget(node)
            for value in node.results:
                if value not in self.pins and self.index.could_hold(value):
                    self._offer(value)
            for value in node.reads:
                if self.tape.shapes[value].numel() > _KEPT and self.tape.readers[value][-1] is node:
                    self.values.pop(value, None)
            position += 1

    def _offer(self, value: int) -> None:
        found = self.index.nearest(value, self._value(value, self.values), self.tight)
        if found and found.distance <= self.tight:
            self.loose_run.clear()
            self._pin(found)
        elif found and found.distance < self.waiting.get(found.tap, found).distance + 1e-9:
            self.waiting[found.tap] = found

    def _pin(self, found: Match) -> None:
        self.matches[found.value] = found
        self.pins[found.value] = self.mask.finite(found.layout(found.tap.value))
        self.index.claim(found)
        self.waiting.pop(found.tap, None)
        computed = self.values.get(found.value)
        for known in (self.values, self.expected):
            for stale in [value for value in known if value >= found.value]:
                del known[stale]
        if computed is not None and computed.numel() <= min(2 * _KEPT, self.room):
            self.room -= computed.numel()
            is_narrow = found.tap.value.itemsize < 4  # beside which float32 is as good as exact
            self.expected[found.value] = computed.float() if is_narrow else computed

    def _settle(self, now: Node, is_over: bool) -> int | None:
        """Decide on the taps that have waited long enough. Gives the first value that it pins."""

        def is_old(value: int) -> bool:
            return is_over or self._age(value, now) >= self.patience

        ripe = [m for m in self.waiting.values() if is_old(m.value)]
        ripe = sorted((m for m in ripe if m.value not in self.pins), key=lambda m: m.value)
        is_stalled = not self.pins or is_old(max(self.pins))
        lost = self.index.lost([m.tap for m in ripe], _TRIED * is_stalled)
        trials = (t for tap in lost for t in self._places(tap, now, is_first=tap is lost[0]))
        proven = next((trial for trial in trials if self._restores_step(trial, now)), None)
        for each in ripe:
            del self.waiting[each.tap]
        likely = [m for m in ripe if m.tap.is_result and self._is_plausible(m)]
        if proven is None:
            chosen = likely[:1]
        else:
            earlier = (m for m in likely if m.value < proven.value and m.tap is not proven.tap)
            chosen = [*(m for m in earlier if self.index.precedes(m.tap, proven.tap)), proven]
        for each in chosen:
            self._pin(each)
            self.loose_run.append(each.distance)
        if not chosen:
            return None
        if len(self.loose_run) >= 3:  # the candidate is coarser than it says, or its taps are few
            self.tight = min(max(2 * median(self.loose_run), self.tight), T.tight_most)
        self.waiting = {t: m for t, m in self.waiting.items() if m.value < chosen[0].value}
        return chosen[0].value

    def _is_plausible(self, found: Match) -> bool:
        if found.is_named:
            return True
        held = sketch(self.mask(found.layout(found.tap.value)))
        return are_correlated(held, sketch(self.mask(self._value(found.value, self.values))))

    def _places(self, tap: Tap, now: Node, *, is_first: bool) -> Iterator[Match]:
        """Where a tap could belong, likeliest first."""
        before = self.index.matched_before(tap)
        anchor = before[-1].value if before else 0
        if (tap, anchor) in self.searched:
            return
        self.searched.add((tap, anchor))
        reached = [v for v in self.index.boundaries if v not in self.pins and v <= now.results[0]]
        for earlier in before[-2:] if is_first else ():
            # The candidate may have left out a step, so that one tensor stands for two.
            for value in reached:
                is_next = value > earlier.value and not self._age(earlier.value, value)
                is_alike = self.tape.shapes[value] == earlier.layout.shape
                if is_next and is_alike and value not in self.index.named:
                    yield replace(earlier, value=value, is_named=False, first=earlier)
        if tap in self.waiting:
            yield self.waiting[tap]

        def unlikeliness(value: int) -> tuple[bool, float]:
            if self.index.is_dense:
                return value < anchor, abs(value - anchor)
            return value < anchor, abs(self._age(anchor, value) - self.gap)

        # Among few taps, a fresh norm restores step in any block, so the order has to decide.
        ahead = (m for m in self.waiting.values() if self.index.precedes(m.tap, tap))
        taken = [] if self.index.is_dense else [m.value for m in ahead if self._is_plausible(m)]
        fitting = (
            Match(value, tap, plain, 1.0)
            for value in sorted(reached, key=unlikeliness)
            if abs(self._age(anchor, value)) <= self.patience
            and value > max(taken, default=0)
            and (plain := self.index.plain_layout(tap, value))
        )
        yield from islice(fitting, _TRIED)

    def _restores_step(self, trial: Match, now: Node) -> bool:
        """Whether a later tap is tight with this one pinned, and far from it without."""
        pin = self.mask.finite(trial.layout(trial.tap.value))
        changed = {trial.value: self.tape.promoted(trial.value, pin, torch.float64)}
        values, products = ChainMap(changed, self.values), 0
        start = self.tape.producers[trial.value].position
        for node in self.tape.nodes[start + 1 : now.position + 1]:
            if changed.keys().isdisjoint(node.reads) or node.is_backward:
                continue
            products += node.name in PRODUCTS
            if products > _HORIZON and self.index.is_dense:
                break
            for value in set(node.reads) - changed.keys():
                self._value(value, self.values)
            for value, tensor in self._step(node, values).items():
                if self._is_nearer(value, tensor, trial.tap):
                    return True
                if value not in self.pins:
                    changed[value] = tensor
        return False

    def _is_nearer(self, value: int, tensor: Tensor, tried: Tap) -> bool:
        found = self.matches.get(value)
        if found is None and self.index.could_hold(value):
            found = self.index.nearest(value, tensor, self.tight)
        if found is None or found.tap.fingerprint == tried.fingerprint:
            return False
        held = sketch(self.mask(found.layout(found.tap.value)))
        now = float(distance(sketch(self.mask(tensor)), held))
        if now > self.tight:
            return False
        node = self.tape.producers[value]
        for read in node.reads:
            self._value(read, self.values)
        without = self._step(node, self.values)[value]
        return 2 * now < float(distance(sketch(self.mask(without)), held))

    def _value(self, value: int, values: MutableMapping[int, Tensor]) -> Tensor:
        """Under the pins so far."""
        if value not in values:
            known = ChainMap(values, self.pins)
            for node in self.tape.between(known, [value]):
                values.update({v: t for v, t in self._step(node, values).items() if v not in known})
        return self._fetch(value, values)

    def _step(self, node: Node, values: Mapping[int, Tensor]) -> dict[int, Tensor]:
        return self.tape.step(node, lambda value: self._fetch(value, values), torch.float64)

    def _fetch(self, value: int, values: Mapping[int, Tensor]) -> Tensor:
        if value in values:
            return values[value]
        stored = self.pins[value] if value in self.pins else self.tape.leaves[value]
        return self.tape.promoted(value, stored, torch.float64)

    def _age(self, value: int, until: Node | int) -> int:
        """The matmuls since a value."""
        node = self.tape.producers[until] if isinstance(until, int) else until
        since = self.tape.producers.get(value)
        return self.clock[node.position] - (self.clock[since.position] if since else 0)

    def _forget(self, now: Node) -> None:
        def is_needed(value: int) -> bool:
            readers = self.tape.readers.get(value, ())
            is_pending = any(r.position >= now.position and not r.is_backward for r in readers)
            return is_pending or self._age(value, now) <= T.patience

        self.values = {value: tensor for value, tensor in self.values.items() if is_needed(value)}
