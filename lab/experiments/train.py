"""Training side by side, from a request or from the user's own module."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any

from torch import nn

from lab.backends import isolated
from lab.backends.eager import FLOAT64
from lab.engine.budget.promotion import repeatable
from lab.errors import LabError
from lab.experiments.round_trip import RoundTrip
from lab.files import limits
from lab.frontends.pytorch.devices import accelerators_of, call_on_cpu
from lab.progress import SILENT, Cancelled, Listener, Progress
from lab.requests import Training
from lab.requests.base import suggestion
from lab.requests.policy import Descent, Policy
from lab.results import Result
from lab.training.batches import as_batch, as_batches, takes_target
from lab.training.callbacks import Follower
from lab.training.experiment import Experiment
from lab.training.learner import Schedule, Setup
from lab.training.parse_candidates import entrants_for, given_optimiser, plain_module, respelled
from lab.training.passes import Loss
from lab.training.policy import MakeOptimiser, optimiser_for
from lab.training.quantised import QuantisedDeployment, quantised
from lab.training.side_by_side import SideBySide
from lab.training.tasks import Task, task_for


@isolated()
def run(request: Training, progress: Progress = SILENT) -> Result:
    """Train a built-in model, or one made to suit the request's file."""
    limits.STEPS.check(request.steps, "steps: the run")
    progress(0.0, "Preparing the data")
    task = task_for(request)
    reference = reference_for(request, task)
    entrants = entrants_for(request.candidates, reference, request.policy, request.descent)
    runs = SideBySide(reference, entrants, request.steps, task.held_out)
    followers: list[Follower] = []
    if request.quantiser and request.quantiser.enabled:
        followers.append(QuantisedDeployment(runs, task.module, request.quantiser))
    if request.save_at:
        followers.append(RoundTrip(runs.candidates[0], request.save_at, request.stale_save))
    experiment = Experiment(runs, request.steps, followers, list(task.notes), request.to_dict())
    return experiment.complete(islice(task.batches, request.steps), progress)


def reference_for(request: Training, task: Task) -> Setup:
    """The float64 run of a request. A declared quantiser is part of it."""
    quantiser = request.quantiser
    module = quantised(task.module, quantiser) if quantiser and quantiser.enabled else task.module
    schedule = _cosine(request.steps) if request.schedule == "cosine" else None
    setup = Setup(module, task.loss, optimiser_for(request.descent), schedule, seed=request.seed)
    return setup.clipping_at(request.policy.clip_norm)


@isolated()
def train(
    module: nn.Module,
    loss: Loss,
    batches: Any,
    candidates: Any = ("bf16", "fp16"),
    *,
    steps: int | None = None,
    held_out: Any = None,
    schedule: Schedule | None = None,
    save_at: int | None = None,
    seed: int = 0,
    progress: Listener | None = None,
    **settings: Any,
) -> Result:
    """Train copies of a module in float64 and as each candidate, and judge how they part.

        lab.train(model, nn.CrossEntropyLoss(), loader, ["bf16", "fp16+dynamic"], lr=1e-3)

    The module, its optimiser and the global random generator are left as they were. An interrupt
    ends the run, and returns what it had found.

    - `batches`: an iterable of `(input, target)`, for `loss(module(input), target)`. It is gone
      through once, or again and again for `steps` steps. If the loss takes the output alone, as
      `lambda out: out.loss` does, a dict goes to the module whole, with its `labels`.
    - `candidates`: texts such as `"bf16+no-master+stochastic"`, arithmetics, dtypes (native), other
      modules, or dicts of `arithmetic`, `module`, `label` and any of the settings.
    - `held_out`: one `(input, target)` on which to measure accuracy or loss.
    - `schedule`: the factor on the learning rate, given the number of steps taken.
    - `save_at`: save the first candidate at this step and at the end, reload it, and resume it.
    - `settings`: `optimiser` (a name, by default "adam", or a torch optimiser, its class, or a
      function of the parameters), `lr`, `convention`, `momentum`, `nesterov`, `betas`, `eps`
      and `weight_decay`; and the policy: `master_weights`, `weights`, `state`,
      `stochastic_updates`, `loss_scale`, `dynamic_scale`, `growth_interval`, `clip_norm` and
      `clip_scaled`.
    """
    _check_arguments(loss, schedule, seed, steps=steps, save_at=save_at)
    seed, steps, save_at = int(seed), steps and int(steps), save_at and int(save_at)
    module = plain_module(module)
    policy, descent, optimiser = _read_settings(respelled(settings), module)
    exact = replace(FLOAT64, promotes=True)
    hosted = loss
    if accelerators_of(module.parameters()) and not isinstance(loss, nn.Module):
        hosted = partial(call_on_cpu, loss)  # it may hold class weights there
    reference = Setup(module, hosted, optimiser, schedule, exact, seed=seed)
    reference = reference.clipping_at(policy.clip_norm)
    keeper, has_target = _Keeper(progress), takes_target(loss)
    with repeatable(seed):  # a DataLoader shuffles by the global generator
        stream, steps = as_batches(batches, steps, has_target)
        limits.STEPS.check(steps or 0, "steps: the run")
        if save_at and steps and save_at > steps:
            raise LabError(f"save_at: the run ends at step {steps}. Save by then.")
        entrants = entrants_for(candidates, reference, policy, descent)
        runs = SideBySide(
            reference, entrants, steps, None if held_out is None else as_batch(held_out, has_target)
        )
        followers: list[Follower] = [RoundTrip(runs.candidates[0], save_at)] if save_at else []
        notes = [] if module.training else ["The module is in evaluation mode, and trained so."]
        try:
            return Experiment(runs, steps, followers, notes).complete(stream, Progress(keeper))
        except (KeyboardInterrupt, Cancelled):
            if keeper.partial is None:
                raise
            return keeper.partial


@dataclass
class _Keeper:
    """Passes progress on, and keeps the last partial result."""

    listener: Listener | None
    partial: Result | None = None

    def __call__(self, done: float, text: str, partial: Result | None) -> None:
        self.partial = self.partial if partial is None else partial
        if self.listener:
            self.listener(done, text, partial)


def _cosine(steps: int) -> Schedule:
    return lambda taken: (1 + math.cos(math.pi * taken / steps)) / 2


def _check_arguments(loss: Any, schedule: Any, seed: Any, **counts: Any) -> None:
    if not callable(loss) or isinstance(loss, type):
        raise LabError(
            f"loss: give a function of (output, target), such as nn.MSELoss(), not {loss!r:.80}."
        )
    if schedule is not None and not callable(schedule):
        raise LabError("schedule: give a function from the steps taken to a factor on the rate.")
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise LabError(f"seed: should be a whole number from 0 to 2^32 - 1, but is {seed!r:.80}.")
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and int(count) >= 1):
            raise LabError(f"{name}: should be a whole number from 1, but is {count!r:.80}.")


def _read_settings(
    settings: dict[str, Any], module: nn.Module
) -> tuple[Policy, Descent | None, MakeOptimiser]:
    known = (*Policy.model_fields, *Descent.model_fields)
    for name in settings.keys() - known:
        raise LabError(f"{name}: there is no such setting. {suggestion(name, (*known, 'steps'))}")
    policy = Policy(
        **{name: settings.pop(name) for name in Policy.model_fields.keys() & settings.keys()}
    )
    given = settings.pop("optimiser", "adam")
    if isinstance(given, str):
        descent = Descent().varied(optimiser=given.lower(), **settings)
        return policy, descent, optimiser_for(descent)
    for name in settings.keys() - {"learning_rate"}:
        raise LabError(f"{name}: set it on your optimiser, or give the optimiser by its name.")
    return policy, None, given_optimiser(given, module, settings.get("learning_rate"))
