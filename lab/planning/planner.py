"""From a subject and a goal to a plan: survey, search, and verify on samples held back."""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from lab.errors import LabError
from lab.planning.goals import Goal
from lab.planning.samples import Split
from lab.planning.search import ScoredPlan, WideningPath, search
from lab.planning.sensitivity import Sensitivity
from lab.planning.subject import NARROW, WIDE, Built, Choices, Layer, Runner, Subject, share_narrow
from lab.progress import Progress
from lab.results import Verdict

_TIMING_SECONDS = 0.3
_MOST_TIMINGS = 50


@dataclass(frozen=True)
class Measurement:
    """One model, run in one way on the samples held back."""

    runs_on: str
    size: float
    loss: float
    seconds: float | None  # of one sample, if it ran natively


@dataclass(frozen=True)
class Findings:
    """All that the planner learned."""

    goal: Goal
    split: Split
    layers: Sequence[Layer]
    sensitivity: Sensitivity
    path: WideningPath
    trials: Sequence[ScoredPlan]
    choices: Choices
    built: Built
    original: Measurement
    all_narrow: Measurement
    measurements: Sequence[Measurement]  # of the plan
    notes: Sequence[str]

    @property
    def loss(self) -> float:
        return max(measured.loss for measured in self.measurements)

    @property
    def share(self) -> float:
        return share_narrow(self.layers, self.choices)

    @property
    def verdict(self) -> Verdict:
        """A plan that keeps its accuracy by doing no work in the precision is no pass."""
        if not self.goal.meets(self.loss) or set(self.choices.values()) == {WIDE}:
            return Verdict.MISMATCH
        return Verdict.ROUNDING if self.share else Verdict.INCONCLUSIVE


def make_plan(
    subject: Subject,
    split: Split,
    goal: Goal,
    allowed: Collection[str],
    seed: int,
    progress: Progress,
) -> Findings:
    """Nothing is chosen, scaled or corrected by the samples held back."""
    progress(0, "Running the original")
    original = subject.original.runners[0]
    searched = [(sample, _expected(original, goal, sample)) for sample in split.searched]
    sensitivity = Sensitivity(goal, seed, progress.part(0.05, 0.5))
    layers = subject.survey(split.surveyed, sensitivity)
    path = WideningPath(layers, sensitivity, allowed, subject.overhead)
    trials: list[ScoredPlan] = []

    def attempt(choices: Choices) -> ScoredPlan:
        progress(0.85 - 0.35 / (len(trials) + 1), f"Trial {len(trials) + 1}")
        scores = goal.scores(subject.build(choices).runners[0].run, searched)
        bound = max(score.bound(len(split.held_back), goal.is_additive) for score in scores)
        trials.append(ScoredPlan(choices, max(score.loss for score in scores), bound))
        return trials[-1]

    choices = search(path, goal, attempt).choices
    searched.clear()
    progress(0.85, "Verifying on the samples held back")
    held_back = [(sample, _expected(original, goal, sample)) for sample in split.held_back]

    def measure(built: Built, runner: Runner) -> Measurement:
        loss = max(score.loss for score in goal.scores(runner.run, held_back))
        return Measurement(runner.label, built.size, loss, _seconds(runner, split.held_back[0]))

    def measure_first(built: Built) -> Measurement:
        return measure(built, built.runners[0])

    narrowest = {x.name: NARROW if NARROW in x.costs else path.first[x.name] for x in layers}
    all_narrow = None if narrowest == choices else measure_first(subject.build(narrowest))
    built = subject.build(choices)
    measurements = [measure(built, runner) for runner in built.runners]
    return Findings(
        goal,
        split,
        layers,
        sensitivity,
        path,
        trials,
        choices,
        built,
        measure_first(subject.original),
        all_narrow or measurements[0],
        measurements,
        subject.notes(choices),
    )


def _expected(original: Runner, goal: Goal, sample: Any) -> Any:
    returned = original.run(sample)
    for name, tensor in goal.outputs(returned).items():
        if tensor.isnan().any() or tensor.isposinf().any():
            raise LabError(
                f"samples: the original model gives a NaN or an infinity in {name} for one of "
                "them, so there is nothing to keep. Leave that sample out."
            )
    return returned


def _seconds(runner: Runner, sample: Any) -> float | None:
    """The best of as many runs as fit in a moment, and at least two."""
    if not runner.is_native:
        return None
    best, began = math.inf, time.perf_counter()
    for count in range(_MOST_TIMINGS):
        start = time.perf_counter()
        runner.run(sample)
        best = min(best, time.perf_counter() - start)
        if count and start - began > _TIMING_SECONDS:
            break
    return best
