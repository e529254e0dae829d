"""Runs taken to their end, and the Result at any step on the way."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

from lab.errors import LabError
from lab.progress import Progress
from lab.requests import Training
from lab.results import Outcome, Result, Verdict
from lab.results.environment import environment
from lab.results.outcome import overall_answer, overall_verdict
from lab.training.batches import UNSIZED_STEPS
from lab.training.callbacks import Appendix, Follower
from lab.training.exhibits import exhibits_of
from lab.training.findings import final_loss, outcome_of
from lab.training.passes import Batch
from lab.training.side_by_side import SideBySide

_SECONDS_BETWEEN_PARTIALS = 0.5


@dataclass
class Experiment:
    """Side-by-side runs, with the followers that ask further questions of them."""

    runs: SideBySide
    steps: int | None
    followers: list[Follower]
    notes: list[str] = field(default_factory=list)
    request: dict[str, Any] | None = None

    def complete(self, batches: Iterator[Batch], progress: Progress) -> Result:
        """Train on every batch, reporting the result so far now and then."""
        taken, due = 0, 0.0
        for taken, (batch, following) in enumerate(pairwise(chain(batches, [None])), start=1):
            assert batch is not None
            self.runs.advance(batch, is_last=following is None)
            if not self.runs.reference.is_alive:
                break
            for follower in self.followers:
                follower.follow(batch)
            partial, start = None, time.monotonic()
            if start >= due and progress.listener:
                partial = self._so_far(taken)
                # A long run's result takes longer to build, and must not crowd out the training.
                due = start + max(_SECONDS_BETWEEN_PARTIALS, 20 * (time.monotonic() - start))
            progress(taken / (self.steps or UNSIZED_STEPS), f"Step {self._count(taken)}", partial)
        self._note_length(taken)
        return self._result([follower.conclude() for follower in self.followers])

    def _count(self, taken: int) -> str:
        return f"{taken} of {self.steps}" if self.steps else str(taken)

    def _note_length(self, taken: int) -> None:
        if not taken:
            raise LabError("batches: there are none. A generator can be gone through only once.")
        if self.steps and taken < self.steps and self.runs.reference.is_alive:
            self.notes.append(f"The batches ran out after {taken} of {self.steps} steps.")
        if not self.steps and taken == UNSIZED_STEPS:
            self.notes.append(f"Stopped after {taken} batches. Give steps to train for longer.")

    def _so_far(self, taken: int) -> Result:
        """A run that has been sound so far is not yet known to be sound."""
        result = self._result([])
        verdict, finding = result.verdict, result.answer.partition(": ")[2]
        if verdict is Verdict.ROUNDING:
            verdict, finding = Verdict.INCONCLUSIVE, "so far, no run has left the rounding band."
        answer = f"{verdict.capitalize()} after {self._count(taken)} steps: {finding}"
        unfinished = {
            "verdict": Verdict.INCONCLUSIVE,
            "reason": f"it has stayed inside the rounding band for {self._count(taken)} steps",
        }
        candidates = tuple(
            outcome.model_copy(update=unfinished if outcome.verdict is Verdict.ROUNDING else {})
            for outcome in result.candidates
        )
        return result.model_copy(
            update={"verdict": verdict, "answer": answer, "candidates": candidates}
        )

    def _result(self, appendices: Sequence[Appendix]) -> Result:
        runs = self.runs
        trained = [outcome_of(candidate, runs.reference) for candidate in runs.candidates]
        outcomes = [*trained, *(outcome for a in appendices for outcome in a.outcomes)]
        verdict = overall_verdict(outcomes)
        if verdict is Verdict.ROUNDING:
            clauses = [self._furthest(trained), *(appendix.clause for appendix in appendices)]
        else:
            clauses = [overall_answer(outcomes).removesuffix("."), _exceptions(trained)]
        devices = [name for c in runs.candidates for name in c.learner.setup.execution.devices]
        return Result(
            title=Training.title,
            verdict=verdict,
            answer="; ".join(filter(None, clauses)) + ".",
            candidates=tuple(outcomes),
            exhibits=(*exhibits_of(runs), *(e for a in appendices for e in a.exhibits)),
            notes=(*self.notes, *(note for a in appendices for note in a.notes)),
            files={name: file for a in appendices for name, file in a.files.items()},
            request=self.request,
            seed=runs.reference.learner.setup.seed,
            environment=environment(devices),
        )

    def _furthest(self, trained: Sequence[Outcome]) -> str:
        """The answer when every candidate is sound, told by the one that ends furthest off."""
        end = final_loss(self.runs.reference)
        gaps = [abs(final_loss(candidate) - end) for candidate in self.runs.candidates]
        furthest = trained[gaps.index(max(gaps))]
        among = f", the furthest of {len(trained)} candidates" if len(trained) > 1 else ""
        return f"Rounding: in {furthest.label}{among}, {furthest.reason}"


def _exceptions(trained: Sequence[Outcome]) -> str:
    """The candidates that are sound where others are not, which is often the cure."""
    sound = [outcome.label for outcome in trained if outcome.verdict is Verdict.ROUNDING]
    if not 0 < len(sound) < len(trained):
        return ""
    return f"{' and '.join(sound)} {'stay' if len(sound) > 1 else 'stays'} inside the band"
