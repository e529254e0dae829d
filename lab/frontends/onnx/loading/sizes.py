"""The same inputs at other sizes of their dynamic axes, with dependent axes kept in step."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lab.frontends.onnx.loading.graph import Array, Graph, Port
from lab.frontends.onnx.loading.inputs import Feeds, dynamic_sizes

_SHORT = 64  # up to this size an axis is doubled; past it, that would cost too much
_CACHE_WORDS = ("past", "cache")


class Group(NamedTuple):
    """Dynamic axes of one size and kind. They move together, whatever their names."""

    size: int
    is_batch: bool = False
    is_static: bool = False  # a part of a sum that no move changes


Move = Mapping[Group, int]  # the new sizes of the groups that change


def is_mask(port: Port) -> bool:
    return "mask" in port.name.lower() or port.dtype == bool


def holds_positions(port: Port) -> bool:
    return port.dtype.kind in "iu" and "pos" in port.name.lower()


def holds_lengths(port: Port) -> bool:
    return port.dtype.kind in "iu" and "len" in port.name.lower() and len(port.shape or ()) <= 1


def batch_axes(graph: Graph) -> set[str]:
    """Those that are so named, or else come first."""
    found = set[int | str]()
    shapes = [graph.ports[name].shape or () for name in graph.inputs]
    for shape in shapes:
        named = [axis for axis in shape if "batch" in str(axis).lower()]
        is_tensor = len(shape) > 1 or any(len(other) > 1 for other in shapes)
        found.update(named or shape[: int(is_tensor)])
    later = {axis for shape in shapes for axis in shape[1:] if "batch" not in str(axis).lower()}
    return {axis for axis in found - later if isinstance(axis, str)}


def past_axes(graph: Graph) -> set[str]:
    """The lengths of a decoder's cached keys and values."""
    found = set[int | str]()
    for name in graph.inputs:
        shape = graph.ports[name].shape or ()
        if len(shape) < 3 or is_mask(graph.ports[name]) or "encoder" in name:
            continue
        if any(word in name.lower() for word in _CACHE_WORDS):
            found.update(shape)
        for node in graph.users(name):
            if node.op == "Concat" and not set(node.reads) <= set(graph.inputs):
                found.add(shape[node.attributes.get("axis", 0) % len(shape)])
    return {axis for axis in found if isinstance(axis, str)} - batch_axes(graph)


@dataclass(frozen=True)
class Axes:
    """The dynamic axes of some feeds. An empty one stays empty."""

    graph: Graph
    feeds: Feeds

    @cached_property
    def free(self) -> list[Group]:
        """The groups whose sizes follow from no others."""
        groups = dict.fromkeys(self._groups.values())
        return [group for group in groups if group.size and group not in self._sums]

    def together(self) -> list[Move]:
        """Smaller, and then larger. A batch of one grows with the first, which is cheaper."""
        smaller = {g: g.size // 2 or 1 + g.is_batch for g in self.free}
        larger = {g: _grown(g) for g in self.free if g != Group(1, is_batch=True)}
        moves = ({g: n for g, n in move.items() if n != g.size} for move in (smaller, larger))
        return list(filter(None, moves))

    def alone(self, group: Group) -> list[Move]:
        sizes = dict.fromkeys((_grown(group), group.size // 2, 2 * group.size))
        return [{group: size} for size in sizes if size]

    def names(self, group: Group) -> list[str]:
        slots = (slot for slot, its in self._groups.items() if its == group)
        return list(dict.fromkeys(str(self._shape(name)[index]) for name, index in slots))

    def resized(self, move: Move) -> Feeds:
        def new(group: Group) -> int:
            return sum(move.get(part, part.size) for part in self._sums.get(group, (group,)))

        feeds = dict(self.feeds)
        for (name, index), group in self._groups.items():
            port, size = self.graph.ports[name], new(group)
            if size != group.size:
                feeds[name] = _resized(port, feeds[name], index, size, group.is_batch)
        for name in self.graph.inputs:
            feeds[name] = _in_step(self.graph.ports[name], feeds[name], lambda n: new(Group(n)))
        return feeds

    def label(self, feeds: Feeds) -> str:
        """Such as `batch = 2, length = 8`, with one name for each group that has moved."""
        first = {group: slot for slot, group in reversed(self._groups.items())}
        sizes = ((*slot, group) for slot, group in self._groups.items() if first[group] == slot)
        return ", ".join(
            f"{self._shape(name)[index]} = {feeds[name].shape[index]}"
            for name, index, group in sizes
            if feeds[name].shape[index] != group.size
        )

    def _shape(self, name: str) -> tuple[int | str, ...]:
        return self.graph.ports[name].shape or ()

    @cached_property
    def _groups(self) -> dict[tuple[str, int], Group]:
        batch = batch_axes(self.graph)
        return {
            (name, index): Group(self.feeds[name].shape[index], axis in batch)
            for name in self.graph.inputs
            for index, axis in enumerate(self._shape(name))
            if isinstance(axis, str)
        }

    @cached_property
    def _sums(self) -> dict[Group, tuple[Group, Group]]:
        """A length that is a past's and the new tokens' together. The latter may be static."""
        sizes = dynamic_sizes(self.graph, self.feeds)
        pasts = {sizes[axis] for axis in past_axes(self.graph)} - {0}
        lengths = {n for name in self.graph.inputs for n in self.feeds[name].shape[1:2]}
        dynamic = {group for group in self._groups.values() if not group.is_batch}
        sums = {Group(past + new): (past, new) for past in pasts for new in lengths if new}
        return {
            total: (Group(past), Group(new, is_static=Group(new) not in dynamic))
            for total, (past, new) in sums.items()
            if total in dynamic and total.size not in pasts
        }


def _grown(group: Group) -> int:
    """A long axis stays a multiple of the power of two that it was, as strides need."""
    size = group.size
    if group.is_batch:
        return size + 1
    return 2 * size if size <= _SHORT else size + min(size & -size, size // 2)


def _resized(port: Port, array: Array, index: int, size: int, is_batch: bool) -> Array:
    old = array.shape[index]
    if is_mask(port) and not is_batch:  # stretched, so that padding stays at its end
        return array.take(np.linspace(0, old - 1, size).round().astype(int), index)
    if holds_positions(port) and not is_batch:
        first = array.take([0], index)
        steps = np.arange(size).reshape(-1, *[1] * (array.ndim - 1 - index))
        return np.asarray(first + steps, array.dtype)
    # Equal copies would hide a model that mixes up its batch, so later ones are turned.
    turn = 0 if is_mask(port) or holds_positions(port) else 1
    copies = [np.roll(array, turn * copy, -1) for copy in range(math.ceil(size / old))]
    return np.concatenate(copies, index).take(range(size), index)


def _in_step(port: Port, array: Array, new: Callable[[int], int]) -> Array:
    """Lengths follow the axis that they measure, and positions the past that they come after."""
    if holds_positions(port) and array.size:
        start = int(array.min())
        return np.asarray(array + (new(start) - start), array.dtype)
    if holds_lengths(port) and array.size and (longest := int(array.max())) > 0:
        return np.asarray(np.ceil(array * (new(longest) / longest)), array.dtype)
    return array


def stale_axes(
    graph: Graph, before: Mapping[str, Array], after: Mapping[str, Array]
) -> Iterator[str]:
    """Clauses on outputs that are declared to follow an axis of the inputs, and did not."""
    old, new = (dynamic_sizes(graph, dict(values)) for values in (before, after))
    for output in graph.model.graph.output:
        if output.name not in before or output.name not in after:
            continue
        shapes = before[output.name].shape, after[output.name].shape
        for axis, was, now in zip(output.type.tensor_type.shape.dim, *shapes, strict=False):
            if old.get(name := axis.dim_param) == was == now != new[name]:
                yield f"{output.name} keeps the size {was} along {name}, which is now {new[name]}"
