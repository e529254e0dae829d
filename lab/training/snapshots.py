"""Measurements that cost a pass or more, and so are taken at a few dozen steps of a run."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.rounding import round_tensor
from lab.formats import Format
from lab.training.learner import Learner
from lab.training.passes import Batch, Pass, copy_state, layer_of, run_pass

_TRUE_ZERO = 1e-9  # of the whole gradient: float64's noise, as in the bias before a norm


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A candidate before one step. Gradients are set against float64 at its own weights."""

    drift: dict[str, float]  # by layer: distance from the reference's weights, over their size
    disagreement: dict[str, float]  # by layer: 1 - cosine of the gradients
    underflow: float  # the share of all gradient elements, layers' outputs included
    underflow_loss: float  # the largest share of one gradient's energy that those elements held


def take_snapshot(candidate: Learner, reference: Learner, batch: Batch) -> Snapshot:
    """Measure on copies of both modules, so that neither run notices."""

    def watch(learner: Learner) -> Pass:
        execution, scale = learner.setup.execution, candidate.scale.value
        module = execution.adopt(learner.setup.module)
        copy_state(candidate.module, module)
        seed = candidate.pass_seed
        return run_pass(module, learner.loss, batch, execution, seed=seed, scale=scale, watch=True)

    actual, exact, storage = watch(candidate), watch(reference), candidate.setup.execution.storage
    drifted, kept = _by_layer(candidate.weights.tensors), _by_layer(reference.weights.tensors)
    drift = {name: _ratio((drifted[name] - w).norm(), w.norm()) for name, w in kept.items()}
    return Snapshot(drift, _disagreement(actual, exact), *_underflow(actual, exact, storage))


def score(output: Any, batch: Batch, reference: Learner) -> float:
    """Accuracy in percent if the targets are classes, else the loss."""
    execution = reference.setup.execution
    output, targets = execution.cast((output, batch.targets))
    if classifies(output, batch):
        return 100 * float((output.argmax(1) == targets[0]).double().mean())
    with torch.no_grad(), execution.promotion():
        return float(reference.loss(output, *targets))


def classifies(output: Any, batch: Batch) -> bool:
    """Whether the output holds a score for each class along axis 1, and the target a class."""
    target = batch.targets[0] if batch.targets else None
    if not isinstance(output, Tensor) or not isinstance(target, Tensor) or output.ndim < 2:
        return False
    fits = target.shape == (output.shape[0], *output.shape[2:]) and output.shape[1] > 1
    return fits and not target.is_floating_point()


def _by_layer(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    layers = defaultdict(list)
    for name, tensor in tensors.items():
        layers[layer_of(name)].append(tensor.detach().double().flatten())
    return {name: torch.cat(parts) for name, parts in layers.items()}


def _ratio(part: Tensor, whole: Tensor) -> float:
    return float(part / whole) if whole else math.nan


def _disagreement(actual: Pass, exact: Pass) -> dict[str, float]:
    expected = _by_layer(exact.gradients)
    found = _by_layer({n: actual.gradients.get(n, 0 * g) for n, g in exact.gradients.items()})
    least = _TRUE_ZERO * max((float(g.norm()) for g in expected.values()), default=0.0)

    def one_minus_cosine(a: Tensor, b: Tensor) -> float:
        # In this form it keeps its digits when the cosine is within 1e-16 of 1.
        return float((a / a.norm() - b / b.norm()).square().sum() / 2) if a.any() else 1.0

    return {n: one_minus_cosine(found[n], g) for n, g in expected.items() if g.norm() > least}


def _underflow(actual: Pass, exact: Pass, storage: Format) -> tuple[float, float]:
    """The share of elements that underflow, and the largest share of a gradient that they held."""
    found, expected = _all_gradients(actual), _all_gradients(exact)
    least = _TRUE_ZERO * max((float(g.norm()) for g in expected.values()), default=0.0)
    lost, total, worst = 0, 0, 0.0
    for name, true in expected.items():
        if name not in found or found[name].shape != true.shape or true.norm() <= least:
            continue
        wide = torch.promote_types(found[name].dtype, torch.float32)
        small = true[round_tensor(found[name].detach().to(wide), storage) == 0]
        small = small[small.abs() < storage.min_normal]  # else a ReLU flipped, or terms cancelled
        lost, total = lost + int(small.count_nonzero()), total + int(true.count_nonzero())
        worst = max(worst, float(small.norm() / true.norm()) ** 2)
    return lost / max(total, 1), worst


def _all_gradients(done: Pass) -> dict[str, Tensor]:
    """The gradients at the layers' outputs, and those of the parameters."""
    outputs = zip(done.outputs, done.output_gradients, strict=True)
    return {layer: g for (layer, _), g in outputs if g is not None} | done.gradients
