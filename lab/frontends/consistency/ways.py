"""Each way of running a model, over all the user's sequences, as one candidate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from lab.errors import LabError
from lab.frontends.consistency.arrangements import EXTRA, Arrangement, Arranger, alone
from lab.frontends.consistency.calling import Caller, RefusedError, UncomparedError
from lab.frontends.consistency.judging import Alone, Check, Finding, Trial
from lab.frontends.consistency.runs import Runner
from lab.frontends.consistency.sequences import SHORTEST
from lab.progress import Progress
from lab.results import Verdict

_WRAPPERS = {
    "padding": "takes attention_mask",
    "packing": "takes position_ids",
    "cache": "takes (input_ids, cache=None) and returns (logits, cache)",
}


@dataclass
class Way:
    """What was found of one way, by the arrangement's name."""

    label: str
    findings: dict[str, Finding] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)  # what the model offers and was not judged
    sequences: dict[str, int] = field(default_factory=dict)  # which one each finding is of

    @property
    def deciding(self) -> Finding | None:
        """The gravest finding: a leak before another fault, and else the first."""

        def gravity(finding: Finding) -> tuple[int, bool, bool]:
            has_place = finding.place is not None
            return list(Verdict).index(finding.verdict), finding.leak is not None, has_place

        return max(self.findings.values(), key=gravity, default=None)

    def leave_faults_to(self, cache: Way) -> None:
        """What differs from a cache for one sequence too says nothing of the batch or padding."""
        steps = next(iter(cache.findings.values()), None)
        if steps is None or steps.verdict is Verdict.ROUNDING:
            return
        for name, found in list(self.findings.items()):
            if found.arrangement.is_cached and found.leak is None:
                del self.findings[name]
                self.refusals[name] = "its cache does not pass for one sequence either"


class Ways:
    """Runs one model in any of the ways."""

    def __init__(
        self, model: Callable[..., Any], sequences: Sequence[Tensor], seed: int, check: Check
    ) -> None:
        self._caller, self._sequences, self._check = Caller(model), sequences, check
        self._runner = Runner(self._caller, seed)
        self._arranger = Arranger(
            sequences,
            seed,
            self._caller.pad_token,
            has_positions=self._caller.names("position_ids"),
            has_cache=self._caller.may_take_cache,
        )
        self._alone: dict[tuple[tuple[int, ...], bool], Alone] = {}
        for sequence in sequences:
            self._require_sound(sequence)

    def tried(self, label: str, progress: Progress) -> Way:
        """A way that the model shows signs of, and that could not be run, is left open."""
        way = Way(label)
        try:
            self._caller.require(label)
        except RefusedError as refusal:
            way.refusals[label] = str(refusal)
        else:
            self._judge(way, progress)
        if not way.findings and way.refusals and (sign := self._caller.sign_of(label)):
            why = next(iter(way.refusals.values()))
            way.gaps[label] = f"{sign}, but {why}; give a wrapper that {_WRAPPERS[label]}"
            way.refusals.clear()
        return way

    def _judge(self, way: Way, progress: Progress) -> None:
        chosen: dict[str, Trial] = {}
        for index, sequence in enumerate(self._sequences):
            progress(index / len(self._sequences) / 2, f"Trying {way.label}")
            for trial in self._trials(way, sequence):
                name = trial.arrangement.name
                if name not in chosen or _suspicion(trial) > _suspicion(chosen[name]):
                    chosen[name], way.sequences[name] = trial, index
        for position, (name, trial) in enumerate(chosen.items()):
            progress((1 + position / len(chosen)) / 2, f"Judging it {name}")
            has_fault = any(found.verdict is Verdict.MISMATCH for found in way.findings.values())
            way.findings[name] = self._unless_misdriven(trial.finding(explain=not has_fault))

    def _unless_misdriven(self, found: Finding) -> Finding:
        """A model that was not told where its new tokens lie is not to blame for the result."""
        offset = self._caller.offset
        if not (offset and found.arrangement.is_cached and found.verdict is Verdict.MISMATCH):
            return found
        remark = f"it differs, but was given no {offset}; give a wrapper that {_WRAPPERS['cache']}"
        return replace(found, verdict=Verdict.INCONCLUSIVE, remark=remark)

    def _trials(self, way: Way, sequence: Tensor) -> Iterator[Trial]:
        """A model that takes no more tokens than it was given gets a shorter sequence."""
        whole = self._arranger.arrangements(way.label, sequence)
        for position, arrangement in enumerate(whole):
            attempts = [arrangement]
            if arrangement.longest > len(sequence) >= SHORTEST + EXTRA:
                shorter = self._arranger.arrangements(way.label, sequence[:-EXTRA])
                attempts.append(shorter[position])
            for attempt in attempts:
                try:
                    trial = Trial(self._runner, self._arranger, attempt, self._baseline(attempt))
                except UncomparedError as gap:
                    way.gaps[attempt.name] = f"{gap}; wrap it so that it returns every position"
                    break
                except RefusedError as refusal:
                    if attempt is attempts[-1]:
                        way.refusals[attempt.name] = str(refusal)
                else:
                    yield trial
                    break

    def _baseline(self, arrangement: Arrangement) -> Alone:
        key = tuple(arrangement.sequence.tolist()), arrangement.gives_positions
        if key not in self._alone:
            self._alone[key] = Alone(self._runner, arrangement, self._check)
        return self._alone[key]

    def _require_sound(self, sequence: Tensor) -> None:
        try:
            baseline = self._baseline(alone(sequence, gives_positions=False)).native
        except RefusedError as refusal:
            raise LabError(
                f"The model cannot run on a sequence alone, as {refusal}. It must take token ids "
                "of shape (batch, length)."
            ) from refusal.__cause__
        if any(baseline.taps[name].value.isnan().any() for name in baseline.outputs):
            raise LabError(
                "The model returns NaN for a sequence alone, so no other way can be held to that. "
                "lab.check(model, model, inputs) names the op that makes it."
            )


def _suspicion(trial: Trial) -> tuple[bool, float]:
    """Every sequence is compared in float64, and the one that differs most is given a budget."""
    return trial.is_other_formula, max(trial.differences.largest.values())
