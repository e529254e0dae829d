"""State that a module keeps outside its buffers, as with `self.cache = keys`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lab.engine.budget.reference import in_float64
from lab.engine.judge.measures import relative_error
from lab.engine.tape.layouts import Layout, layouts
from lab.engine.tape.masks import Mask
from lab.engine.tape.trace import trace
from lab.engine.thresholds import THRESHOLDS as T
from lab.files.pairing import pair_names
from lab.frontends.pytorch.arguments import is_same
from lab.frontends.pytorch.definition import Aftermath, Definition
from lab.frontends.pytorch.references import WithModules, referred
from lab.results import state_name


@dataclass(frozen=True)
class Counterpart:
    """Where the candidate holds one of the reference's attributes."""

    name: str
    layout: Layout | None = None  # None if it has only the name and shape, and other values
    index: int | None = None  # along a first axis that stacks several

    def __call__(self, held: Mapping[str, Tensor]) -> Tensor:
        tensor = held[self.name] if self.index is None else held[self.name][self.index]
        return self.layout(tensor) if self.layout else tensor


class AttributeState:
    """What one call of the reference leaves in plain attributes, and in buffers that it grows."""

    def __init__(self, reference: Definition, seed: int) -> None:
        held = reference.modules.attributes()
        self._reference = replace(
            reference, wanted=(), upstream={}, on_return=lambda _: None, copied=held.keys()
        )
        self._seed = seed
        self._left = self._left_by(reference.function)
        self.written = {name: t for name, t in self._left.items() if name not in reference.state}

    def counterparts(self, held: Mapping[str, Tensor], mask: Mask) -> dict[str, Counterpart]:
        """By value among what the candidate wrote, in any name and layout, or else by name."""
        namesakes = {name: own for own, name in pair_names(held, self.written, lone=False).pairs}
        found = dict[str, Counterpart]()
        for name in self.names:
            finish, own = partial(mask.of_result, state_name(name)), namesakes.get(name)
            expected = finish(self.written[name])
            # Another's namesake is spoken for, or caches that were swapped would pass.
            spare = [each for each in held if each not in namesakes.values()]
            for choices in [own] if own else [], spare:
                ways = [way for each in choices for way in _ways(each, held[each], expected)]
                gaps = [_gap(finish(way(held)), expected) for way in ways]
                if min(gaps, default=1) <= T.tight_most:
                    found.setdefault(name, ways[gaps.index(min(gaps))])
                    break
            if own and held[own].shape == expected.shape:
                found.setdefault(name, Counterpart(own))
        return found

    @cached_property
    def names(self) -> list[str]:
        """The attributes that are state."""
        return [name for name in self.written if name not in self.tables]

    @cached_property
    def tables(self) -> set[str]:
        """What it memoises: tensors that hold no data, and that a second call leaves alone."""
        with suppress(Exception):  # with no tape or no second call, none is known to be a table
            if self._left and (tables := self._left.keys() - self._holding_data()):
                again = self._left_by(_twice(self._reference.function))
                return {name for name in tables if is_same(self._left[name], again[name])}
        return set()

    def is_read(self, name: str) -> bool:
        """Whether the next call's outputs depend on an attribute."""
        modules = self._reference.modules

        def disturb() -> None:
            tensor = modules.attributes()[name]
            uneven = torch.arange(1.0, tensor.numel() + 1).sin().reshape(tensor.shape)
            step = uneven if tensor.is_floating_point() else 1
            modules.set_attributes({name: (tensor + step).to(tensor.dtype)})

        try:
            disturbed = self._outputs(_twice(self._reference.function, disturb))
        except (IndexError, RuntimeError):
            return True
        return not all(is_same(disturbed[key], t) for key, t in self._second_outputs.items())

    @cached_property
    def carries_over(self) -> bool:
        """Whether a second call gives other outputs than the first, as with a cache that grows."""
        first = self.first_outputs
        try:
            return not all(is_same(first[key], t) for key, t in self._second_outputs.items())
        except (IndexError, RuntimeError):
            return True

    @cached_property
    def numbers_after_two_calls(self) -> Mapping[str, float]:
        """The reference's Python numbers after two calls. Empty if the second one fails."""
        left = list[Aftermath]()
        twice = _twice(self._reference.function)
        run = replace(self._reference, function=twice, select=lambda _: {}, on_return=left.append)
        with suppress(Exception):
            in_float64(run.without_copies, self._seed)
        return left[0].counts.after if left else {}

    @cached_property
    def first_outputs(self) -> dict[str, Tensor]:
        return self._outputs(self._reference.function)

    @cached_property
    def _second_outputs(self) -> dict[str, Tensor]:
        return self._outputs(_twice(self._reference.function))

    def _outputs(self, function: Callable[..., Any]) -> dict[str, Tensor]:
        run = replace(self._reference, function=function, select=lambda outputs: outputs.tensors)
        return in_float64(run.without_copies, self._seed)

    def _left_by(self, function: Callable[..., Any]) -> dict[str, Tensor]:
        left = dict[str, Tensor]()

        def note(after: Aftermath) -> None:
            before = self._reference.state
            grown = {
                n: t
                for n, t in after.tensors.items()
                if n in before and t.numel() > before[n].numel()
            }
            left.update({n: t.detach().clone() for n, t in {**grown, **after.attributes}.items()})

        run = replace(self._reference, function=function, select=lambda _: {}, on_return=note)
        in_float64(run.without_copies, self._seed)
        return left

    def _holding_data(self) -> set[str]:
        """One whole number is taken for a length, such as that of a table."""
        wanted = [state_name(name) for name in self._left]
        run = replace(self._reference, select=lambda _: {}, wanted=wanted)
        found = trace(run.traceable(Mask()), self._seed)
        data = found.tape.activations - found.tape.tables
        return {
            name
            for name, tensor in self._left.items()
            if found.results[state_name(name)] in data
            and (tensor.is_floating_point() or tensor.numel() > 1)
        }


def _twice(function: Callable[..., Any], between: Callable[[], None] = lambda: None) -> Any:
    """A function that gives the results of a second call on the same inputs."""

    def second_call(*args: Any, **kwargs: Any) -> Any:
        function(*args, **kwargs)
        between()
        return function(*args, **kwargs)

    return WithModules(second_call, dict(referred(function)))


def _ways(name: str, held: Tensor, expected: Tensor) -> Iterator[Counterpart]:
    if held.is_floating_point() != expected.is_floating_point():
        return
    is_stack = held.ndim > 1 and held.shape[1:].numel() == expected.numel() and len(held) > 1
    for index in (None, *range(len(held) if is_stack else 0)):
        part = held if index is None else held[index]
        if part.numel() == expected.numel():
            yield Counterpart(name, Layout(expected.shape), index)
        for layout in layouts(expected, part, None, permuted=False):
            yield Counterpart(name, layout, index)


def _gap(actual: Tensor, expected: Tensor) -> float:
    if not expected.is_floating_point():
        return float(not torch.equal(actual.long(), expected.long()))
    gap = relative_error(actual.double(), expected.double())
    return gap if gap < 1 else 1.0
