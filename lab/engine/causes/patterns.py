"""What can be seen in the error alone, whatever function made it. Each text is an observation."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from lab.engine.causes.layout_errors import find_moves
from lab.engine.causes.samples import Allowed, Array, Faults, Sample, differs, find_faults
from lab.engine.thresholds import THRESHOLDS as T
from lab.results import Cause

PLACES = ("one_channel", "borders", "one_stretch")
BIASES = ("constant_factor", "constant_offset", "toward_zero")

_LIMITS = (2**15 - 1, 2**15, 65504, 2**16 - 1, 2**31 - 1, 2**31)  # telling even in one element


def find_patterns(actual: Array, expected: Array, allowed: Allowed) -> list[Cause]:
    """The patterns in the error, the most telling first.

    A factor, an offset or a bias is found even where every element is within what is `allowed`.
    """
    if actual.shape != expected.shape or not actual.size:
        return []
    with np.errstate(all="ignore"):
        faults = find_faults(np.atleast_1d(actual), np.atleast_1d(expected), allowed)
        if not faults.count:
            return _first(faults, _factor, _offset, _toward_zero)
        # Values that are only misplaced leave nothing else to explain.
        return _first(faults, find_moves) or [
            *_special_values(faults),
            *_first(faults, _zeroed, _clamped, _factor, _offset, _toward_zero),
            *_first(faults, _one_element, _one_slice, _borders, _stretch),
        ]


def _first(faults: Faults, *patterns: Callable[[Faults], Iterator[Cause]]) -> list[Cause]:
    return list(itertools.islice((cause for find in patterns for cause in find(faults)), 1))


def _special_values(faults: Faults) -> Iterator[Cause]:
    actual, expected = faults.wrong.actual, faults.wrong.expected
    finite = np.isfinite(expected)
    if (overflowed := np.isinf(actual) & finite).any():
        least = np.abs(expected[overflowed]).min()
        if np.abs(faults.finite.expected).max(initial=0.0) <= least:
            text = f"values overflow to infinity, from an expected size of {least:.5g} up"
        else:
            text = "it has infinity where a number is expected"
        yield Cause(name="overflow", text=text, fit=overflowed.mean())
    if (undefined := np.isnan(actual) & finite).any():
        yield Cause(name="nan", text="it has NaN where a number is expected", fit=undefined.mean())


def _zeroed(faults: Faults) -> Iterator[Cause]:
    wrong, others = faults.wrong, faults.finite
    fit = np.mean(wrong.actual == 0)
    if fit < T.patterns.nearly_all or faults.count == 1 < faults.actual.size:
        return
    lost, kept = np.abs(wrong.expected), np.abs(others.expected[others.actual != 0])
    if min(len(wrong), kept.size) > T.patterns.few and lost.max() <= kept.min():
        text = f"values up to {lost.max():.3g} in size underflow to zero"
        yield Cause(name="underflow", text=text, fit=fit, estimate=lost.max())
    else:
        yield Cause(name="zeroed", text="it has zeros where other values are expected", fit=fit)


def _clamped(faults: Faults) -> Iterator[Cause]:
    wrong = faults.wrong
    bound = float(np.median(np.abs(wrong.actual)))
    fit = np.mean((np.abs(wrong.actual) == bound) & (wrong.expected / wrong.actual > 1))
    if fit >= T.patterns.nearly_all and (np.unique(wrong.expected).size > 2 or bound in _LIMITS):
        text = f"values saturate at a size of {bound:.6g}"
        yield Cause(name="saturation", text=text, fit=fit, estimate=bound)


def _factor(faults: Faults) -> Iterator[Cause]:
    for sample, where in _samples(faults):
        unit = sample.expected / np.abs(sample.expected).max()
        factor = float(np.sum(sample.actual * unit) / np.sum(sample.expected * unit))
        fit = _explained(sample, factor * sample.expected, max(1.0, abs(factor)))
        if fit and factor and np.unique(sample.expected).size > 1:
            text = factor_clause(factor, where)
            yield Cause(name="constant_factor", text=text, fit=fit, estimate=factor)


def _offset(faults: Faults) -> Iterator[Cause]:
    for sample, where in _samples(faults):
        offset = float(np.mean(sample.actual - sample.expected))
        if fit := _explained(sample, sample.expected + offset, 1.0):
            text = offset_clause(offset, where)
            yield Cause(name="constant_offset", text=text, fit=fit, estimate=offset)


def _samples(faults: Faults) -> Iterator[tuple[Sample, str]]:
    if len(faults.finite) > 2:
        yield faults.finite, "the values"
    if len(faults.wrong) > 3:
        yield faults.wrong, "the wrong values"


def _explained(sample: Sample, model: Array, slack: float) -> float:
    """The share of the error's energy that a model removes, or 0 unless only rounding is left."""
    before, after = sample.actual - sample.expected, sample.actual - model
    scale = np.abs(before).max()
    fit = float(1 - np.sum((after / scale) ** 2) / np.sum((before / scale) ** 2))
    allowed = slack * np.maximum(sample.allowed, T.patterns.leftover * np.abs(before))
    settled = 1 - differs(sample.actual, model, allowed).mean() >= T.patterns.nearly_all
    # One parameter removes about 1 / n of the energy of mere noise.
    significant = (
        fit > T.patterns.explained and (1 - fit) ** ((len(sample) - 1) / 2) < T.patterns.chance
    )
    return fit if settled and significant else 0.0


def factor_clause(factor: float, subject: str = "the values") -> str:
    """With enough digits to tell the factor from 1."""
    gap = abs(factor - 1)
    digits = max(4, 2 - math.floor(math.log10(gap))) if gap else 4
    return f"{subject} are scaled by a constant factor of {factor:.{digits}g}"


def offset_clause(offset: float, subject: str = "the values") -> str:
    return f"{subject} are off by a constant offset of {offset:+.4g}"


def _toward_zero(faults: Faults) -> Iterator[Cause]:
    sample = faults.finite
    growth = np.sign(sample.actual - sample.expected) * np.sign(sample.expected)
    moved = growth[growth != 0]
    if moved.size < max(T.patterns.bias_values, len(sample) * T.patterns.bias_moved):
        return
    small = np.abs(sample.actual - sample.expected) <= T.patterns.bias_size * np.abs(
        sample.expected
    )
    if small.mean() > T.patterns.bias_small and (fit := np.mean(moved < 0)) >= T.patterns.biased:
        text = f"{fit:.0%} of the errors point toward zero"
        yield Cause(name="toward_zero", text=text, fit=2 * fit - 1)


def _one_element(faults: Faults) -> Iterator[Cause]:
    if faults.count == 1 < faults.actual.size:
        index = [int(i[0]) for i in faults.wrong.index]
        yield Cause(name="one_element", text=f"only one element is wrong, at {index}")


def _confined(faults: Faults, inside: Array, room: float, tries: int) -> float:
    """The share of wrong elements in a region that fills `room` of the tensor; 0 if by chance."""
    fit = float(inside.mean())
    return (
        fit
        if fit >= T.patterns.nearly_all and tries * room ** inside.sum() < T.patterns.chance
        else 0.0
    )


def _one_slice(faults: Faults) -> Iterator[Cause]:
    axes = len(faults.shape)
    nouns = {2: ("row", "column"), 4: ("sample", "channel", "row", "column")}.get(axes)
    found = []
    for axis, (size, index) in enumerate(zip(faults.shape, faults.wrong.index, strict=True)):
        middle = int(np.median(index))
        if fit := _confined(faults, index == middle, 1 / size, size):
            noun = nouns[axis] if nouns else "channel" if axis == 1 else "slice"
            found.append((f"one {noun} (index {middle} of axis {axis})", fit, axis, middle))
    if found:
        places, fits, along, indices = zip(*found, strict=True)
        text = f"the error is confined to {' and '.join(places)}"
        if (
            axes > 2
            and along[0] >= max(2, axes - 2)
            and indices[0] in (0, faults.shape[along[0]] - 1)
        ):
            yield Cause(name="borders", text=f"{text}, on the border", fit=min(fits))
        else:
            yield Cause(name="one_channel", text=text, fit=min(fits), estimate=indices[0])


def _borders(faults: Faults) -> Iterator[Cause]:
    axes = len(faults.shape)
    # The spatial axes of a matrix or a channels-first tensor, then of a channels-last one.
    layouts = [range(2, axes), range(1, axes - 1), range(1, axes)] if axes > 2 else [range(axes)]
    for width, spatial in itertools.product((1, 2, 3), layouts):
        inner = math.prod(max(1 - 2 * width / faults.shape[axis], 0) for axis in spatial)
        depths = [
            np.minimum(faults.wrong.index[axis], faults.shape[axis] - 1 - faults.wrong.index[axis])
            for axis in spatial
        ]
        near = np.min(depths, axis=0) < width
        if inner > T.patterns.interior and (fit := _confined(faults, near, 1 - inner, 9)):
            text = f"the error is confined to the borders, {width} deep"
            yield Cause(name="borders", text=text, fit=fit, estimate=width)


def _stretch(faults: Faults) -> Iterator[Cause]:
    """Such as the last, ragged tile of a kernel."""
    for axis, (size, index) in enumerate(zip(faults.shape, faults.wrong.index, strict=True)):
        low, high = int(index.min()), int(index.max())
        room = (high - low + 1) / size
        if room <= T.patterns.stretch and (
            fit := _confined(faults, index >= low, room, size * size)
        ):
            about = "about " if len(faults.wrong) < faults.count else ""
            span = f"{about}{low} to {high}"
            if len(faults.shape) == 2:
                text = f"only {('rows', 'columns')[axis]} {span} differ"
            else:
                text = f"only indices {span} of axis {axis} differ"
            yield Cause(name="one_stretch", text=text, fit=fit)
