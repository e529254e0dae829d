"""What a mismatch on a made-up input must show before it counts.

A search tries dozens of inputs, and hard ones, so it asks for more than one check does: that the
reference itself is sound there, and that the error is well beyond what a backward-stable kernel
could make.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.calls import Call
from lab.arithmetic.internals import OpOverload, TorchDispatchMode
from lab.engine.budget.reference import Reference, Tensors, in_float64, widen
from lab.engine.budget.residual import difference, rms, special_mismatches
from lab.errors import LabError, first_line
from lab.formats import get_format
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.memory import check_results
from lab.frontends.pytorch.trial import Trial
from lab.probing.thresholds import LIMITS

Sizes = Mapping[str, float]
"""The RMS of each result."""

_FP32 = get_format("fp32")


class Evidence:
    def __init__(self, trial: Trial, usual: Sizes, example: Inputs) -> None:
        self._trial, self._usual, self._example = trial, usual, example
        self._writes = _RepeatedWrites()
        check_results(trial.run.results)
        try:
            with self._writes:
                self.reference = Reference(self._program, trial.arithmetic, trial.seed)
        except Exception as error:
            raise LabError(f"The reference fails: {first_line(error)}") from error
        self.expected = self.reference.expected
        self._shapes = {name: tensor.shape for name, tensor in self.expected.items()}
        self.actual = self.results(trial)

    def results(self, trial: Trial) -> dict[str, Tensor]:
        """What is judged of any run on these inputs."""
        return widen(trial.masked(trial.comparable(self._shapes, self.expected.__getitem__)))

    @cached_property
    def unsound(self) -> list[str]:
        """The results for which the reference, run in the dtype, is no guide to itself."""
        if self._writes.seen or self._needs_float64():
            return list(self.actual)
        is_finite = all(t.isfinite().all() for t in self._floats(self._trial.inputs).values())
        return [name for name in self.actual if not self._is_sound(name, is_finite)]

    @cached_property
    def is_clear(self) -> bool:
        """Whether the candidate errs by several times as much as a right kernel could."""
        if not self._trial.corresponds(self._shapes):
            return True
        if any(t.shape != self._shapes[name] for name, t in self.actual.items()):
            return True
        return self.differ(self.actual, self.expected)

    def differ(self, first: Tensors, second: Tensors) -> bool:
        """Whether two sets of results on these inputs are clearly more than rounding apart."""
        names = [
            name
            for name, tensor in first.items()
            if name in second and tensor.shape == second[name].shape == self._shapes[name]
        ]
        if any(special_mismatches(first[name], second[name]).any() for name in names):
            return True
        budgets = dict(self.reference.budgets(LIMITS.pairs))
        errors = {n: self._felt(n, difference(first[n], second[n])) for n in names if n in budgets}
        excuses = self._right_errors()
        while errors := {n: e for n, e in errors.items() if not budgets[n].covers(e)}:
            if (own := next(excuses, None)) is None:
                return True
            # A result so ill-conditioned that rounding ruins it says nothing about the kernel.
            ruined = [
                n for n, e in own.items() if rms(e) > LIMITS.ruined * rms(self.expected[n]) > 0
            ]
            errors = {name: error for name, error in errors.items() if name not in ruined}
            for name in errors.keys() & own.keys():
                # Equal rows round alike, so an error of this size may also scale the whole.
                budgets[name] = replace(budgets[name].widened(own[name]), scale=inf)
        return False

    def _felt(self, name: str, error: Tensor) -> Tensor:
        """A share of the error, without what would be lost in rounding results of the usual size.

        Far out on a sigmoid's tail, a right kernel may give 0 for 1e-12.
        """
        roundoff = min(self.reference.arithmetic.storage_format.unit_roundoff, _FP32.unit_roundoff)
        floor = roundoff * self._usual.get(name, 0.0) * self._shrinkage
        error = error / LIMITS.margin
        return error.masked_fill(error.abs() <= floor, 0)

    @cached_property
    def _shrinkage(self) -> float:
        """By how much smaller inputs may have made the results smaller."""
        factor, given = 1.0, self._floats(self._example)
        for name, tensor in self._floats(self._trial.inputs).items():
            factor *= min(rms(tensor) / usual, 1.0) if (usual := rms(given[name])) else 1.0
        return factor

    def _right_errors(self) -> Iterator[Tensors]:
        """The reference's own in the dtype, and those of inputs that are off by a rounding or two.

        What even the least nudge does is a jump, as at a tie, and is no excuse.
        """
        yield self._errors(self._in_dtype)
        roundoff = self.reference.arithmetic.storage_format.unit_roundoff
        step = max(LIMITS.nudge * roundoff, LIMITS.jump**2 * LIMITS.least_nudge)
        for draw in range(LIMITS.pairs):
            errors = self._errors(self._nudged(step, draw))
            jumps = {} if self._is_huge else self._errors(self._nudged(LIMITS.least_nudge, draw))
            for name in errors.keys() & jumps.keys():
                errors[name].masked_fill_(LIMITS.jump * jumps[name].abs() > errors[name].abs(), 0)
            yield errors

    def _errors(self, run: Tensors) -> Tensors:
        shared = (name for name, t in run.items() if t.shape == self._shapes.get(name))
        return {name: difference(run[name], self.expected[name]) for name in shared}

    def _nudged(self, step: float, draw: int) -> Tensors:
        """The exact results with each input and upstream gradient off by up to this share."""
        inputs, definition = copy(self._trial.inputs), self._trial.definition
        generator = torch.Generator().manual_seed(draw)

        def moved(x: Tensor) -> Tensor:
            shares = 2 * torch.rand(x.shape, generator=generator, dtype=torch.float64) - 1
            return x.double() * (1 + step * shares)

        inputs.tensors = inputs.tensors | {
            name: moved(tensor).requires_grad_(inputs.tensors[name].requires_grad)
            for name, tensor in self._floats(inputs).items()
        }
        upstream = {name: moved(gradient) for name, gradient in definition.upstream.items()}
        try:
            run = in_float64(
                replace(definition, inputs=inputs, upstream=upstream), self._trial.seed
            )
        except Exception:  # it checks its inputs exactly, as for symmetry
            return {}
        return self._trial.masked(run)

    @cached_property
    def _in_dtype(self) -> Tensors:
        return self.reference.native or self.reference.own_runs[False]

    def _is_sound(self, name: str, has_finite_inputs: bool) -> bool:
        own, expected = self._in_dtype.get(name), self.expected[name]
        if own is None or own.shape != expected.shape or special_mismatches(own, expected).any():
            return False
        if has_finite_inputs and expected.isnan().any():
            return False
        error = difference(own, expected)
        if rms(error) <= LIMITS.sound * rms(expected):
            return True
        return self.reference.budgets(LIMITS.pairs)[name].covers(error)  # as a true zero is

    def _needs_float64(self) -> bool:
        """Some of torch's kernels hold a huge value's square in float64. No other need do so."""
        if not self._is_huge:
            return False
        self.reference.budgets(LIMITS.pairs)
        return self.reference.overflow is not None

    @cached_property
    def _is_huge(self) -> bool:
        """Whether a value's square leaves float32, and even the least nudge moves it far."""
        tensors = self._floats(self._trial.inputs).values()
        return any(t.nan_to_num(0, 0, 0).max() > LIMITS.huge / 100 for t in tensors)

    def _program(self, dtype: torch.dtype) -> Tensors:
        return self._trial.masked(self._trial.definition(dtype))

    @staticmethod
    def _floats(inputs: Inputs) -> dict[str, Tensor]:
        return {
            name: tensor.detach().cpu().double()
            for name, tensor in inputs.tensors.items()
            if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel()
        }


class _RepeatedWrites(TorchDispatchMode):
    """Notices a scatter of several values to one place, where torch leaves open which one wins."""

    seen = False

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        results = call.run()
        key = {"index_put": "values", "index_copy": "source", "scatter": "src"}.get(call.name)
        if key and isinstance(call[key], Tensor) and not (call["accumulate"] or call["reduce"]):
            read = _read_back(call, call.written()[0] if call.written() else results)
            written = call[key][tuple(map(slice, read.shape))] if key == "src" else call[key]
            self.seen |= bool(((read != written) & (written == written)).any())
        return results


def _read_back(call: Call, target: Tensor) -> Tensor:
    if call.name == "index_put":
        read: Tensor = torch.ops.aten.index.Tensor(target, call["indices"])
        return read
    select = target.gather if call.name == "scatter" else target.index_select
    return select(call["dim"], call["index"])
