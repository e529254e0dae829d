"""How a tensor is spread over ranks and micro-batches, inferred from its values.

The parts form groups, such as the ranks that share a batch. One join makes a tensor of each group,
and another makes the whole of those.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Literal

import torch
from torch import Tensor

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Part:
    """What one rank held of a tensor in one pass."""

    rank: int
    micro_batch: int
    value: Tensor


@dataclass(frozen=True, eq=False)
class Join:
    """How several tensors make one."""

    kind: Literal["replicated", "partial", "sharded"]
    axis: int = 0
    order: Tensor | None = None  # where each slice of the shards, laid end to end, belongs

    def __call__(self, tensors: Sequence[Tensor], replica: int = 0) -> Tensor:
        if self.kind == "replicated":
            return tensors[replica]
        if self.kind == "partial":
            return torch.stack([tensor.double() for tensor in tensors]).sum(0)
        joined = torch.cat(list(tensors), self.axis)
        return (
            joined if self.order is None else joined.index_select(self.axis, self.order.argsort())
        )

    def undone(self, whole: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
        """What each tensor would be in that whole. Any term of a sum may hold all its error."""
        if self.kind == "replicated":
            return [whole] * len(tensors)
        if self.kind == "partial":
            error = self(tensors) - whole
            return [tensor - error for tensor in tensors]
        whole = whole if self.order is None else whole.index_select(self.axis, self.order)
        return list(whole.split([tensor.shape[self.axis] for tensor in tensors], self.axis))

    def __str__(self) -> str:
        words = {"replicated": "replicated", "partial": "partial sums"}
        return words.get(self.kind, f"sharded along axis {self.axis}")


REPLICATED, PARTIAL = Join("replicated"), Join("partial")


@dataclass(frozen=True)
class Grouping:
    """Which parts belong together, and the batch's rows in each group, if those are known."""

    groups: Groups
    rows: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Split:
    """A tensor as its parts. Where replicas differ, it is made of those that are most `suspect`."""

    parts: tuple[Part, ...]
    groups: Groups
    within: Join
    across: Join
    suspect: tuple[float, ...] = ()  # a size for each part
    scale: float = 1.0  # by which the parts' convention differs from the reference's

    @cached_property
    def value(self) -> Tensor:
        replica = self._worst([max(self._suspicion(group)) for group in self.groups])
        whole = self.across(self._of_groups, replica)
        return whole if self.scale == 1 else whole.double() * self.scale

    @property
    def shape(self) -> torch.Size:
        """That of the whole, found without making it."""
        shapes = [[self.parts[index].value.shape for index in group] for group in self.groups]
        joined = [_shape(self.within, group) or torch.Size() for group in shapes]
        return _shape(self.across, joined) or torch.Size()

    @property
    def kinds(self) -> set[str]:
        """Those of its joins that have more than one tensor to join."""
        return {join.kind for join in self._joins}

    @property
    def has_unequal_replicas(self) -> bool:
        replicas = [self._of_groups] if self.across.kind == "replicated" else []
        if self.within.kind == "replicated":
            replicas += [[self.parts[index].value for index in group] for group in self.groups]
        return any(not torch.equal(first, other) for first, *rest in replicas for other in rest)

    def beside(self, expected: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each part, and what it should be, in float64 and in the reference's convention."""
        whole = expected.double().reshape(self.value.shape) / self.scale
        wanted: dict[int, Tensor] = {}
        for group, each in zip(
            self.groups, self.across.undone(whole, self._of_groups), strict=True
        ):
            parts = self.within.undone(each, [self.parts[index].value for index in group])
            wanted.update(zip(group, parts, strict=True))
        return [
            (part.value.double() * self.scale, wanted[index] * self.scale)
            for index, part in enumerate(self.parts)
        ]

    def at_its_worst(self, expected: Tensor) -> Split:
        """With the replicas that are furthest from what they should be."""
        if "replicated" not in self.kinds:
            return self
        errors = (float((actual - wanted).norm()) for actual, wanted in self.beside(expected))
        return replace(self, suspect=tuple(math.inf if math.isnan(e) else e for e in errors))

    def with_values(self, values: Sequence[Tensor]) -> Split:
        parts = (replace(part, value=value) for part, value in zip(self.parts, values, strict=True))
        return replace(self, parts=tuple(parts))

    def member(self, position: int) -> Tensor:
        """The whole as one member of each group has it, if they all hold its full shape."""
        members = [self.parts[group[position]].value for group in self.groups]
        return self.across(members).double() * self.scale

    def __str__(self) -> str:
        return ", then ".join(dict.fromkeys(map(str, self._joins))) or "whole"

    @property
    def _joins(self) -> list[Join]:
        counts = (self.within, max(map(len, self.groups))), (self.across, len(self.groups))
        return [join for join, count in counts if count > 1]

    @cached_property
    def _of_groups(self) -> list[Tensor]:
        return [
            self.within([self.parts[i].value for i in group], self._worst(self._suspicion(group)))
            for group in self.groups
        ]

    def _suspicion(self, group: Sequence[int]) -> list[float]:
        return [self.suspect[index] if self.suspect else 0.0 for index in group]

    @staticmethod
    def _worst(sizes: list[float]) -> int:
        return sizes.index(max(sizes))


def groupings(parts: Sequence[Part]) -> Iterator[Grouping]:
    """Each way to lay the ranks on a mesh of two axes, and to order their micro-batches."""
    ranks, seen = sorted({part.rank for part in parts}), set[Groups]()
    index = {(part.rank, part.micro_batch): position for position, part in enumerate(parts)}
    passes = sorted({part.micro_batch for part in parts})
    for size in reversed(divisors(len(ranks))):
        count = len(ranks) // size
        neighbours = [ranks[start * size : (start + 1) * size] for start in range(count)]
        for teams in (neighbours, [ranks[start::count] for start in range(count)]):
            by_team = list(product(teams, passes))
            for order in (by_team, sorted(by_team, key=lambda pair: pair[1])):
                groups = [[index[r, p] for r in team if (r, p) in index] for team, p in order]
                if (found := tuple(tuple(group) for group in groups if group)) not in seen:
                    seen.add(found)
                    yield Grouping(found)


def splits(parts: Sequence[Part], grouping: Grouping, *, may_be_partial: bool) -> Iterator[Split]:
    """Every split that the parts' shapes allow, the plainest first."""
    shapes = [[parts[index].value.shape for index in group] for group in grouping.groups]
    may_be_partial &= parts[0].value.is_floating_point()
    for within in _joins(max(shapes, key=len), may_be_partial):
        joined = [_shape(within, group) for group in shapes]
        if not all(shape is not None for shape in joined):
            continue
        known = [shape for shape in joined if shape is not None]
        for across in _joins(known, may_be_partial and not grouping.rows, grouping.rows):
            yield Split(tuple(parts), grouping.groups, within, across)


def likest(options: Sequence[Split], target: Tensor, *, any_scale: bool = False) -> Split:
    """The split whose whole is nearest to the target, as it is or at `any_scale`.

    A sum must be twice as near as a plainer option, or a faulty replica could pass for its term.
    """
    best, least, wanted = options[0], math.inf, _finite(target)
    for option in sorted(options, key=lambda option: option.shape != target.shape):
        whole = _finite(replace(option).value)  # of a copy, so that no loser stays in memory
        if any_scale:
            whole = whole * (wanted.norm() / whole.norm()).nan_to_num(0, 0, 0)
        gap = max(float((whole - wanted).norm()), 1e-9 * float(wanted.norm()))
        if gap < least * (0.5 if "partial" in option.kinds else 0.9):
            best, least = option, gap
    return best


def _finite(tensor: Tensor) -> Tensor:
    return tensor.double().flatten().nan_to_num(0, 0, 0).clamp(-1e30, 1e30)


def divisors(count: int) -> list[int]:
    return [each for each in range(1, count + 1) if count % each == 0]


def _joins(
    shapes: Sequence[torch.Size], may_be_partial: bool, rows: Sequence[int] | None = None
) -> Iterator[Join]:
    if len(set(shapes)) == 1:
        yield REPLICATED
        if may_be_partial and len(shapes) > 1:
            yield PARTIAL
    for axis in range(len(shapes[0])) if len(shapes) > 1 else ():
        if _shape(Join("sharded", axis), shapes) is None:
            continue
        sizes = [shape[axis] for shape in shapes]
        if rows is None:
            yield from (Join("sharded", axis, order) for order in _orders(sizes))
        elif sum(sizes) % len(rows) == 0:  # an axis may hold each row's tokens or heads too
            slices = torch.arange(sum(sizes)).reshape(len(rows), -1)
            yield Join("sharded", axis, slices[list(rows)].flatten())


def _orders(sizes: Sequence[int]) -> Iterator[Tensor | None]:
    """End to end; as two or three fused tensors; dealt in turn; as context parallelism zigzags."""
    yield None
    count, slices = len(sizes), torch.arange(sum(sizes))
    for fused in sorted({2, 3, sizes[0]} - {0, 1}) if len(set(sizes)) == 1 else ():
        if sizes[0] and sizes[0] % fused == 0:
            yield slices.reshape(fused, count, -1).transpose(0, 1).flatten()
    if len(set(sizes)) == 1 and sizes[0] % 2 == 0 and sizes[0]:
        rising, falling = slices.reshape(2, count, -1)
        yield torch.stack([rising, falling.flip(0)], 1).flatten()


def _shape(join: Join, shapes: Sequence[torch.Size]) -> torch.Size | None:
    """That of the joined tensor, or None if these cannot be joined so."""
    if join.kind != "sharded":
        return shapes[0] if len(set(shapes)) == 1 else None
    axis = join.axis
    if len({(shape[:axis], shape[axis + 1 :], len(shape)) for shape in shapes}) > 1:
        return None
    if len(shapes[0]) <= axis:
        return None
    size = sum(shape[axis] for shape in shapes)
    if join.order is not None and len(join.order) != size:
        return None
    return torch.Size([*shapes[0][:axis], size, *shapes[0][axis + 1 :]])
