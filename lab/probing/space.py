"""All the inputs that the example stands for, and the recipe for one of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Generator, Tensor

from lab.files.layout import listed
from lab.frontends.pytorch.candidate import Candidate
from lab.probing.axes import Accepts, Bounds, Dimension, dimensions
from lab.probing.example import Example, Values
from lab.probing.sources import Kind, Source
from lab.probing.thresholds import LIMITS
from lab.probing.variations import Variation
from lab.probing.witness import Witness

FAMILIES = (
    "sizes",
    "strides",
    "magnitudes",
    "offsets",
    "signs",
    "zeros",
    "ties",
    "masks",
    "indices",
    "padding",
    "calls",
)
"""The kinds of input that a user can leave out."""


class Context(Enum):
    """What else happens around the call. The value reads after a description of the inputs."""

    AFTER = "after a call on other values"
    AFTER_EXAMPLE = "after a call on the inputs given"
    BEFORE = "once it has been called again"
    STRIDED_GRADIENT = "with an upstream gradient that is not contiguous"


@dataclass(frozen=True)
class Change:
    variation: Variation
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.variation.text} in {listed(self.names, 3)}"

    def narrowed(self) -> Iterator[Change]:
        """The same, made to one tensor alone."""
        if len(self.names) > 1 and not self.variation.is_shared:
            yield from (replace(self, names=(name,)) for name in self.names)


@dataclass(frozen=True)
class Case:
    """How to make one input."""

    sizes: tuple[int, ...]  # of the space's dimensions
    seed: int | None = None  # None keeps the example's own values
    changes: tuple[Change, ...] = ()
    layout: Change | None = None
    context: Context | None = None
    is_forward_only: bool = False  # where the reference has no sound gradient

    @property
    def parts(self) -> tuple[Change, ...]:
        return (*self.changes, self.layout) if self.layout else self.changes

    def resized(self, index: int, size: int) -> Case:
        return replace(self, sizes=(*self.sizes[:index], size, *self.sizes[index + 1 :]))


class Space:
    def __init__(
        self,
        example: Example,
        sizes: Bounds | None,  # None keeps them all
        ranges: Mapping[str, tuple[float, float]],
        candidate: Callable[..., Any],
        is_late: Callable[[], bool],
    ) -> None:
        self.example, self._bounds, self._is_late = example, sizes, is_late
        self._candidate, self.witness = candidate, Witness(example, candidate)
        self.sources = {n: Source.of(n, t, ranges.get(n)) for n, t in example.tensors.items()}
        self._shapes = {name: tensor.shape for name, tensor in example.tensors.items()}

    @cached_property
    def dimensions(self) -> list[Dimension]:
        def asking(takes: Callable[[Values], bool]) -> Accepts:
            return lambda moved, sizes: (
                not self._is_late() and takes(self._values(moved, Case(tuple(sizes))))
            )

        if self._bounds is None:
            return []
        accepts = asking(lambda values: self.example.results(values) is not None)
        numbers = self.example.numbers
        return dimensions(self._shapes, numbers, self._bounds, accepts, asking(self._runs))

    @property
    def given(self) -> Case:
        """The example itself."""
        return Case(tuple(dimension.size for dimension in self.dimensions))

    def named(self, *kinds: Kind) -> tuple[str, ...]:
        return tuple(name for name, source in self.sources.items() if source.kind in kinds)

    def values(self, case: Case) -> Values:
        is_given = replace(case, is_forward_only=False) == self.given
        return {} if is_given else self._values(self.dimensions, case)

    def shapes(self, case: Case) -> dict[str, list[int]]:
        return self._resized(self.dimensions, case.sizes)

    def elements(self, case: Case) -> int:
        return sum(map(prod, self.shapes(case).values()))

    def describe(self, case: Case) -> str:
        """A phrase such as "x [3, 33] and w [33], with rows of zeros in x"."""
        shapes = listed([f"{name} {shape}" for name, shape in self.shapes(case).items()], 4)
        changes = " and ".join(map(str, case.parts))
        phrases = [shapes or "the inputs given", changes and f"with {changes}"]
        return ", ".join(filter(None, [*phrases, case.context and case.context.value]))

    def families(self, case: Case) -> list[str]:
        found = [change.variation.family for change in case.parts]
        if case.context:
            found.append("strides" if case.context is Context.STRIDED_GRADIENT else "calls")
        is_resized = case.sizes != self.given.sizes
        return list(dict.fromkeys(found)) or ["sizes" if is_resized else "the sizes given"]

    def _resized(self, moved: Sequence[Dimension], sizes: Sequence[int]) -> dict[str, list[int]]:
        shapes = {name: list(shape) for name, shape in self._shapes.items()}
        for dimension, size in zip(moved, sizes, strict=True):
            for name, axis in dimension.axes:
                shapes[name][axis] = shapes[name][axis] // dimension.size * size
        return shapes

    def _values(self, moved: Sequence[Dimension], case: Case) -> Values:
        shapes, generator = self._resized(moved, case.sizes), Generator()
        generator.manual_seed(case.seed or 0)
        values: dict[str, Any] = {}
        for name, source in self.sources.items():
            shape = shapes[name]
            values[name] = source.cut(shape) if case.seed is None else source.draw(shape, generator)
            if source.kind is Kind.WHOLE:
                values[name] = self._within_axes(name, values[name], shapes)
        for change in case.changes:
            firsts: dict[torch.Size, Tensor] = {}
            for name in change.names:
                first = firsts.setdefault(values[name].shape, values[name])
                start = first if change.variation.is_shared else values[name]
                values[name] = change.variation.change(start, generator)
        for name, source in self.sources.items():
            device = self.example.inputs.tensors[name].device
            values[name] = source.finished(values[name]).to(device).contiguous()
        for name in case.layout.names if case.layout else ():
            assert case.layout
            values[name] = case.layout.variation.change(values[name], generator)
        for dimension, size in zip(moved, case.sizes, strict=True):
            values |= dict.fromkeys(dimension.numbers, size)
        return values

    def _within_axes(self, name: str, values: Tensor, shapes: Mapping[str, list[int]]) -> Tensor:
        """Whole numbers may index an axis or give a length along it, so they follow its size."""
        source = self.sources[name]
        top = int(source.quantiles[-1])
        if top < 1 or source.example.dtype not in (torch.int32, torch.int64):
            return values
        axes = sorted(self._axes_from(top, name, shapes))
        scales = [(new - (top < old)) / (old - (top < old)) for old, new in axes]
        # It grows with the axis that it fits most closely, but must fit all that it may refer to.
        most = min((new - (top < old) for old, new in axes), default=top)
        reach = min(round(top * scales[0]), most) if axes else top
        scaled = (values.double() * (reach / top)).round().long()
        return values if reach == top else scaled.where(values > 0, values)

    def _axes_from(
        self, top: int, own: str, shapes: Mapping[str, list[int]]
    ) -> Iterator[tuple[int, int]]:
        """The old and new size of each axis of the other tensors that is at least this long."""
        for name in self._shapes.keys() - {own} or {own}:
            sizes = zip(self._shapes[name], shapes[name], strict=True)
            yield from ((old, new) for old, new in sizes if old >= top)

    def small(self, case: Case, spared: int | None = None, limit: int = LIMITS.elements) -> Case:
        """With its longest dimensions halved, to odd sizes, until it has few elements."""
        stuck = {spared}
        while self.elements(case) > limit and len(stuck - {None}) < len(case.sizes):
            index = max(set(range(len(case.sizes))) - stuck, key=case.sizes.__getitem__)
            size = self.dimensions[index].nearest(case.sizes[index] // 2 | 1)
            smaller = case.resized(index, size)
            if 2 < size < case.sizes[index] and self.takes(smaller):
                case = smaller
            else:
                stuck.add(index)
        return case

    def takes(self, case: Case) -> bool:
        """Whether the reference runs on it."""
        return self.example.results(self.values(case)) is not None

    def runs(self, case: Case) -> bool:
        """Whether the candidate's forward pass does."""
        return self._runs(self.values(case))

    def _runs(self, values: Values) -> bool:
        try:
            self.witness.admit(inputs := self.example.given(values))
            Candidate(self._candidate, inputs, 0).call({}, None, [])
        except Exception:
            return False
        return True
