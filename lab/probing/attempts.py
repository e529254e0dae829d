"""One case tried: the check's verdict on it, and whether that counts against the candidate."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property, partial
from typing import Any

from lab.engine.judge.driver import Examination
from lab.engine.tape.masks import Mask
from lab.errors import LabError, LimitError, UnavailableError, first_line
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.examination import examine_trial
from lab.frontends.pytorch.next_call import with_counts_tested
from lab.frontends.pytorch.second_looks import with_sums_tested
from lab.frontends.pytorch.trial import Trial
from lab.probing import calls
from lab.probing.evidence import Evidence, Sizes
from lab.probing.memory import FilledMemory
from lab.probing.space import Case, Context, Space
from lab.probing.thresholds import LIMITS
from lab.progress import SILENT, Progress
from lab.requests import Arithmetic
from lab.results import Verdict, role_of, state_name
from lab.results.ledger import Waivers

_OTHER_CALLS = (Context.AFTER, Context.BEFORE, Context.AFTER_EXAMPLE)


class Status(StrEnum):
    ROUNDING = "rounding"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"
    UNSUPPORTED = "unsupported"  # the candidate raises an exception
    NOT_COUNTED = "not counted"


@dataclass(frozen=True)
class Attempt:
    case: Case
    status: Status
    why: str = ""  # it is unsupported, or not counted
    trial: Trial | None = None  # a mismatch's run, which a race would not repeat
    evidence: Evidence | None = None
    found: Examination | None = None


@dataclass(frozen=True)
class Bench:
    """The two sides, and all that stays the same from case to case."""

    candidate: Callable[..., Any]
    space: Space
    arithmetic: Arithmetic | None
    gradients: bool | None
    mask: str | None  # the input that says which positions count
    seed: int

    @cached_property
    def first(self) -> Trial:
        """The run on the inputs given, in memory as it comes."""
        return self.run(self.space.example.inputs, poisoned=False)

    @cached_property
    def verdict_on_example(self) -> Examination:
        found = with_sums_tested(self.first, examine_trial(self.first, explain=False))
        return with_counts_tested(self.first, found)

    def inputs(self, case: Case) -> Inputs:
        return self.space.example.given(self.space.values(case))

    def within(self, case: Case, candidate: Callable[..., Any]) -> Callable[..., Any]:
        """The candidate, called as the case's context says."""
        if case.context is None:
            return candidate
        if case.context is Context.STRIDED_GRADIENT:
            return partial(calls.with_strided_gradient, candidate)
        is_example = case.context is Context.AFTER_EXAMPLE
        other = self.inputs(
            self.space.given if is_example else Case(case.sizes, (case.seed or 0) + 1)
        )
        self.space.witness.admit(other, self.space.describe(case))
        tensors = {name: tensor.detach() for name, tensor in other.tensors.items()}
        is_first = case.context is Context.BEFORE
        wrapper = calls.before_another_call if is_first else calls.after_another_call
        return partial(wrapper, candidate, other.arguments(tensors))

    def run(self, inputs: Inputs, case: Case | None = None, *, poisoned: bool = True) -> Trial:
        if self.gradients:
            inputs.require_gradients()
        mask = Mask(inputs.tensors[self.mask].cpu() != 0) if self.mask else Mask()
        candidate = self.within(case, self.candidate) if case else self.candidate
        sides = candidate, self.space.example.reference
        trains = self.gradients is not False and not (case and case.is_forward_only)
        # Compiled code would be compiled again for it, and allocates in its own way.
        is_poisoned = poisoned and not self.first.candidate.is_compiled
        self.space.witness.admit(inputs, self.space.describe(case) if case else "")
        # Another call rightly leaves other values in the attributes that each call writes.
        is_called_again = case is not None and case.context in _OTHER_CALLS
        kept = list(self.first.counterparts) if is_called_again else []
        waivers = Waivers(tuple(map(state_name, kept)))
        given = *sides, inputs, self.arithmetic, self.seed
        with FilledMemory(poisoned=True) if is_poisoned else nullcontext():
            trial = Trial(*given, gradients=trains, mask=mask, waivers=waivers, unpaired=kept)
        results = trial.run.results
        results.update({name: t.clone() for name, t in results.items()})  # it may reuse a buffer
        return trial

    def trial(self, case: Case) -> Trial | None:
        """None if the candidate refuses the case."""
        try:
            return self.run(self.inputs(case), case)
        except LabError:
            return None

    def evidence(self, trial: Trial) -> Evidence:
        return Evidence(trial, self._usual, self.space.example.inputs)

    @cached_property
    def _reference_has_memory(self) -> bool:
        """Whether state in its modules or its object carries over from one call to the next."""
        modules = self.first.modules
        has_state = modules.attributes() or modules.numbers() or any(modules.children())
        return bool(has_state) and self.first.attributes.carries_over

    def attempt(self, case: Case, progress: Progress = SILENT) -> Attempt:
        if case.context in _OTHER_CALLS and self._reference_has_memory:
            return Attempt(case, Status.NOT_COUNTED, "the reference too depends on the call before")
        try:
            trial = self.run(self.inputs(case), case)
        except (LimitError, UnavailableError) as error:
            return Attempt(case, Status.NOT_COUNTED, first_line(error))
        except LabError as error:
            if not self.space.takes(case):
                return Attempt(case, Status.NOT_COUNTED, "the reference refuses it too")
            cause = error.__cause__ or error
            said = dict.fromkeys((type(cause).__name__, first_line(cause).rstrip(".")))
            return Attempt(case, Status.UNSUPPORTED, ": ".join(said))
        return self.judged(case, trial, progress)

    def judged(self, case: Case, trial: Trial, progress: Progress = SILENT) -> Attempt:
        try:
            found = with_sums_tested(trial, examine_trial(trial, progress, explain=False))
            verdict = found.verdict
            if verdict is not Verdict.MISMATCH:
                return Attempt(case, Status(verdict))
            evidence = self.evidence(trial)
            unsound = evidence.unsound
        except LimitError:
            return Attempt(case, Status.NOT_COUNTED, "it is too large to judge")
        except LabError:
            return Attempt(case, Status.NOT_COUNTED, "the reference refuses it")
        if unsound and all(role_of(name) == "gradient" for name in unsound):
            return self.attempt(replace(case, is_forward_only=True), progress)
        if unsound:
            why = f"the reference itself is not sound on it in {trial.arithmetic.name}"
            return Attempt(case, Status.NOT_COUNTED, why)
        if evidence.is_clear or (not case.changes and _is_faint_fault(found)):
            return Attempt(case, Status.MISMATCH, "", trial, evidence, found)
        why = "it is beyond the budget, but by no more than rounding the inputs could explain"
        return Attempt(case, Status.NOT_COUNTED, why)

    @cached_property
    def _usual(self) -> Sizes:
        tensors = self.verdict_on_example.whole.tensors
        return {tensor.name: tensor.metrics.rms_expected for tensor in tensors if tensor.metrics}


def _is_faint_fault(found: Examination) -> bool:
    """One that the outputs' budget hides: in the formula, or well beyond a layer's own budget."""
    uses = (fault.diff.budget for fault in found.layers.faults if fault.diff)
    is_clear = any(use and max(use.worst, use.rms) > LIMITS.margin for use in uses)
    return is_clear or found.whole.formula is not None
