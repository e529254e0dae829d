"""Right values in wrong places: transpositions, layouts, shifts and reversals."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from lab.engine.causes.samples import Array, Faults, Index, Sample, differs, sample_index
from lab.engine.thresholds import THRESHOLDS as T
from lab.results import Cause, Tolerance

Move = Callable[[Index], Array]
"""Gives the expected values that a move would bring to some places, and NaN where it has none."""

_LAYOUTS = {(0, 2, 3, 1): "NHWC where NCHW", (0, 3, 1, 2): "NCHW where NHWC"}


def find_moves(faults: Faults) -> Iterator[Cause]:
    """Each move of the expected values that gives the actual ones, the commonest first."""
    if np.unique(faults.wrong.actual).size < 2:
        return
    for name, text, estimate, move in _moves(faults.expected):
        if (fit := _fit(faults, move)) >= T.patterns.nearly_all:
            yield Cause(name=name, text=text, fit=fit, estimate=estimate)


def find_axis_order(actual: Array, expected: Array, limit: Tolerance) -> Cause | None:
    """For arrays of different shapes, the transposition that makes them agree."""
    if actual.ndim != expected.ndim or not actual.size:
        return None
    index = sample_index(actual.shape)
    for order in _orders(actual.ndim):
        if (moved := expected.transpose(order)).shape == actual.shape:
            a, e = (array[index].astype(np.float64) for array in (actual, moved))
            allowed = limit.atol + limit.rtol * np.nan_to_num(np.abs(e))
            if (fit := 1 - differs(a, e, allowed).mean()) >= T.patterns.nearly_all:
                text = f"{_describe(order)}, and the values agree once that is undone"
                return Cause(name="transposition", text=text, fit=fit)
    return None


def _moves(expected: Array) -> Iterator[tuple[str, str, int | None, Move]]:
    shape = expected.shape
    for order in sorted(_orders(len(shape)), key=lambda o: expected.transpose(o).shape != shape):
        moved = expected.transpose(order)
        text = _describe(order) + ("" if moved.shape == shape else ", under an unchanged shape")
        yield "transposition", text, None, partial(_reshaped, moved, shape)
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    groups = [*((axis,) for axis in reversed(axes)), *itertools.pairwise(axes)]
    for group in groups:
        text = f"the values are reversed along {_name(group)}"
        yield "reversal", text, None, np.flip(expected, group).__getitem__
    for step, group in itertools.product((1, -1, 2, -2, 3, -3, 4, -4), groups):
        if all(2 * abs(step) < shape[axis] for axis in group):
            text = f"the values are shifted by {step:+d} along {_name(group)}"
            yield "shift", text, step, partial(_shifted, expected, group, step)


def _reshaped(array: Array, shape: tuple[int, ...], index: Index) -> Array:
    values: Array = array[np.unravel_index(np.ravel_multi_index(index, shape), array.shape)]
    return values


def _shifted(array: Array, axes: tuple[int, ...], step: int, index: Index) -> Array:
    source = [i - step * (axis in axes) for axis, i in enumerate(index)]
    inside = np.all([(i >= 0) & (i < n) for i, n in zip(source, array.shape, strict=True)], axis=0)
    return np.where(inside, array[tuple(i * inside for i in source)].astype(np.float64), np.nan)


def _fit(faults: Faults, move: Move) -> float:
    """The share of wrong elements that a move puts right, or of the others that it leaves so."""
    typical = float(np.median(faults.finite.allowed)) if len(faults.finite) else 0.0

    def share(sample: Sample, most: int | None = None) -> float:
        moved = move(tuple(i[:most] for i in sample.index)).astype(np.float64)
        actual, known = sample.actual[:most], ~np.isnan(moved)
        allowed = T.patterns.moved_slack * np.maximum(sample.allowed[:most], typical)
        if sample is faults.wrong:  # the move must put them right, not a generous allowance
            before = np.abs(actual - sample.expected[:most])
            allowed = np.minimum(allowed, before / T.patterns.moved_gain)
        if known.sum() < max(2, known.size * T.patterns.moved_known):
            return 0.0
        return 1 - float(differs(actual, moved, allowed)[known].mean())

    # Nearly every move fails on the first few elements.
    few, least = T.patterns.glance
    if share(faults.wrong, few) < least:
        return 0.0
    return min(share(faults.wrong), share(faults.finite))


def _orders(axes: int) -> list[tuple[int, ...]]:
    """Reorderings of the axes, the commonest first. Past five axes, only swaps."""
    plain = tuple(range(axes))
    swaps = [
        tuple({i: j, j: i}.get(axis, axis) for axis in plain)
        for i, j in reversed(list(itertools.combinations(plain, 2)))
    ]
    rest = list(itertools.permutations(plain))[1:] if axes <= 5 else []
    return list(dict.fromkeys([*(_LAYOUTS if axes == 4 else ()), *swaps, *rest]))


def _describe(order: tuple[int, ...]) -> str:
    moved = tuple(axis for axis, source in enumerate(order) if axis != source)
    if order in _LAYOUTS:
        return f"the layout is {_LAYOUTS[order]} is expected"
    if len(order) == 2:
        return "the matrix is transposed"
    if len(moved) == 2:
        return f"{_name(moved)} are transposed"
    return f"the axes are transposed into the order {order}"


def _name(axes: tuple[int, ...]) -> str:
    return ("axis " if len(axes) == 1 else "axes ") + " and ".join(map(str, axes))
