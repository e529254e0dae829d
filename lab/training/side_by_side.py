"""The reference, the candidates and their controls, taking each step together."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lab.engine.tape.trees import rebuilt
from lab.errors import LabError, first_line
from lab.requests import Arithmetic
from lab.requests.policy import Policy
from lab.training.band import control_policy, make_controls
from lab.training.curves import REFERENCE
from lab.training.learner import Learner, Setup
from lab.training.passes import Batch, infer
from lab.training.runs import Candidate, Run
from lab.training.snapshots import classifies, score, take_snapshot
from lab.training.step_check import check_step
from lab.training.updates import Shadow, await_update

_SNAPSHOTS = 12  # a run of unknown length keeps up to twice as many
_CHECKED_STEPS = (1, 100, 1_000, 10_000)  # and the last


@dataclass(frozen=True, slots=True)
class Entrant:
    """A candidate before it starts."""

    label: str
    setup: Setup
    arithmetic: Arithmetic


class SideBySide:
    """A candidate that fails or diverges stops alone. If the reference diverges, all stop."""

    def __init__(
        self,
        reference: Setup,
        entrants: Sequence[Entrant],
        steps: int | None,
        held_out: Batch | None = None,
    ) -> None:
        self.reference = Run(REFERENCE, Learner(reference))
        self.held_out = held_out
        self.scores_accuracy = False
        self._stride = math.ceil((steps or 1) / _SNAPSHOTS)
        self._controls: dict[tuple[Arithmetic, Policy], list[Run]] = {}
        self.candidates = [self._enter(entrant) for entrant in entrants]

    @property
    def runs(self) -> list[Run]:
        return [self.reference, *self.candidates]

    def advance(self, batch: Batch, is_last: bool = False) -> None:
        """One step of every run, with the measurements that are due."""
        reference = self.reference.learner
        number = reference.steps + 1
        is_sampled = number == 1 or number % self._stride == 0 or is_last
        if number == 1:
            _try_out(reference.setup, batch)
        for candidate in self.candidates:
            candidate.owes_check |= number in _CHECKED_STEPS or is_last
            if candidate.is_alive:
                with _containing(candidate):
                    self._advance_candidate(candidate, batch, is_sampled)
        for control in self._needed_controls():
            with _containing(control):
                control.advance(batch)
        self._advance_reference(batch)
        if is_sampled:
            self._evaluate(scores=is_last or number % (2 * self._stride) == 0)
        if number == 2 * _SNAPSHOTS * self._stride:
            self._thin()

    def _enter(self, entrant: Entrant) -> Candidate:
        reference, learner = self.reference.learner, Learner(entrant.setup)
        key = entrant.arithmetic, control_policy(learner)
        if key not in self._controls:
            self._controls[key] = [
                Run("control", control) for control in make_controls(reference.setup, *key)
            ]
        differs = (
            entrant.setup.optimiser is not reference.setup.optimiser
            or entrant.setup.policy.clip_scaled
            or learner.clip_norm != reference.clip_norm
        )
        return Candidate(
            entrant.label,
            learner,
            arithmetic=entrant.arithmetic,
            controls=self._controls[key],
            shadow=Shadow(reference, learner) if differs else None,
        )

    def _needed_controls(self) -> list[Run]:
        alive = (candidate for candidate in self.candidates if candidate.is_alive)
        return list({id(control): control for c in alive for control in c.controls}.values())

    def _advance_candidate(self, candidate: Candidate, batch: Batch, is_sampled: bool) -> None:
        reference, number = self.reference.learner, self.reference.learner.steps + 1
        snapshot = take_snapshot(candidate.learner, reference, batch) if is_sampled else None
        candidate.advance(batch)
        if not candidate.is_alive or candidate.steps[-1].skipped:
            return
        if snapshot:
            candidate.snapshots[number] = snapshot
        if candidate.owes_check and not (candidate.has_wrong_pass or self.reference.blows_up_at):
            candidate.owes_check = False
            try:
                candidate.last_check = check_step(
                    candidate.learner, candidate.arithmetic, reference, batch
                )
                candidate.checked.append(number)
            except LabError as error:
                candidate.notes.append(f"Step {number} was not judged by itself. {error}")

    def _advance_reference(self, batch: Batch) -> None:
        shadows = [(c, c.shadow) for c in self.candidates if c.shadow and not c.shadow.is_settled]
        update = await_update(self.reference.learner) if shadows else None
        with _blaming_input():
            self.reference.advance(batch)
        for candidate, shadow in shadows:
            if update and self.reference.is_alive and not candidate.failure:
                with _containing(candidate):
                    shadow.follow(update())

    def _evaluate(self, scores: bool) -> None:
        for run in self.runs:
            if not run.is_alive:
                continue
            run.note_ranges()
            if scores and self.held_out:
                with _blaming_input("held_out") if run is self.reference else _containing(run):
                    output = infer(run.learner.module, self.held_out, run.learner.setup.execution)
                    run.scores[len(run.steps)] = score(
                        output, self.held_out, self.reference.learner
                    )
                    self.scores_accuracy = classifies(output, self.held_out)

    def _thin(self) -> None:
        self._stride *= 2
        histories = [c.snapshots for c in self.candidates] + [run.ranges for run in self.runs]
        for history in histories:
            for step in [step for step in history if step > 1 and step % self._stride]:
                del history[step]


def _try_out(reference: Setup, batch: Batch) -> None:
    """Find faults of the input on a spare copy, before a candidate gets the blame for them."""
    learner = Learner(reference)
    loss = learner.loss

    def guarded(output: Any, *targets: Any) -> Tensor:
        detached = rebuilt(output, lambda _, x: x.detach() if isinstance(x, Tensor) else x)
        alone = loss(detached, *targets)
        if getattr(alone, "requires_grad", False):
            raise LabError(
                "loss: it reads trainable tensors outside the module that each run copies. Compute "
                "that term in the module's forward, or use weight_decay."
            )
        return loss(output, *targets)

    learner.loss = guarded
    with _blaming_input():
        learner.step(batch)


@contextmanager
def _containing(run: Run) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        run.fail(error)


@contextmanager
def _blaming_input(data: str = "batches") -> Iterator[None]:
    try:
        yield
    except LabError:
        raise
    except Exception as error:
        raise LabError(
            f"The reference failed with {type(error).__name__}: {first_line(error).rstrip('.')}. "
            f"Check that loss(module(input), target) runs on the {data}, and that the optimiser "
            "needs no closure."
        ) from error
