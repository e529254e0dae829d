"""Whether many layers of right code could leave an error that the rule for a few ops refuses."""

import math

import numpy as np

from lab.diffing.default_tolerance import Allowance
from lab.diffing.local_error import LocalError, Yardstick
from lab.diffing.thresholds import LIMITS
from lab.engine.causes.patterns import BIASES, PLACES, find_patterns
from lab.engine.causes.samples import Array
from lab.results import Cause


def within_depth(error: LocalError, allowance: Allowance) -> bool:
    """Whether the error is small enough, and as evenly spread along its rows as layers leave it."""
    return (
        error.relative <= allowance.depth
        and float(error.lines.rows.max()) <= LIMITS.depth_row * allowance.depth
        and error.peak <= LIMITS.depth_peak * error.peak_row_rms
        and error.peak <= LIMITS.depth_element * allowance.depth
    )


def first_differing_row(error: LocalError, shape: tuple[int, ...]) -> int | None:
    """Along the last axis but one, if all earlier rows are equal and all later ones differ.

    Right code does that: a cache's prefill repeats the uncached run, and its steps do not.
    """
    rows = error.lines.rows
    if len(shape) < 2 or rows.size * shape[-1] != np.prod(shape):
        return None
    differing = rows.reshape(-1, shape[-2]).max(axis=0) > 0
    first = int(differing.argmax())
    whole_rows = np.mean(error.lines.channels > 0) > 0.5
    return first if first and differing[first:].all() and whole_rows else None


def distinct_patterns(
    actual: Array, expected: Array, yardstick: Yardstick, error: LocalError, *, places: bool
) -> list[Cause]:
    """The patterns that stand well clear of the other errors.

    Where all errors lie near the limit, those beyond it gather in the noisiest row by chance.
    """
    limit = yardstick.allowance.local_limit
    found = find_patterns(actual, expected, yardstick.allowed(limit))
    found = [cause for cause in found if places or cause.name not in PLACES]
    if not found:
        return []
    closer = find_patterns(actual, expected, yardstick.allowed(limit / LIMITS.contrast))
    energy = np.square(error.lines.rows) * error.counts.rows
    if not places or energy.max() >= LIMITS.row_share * energy.sum():
        closer = [cause for cause in closer if not _is_drift(cause, error, yardstick.allowance)]
    names = {cause.name for cause in closer}
    return [cause for cause in found if cause.name in names]


def _is_drift(cause: Cause, error: LocalError, allowance: Allowance) -> bool:
    """A bias of one row that leaves more than rounding. Depth moves a token's logits together."""
    if cause.name not in BIASES:
        return False
    unexplained = 1.0 if cause.estimate is None else math.sqrt(max(1 - cause.fit, 0))
    left = unexplained * float(error.lines.rows.max())
    return left > LIMITS.row_leftover * allowance.unit * error.signal
