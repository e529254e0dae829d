"""Causes that lie in how a kernel is called, not in its formula. Each is tested by more calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lab.arithmetic.internals import may_compile
from lab.arithmetic.mode import eagerly
from lab.engine.budget.reference import Tensors
from lab.errors import LabError
from lab.files.layout import listed
from lab.frontends.pytorch.arguments import is_same
from lab.frontends.pytorch.trial import Trial
from lab.probing.attempts import Bench, Status
from lab.probing.evidence import Evidence
from lab.probing.memory import FilledMemory
from lab.probing.sources import Kind
from lab.probing.space import Case, Context
from lab.probing.thresholds import LIMITS
from lab.results import Cause, role_of

_RUNS_DIFFER = Cause(
    name="runs_differ",
    text="two runs on the same input differ by more than rounding",
    fix="Look for a race, memory that is read before it is written, or state kept between calls.",
)
_STALE = "Key any cache on all that the result depends on, and reset buffers on every call."
_AFTER = Cause(name="earlier_call", text="its result depends on the call before", fix=_STALE)
_OF_CONTEXT = {
    Context.AFTER: _AFTER,
    Context.AFTER_EXAMPLE: _AFTER,
    Context.BEFORE: Cause(
        name="shared_buffer",
        text="a later call overwrites what it returned or saved for backward",
        fix="Allocate on every call, or return a copy.",
    ),
    Context.STRIDED_GRADIENT: Cause(
        name="strides",
        text="its backward pass is right only if the gradient that it is given is contiguous",
        fix="Call .contiguous() on that gradient, or use its strides.",
    ),
}


@dataclass(frozen=True)
class Inquiry:
    """Into one failing case."""

    bench: Bench
    case: Case
    trial: Trial
    evidence: Evidence

    def causes(self) -> list[Cause]:
        """The first that holds. It accounts for any pattern that the judge sees in the error."""
        with suppress(LabError):  # the candidate refuses a variant, which then shows nothing
            for test in (self._unwritten, self._unsteady, self._ignored, self._setting):
                if cause := next(test(), None):
                    return [cause]
        return []

    def observations(self) -> list[Cause]:
        """What the fault depends on, for when nothing explains it."""
        case, space = self.case, self.bench.space
        if case.changes and self._passes(replace(case, changes=())):
            fix = (
                f"Make it handle {' and '.join(map(str, case.changes))}, or bound them by `ranges`."
            )
            text = "it is right on ordinary values of the same shape"
            return [Cause(name="values", text=text, fit=0.0, fix=fix)]
        for index, other in self._other_sizes():
            if self._passes(resized := case.resized(index, other)):
                name, axis = space.dimensions[index].axes[0]
                size = space.shapes(resized)[name][axis]
                text = f"it is right where {name}.shape[{axis}] is {size}"
                fix = "Look at the last tile, the masks and the loop bounds along that axis."
                return [Cause(name="size", text=text, fit=0.0, fix=fix)]
        return []

    @cached_property
    def needs_context(self) -> bool:
        return self.case.context is not None and self._passes(replace(self.case, context=None))

    def _other_sizes(self) -> Iterator[tuple[int, int]]:
        """One step less, the longest dimension first, and then the sizes given."""
        sizes, dimensions = self.case.sizes, self.bench.space.dimensions
        order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
        less = [(i, dimensions[i].nearest(sizes[i] - dimensions[i].allowed.step)) for i in order]
        given = [(i, dimensions[i].size) for i in order]
        return ((i, size) for i, size in dict.fromkeys(less + given) if size != sizes[i])

    def _unwritten(self) -> Iterator[Cause]:
        """Values that follow what `torch.empty` is filled with."""
        poisoned = self._reruns[0]
        with eagerly() if may_compile() else nullcontext(), FilledMemory(poisoned=False):
            clean = self.bench.run(self.trial.inputs, self.case, poisoned=False)
        zeroed = self.evidence.results(clean)
        for name, tensor in poisoned.items():
            if name not in zeroed or tensor.shape != zeroed[name].shape:
                continue
            dtype = self.trial.run.results[name].dtype
            is_number = dtype.is_floating_point or dtype == torch.bool
            marked = tensor.isnan() if is_number else tensor == torch.iinfo(dtype).max
            count = int((marked & (zeroed[name] == zeroed[name]) & (zeroed[name] != tensor)).sum())
            if count and all(_are_same(poisoned, rerun) for rerun in self._reruns[1:]):
                share = "part of " if count < tensor.numel() else ""
                yield Cause(
                    name="unwritten",
                    text=f"{share}{name} comes from memory that was never written",
                    fix="Write skipped rows and the last tile too, or start from zeros.",
                )

    def _unsteady(self) -> Iterator[Cause]:
        if any(self.evidence.differ(self.evidence.actual, rerun) for rerun in self._reruns):
            yield _RUNS_DIFFER

    def _ignored(self) -> Iterator[Cause]:
        """Inputs that move the reference's outputs, and not one bit of the candidate's.

        It is tested on the inputs given, since a kernel may read nothing of a tiny one.
        """
        bench, sources = self.bench, self.bench.space.sources
        plain, ignored = _outputs(bench.first.run.results), list[str]()
        if not plain or not all(tensor.isfinite().all() for tensor in plain.values()):
            return
        for name in list(sources)[: LIMITS.ignored]:
            inputs = copy(bench.first.inputs)
            other = _other(inputs.tensors[name], sources[name].kind)
            inputs.tensors = inputs.tensors | {name: other}
            if _are_same(plain, (trial := bench.run(inputs)).run.results):
                before, after = bench.evidence(bench.first), bench.evidence(trial)
                if before.differ(_outputs(after.expected), before.expected):
                    ignored.append(name)
        if ignored and self.case.context is Context.AFTER and len(ignored) == len(sources):
            text = f"it returns the result of an earlier call, whatever is in {listed(ignored, 3)}"
            yield Cause(name="earlier_call", text=text, fix=_STALE)
        elif ignored:
            text = f"its result does not change with {listed(ignored, 3)}, as the reference's does"
            yield Cause(name="ignored_input", text=text, fix="See that the kernel reads it.")

    def _setting(self) -> Iterator[Cause]:
        case = self.case
        if case.context and self.needs_context:
            yield _OF_CONTEXT[case.context]
        is_strided = any(not t.is_contiguous() or t.storage_offset() for t in self._dense.values())
        if is_strided and self._passes_when_contiguous():
            yield Cause(
                name="strides",
                text="it is right on a contiguous copy of the same values",
                fix="Use each input's own strides and offset, or call .contiguous() first.",
            )

    def _passes(self, case: Case) -> bool:
        return self.bench.attempt(case).status is Status.ROUNDING

    def _passes_when_contiguous(self) -> bool:
        inputs = copy(self.trial.inputs)
        inputs.tensors = inputs.tensors | {
            name: t.clone(memory_format=torch.contiguous_format) for name, t in self._dense.items()
        }
        return (
            self.bench.judged(self.case, self.bench.run(inputs, self.case)).status
            is Status.ROUNDING
        )

    @property
    def _dense(self) -> Tensors:
        return {name: self.trial.inputs.tensors[name] for name in self.bench.space.sources}

    @cached_property
    def _reruns(self) -> list[Tensors]:
        runs = (self.bench.run(self.trial.inputs, self.case) for _ in range(LIMITS.repeats))
        return [self.evidence.results(trial) for trial in runs]


def _outputs(results: Tensors) -> Tensors:
    return {name: tensor for name, tensor in results.items() if role_of(name) == "output"}


def _are_same(first: Tensors, second: Tensors) -> bool:
    return all(name in second and is_same(t, second[name]) for name, t in first.items())


def _other(tensor: Tensor, kind: Kind) -> Tensor:
    """Other values that are as valid, as far as can be told."""
    values = tensor.detach()
    if kind is not Kind.REAL:
        return values.flatten().roll(1).view(values.shape).requires_grad_(tensor.requires_grad)
    draws = torch.rand(values.shape, generator=torch.Generator().manual_seed(0))
    return (0.25 + draws / 2).to(values).requires_grad_(tensor.requires_grad)
