"""Positions that do not count, such as padding.

Sizes cannot say which axes of a tensor hold them, since a layer may be as wide as the batch is
long. An axis holds them if it follows the mask's size when the reference runs at another.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from lab.engine.tape.tape import Tape

Axes = tuple[int, ...]
"""For each axis of a mask, that of a tensor. They are all one where its positions are flattened."""


@dataclass(frozen=True)
class Positions:
    """Those that count in one tensor of this `shape`. With no `kept`, all do."""

    shape: tuple[int, ...] = ()
    kept: Tensor | None = None  # it broadcasts to the shape

    def __call__(self, tensor: Tensor) -> Tensor:
        """The tensor with zeros at the positions that do not count."""
        if self.kept is None or tensor.numel() != prod(self.shape):
            return tensor
        hidden = ~self.kept.to(tensor.device)
        return tensor.reshape(self.shape).masked_fill(hidden, 0).reshape(tensor.shape)


@dataclass(frozen=True)
class Resized:
    """A run of the reference in which the mask's axes have other sizes."""

    sizes: tuple[int, ...]
    inputs: Mapping[str, Tensor]
    shapes: Mapping[str, torch.Size] = field(default_factory=dict)  # of its results


@dataclass(frozen=True)
class Mask:
    """True where a position counts. With no `kept`, all do, and so they do until it is `resized`.

    Calling it goes by sizes alone, which will do to recognise a tensor but not to judge one.
    """

    kept: Tensor | None = None
    resized: Resized | None = None

    def __call__(self, tensor: Tensor) -> Tensor:
        """The tensor with zeros wherever it may have positions that do not count."""
        return self._guessed(tensor.shape)(tensor)

    def finite(self, tensor: Tensor) -> Tensor:
        """Without the NaNs at those positions, which a weight of zero would spread."""
        kept = self._guessed(tensor.shape).kept
        return tensor if kept is None else tensor.masked_fill(~kept & ~tensor.isfinite(), 0)

    def of_result(self, name: str, tensor: Tensor) -> Tensor:
        """What is judged of an output, a gradient or an update."""
        return self.in_result(name, tensor.shape)(tensor)

    def in_result(self, name: str, shape: Sequence[int]) -> Positions:
        return self.positions(shape, self.resized.shapes.get(name, ()) if self.resized else ())

    def positions(self, shape: Sequence[int], resized: Sequence[int]) -> Positions:
        """Those of a tensor that has one shape on the inputs, and another on the resized ones."""
        if self.kept is None or self.resized is None or len(shape) != len(resized):
            return Positions()
        changes = list(zip(shape, resized, strict=True))
        sizes = zip(self.kept.shape, self.resized.sizes, strict=True)
        wanted = [(size, other) for size, other in sizes if size > 1]
        # An axis that kept its size is known only if no other is like it.
        known = {pair for pair in changes if pair[0] != pair[1] or changes.count(pair) == 1}
        if known.issuperset(wanted) and len(set(wanted)) == len(wanted):
            return _laid(self.kept.squeeze(), tuple(map(changes.index, wanted)), shape)
        if (flat := (self.kept.numel(), prod(self.resized.sizes))) in changes:
            return _laid(self.kept.flatten(), (changes.index(flat),), shape)
        return Positions()

    def on_tape(self, tape: Tape, resized: Tape) -> dict[int, Positions]:
        """The positions of each forward value that has some, given the tape of the resized run."""
        others, found = _by_origin(resized), {}
        for origin, values in _by_origin(tape).items():
            if len(values) == len(others[origin]):  # not so within a loop over the tokens
                for value, other in zip(values, others[origin], strict=True):
                    found[value] = self.positions(tape.shapes[value], resized.shapes[other])
        return found

    def possible_axes(self, shape: Sequence[int]) -> list[Axes]:
        """Where sizes alone would put the positions of a tensor, the likeliest first."""
        if self.kept is None:
            return []
        sizes, found = tuple(self.kept.shape), list[Axes]()
        if len(shape) == 4 and (shape[0], shape[2]) == sizes:
            found.append((0, 2))  # heads come before positions
        if tuple(shape[: len(sizes)]) == sizes:
            found.append(tuple(range(len(sizes))))
        elif len(shape) == 3 and (shape[1], shape[0]) == sizes:
            found.append((1, 0))
        elif len(sizes) > 1 and len(shape) == 2 and shape[0] == prod(sizes):
            found.append((0,) * len(sizes))
        return found

    def _guessed(self, shape: Sequence[int]) -> Positions:
        if self.kept is None or not (possible := self.possible_axes(shape)):
            return Positions()
        if len(set(possible[0])) == 1:
            return _laid(self.kept.flatten(), possible[0][:1], shape)
        return _laid(self.kept, possible[0], shape)


def _laid(kept: Tensor, axes: Axes, shape: Sequence[int]) -> Positions:
    padded = kept.reshape((*kept.shape, *[1] * (len(shape) - kept.ndim)))
    return Positions(tuple(shape), padded.movedim(tuple(range(len(axes))), axes))


def _by_origin(tape: Tape) -> defaultdict[Hashable, list[int]]:
    """The forward values in order, by what made them in any run of the same code."""
    found = defaultdict[Hashable, list[int]](list)
    for node in (node for node in tape.nodes if not node.is_backward):
        name = "view" if node.name == "_unsafe_view" else node.name
        for value in node.results:
            found[node.scope, name, len(tape.shapes[value])].append(value)
    return found
