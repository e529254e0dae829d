"""The plain definition in float64, and what rounding can do to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lab.arithmetic.mode import ArithmeticMode
from lab.engine.budget.audit import Audit
from lab.engine.budget.limits import Budget, Spread
from lab.engine.budget.noise import Noise
from lab.engine.budget.promotion import Watch, dry_run, exclusively, promoted
from lab.engine.budget.rounded_factors import with_rounded_factors
from lab.engine.budget.tables import ReferenceEmulation
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError, first_line
from lab.formats import Format, get_format
from lab.requests import Arithmetic, get_arithmetic

Tensors = Mapping[str, Tensor]
Program = Callable[[torch.dtype], Tensors]
"""Runs a definition on fresh copies of its inputs, cast to the dtype, and names its results."""

Rows = Mapping[str, slice]
"""By a tensor's name. A row runs along its last axis, and a tensor that is not named is whole."""

_Mode = TypeVar("_Mode", bound=ArithmeticMode)

NATIVE = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Reference:
    """A program's float64 results and their budgets in one arithmetic.

    Samples are drawn on demand and kept, so candidates of one arithmetic can share a Reference.
    `expected` saves the float64 run, for a program that casts nothing and changes nothing outside.
    """

    def __init__(
        self,
        program: Program,
        arithmetic: str | Arithmetic,
        seed: int = 0,
        *,
        expected: Tensors | None = None,
    ) -> None:
        self.program = program
        self.arithmetic = get_arithmetic(arithmetic)
        self.seed = seed
        self._watch = Watch()
        self.expected = widen(expected) if expected else in_float64(program, seed, self._watch)
        self.overflow: str | None = None  # the first op that leaves the storage format's range
        self.unmodelled: set[str] = set()
        # Results that are stored more narrowly than computed, as the gradient of a bf16 input is.
        self.stored_in: Mapping[str, Format] = {}
        # float32 is quicker, and its own rounding is lost in noise of 16 bits or fewer.
        is_narrow = self.arithmetic.storage_format.mantissa_bits <= 10
        self._compute_dtype = torch.float32 if is_narrow else torch.float64
        if self._watch.needs_float64:
            self._compute_dtype = torch.float64
        self.gain = _gain(self.arithmetic)
        self._levels: dict[Any, Tensor] = {}
        self._budgets: dict[int, dict[str, Budget]] = {}
        self._drawn = 0

    def budgets(self, pairs: int = T.pairs[0]) -> dict[str, Budget]:
        """The budget of each tensor that has elements, from this many pairs of noisy runs."""
        if pairs not in self._budgets:
            for plus, minus in self.pairs(range(self._drawn, pairs)):
                for name in self._spreads.keys() & plus.keys() & minus.keys():
                    self._spreads[name].add(plus[name], minus[name])
                self._drawn += 1
            self._budgets[pairs] = {
                name: spread.budget(self.stored_in.get(name, self.arithmetic.storage_format))
                for name, spread in self._spreads.items()
                if spread.expected.numel()
            }
        return self._budgets[pairs]

    @cached_property
    def _spreads(self) -> dict[str, Spread]:
        return {name: Spread(t, self.gain) for name, t in self.expected.items()}

    @property
    def notes(self) -> list[str]:
        """What the budget could not model."""
        notes = [f"{op} has no rule, so it is only rounded on output." for op in self.unmodelled]
        if self._watch.leaves_torch:
            notes.append("The budget cannot see the rounding of the reference's NumPy or JAX ops.")
        return sorted(notes)

    def on_rows(self, rows: Rows) -> Reference:
        """The same for some rows of its tensors, whose budgets would not fit in memory at once."""
        return _Slab(self, rows)

    def budget(self, name: str) -> Tensor:
        """The error that each element of one tensor may have."""
        return self.budgets()[name].limit

    def pairs(self, indices: range) -> Iterator[tuple[Tensors, Tensors]]:
        """Runs with equal and opposite noise. The same index always gives the same pair."""
        for index in indices:
            yield self._noisy(index, self.gain), self._noisy(index, -self.gain)

    @cached_property
    def own_runs(self) -> dict[bool, Tensors]:
        """The program's results in the arithmetic itself, by whether the run was native."""
        runs = {False: self.emulated(self.arithmetic)}
        if self.arithmetic.name in NATIVE:
            runs[True] = self.native
        return runs

    @cached_property
    def native(self) -> Tensors:
        """Its results in torch's own dtype. There are none if it cannot run so."""
        return self._native() if self.arithmetic.name in NATIVE else {}

    def ports(self) -> Iterator[Tensors]:
        """The float64 results of other right ways to write the program."""
        for inverts in (False, True):
            port = partial(with_rounded_factors, self.program, self.arithmetic, inverts)
            yield in_float64(port, self.seed)

    @cached_property
    def quantised(self) -> Tensors:
        """The results with the arithmetic's operand quantiser, and no other rounding."""
        operands = self.arithmetic.operands
        return self.emulated(Arithmetic(storage="fp64", operands=operands, accumulator="exact"))

    def audit(self, native: bool) -> Audit:
        """Go through one of `own_runs` op by op."""
        audit = Audit()
        if native:
            self._native(audit)
        else:
            self.emulated(self.arithmetic, audit)
        return audit

    def emulated(self, arithmetic: Arithmetic, audit: Audit | None = None) -> Tensors:
        """The program's results in any arithmetic."""
        return widen(self._run(lambda: ReferenceEmulation(arithmetic, self.seed), audit)[1])

    def _native(self, audit: Audit | None = None) -> Tensors:
        try:
            with (
                exclusively(),
                audit or nullcontext(),
                dry_run(self.seed, undo=self._watch.was_needed),
            ):
                results = self.program(NATIVE[self.arithmetic.name])
        except Exception:  # a reference owes us only float64; without this run, nothing is excused
            return {}
        return widen(results)

    def _noisy(self, index: int, gain: float) -> Tensors:
        seed = self.seed * 1024 + index + 1
        try:
            noise, results = self._run(lambda: Noise(self.arithmetic, seed, gain, self._levels))
        except Exception as error:
            if not self._runs_without_noise(seed):
                raise LabError(
                    f"The lab cannot follow the reference's ops to draw its budget: "
                    f"{first_line(error).rstrip('.')}. The reference itself runs in float64."
                ) from error
            raise LabError(
                f"The reference fails when its values move by a rounding error: "
                f"{first_line(error)}. Write it in plain torch ops, without exact checks."
            ) from error
        if noise.unmodelled and self._compute_dtype != torch.float64:
            # Whole kernels, such as an LSTM's, often come apart into known ops in float64.
            self._compute_dtype, self._levels = torch.float64, {}
            return self._noisy(index, gain)
        self.overflow = self.overflow or noise.overflow
        self.unmodelled |= noise.unmodelled
        return {name: tensor.detach() for name, tensor in results.items()}

    def _runs_without_noise(self, seed: int) -> bool:
        try:
            self._run(lambda: Noise(self.arithmetic, seed, 0.0, {}))
        except Exception:
            return False
        return True

    def _run(
        self, new_mode: Callable[[], _Mode], audit: Audit | None = None
    ) -> tuple[_Mode, Tensors]:
        """Takes the quick way first: without the guards, and in float32, where those are safe."""
        while True:
            is_guarded = self._watch.was_needed
            try:
                with (
                    exclusively(),
                    new_mode() as mode,
                    audit or nullcontext(),
                    dry_run(self.seed, undo=is_guarded),
                    promoted(self._compute_dtype) if is_guarded else nullcontext(),
                ):
                    return mode, self.program(self._compute_dtype)
            except Exception:
                if is_guarded and self._compute_dtype == torch.float64:
                    raise
                self._watch.was_needed = True
                self._compute_dtype = torch.float64 if is_guarded else self._compute_dtype


class _Slab(Reference):
    """Some rows of another Reference's tensors, which are cut from its runs."""

    def __init__(self, whole: Reference, rows: Rows) -> None:
        self._whole = whole
        self._cut = cut = partial(cut_rows, rows)  # a lambda that held `self` would outlive its use
        super().__init__(
            lambda dtype: cut(whole.program(dtype)),
            whole.arithmetic,
            whole.seed,
            expected=cut(whole.expected),
        )
        self.stored_in = whole.stored_in

    def pairs(self, indices: range) -> Iterator[tuple[Tensors, Tensors]]:
        return ((self._cut(plus), self._cut(minus)) for plus, minus in self._whole.pairs(indices))

    def ports(self) -> Iterator[Tensors]:
        return map(self._cut, self._whole.ports())


def cut_rows(rows: Rows, tensors: Tensors) -> Tensors:
    """Those rows of the tensors, as matrices."""
    return {
        name: tensor.reshape(-1, tensor.shape[-1])[rows[name]] if name in rows else tensor
        for name, tensor in tensors.items()
    }


def in_float64(program: Program, seed: int = 0, watch: Watch | None = None) -> dict[str, Tensor]:
    """A program's results with every floating-point op done in float64."""
    with dry_run(seed, watch), promoted(torch.float64, watch):
        results = program(torch.float64)
    return widen(results)


def widen(tensors: Tensors) -> dict[str, Tensor]:
    """Plain CPU tensors: float64, or int64 for whole numbers and truth values."""
    return {
        name: t.detach().cpu().to(torch.float64 if t.is_floating_point() else torch.int64)
        for name, t in tensors.items()
    }


def _gain(arithmetic: Arithmetic) -> float:
    """Four, or less where noise that large would no longer act as small errors do."""
    fine_operands = arithmetic.operands in ("fp64", "fp32", "tf32", "fp16", "bf16", "int16")
    is_fine = arithmetic.storage_format.mantissa_bits >= get_format("bf16").mantissa_bits
    return T.gain if fine_operands and is_fine else T.coarse_gain
