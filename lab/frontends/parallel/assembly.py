"""The ranks' parts of each activation, gradient and loss, put together as one device has them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor

from lab.engine.tape.layouts import distance, sketch
from lab.engine.thresholds import THRESHOLDS as T
from lab.files.pairing import pair_names
from lab.frontends.parallel.batches import Batches, Pass
from lab.frontends.parallel.splits import (
    PARTIAL,
    REPLICATED,
    Part,
    Split,
    divisors,
    groupings,
    likest,
    splits,
)
from lab.frontends.parallel.step import Place, Rank, Step, key
from lab.frontends.pytorch.arguments import is_same
from lab.results import Entry, gradient_name, state_name

_LOSS_SCALES = [2.0**-power for power in range(6, 33)]  # as mixed precision undoes them
_NEAR = 1.1  # the ratio within which a measured factor is taken for a convention's


class Assembly:
    """A step beside the reference's own run on the whole batch, which tells how it was split."""

    def __init__(self, step: Step, reference: Rank, inputs: Sequence[Tensor]) -> None:
        self.step, self.reference = step, reference
        self.batches = Batches.of(step, inputs)
        self.places: dict[str, Place] = {}
        self.activations: dict[str, Split] = {}
        self.upstream: dict[str, Split] = {}  # the gradients of the activations
        self.gradients: dict[str, Split] = {}  # by the reference's names for its parameters
        self.parameters: dict[str, str] = {}  # the step's names for those
        self.written: dict[str, Tensor] = {}  # buffers of floats, by the reference's names
        self.entries = [
            Entry(name=name, status="open", reason=why) for name, why in step.missing.items()
        ]
        self._targets = reference.of_kind("activation")
        self._counterparts: dict[str, str] = {}
        if len(reference.manifest.passes) > 1:
            self._judge_with_later("activations", "the reference takes the batch in parts")
        elif self.is_complete:
            self._add_activations()
            self._add_upstream()
            self._follow_one_replica()
        self._add_gradients()
        self._add_buffers()
        if self.places and not step.trains and any(r.manifest.trained for r in step.ranks):
            reason = "no backward pass was inside lab.recording"
            entry = Entry(name="gradients", status="open", reason=reason, advice="gradients=False")
            self.entries.append(entry)

    @property
    def is_complete(self) -> bool:
        """Whether every rank is there, and every row of the batch."""
        has_rows = self.batches is None or not self.batches.unseen
        return len(self.step.ranks) == self.step.size and has_rows

    @property
    def splits(self) -> dict[str, Split]:
        """Each tensor, by the name under which it is judged."""
        gradients = self.upstream | self.gradients
        return self.activations | {gradient_name(name): s for name, s in gradients.items()}

    def keep_worst_replicas(self, expected: Mapping[str, Tensor]) -> bool:
        """Choose among unequal replicas again, by these tensors. Says whether any has changed."""
        has_changed = False
        for table in (self.activations, self.upstream, self.gradients):
            for name, split in table.items():
                wanted = expected.get(name if table is self.activations else gradient_name(name))
                if wanted is not None and split.has_unequal_replicas:
                    table[name] = split.at_its_worst(wanted)
                    has_changed |= not torch.equal(table[name].value, split.value)
        return has_changed

    @cached_property
    def loss_weight(self) -> float:
        """What turns the sum of all recorded losses into the reference's.

        A loop may divide by the ranks and micro-batches before backward or after it. Either is
        right, and the parameters' gradients show whether it was done.
        """
        total, expected = self._total_loss, sum(self.reference.manifest.losses)
        return min(self._weights, key=lambda weight: abs(weight * total - expected))

    @property
    def loss(self) -> float | None:
        has_losses = self.is_complete and any(rank.manifest.losses for rank in self.step.ranks)
        return self.loss_weight * self._total_loss if has_losses else None

    @property
    def _total_loss(self) -> float:
        return sum(loss for rank in self.step.ranks for loss in rank.manifest.losses)

    @cached_property
    def _weights(self) -> list[float]:
        counts = {a * b for a in divisors(self.step.size) for b in (1, self.step.micro_batches)}
        return [scale / count for scale in (1.0, *_LOSS_SCALES) for count in sorted(counts)]

    def _add_buffers(self) -> None:
        """Each part of a batch updates a buffer anew, so only a step in one piece can be judged."""
        wanted, held = self.reference.of_kind("written"), self.step.ranks[0].of_kind("written")
        namesakes = {name: own for own, name in pair_names(held, wanted, lone=False).pairs}
        for name, expected in wanted.items() if self.step.trains else ():
            own = namesakes.get(name)
            copies = (rank.of_kind("written").get(own or "") for rank in self.step.ranks)
            if own is None or held[own].shape != expected.shape:
                reason = "the step writes no buffer of that name and shape"
            elif self.step.micro_batches > 1:
                reason = "each micro-batch writes it again"
            elif not all(copy is not None and is_same(copy, held[own]) for copy in copies):
                reason = "each rank leaves other values in it"
            elif expected.is_floating_point():
                self.written[name] = held[own]
                continue
            elif is_same(expected, held[own]):
                self.entries.append(Entry(name=state_name(name)))
                continue
            else:
                reason = "the two sides leave other values in it"
            self.entries.append(Entry(name=state_name(name), status="open", reason=reason))

    def _add_activations(self) -> None:
        for rank in self.step.ranks:
            for places in rank.manifest.passes:
                self.places |= {n: place for n, place in places.items() if n not in self.places}
        namesakes = self._namesakes()
        for name in self.places:
            options = self._options(self._parts("activation", name), may_be_partial=True)
            if not options:
                self._judge_with_later(name, "its parts fit together in no known way")
            elif found := self._beside_reference(options, namesakes.get(name)):
                split, self._counterparts[name] = found
                self.activations[name] = split.at_its_worst(self._targets[found[1]])
            else:
                self.activations[name] = _most_usual(options)

    def _namesakes(self) -> dict[str, str]:
        """Through any of the names that a tensor has on either side."""
        own, other = (
            {_numbered(label, name): label for label, p in places.items() for name in p.names}
            for places in (self.places, next(iter(self.reference.manifest.passes), {}))
        )
        pairs = pair_names(own, other, lone=False).pairs
        return {own[name]: other[partner] for name, partner in reversed(pairs)}

    def _beside_reference(
        self, options: list[Split], namesake: str | None
    ) -> tuple[Split, str] | None:
        """The split that is likest its namesake, or else some other tensor of the reference."""
        sizes = [option.shape.numel() for option in options]
        if namesake is None or self._targets[namesake].numel() not in sizes:
            namesake, least = None, T.loose
            for option, size in zip(options, sizes, strict=True):
                if size in self._sketches:
                    names, sketches = self._sketches[size]
                    gaps = distance(sketches, sketch(replace(option).value))
                    if gaps.min() < least:
                        namesake, least = names[int(gaps.argmin())], float(gaps.min())
        if namesake is None:
            return None
        target = self._targets[namesake]
        fitting = [o for o, size in zip(options, sizes, strict=True) if size == target.numel()]
        return likest(fitting, target), namesake

    @cached_property
    def _sketches(self) -> dict[int, tuple[list[str], np.ndarray]]:
        by_size: dict[int, list[str]] = {}
        for name, tensor in self._targets.items():
            if tensor.numel():
                by_size.setdefault(tensor.numel(), []).append(name)
        return {
            size: (names, np.stack([sketch(self._targets[name]) for name in names]))
            for size, names in by_size.items()
        }

    def _add_upstream(self) -> None:
        """A gradient lies as its activation does, but either may be partial sums."""
        targets, scale = self.reference.of_kind("upstream"), None
        for name, split in reversed(self.activations.items()):
            parts, target = (
                self._parts("upstream", name),
                targets.get(self._counterparts.get(name, "")),
            )
            shapes = [[part.value.shape for part in each] for each in (parts, split.parts)]
            if target is None or shapes[0] != shapes[1]:
                continue
            found = likest(list(_like(split, parts)), target, any_scale=True)
            scale = self._scale(found.value, target, scale)
            self.upstream[name] = replace(found, scale=scale).at_its_worst(target)

    def _scale(self, gradient: Tensor, target: Tensor, later: float | None) -> float:
        """A rank's gradient is that of its own loss, which is a known multiple of its share."""
        ratio = float(target.double().norm() / gradient.double().norm())
        if not 0 < ratio < math.inf:
            return later or self.loss_weight
        options = [*self._weights, *map(float, divisors(self.step.size))]
        nearest = min(options, key=lambda weight: abs(math.log(weight / ratio)))
        return nearest if later is None or 1 / _NEAR < nearest / ratio < _NEAR else later

    def _follow_one_replica(self) -> None:
        """The same rank's tensors throughout, since each is judged on the ones before it."""
        tables, totals = (self.activations, self.upstream), defaultdict[Pass, float](float)
        for split in (split for table in tables for split in table.values()):
            typical = sum(size for size in split.suspect if size < math.inf) or 1.0
            for part, size in zip(split.parts, split.suspect, strict=False):
                totals[part.rank, part.micro_batch] += size / typical
        for table in tables:
            for name, split in table.items():
                suspect = tuple(totals[part.rank, part.micro_batch] for part in split.parts)
                table[name] = replace(split, suspect=suspect)

    def _add_gradients(self) -> None:
        targets = self.reference.of_kind("gradient")
        held = [rank.of_kind("gradient") for rank in self.step.ranks]
        trained = [name for rank in self.step.ranks for name in rank.manifest.trained]
        names = dict.fromkeys([*trained, *(name for each in held for name in each)])
        paired = {
            b: a for a, b in pair_names(names, self.reference.manifest.trained, lone=False).pairs
        }
        for name, target in targets.items() if self.step.trains else ():
            own = paired.get(name, name)
            ranks = list(zip(self.step.ranks, held, strict=True))
            parts = [Part(rank.number, 0, each[own]) for rank, each in ranks if own in each]
            lacking = [
                r.number for r, each in ranks if own in r.manifest.trained and own not in each
            ]
            is_partial = any(own in rank.manifest.unreduced for rank in self.step.ranks)
            options = [
                option
                for grouping in groupings(parts)
                for option in splits(parts, grouping, may_be_partial=is_partial)
                if option.shape.numel() == target.numel()
                and is_partial == ("partial" in option.kinds)
            ]
            if not parts or lacking:
                who = f"rank {lacking[0]}" if lacking and self.step.size > 1 else "the step"
                self._leave_open(gradient_name(name), f"{who} has no such gradient")
            elif not options or (is_partial and not self.is_complete):
                self._leave_open(gradient_name(name), "the ranks' parts do not make up its shape")
            else:
                self.gradients[name] = likest(options, target, any_scale=True).at_its_worst(target)
                self.parameters[name] = own
        judged = {paired.get(name, name) for name in targets}
        for name in names:
            if name not in judged and any(each[name].any() for each in held if name in each):
                self._leave_open(gradient_name(name), "the reference has no such gradient")

    def _leave_open(self, name: str, reason: str) -> None:
        self.entries.append(Entry(name=name, status="open", reason=reason))

    def _judge_with_later(self, name: str, reason: str) -> None:
        entry = Entry(name=name, status="exempt", reason=reason, allowance="judged_together")
        self.entries.append(entry)

    def _parts(self, kind: str, name: str) -> list[Part]:
        return [
            Part(rank.number, index, rank.tensors[key(kind, name, index)])
            for rank in self.step.ranks
            for index in range(len(rank.manifest.passes))
            if key(kind, name, index) in rank.tensors
        ]

    def _options(self, parts: Sequence[Part], *, may_be_partial: bool) -> list[Split]:
        known = self.batches.grouping(parts) if self.batches and parts else None
        return [
            option
            for grouping in ([known] if known else groupings(parts))
            for option in splits(parts, grouping, may_be_partial=may_be_partial)
            if option.shape.numel()
        ]


def _numbered(label: str, name: str) -> str:
    """A name with the count of the call that a label has, as in `block#2`."""
    return name + "".join(label.partition("#")[1:])


def _like(split: Split, parts: Sequence[Part]) -> Iterator[Split]:
    """The parts sharded as the split's are, and else both as replicas and as partial sums."""
    joins = split.within, split.across
    options = ([join] if join.kind == "sharded" else [REPLICATED, PARTIAL] for join in joins)
    for within, across in product(*options):
        yield Split(tuple(parts), split.groups, within, across)


def _most_usual(options: Sequence[Split]) -> Split:
    """For a tensor that the reference lacks, such as a fused one: shards by column, then by row."""

    def oddness(split: Split) -> tuple[bool, bool, int, int]:
        is_wrong = "partial" in split.kinds or split.has_unequal_replicas
        return is_wrong, "replicated" not in split.kinds, -split.within.axis, split.across.axis

    return min(options, key=oddness)
