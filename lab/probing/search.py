"""The search itself: cases in turn until one fails or time is up."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from random import Random

from lab.frontends.pytorch.arguments import is_same
from lab.probing.attempts import Attempt, Bench, Status
from lab.probing.schedule import Schedule
from lab.probing.shrinking import Shrinker
from lab.probing.space import Case
from lab.probing.thresholds import LIMITS
from lab.progress import Cancelled, Progress
from lab.results import Verdict, role_of


class _OutOfTime(Cancelled):
    pass


@dataclass(frozen=True)
class Scope:
    """What the user has asked to be tried."""

    skip: Collection[str]
    nonfinite: bool
    mixtures: int


@dataclass
class Search:
    bench: Bench
    scope: Scope
    is_late: Callable[[], bool]
    attempts: list[Attempt] = field(default_factory=list)
    failures: list[Attempt] = field(default_factory=list)  # each smaller than the one before
    is_complete: bool = True
    runs_differ: bool = False  # on the inputs given, if only within rounding

    def run(self, progress: Progress) -> None:
        for attempt in self._attempts(progress.part(0, 0.8)):
            self.attempts.append(attempt)
            if attempt.status is Status.MISMATCH:
                progress(0.8, "Shrinking the input that fails")
                self.failures.append(attempt)
                Shrinker(self.bench, self.failures, self.is_late).shrink()
                return

    def _attempts(self, progress: Progress) -> Iterator[Attempt]:
        bench, scope = self.bench, self.scope
        progress(0, "Checking the inputs given")
        found = bench.verdict_on_example
        given, verdict = bench.space.given, found.verdict
        if verdict is Verdict.MISMATCH:  # the user's own input counts, sound or not
            yield Attempt(given, Status.MISMATCH, "", bench.first, bench.evidence(bench.first))
        yield Attempt(given, Status(verdict))
        yield from self._repeats(given)
        if not bench.space.sources:
            return
        has_gradients = any(role_of(name) == "gradient" for name in bench.first.run.results)
        schedule = Schedule(
            bench.space, Random(bench.seed), scope.nonfinite, has_gradients, scope.skip
        )
        total = schedule.length + scope.mixtures
        for done, case in enumerate(chain(schedule, islice(schedule.mixtures(), scope.mixtures))):
            text = f"Trying {bench.space.describe(case)}"
            step = Progress(partial(self._go_on, partial(progress, min(done / total, 1), text)))
            try:
                step(0, text)
                yield bench.attempt(case, step)
            except _OutOfTime:
                self.is_complete = False
                return

    def _go_on(self, report: Callable[[], None], *_: object) -> None:
        """Between the steps of a check too, so that a slow one can be stopped."""
        report()
        if self.is_late():
            raise _OutOfTime

    def _repeats(self, given: Case) -> Iterator[Attempt]:
        """Only a run that differs from the first is judged. The last has its memory poisoned."""
        bench, first = self.bench, self.bench.first.run.results
        for index in range(1, LIMITS.repeats + 1):
            is_poisoned = index == LIMITS.repeats
            trial = bench.run(bench.first.inputs, poisoned=is_poisoned)
            again = trial.run.results
            if again.keys() != first.keys() or not all(is_same(first[n], again[n]) for n in first):
                self.runs_differ |= not is_poisoned
                if (attempt := bench.judged(given, trial)).status is Status.MISMATCH:
                    yield attempt
