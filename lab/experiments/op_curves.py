"""The loss curves on an op's page."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lab.experiments.runners import Runner
from lab.ops.case import LABEL, Case, Function, bind
from lab.ops.op import Form, Tensors
from lab.progress import Progress
from lab.requests import Comparison
from lab.results import Curves, state_name
from lab.training.curves import Forward, Trainee, loss_curves

_CALLS = "calls"  # travels with the tensors, since each run trains its own copy of them


def op_curves(
    case: Case, candidates: Sequence[tuple[str, str, Runner]], progress: Progress
) -> Sequence[Curves]:
    """Train the definition in float64 and each candidate, given by label, variant and runner."""
    op, request = case.op, case.request
    trained = case.named("parameter") or case.named("data")[:1]
    trainees = [
        Trainee(
            label,
            _forward(op.form(variant, request), request, runner.function),
            runner.dtype,
            runner.arithmetic if runner.is_emulated else None,
            runner.device,
        )
        for label, variant, runner in candidates
    ]
    return loss_curves(
        {**case.cast(torch.float64), _CALLS: torch.tensor(0)},
        trained,
        _forward(op.definition, request, bind),
        trainees,
        loss=torch.mean if op.is_loss or LABEL in case.tensors else None,
        steps=request.steps,
        learning_rate=request.learning_rate,
        seed=request.seed,
        progress=progress,
    )


def _forward(
    form: Form, request: Comparison, make_function: Callable[[Form, Comparison], Function]
) -> Forward:
    functions: dict[Comparison, Function] = {}

    def forward(tensors: Tensors) -> Tensor:
        inputs = dict(tensors)
        calls = inputs.pop(_CALLS)
        now = request.after(int(calls))
        if now not in functions:
            functions[now] = make_function(form, now)
        # The backward pass may need the state as it was.
        before = {n: t if t.requires_grad else t.clone() for n, t in inputs.items()}
        results = functions[now](before)
        with torch.no_grad():
            calls += 1
            for name, tensor in inputs.items():
                if state_name(name) in results:
                    tensor.copy_(results[state_name(name)])
        return next(iter(results.values()))

    return forward
