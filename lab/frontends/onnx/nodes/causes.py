"""Why a node's own error is beyond its budget."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from lab.errors import LabError
from lab.formats import Format
from lab.frontends.onnx.budgets import Piece
from lab.frontends.onnx.measures import relative_error
from lab.frontends.onnx.nodes.differences import (
    Difference,
    other_ops,
    unpaired_weights,
    weight_differences,
)
from lab.frontends.onnx.nodes.regions import Stretch
from lab.frontends.onnx.quantised.grids import clipping, other_rounding, swamping
from lab.frontends.onnx.quantised.stored_weights import other_weights
from lab.results import Cause, TensorDiff

_TRIED_ALONE = 8  # differences, each of which costs a budget


def explanations(
    stretch: Stretch,
    diff: TensorDiff,
    settings: list[Difference],
    storage: Format,
    leaves_rounding: Callable[[Piece], bool],
) -> list[Difference]:
    """Settings or weights that explain all of the error; else a range or a grid; else other ops.

    `leaves_rounding` says whether the candidate's result is within budget of a changed reference.
    """
    if swamped := swamping(stretch):
        return swamped
    settings = [each for each in settings if effect(stretch, each)]
    if found := _complete(stretch, settings, leaves_rounding):
        return found
    weights = [*weight_differences(stretch, storage.unit_roundoff), *other_weights(stretch)]
    unpaired = unpaired_weights(stretch, storage.unit_roundoff)
    return (
        (weights and _complete(stretch, weights, leaves_rounding, settings))
        or (unpaired and _complete(stretch, unpaired, leaves_rounding, settings))
        or _overflow(stretch, diff, storage)
        or other_rounding(stretch)
        or clipping(stretch)
        or ([] if weights else _structure(stretch, leaves_rounding))
    )


def _structure(stretch: Stretch, leaves_rounding: Callable[[Piece], bool]) -> list[Difference]:
    """Other ops are no cause if the runtime did not compute what they mean."""
    found, piece = other_ops(stretch), stretch.candidate
    return found if found and (piece.is_quantised or leaves_rounding(piece)) else []


def _complete(
    stretch: Stretch,
    differences: list[Difference],
    leaves_rounding: Callable[[Piece], bool],
    others: Sequence[Difference] = (),
) -> list[Difference]:
    """The first that explains the error alone; else all of them, and if need be the others too."""
    groups = [[each] for each in differences[:_TRIED_ALONE]]
    groups += [differences] if len(differences) > 1 else []
    groups += [[*others, *differences]] if others else []
    return next((group for group in groups if leaves_rounding(imitation(stretch, *group))), [])


def imitation(stretch: Stretch, *differences: Difference) -> Piece:
    """The reference's side, changed to do those things as the candidate does."""
    piece = stretch.reference
    for difference in differences:
        piece = difference.imitate(piece)
    return piece


def effect(stretch: Stretch, difference: Difference) -> float:
    """How far that difference alone moves the result, in float64; infinite if it cannot be tried.

    Two ways to write one thing, such as the axes -1 and 2, have no effect.
    """
    try:
        changed, plain = imitation(stretch, difference)(), stretch.reference()
    except LabError:
        return math.inf
    return relative_error(changed[stretch.tensor].numpy(), plain[stretch.tensor].numpy())


def undefined(stretch: Stretch) -> Cause | None:
    """If it makes a NaN out of inputs that hold none, where the reference has a number."""
    actual, free = stretch.actual, stretch.free_running
    if actual.dtype.kind != "f" or actual.shape != free.shape:
        return None
    is_made = (np.isnan(actual) & ~np.isnan(free)).any()
    if not is_made or any(np.isnan(values).any() for values in stretch.reference.feeds.values()):
        return None
    text = f"{stretch.node.op} has no value on its inputs as they were rounded, as with 0 / 0"
    return Cause(name="undefined", text=text)


def _overflow(stretch: Stretch, diff: TensorDiff, storage: Format) -> list[Difference]:
    if diff.metrics is None or not diff.metrics.special_mismatches:
        return []
    expected, actual = stretch.runs.reference.everything, stretch.runs.candidate.everything
    names = (name for node in stretch.reference.nodes for name in (*node.reads, *node.outputs))
    met = [expected[name] for name in names if name in expected]
    sizes = (np.abs(values.astype(np.float64)) for values in met)
    largest = max((float(size[np.isfinite(size)].max(initial=0)) for size in sizes), default=0)
    if largest <= storage.max_value:
        return []
    broken = (
        n for n in stretch.candidate.nodes if not np.isfinite(actual.get(n.outputs[0], 0)).all()
    )
    node = next(broken, stretch.node)
    is_square = (node.op == "Mul" and len(node.reads) == 1) or (
        node.op == "Pow" and np.all(actual[node.inputs[1]] == 2)
    )
    text = (
        f"{'the square' if is_square else node.op} overflows {storage.name}: it meets "
        f"{largest:.6g}, and the largest finite value is {storage.max_value:.6g}"
    )
    return [Difference(node, Cause(name="overflow", text=text, estimate=largest))]
