"""The reference's values in one region, among which the candidate's values are sought."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lab.arithmetic import kinds
from lab.arithmetic.calls import Call, floats
from lab.arithmetic.decompositions import ATTENTION, steps_of
from lab.arithmetic.internals import OpOverload, TorchDispatchMode
from lab.engine.causes.mistakes import Site
from lab.engine.judge.measures import relative_error
from lab.engine.tape.layouts import Sketch, distance, layouts, sketch
from lab.engine.tape.masks import Mask
from lab.engine.thresholds import THRESHOLDS as T
from lab.frontends.pytorch.op_log import Op, are_identical


class _Group(NamedTuple):
    """The reference's tensors of one size, each with its value's number and two samples."""

    tensors: list[tuple[int, Tensor]]
    sketches: Sketch
    sorted_sketches: Sketch


@dataclass(frozen=True)
class Counterparts:
    """Values are numbers on the reference's tape."""

    site: Site
    tolerance: float  # the relative error within which two tensors are one
    mask: Mask
    taps: Mapping[int, Tensor]  # the candidate's own tensors that earlier values were pinned to
    _found: dict[tuple[Op, bool], int | None] = field(default_factory=dict)

    def of(self, op: Op, *, any_layout: bool = False) -> int | None:
        """The value that is nearest to an op's result, if it is within the tolerance.

        Its elements must be in the same order, but `any_layout` lets axes or columns move.
        """
        if op.value is None:
            return None
        if (op, any_layout) not in self._found:
            same = self.of(op) if any_layout else self._pinned_to(op.value)
            if same is None:
                tensor = op.value.cpu()
                same = self._rearranged(tensor) if any_layout else self._nearest(tensor)
            self._found[op, any_layout] = same
        return self._found[op, any_layout]

    def has(self, actual: Tensor) -> bool:
        """Whether the reference has these values, in this order."""
        return self._nearest(actual.cpu()) is not None

    def reorderings(self, actual: Tensor) -> list[tuple[int, Tensor]]:
        """The reference's tensors that seem to hold these values in any order, by their numbers."""
        group = self._by_size.get(actual.numel())
        if group is None or not actual.is_floating_point():
            return []
        own = self._sorted_sketch(actual.cpu())
        is_alike = np.linalg.norm(group.sorted_sketches - own, axis=1) <= (
            2 * self.tolerance * np.linalg.norm(own)
        )
        return list(compress(group.tensors, is_alike))

    def are_close(self, actual: Tensor, expected: Tensor) -> bool:
        """In any shape, with the elements in the same order."""
        return self._error(actual, expected) <= self.tolerance

    def _error(self, actual: Tensor, expected: Tensor) -> float:
        if actual.numel() != expected.numel() or actual.is_complex() != expected.is_complex():
            return math.inf
        actual = actual.cpu().reshape(expected.shape)
        if actual.is_complex():
            actual, expected = (torch.view_as_real(t.resolve_conj()) for t in (actual, expected))
        if not expected.is_floating_point():
            return 0.0 if torch.equal(actual.double(), expected.double()) else math.inf
        actual, expected = self.mask(actual.double()), self.mask(expected.double())
        is_hidden = torch.maximum(actual, expected) <= -T.mask_from  # which would dwarf the rest
        return relative_error(actual.masked_fill(is_hidden, 0), expected.masked_fill(is_hidden, 0))

    def _pinned_to(self, actual: Tensor) -> int | None:
        return next((value for value, tap in self.taps.items() if are_identical(actual, tap)), None)

    def _nearest(self, actual: Tensor) -> int | None:
        if (group := self._by_size.get(actual.numel())) is None:
            return None
        is_unlike = distance(group.sketches, self._sketch(actual)) > T.loose
        is_unlike &= group.sketches.any(1)  # a sample of zeros says nothing
        errors = [
            (self._error(actual, expected), value)
            for (value, expected), is_out in zip(group.tensors, is_unlike, strict=True)
            if not is_out
        ]
        error, value = min(errors, default=(math.inf, None))
        return value if error <= self.tolerance else None

    def _rearranged(self, actual: Tensor) -> int | None:
        for value, expected in self.reorderings(actual):
            for layout in layouts(expected, actual, None, permuted=True):
                if self.are_close(layout(actual), expected):
                    return value
        return None

    def _sketch(self, tensor: Tensor) -> Sketch:
        return sketch(self.mask(tensor.abs() if tensor.is_complex() else tensor))

    def _sorted_sketch(self, tensor: Tensor) -> Sketch:
        values = self.mask(tensor.abs() if tensor.is_complex() else tensor).float().numpy()
        return sketch(torch.from_numpy(np.sort(values, axis=None)))

    @cached_property
    def _by_size(self) -> dict[int, _Group]:
        found: dict[int, list[tuple[int, Tensor]]] = {}
        for value, tensor in (*sorted(self.site.values.items()), *self._inner_steps()):
            found.setdefault(tensor.numel(), []).append((value, tensor.detach()))
        return {
            size: _Group(
                tensors,
                np.stack([self._sketch(tensor) for _, tensor in tensors]),
                np.stack([self._sorted_sketch(tensor) for _, tensor in tensors]),
            )
            for size, tensors in found.items()
            if size
        }

    def _inner_steps(self) -> Iterator[tuple[int, Tensor]]:
        """The steps of whole kernels, which a candidate may write out, by the kernel's value."""
        values, leaves = self.site.values, self.site.piece.tape.leaves

        def fetch(value: int) -> Tensor:
            return values[value] if value in values else leaves[value].detach().cpu().double()

        for node in self.site.nodes(*kinds.COMPOUND, *ATTENTION):
            steps = _Steps()
            with suppress(Exception):  # then only the kernel's result can be a counterpart
                args, kwargs = node.arguments(fetch)
                with torch.no_grad(), steps:
                    node.op(*args, **kwargs)
            yield from ((node.results[0], tensor) for tensor in steps.results)


class _Steps(TorchDispatchMode):
    """Takes whole kernels apart, and keeps the result of each step."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[Tensor] = []

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        if call.name in ATTENTION:
            with self:
                return ATTENTION[call.name](call)
        if call.name in kinds.COMPOUND and (steps := steps_of(func)):
            with self:
                return steps(*call.args, **call.kwargs)
        results = call.on_copies().run()
        if not func.is_view:
            self.results += floats(results)
        return results
