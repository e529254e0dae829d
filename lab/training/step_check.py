"""One pass from the reference's own state, judged by its budget, where drift has no part."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lab.arithmetic.internals import pytree
from lab.arithmetic.precision import Precision
from lab.arithmetic.rounding import round_tensor
from lab.backends.eager import eager_in
from lab.engine.budget.promotion import repeatable
from lab.engine.budget.reference import Reference, in_float64
from lab.engine.causes.hypotheses import Suspect
from lab.engine.judge.driver import examine
from lab.engine.judge.regions import Alignment
from lab.engine.judge.subject import Display, Remarks, Subject
from lab.engine.layers.alignment import Setting
from lab.engine.layers.layering import Layering, Observed
from lab.engine.tape import trees
from lab.engine.tape.pieces import cuts_among, with_calls_joined
from lab.engine.tape.taps import Recorder, snapshot
from lab.engine.tape.trace import Forward, Traceable, UntraceableError, trace
from lab.formats import Format
from lab.frontends.pytorch.explanations import Explainer
from lab.requests import Arithmetic
from lab.results import Entry, Outcome, gradient_name, role_of, state_name
from lab.training.layers import known_mistakes, with_mistake
from lab.training.learner import Learner
from lab.training.passes import (
    Batch,
    backward,
    differentiable,
    layer_of,
    named_outputs,
    run_pass,
    state_of,
    trainable,
)

_DISPLAY = Display(cells=4096)
_HEADROOM = 16  # a dynamic scale sits just under overflow, and only for the candidate's own state


@dataclass(frozen=True, slots=True)
class _Start:
    """The reference's state, the batch and the loss's gradient, as the candidate stores them."""

    state: dict[str, Tensor]
    batch: Batch
    upstream: list[Tensor | None]

    def run(
        self,
        module: nn.Module,
        dtype: torch.dtype,
        forward: Forward = nullcontext,
        mode: Forward = nullcontext,
    ) -> dict[str, Tensor]:
        """The `mode` begins after the copies, which it would round to the outermost format."""
        here = replace(eager_in(dtype), device=str(next(module.parameters()).device))
        state, inputs, keywords, upstream = here.cast(
            (self.state, self.batch.inputs, self.batch.keywords, self.upstream)
        )
        shared = {n: state[n] for n, t in state_of(module).items() if _matches(state.get(n), t)}
        state = here.cast(state_of(module)) | shared
        weights = {name: state[name].requires_grad_() for name in trainable(module)}
        with mode():
            with forward():
                output = functional_call(module, state, inputs, keywords)
            gradients = backward(output, upstream, list(weights.values()))
        results = named_outputs(differentiable(output))
        for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
            results[gradient_name(name)] = (
                torch.zeros_like(weight) if gradient is None else gradient
            )
        buffers = (name for name, _ in module.named_buffers() if name in shared)
        return results | {state_name(n): state[n] for n in buffers if state[n].is_floating_point()}


def check_step(
    candidate: Learner, arithmetic: Arithmetic, reference: Learner, batch: Batch
) -> Outcome:
    """Judge the output, gradients and running statistics of the reference's next step."""
    start, seed = _start(candidate, reference, batch), reference.pass_seed
    execution, module = candidate.setup.execution, reference.module

    @contextmanager
    def mode() -> Iterator[None]:
        with execution.mode(seed), execution.promotion():
            yield

    def run(forward: Forward = nullcontext) -> dict[str, Tensor]:
        with repeatable(seed):
            results = start.run(candidate.module, execution.dtype, forward, mode)
        return {name: t.detach().cpu() for name, t in results.items() if name in budget.expected}

    budget = Reference(partial(start.run, module), arithmetic, seed)
    subject = Subject(run(), budget, explanations=_suspects(start, module), display=_DISPLAY)
    try:
        alignment = _layers(start, run, candidate.module, module, arithmetic, seed)
    except UntraceableError as why:
        entry = Entry(
            name="its layers", status="exempt", reason=str(why), allowance="judged_together"
        )
        return examine(subject, remarks=Remarks([entry])).outcome("", execution.execution)
    found = examine(subject, alignment)
    if found.layers.faults:  # a mistake of the lab's own ops is made in every layer at once
        causes = examine(subject).whole.causes
        found = found.with_remarks(causes=[c for c in causes if c.name in known_mistakes(module)])
    return found.outcome("", execution.execution)


def _layers(
    start: _Start,
    run: Callable[[Forward], dict[str, Tensor]],
    candidate: nn.Module,
    reference: nn.Module,
    arithmetic: Arithmetic,
    seed: int,
) -> Alignment:
    """Each layer of the step, on what it really received."""
    recorder = Recorder(snapshot, gradients=True)
    results = run(partial(recorder.recording, dict(candidate.named_modules()), functions=False))
    inputs = trees.tensors((start.batch.inputs, start.batch.keywords))
    modules = dict(reference.named_modules())
    traceable = Traceable(partial(start.run, reference), modules, [*inputs.values()], start.state)
    batches = {len(tensor) for tensor in inputs.values() if tensor.ndim}
    ends = [*(t for name, t in results.items() if role_of(name) == "output"), *inputs.values()]
    taps = with_calls_joined(recorder.taps, batches, cuts_among(recorder.taps, ends, batches))
    found = trace(traceable, seed, taps=taps)
    owners = {f(name): layer_of(name) for name in start.state for f in (gradient_name, state_name)}
    setting = Setting(found, arithmetic, seed, explain=Explainer(found).of_region)
    return Layering(setting, Observed(taps, results, {}, owners)).alignment


def _start(candidate: Learner, reference: Learner, batch: Batch) -> _Start:
    setup, storage = reference.setup, candidate.setup.execution.storage
    scale = candidate.scale.value / (_HEADROOM if candidate.setup.policy.dynamic_scale else 1)
    module = setup.execution.adopt(reference.module)
    done = run_pass(
        module, reference.loss, batch, setup.execution, seed=reference.pass_seed, scale=scale
    )
    arithmetic, state = candidate.setup.execution.arithmetic, {}
    for name, tensor in state_of(reference.module).items():
        own = arithmetic.within([name]).storage_format
        tensor = _rounded(tensor, candidate.weights.formats.get(name, own))
        if isinstance(arithmetic, Precision) and name in candidate.weights.formats:
            tensor = arithmetic.stored(name, tensor)
        state[name] = _rounded(tensor, own)
    inputs, keywords, upstream = _rounded((batch.inputs, batch.keywords, done.upstream), storage)
    return _Start(state, replace(batch, inputs=inputs, keywords=keywords), upstream)


def _rounded(tree: Any, to: Format) -> Any:
    def one(tensor: Tensor) -> Tensor:
        return round_tensor(tensor.cpu().double(), to) if tensor.is_floating_point() else tensor

    return pytree.tree_map_only(Tensor, one, tree)


def _matches(given: Tensor | None, own: Tensor) -> bool:
    return given is not None and given.shape == own.shape


def _suspects(start: _Start, module: nn.Module) -> Iterator[Suspect]:
    """The known mistakes of the layers that are the lab's own ops."""

    def run(name: str, value: float | None = None) -> dict[str, Tensor]:
        return in_float64(partial(start.run, with_mistake(module, name, value)))

    for name, (mistake, request) in known_mistakes(module).items():
        guesses = tuple(mistake.guesses(request)) if mistake.guesses else ()
        yield Suspect(name, mistake.describe(request), partial(run, name), guesses)
