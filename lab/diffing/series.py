"""Series whose large values set a scale that would hide a fault in the small ones.

A loss or a rotary frequency decays, and a log may keep its loss and its rate in one column. Sums
that cancelled are far off too, but in both directions and seldom all alike.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from lab.diffing.default_tolerance import Allowance
from lab.diffing.findings import Doubt, Finding, Pair
from lab.diffing.thresholds import LIMITS
from lab.files.layout import Array
from lab.results import Verdict
from lab.results.chunks import chunks

_Part = tuple[str, slice | list[int] | tuple[slice, int]]  # what it is called, and its index


@np.errstate(all="ignore")
def with_small_values(finding: Finding, judge: Callable[[Pair], Finding]) -> Finding:
    """The finding on the first series or part of one that is far off at its own scale, in doubt."""
    pair, rule = finding.pair, finding.rule
    is_excused = finding.verdict is Verdict.ROUNDING and not finding.digits
    if not (is_excused and isinstance(rule, Allowance)):
        return finding
    in_vectors = _labelled_rows, _stretches, _single_records
    for find in in_vectors if pair.expected.ndim == 1 else (_titled_columns,):
        for called, at in find(pair, rule):
            part = replace(pair, actual=pair.actual[at], expected=pair.expected[at], titles=())
            own = judge(replace(part, name=f"{pair.name}[{called}]", baseline=None))
            if own.verdict is not Verdict.ROUNDING:
                return replace(own, doubt=Doubt.SMALL_VALUES, patterns=())
    return finding


def _is_far(actual: Array, expected: Array, rule: Allowance, share: float) -> Array:
    """Whether each value is further off than this share of its own size."""
    error = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
    return np.asarray(error > share * np.abs(expected, dtype=np.float64) + rule.floor)


def _labelled_rows(pair: Pair, rule: Allowance) -> Iterator[_Part]:
    """The rows of one label, if all are far off. Among many labels, a few could be by chance."""
    if not pair.row_labels:
        return
    is_far = _is_far(pair.actual, pair.expected, rule, rule.depth)
    for labels in pair.row_labels:
        groups = defaultdict(list)
        for row, label in enumerate(labels if len(labels) == len(is_far) else ()):
            groups[label].append(row)
        least = 1 if len(groups) <= LIMITS.table_columns else LIMITS.column_rows
        for label, rows in groups.items():
            is_word = isinstance(label, str) and not label.isdigit()
            if is_word and len(rows) >= least and is_far[rows].all():
                yield str(label), rows


def _stretches(pair: Pair, rule: Allowance) -> Iterator[_Part]:
    """Values in a row that are all off by about one factor, which layers' noise never is."""
    steps = LIMITS.column_rows - 1
    for start, (actual, expected) in chunks(pair.actual, pair.expected):
        far = np.flatnonzero(_is_far(actual, expected, rule, rule.local_limit) & (actual != 0))
        share = actual[far] / expected[far] - 1
        is_alike = np.abs(np.diff(share)) < np.abs(share[1:]) / LIMITS.contrast
        links = np.cumsum(np.r_[0, (np.diff(far) == 1) & is_alike])
        for first in start + far[np.flatnonzero(links[steps:] - links[:-steps] == steps)[:1]]:
            yield f"{first}:{first + steps + 1}", slice(first, first + steps + 1)


def _single_records(pair: Pair, rule: Allowance) -> Iterator[_Part]:
    """In a log's series that keeps one sign, a value that is off by more than a sum could leave."""
    if not (pair.is_column or pair.is_plain):
        return
    known = pair.expected[np.isfinite(pair.expected)]
    if known.size and ((known > 0).all() or (known < 0).all()):
        is_large = np.abs(pair.actual - pair.expected) > rule.cancelled * np.abs(known).max()
        is_far = _is_far(pair.actual, pair.expected, rule, rule.depth)
        for row in np.flatnonzero(is_large & is_far)[:1]:
            yield str(row), [row]


def _titled_columns(pair: Pair, rule: Allowance) -> Iterator[_Part]:
    """In a table that is judged as one matrix, a column of one sign that is far off throughout."""
    if any(pair.titles) and len(pair.expected) >= LIMITS.column_rows:
        has_one_sign = (pair.expected > 0).all(axis=0) | (pair.expected < 0).all(axis=0)
        is_far = _is_far(pair.actual, pair.expected, rule, rule.depth).all(axis=0)
        for at in np.flatnonzero(has_one_sign & is_far).tolist():
            yield pair.titles[at], (slice(None), at)
