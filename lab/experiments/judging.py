"""Judging one variant of a case: the reference for its budget, and the mistakes it may have."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from lab.engine.budget.reference import Reference, in_float64
from lab.engine.causes.hypotheses import Suspect
from lab.engine.judge.driver import Execution, examine
from lab.engine.judge.subject import Display, Remarks, Subject
from lab.ops import Mistake
from lab.ops.case import Case
from lab.ops.op import Form, Tensors
from lab.requests import Arithmetic
from lab.results import Outcome, Tolerance, gradient_name

_FLOAT64_SLACK = 2.0**-33  # how far apart two float64 runs of one formula may be, in roundoffs


class Judge:
    """Serves every candidate that runs one variant in one arithmetic."""

    def __init__(
        self, case: Case, variant: str, arithmetic: Arithmetic, heartbeat: Callable[[], None]
    ) -> None:
        self.case, self.variant, self.arithmetic = case, variant, arithmetic
        self._heartbeat = heartbeat  # called before each run, so that judging can be cancelled

    @cached_property
    def reference(self) -> Reference:
        """A rewrite rounds in its own places, so its own steps give the honest budget.

        It earns that only by equalling the definition in float64, or by declaring a quantiser.
        """
        op, seed = self.case.op, self.case.request.seed
        form, definition = op.form(self.variant), self._program(op.definition)
        own = Reference(self._program(form), self.arithmetic, seed)
        if form is op.definition or self.variant in op.unquantised:
            return own
        if _agrees(own, in_float64(definition, seed)):
            return own
        return Reference(definition, self.arithmetic, seed)

    def outcome(
        self,
        results: Tensors,
        label: str,
        execution: Execution,
        remarks: Remarks,
        tolerance: Tolerance | None,
        against: Tensors | None = None,
    ) -> Outcome:
        """The verdict on one candidate. The tolerance holds `against` other results, if given."""
        axes = self.case.op.axes
        axes = {**axes, **{gradient_name(name): names for name, names in axes.items()}}
        subject = Subject(
            {name: results[name] for name in self.reference.expected if name in results},
            self.reference,
            self._suspects(any_variant=execution == "supplied"),
            display=Display(self._plain, tolerance, against, axes),
        )
        return examine(subject, remarks=remarks).outcome(label, execution)

    @cached_property
    def _plain(self) -> Tensors | None:
        if form := self.case.op.unquantised.get(self.variant):
            return {**self.reference.expected, **self._program(form)(torch.float64)}
        return None

    def _program(self, form: Form) -> Callable[[torch.dtype], Tensors]:
        # Not through self, or the reference would keep its judge, and so itself, in memory.
        run, heartbeat = self.case.program(form), self._heartbeat

        def program(dtype: torch.dtype) -> Tensors:
            heartbeat()
            return run(dtype)

        return program

    def _suspects(self, any_variant: bool) -> list[Suspect]:
        """A device's results may come from any rewrite, so they can have any rewrite's mistakes."""
        op, request = self.case.op, self.case.request
        variants = [self.variant]
        if any_variant and self.variant not in op.unquantised:
            variants += [name for name in op.variants if name not in op.unquantised]
        suspects = []
        for mistake in op.mistakes:
            if variant := next((name for name in variants if mistake.fits(name, request)), None):
                run = partial(self._mistaken, mistake, variant)
                guesses = tuple(mistake.guesses(request)) if mistake.guesses else ()
                suspects.append(Suspect(mistake.name, mistake.describe(request), run, guesses))
        return suspects

    def _mistaken(self, mistake: Mistake[Any], variant: str, value: float | None = None) -> Tensors:
        return self._program(mistake.plant(self.case.op.form(variant), value))(torch.float64)


def _agrees(own: Reference, expected: Tensors) -> bool:
    share = min(_FLOAT64_SLACK / own.arithmetic.storage_format.unit_roundoff, 1.0)
    for name, wanted in expected.items():
        actual = own.expected.get(name)
        if actual is None or actual.shape != wanted.shape:
            return False
        same = (actual == wanted) | (actual.isnan() & wanted.isnan())
        if not same.all():
            is_close = (actual - wanted).abs() <= share * own.budget(name)
            if not (same | is_close).all():
                return False
    return True
