"""The verdict on one arrangement of a sequence.

Both it and the sequence alone are run in float64, where only the formula is left, so a fault of
any size shows. If they agree there, the run in the model's own dtype is held to its budget.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lab.engine.judge.measures import relative_error
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError, LimitError
from lab.frontends.consistency.arrangements import Arrangement, Arranger, alone
from lab.frontends.consistency.calling import RefusedError
from lab.frontends.consistency.parting import Differences, Place
from lab.frontends.consistency.runs import Baseline, Runner
from lab.frontends.pytorch.arguments import coarsest
from lab.results import Cause, Outcome, Result, Verdict

Check = Callable[..., Result]
"""`lab.check`, which judges the tensors of a run as dumps."""

_OTHER_FORMULA = 2.0**-16  # of a token's RMS; a float32 kernel inside a float64 run stays below
_MOVED = 4  # steps of the model's dtype by which changed tokens must move a layer, without float64


@dataclass(frozen=True)
class Finding:
    """What became of one arrangement."""

    arrangement: Arrangement
    verdict: Verdict
    differences: Differences  # from the sequence alone
    outputs: tuple[Tensor, Tensor]  # arranged and alone, in the model's dtype
    place: Place | None = None  # of the fault; in a pass, where the bits part
    leak: float | None = None  # how far the tokens that must not matter move the outputs
    causes: tuple[Cause, ...] = ()
    remark: str = ""  # a clause on how it was judged, where that is not as usual
    is_in_float64: bool = False  # whether the difference is still there in float64


def _other_formula(in_float64: Differences) -> Place | None:
    """Where a difference enters that reaches the outputs."""
    return in_float64.first(_OTHER_FORMULA) if in_float64.in_outputs > T.repeatable else None


def _passes(outcome: Outcome | None) -> bool:
    return outcome is not None and outcome.verdict is Verdict.ROUNDING


class Alone:
    """The runs of one sequence by itself, which all its arrangements share."""

    def __init__(self, runner: Runner, arrangement: Arrangement, check: Check) -> None:
        self._runner, self._check = runner, check
        self.arrangement = alone(arrangement.sequence, gives_positions=arrangement.gives_positions)
        self.native = runner.baseline(self.arrangement, in_float64=False)
        self._dump_names = {name: f"output[{i}]" for i, name in enumerate(self.native.outputs)}

    @cached_property
    def wide(self) -> Baseline | None:
        """None for a model that cannot run in float64, as with a kernel of its own."""
        try:
            return self._runner.baseline(self.arrangement, in_float64=True)
        except RefusedError:
            return None

    @cached_property
    def has_budget(self) -> bool:
        """Whether the engine passes the sequence alone. If not, its alarms say nothing of a way."""
        return _passes(self.judged(self.native.tensors))

    @cached_property
    def _only_stored(self) -> set[str]:
        """Narrow copies that the sequence alone does not compute with, as of a cache in fp8.

        Among the dumps they would pass for the model's arithmetic, and excuse their own rounding.
        """
        tensors = self.native.tensors
        step = torch.finfo(coarsest(self._runner.caller.modules.state()) or torch.float32).eps
        floats = {name: t for name, t in tensors.items() if t.is_floating_point()}
        wide = self.wide.tensors if self.wide else {}
        errors = {
            name: relative_error(tensor, wide[name])
            for name, tensor in floats.items()
            if name in wide and wide[name].shape == tensor.shape
        }
        most = T.widening * max(step, *(errors.get(name, 0.0) for name in self.native.outputs))
        narrow = {name for name, error in errors.items() if error > most}  # and widened again
        narrow |= {name for name, t in floats.items() if torch.finfo(t.dtype).eps > step}
        if not narrow or not narrow.isdisjoint(self.native.outputs):
            return set()
        others = {name: t for name, t in tensors.items() if name not in narrow}
        return narrow if _passes(self._checked(others)) else set()

    def judged(
        self, tensors: Mapping[str, Tensor], arithmetic: str | None = None
    ) -> Outcome | None:
        """The tensors as dumps of the sequence alone. None if the model cannot be taped."""
        kept = {name: t for name, t in tensors.items() if name not in self._only_stored}
        return self._checked(kept, arithmetic)

    def _checked(
        self, tensors: Mapping[str, Tensor], arithmetic: str | None = None
    ) -> Outcome | None:
        caller, model = self._runner.caller, self._runner.caller.model
        (call,), names = self.arrangement.calls, self.native.outputs

        def reference(input_ids: Tensor) -> Any:
            assert model is caller.model  # the engine finds a function's modules in its closure
            outputs = caller.outputs(caller(replace(call, ids=input_ids)))
            return tuple(outputs[name] for name in names)

        dumps = {self._dump_names.get(name, name): tensor for name, tensor in tensors.items()}
        try:
            result = self._check(dumps, reference, (call.ids,), arithmetic, seed=self._runner.seed)
        except LimitError:
            raise
        except LabError:
            return None
        return result.candidates[0]

    def tap_called(self, dump: str | None) -> str | None:
        """The tensor that `judged` gave this name."""
        return next((name for name, given in self._dump_names.items() if given == dump), dump)


class Trial:
    """One arrangement, run. Raises `RefusedError` if the model cannot take it."""

    def __init__(
        self, runner: Runner, arranger: Arranger, arrangement: Arrangement, baseline: Alone
    ) -> None:
        self.arrangement, self._alone = arrangement, baseline
        self._runner, self._arranger = runner, arranger
        self._native = runner.arranged(arrangement, baseline.native, in_float64=False)
        self._wide, self._formula = self._in_float64()
        if self._formula and not self.is_other_formula:
            # What differs in float64 without reaching the outputs is no counterpart of that tensor.
            unlike = {n for n, size in self._formula.largest.items() if size > _OTHER_FORMULA}
            self._native = {n: t for n, t in self._native.items() if n not in unlike}
        self.differences = Differences(baseline.native, self._native, baseline.native.tensors)

    @cached_property
    def is_other_formula(self) -> bool:
        return self._formula is not None and _other_formula(self._formula) is not None

    def finding(self, *, explain: bool) -> Finding:
        name = self.differences.outputs[0]
        outputs = self._native[name], self._alone.native.taps[name].value
        bits = self.differences.first(0.0)
        found = Finding(self.arrangement, Verdict.ROUNDING, self.differences, outputs, bits)
        if self.is_other_formula:
            found = self._of_formula(found, explain)
        elif bits is not None:
            found = self._of_rounding(found)
        if found.verdict is Verdict.ROUNDING and (remark := self._hidden()):
            return replace(found, verdict=Verdict.INCONCLUSIVE, remark=remark)
        if found.verdict is Verdict.MISMATCH and found.place and math.isinf(found.place.size):
            return replace(found, place=self._source_of_nan(found.place, found.is_in_float64))
        return found

    def _source_of_nan(self, place: Place, in_float64: bool) -> Place:
        """A NaN that one layer makes at the padding reaches the sequence only in the next."""
        baseline = (self._alone.wide if in_float64 else None) or self._alone.native
        spoilt = self._runner.with_nans(self.arrangement, in_float64=in_float64)
        marked = {n: t * math.nan if n in spoilt else t for n, t in baseline.tensors.items()}
        source = Differences(baseline, marked, baseline.tensors).first(0.0)
        names = list(marked)
        if source is None or names.index(source.tensor) >= names.index(place.tensor):
            return place
        return replace(source, token=place.token)

    def _hidden(self) -> str:
        """A clause on why the outputs could not have shown a fault, if that is so."""
        runner, baseline = self._runner, self._alone.native
        if not self.differences.reaches_output:
            return (
                "it returns no value for each token, and its layers show no fault as far as "
                f"{self.differences.outputs[-1]}; wrap it so that it returns every position"
            )
        if runner.zero_weights:
            zero = f"weights that are all zero, such as {next(iter(runner.zero_weights))},"
            try:
                with runner.zeros_filled():
                    baseline = runner.baseline(self._alone.arrangement, in_float64=True)
                    filled = runner.arranged(self.arrangement, baseline, in_float64=True)
            except RefusedError:
                return f"{zero} may hide a difference"
            if place := _other_formula(Differences(baseline, filled, baseline.tensors)):
                return f"{zero} hide a difference that enters at {place}"
        outputs = [baseline.taps[name].value for name in baseline.outputs]
        if all(len(output.unique()) == 1 < output.numel() for output in outputs):
            return "every output has the same value, so no difference could show"
        return ""

    def _in_float64(self) -> tuple[dict[str, Tensor], Differences | None]:
        if (baseline := self._alone.wide) is None:
            return {}, None
        try:
            wide = self._runner.arranged(self.arrangement, baseline, in_float64=True)
        except RefusedError:
            return {}, None
        return wide, Differences(baseline, wide, baseline.tensors)

    def _of_formula(self, found: Finding, explain: bool) -> Finding:
        assert self._formula is not None
        place = self._formula.first(_OTHER_FORMULA)
        found = replace(
            found,
            verdict=Verdict.MISMATCH,
            differences=self._formula,
            place=place,
            is_in_float64=True,
        )
        if leaking := self._leaking(found):
            return leaking
        return replace(found, causes=self._causes(place.tensor)) if explain and place else found

    def _causes(self, culprit: str) -> tuple[Cause, ...]:
        """The engine's, from the float64 run as far as the tensor at fault."""
        names = list(self._wide)
        dumps = {name: self._wide[name] for name in names[: names.index(culprit) + 1]}
        dumps = {name: t.float() if t.is_floating_point() else t for name, t in dumps.items()}
        outcome = self._alone.judged(dumps, "fp32")
        agrees = outcome is not None and self._alone.tap_called(outcome.culprit) == culprit
        return outcome.causes if outcome and agrees else ()

    def _of_rounding(self, found: Finding) -> Finding:
        outcome = self._alone.judged(self._native)
        if _passes(outcome):
            return found
        if not (outcome and outcome.verdict is Verdict.MISMATCH and self._alone.has_budget):
            return self._beside_alone(found)
        if self._is_float32_rounding():
            return replace(found, remark="it agrees in float64, and errs as float32 can")
        name = self._alone.tap_called(outcome.culprit)
        if name not in self.differences.largest:
            name = self.differences.outputs[0]
        place = self.differences.place(name, self.differences.largest[name] / 3)
        found = replace(found, verdict=Verdict.MISMATCH, place=place, causes=outcome.causes)
        return self._leaking(found) or found

    def _is_float32_rounding(self) -> bool:
        """A short sequence's budget lacks the rounding that a longer call may spread over it."""
        dtypes = {tensor.dtype for tensor in self._native.values() if tensor.is_floating_point()}
        is_slight = max(self.differences.largest.values()) <= _OTHER_FORMULA
        return self._formula is not None and dtypes == {torch.float32} and is_slight

    def _beside_alone(self, found: Finding) -> Finding:
        """With no budget, it passes if it is as near to float64 as the sequence alone is."""
        if self._formula is None or (wide := self._alone.wide) is None:
            remark = "the model can be neither taped nor run in float64, so there is no budget"
            doubtful = replace(found, verdict=Verdict.INCONCLUSIVE, remark=remark)
            return self._leaking(doubtful) or doubtful
        for name in self._native.keys() & wide.taps.keys():
            expected, own = wide.taps[name].value, self._alone.native.taps[name].value
            if not own.is_floating_point() or own.shape != expected.shape:
                continue
            allowed = max(relative_error(own, expected), torch.finfo(own.dtype).eps / 2)
            if relative_error(self._native[name], expected) > T.widening * allowed:
                remark = f"it agrees in float64, but has no budget and errs more at {name}"
                return replace(found, verdict=Verdict.INCONCLUSIVE, remark=remark)
        return replace(found, remark="it was held to the error of the sequence alone")

    def _leaking(self, found: Finding) -> Finding | None:
        """Shown by changing only the tokens that must not matter, so that all shapes stay."""
        if not self.arrangement.has_foreign_tokens:
            return None
        if found.is_in_float64 and self._alone.wide:
            baseline, first, above = self._alone.wide, self._wide, _OTHER_FORMULA
        else:
            step = max(
                torch.finfo(t.dtype).eps for t in self._native.values() if t.is_floating_point()
            )
            # Other tokens change the sizes of experts' batches, and with them the rounding.
            fault = found.place.size if found.place and math.isfinite(found.place.size) else 0.0
            baseline, first = self._alone.native, self._native
            above = max(_MOVED * step, fault / _MOVED)
        run = partial(self._runner.arranged, baseline=baseline, in_float64=found.is_in_float64)
        try:
            moved = Differences(baseline, run(self._arranger.altered(self.arrangement)), first)
        except RefusedError:
            return None
        if (place := moved.first(above)) is None or moved.in_outputs <= T.repeatable:
            return None
        if Differences(baseline, run(self.arrangement), first).first(above):
            return None  # it moves with no token changed
        return replace(found, verdict=Verdict.MISMATCH, place=place, leak=moved.in_outputs)
