"""What each node's own error costs the final output.

A few backward passes estimate it for every node at once, so the time is linear in their number.
Where errors are large enough to act on, the costliest are then measured by forward passes.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.frontends.onnx.interpreting.interpreter import Interpreter, NodeError, Values, carried
from lab.frontends.onnx.interpreting.runs import Run, is_real
from lab.frontends.onnx.interpreting.slabs import read_again
from lab.frontends.onnx.loading.graph import Array, Node
from lab.frontends.onnx.loading.weights import Stored
from lab.frontends.onnx.measures import size_of

_PROBES = 6
_FIRST_PROBES, _NEGLIGIBLE = 2, 1e-5  # costs this small are not worth a better estimate
_MEASURED = 8
_WORTH_MEASURING = 1e-3
_COMPUTE_DTYPE = torch.float32  # costs are wanted to a digit or two

Change = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Cost:
    """Output errors, as shares of the outputs' RMS."""

    alone: float | None  # from this error only; None where no gradient reaches the tensor
    left: float | None = None  # from all the other errors together, where that was measured


def ranked_costs(reference: Run, errors: Mapping[str, Array], seed: int) -> dict[str, Cost]:
    """The cost of an error in each of the reference's tensors, the one most worth removing first.

    Errors can cancel, so the costliest are put in order by what is left without each.
    """
    errors = {n: error for n, error in errors.items() if error.shape == reference.values[n].shape}
    finite = {name: np.nan_to_num(error, posinf=0, neginf=0) for name, error in errors.items()}
    added = {name: carried(error, _COMPUTE_DTYPE) for name, error in finite.items()}
    with torch.inference_mode(False), torch.enable_grad():
        estimates = _estimates(reference, added, seed)
    order = sorted(errors, key=lambda name: -estimates.get(name, -1))
    costs = {name: Cost(estimates.get(name)) for name in order}
    largest = max(estimates.values(), default=0)
    if largest < _WORTH_MEASURING:
        return costs
    plain = _scaled(reference, outputs_with(reference, {}, _COMPUTE_DTYPE))

    def moved(names: Iterable[str]) -> float:
        outputs = outputs_with(reference, {name: added[name].add for name in names}, _COMPUTE_DTYPE)
        return float((_scaled(reference, outputs) - plain).norm())

    costliest = [name for name in order[:_MEASURED] if estimates.get(name, 0) > largest / 10]
    left = {name: moved(added.keys() - {name}) for name in costliest}
    measured = {
        name: Cost(moved([name]), left[name]) for name in sorted(left, key=left.__getitem__)
    }
    return measured | {name: cost for name, cost in costs.items() if name not in measured}


def outputs_with(
    reference: Run, changes: Mapping[str, Change], compute_dtype: torch.dtype
) -> Values:
    """The reference's outputs when some of its tensors are changed on the way."""
    graph = reference.graph
    interpreter = Interpreter(graph)

    def read(name: str) -> Any:
        return carried(graph.weights[name], compute_dtype)

    def step(node: Node, inputs: Values) -> Values:
        weights = {
            x: partial(read, name)
            for name, x in inputs.items()
            if is_real(x) and isinstance(graph.weights.data.get(name), Stored)
        }
        with read_again(weights):
            outputs = interpreter.step(node, inputs, compute_dtype)
        return {name: changes[name](y) if name in changes else y for name, y in outputs.items()}

    return interpreter.run(
        {name: reference.values[name] for name in graph.inputs}, compute_dtype, step=step
    )


def _estimates(reference: Run, errors: Mapping[str, Tensor], seed: int) -> dict[str, float]:
    """The outputs' slope along each error, seen through random directions."""
    dials = {name: torch.zeros((), dtype=_COMPUTE_DTYPE, requires_grad=True) for name in errors}
    changes = {name: (dials[name] * error).add for name, error in errors.items()}
    try:
        outputs = _scaled(reference, outputs_with(reference, changes, _COMPUTE_DTYPE))
    except NodeError:
        return {}
    if not outputs.requires_grad:
        return {}
    random = torch.Generator().manual_seed(seed)
    squares: dict[str, float] = {}
    for probes in range(1, _PROBES + 1):
        direction = torch.randint(2, outputs.shape, generator=random).to(_COMPUTE_DTYPE) * 2 - 1
        slopes = torch.autograd.grad(
            outputs @ direction, list(dials.values()), retain_graph=True, allow_unused=True
        )
        for name, slope in zip(dials, slopes, strict=True):
            if slope is not None and slope.isfinite():
                squares[name] = squares.get(name, 0.0) + float(slope) ** 2
        if probes == _FIRST_PROBES and max(squares.values(), default=0) < _NEGLIGIBLE**2:
            break
    return {name: math.sqrt(square / probes) for name, square in squares.items()}


def _scaled(reference: Run, outputs: Values) -> Tensor:
    """The floating-point outputs end to end, each with an equal share of a norm of 1."""
    real = {name: y for name, y in outputs.items() if is_real(y)}
    parts = [torch.zeros(0, dtype=_COMPUTE_DTYPE)]
    for name, y in real.items():
        norm = size_of(reference.values[name]) * math.sqrt(y.numel() * len(real))
        parts.append(y.flatten().nan_to_num(0, 0, 0) / norm)
    return torch.cat(parts)
