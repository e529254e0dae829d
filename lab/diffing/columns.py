"""Tables whose columns are different quantities: steps beside losses, or boxes beside scores."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lab.diffing.default_tolerance import Allowance
from lab.diffing.findings import Doubt, Finding, Pair
from lab.diffing.narrow_values import holds
from lab.diffing.thresholds import LIMITS
from lab.files.layout import Array, listed
from lab.files.numerals import EXACT_INTEGERS, FORMAT_SHOWN_BY, WHOLE_IN_FP32
from lab.formats import FORMATS
from lab.results import Verdict
from lab.results.chunks import chunks

_SAMPLE = 4096  # rows
_BY_CHANCE = 1 / 16  # a wider gap between floats leaves too many of them whole


def as_column(pair: Pair, *, are_floats: bool) -> Pair:
    """A named column as a tensor of its own. Integers, such as steps or ids, must be equal."""
    column = replace(pair, titles=(), is_text=False, is_column=True)
    if not _whole_columns(column):
        return column
    if not are_floats:
        return _as_integers(column)
    # Both sides have them as floats, such as 1488.0, so they may be whole by chance.
    actual, expected = pair.actual.astype(np.float64), pair.expected.astype(np.float64)
    formats = pair.formats or (FORMATS["fp32"],)
    return replace(column, actual=actual, expected=expected, formats=formats)


def _whole_columns(pair: Pair) -> Array:
    """Those with whole numbers on both sides, but for the expected's gaps."""
    gaps = np.isnan(pair.expected)
    is_whole = ~gaps.all(axis=0)
    for digits, side in zip(pair.digits, (pair.actual, pair.expected), strict=True):
        is_whole &= (_is_whole(side) | gaps).all(axis=0)
        if digits:  # 1.23e+05 is whole only because it was cut
            is_whole &= (digits.step(side) <= 1).all(axis=0)
    return np.asarray(is_whole)


def with_titles_apart(finding: Finding, judge: Callable[[Pair], Finding]) -> Finding:
    """The finding below a text's first row, if that dwarfs the rest and they fail by themselves.

    Titles such as 1024, 2048, 4096 read as a row of numbers. Distinct whole ones are taken for
    titles. Others may be data, and the rest may then be sums that cancelled.
    """
    pair = finding.pair
    if not _is_open_text(finding) or pair.expected.ndim not in (1, 2) or len(pair.expected) < 2:
        return finding
    head = np.atleast_1d(pair.expected[0]).astype(np.float64)
    head = head[np.isfinite(head)]
    ordinary = np.median(np.abs(np.nan_to_num(pair.expected[1 : _SAMPLE + 1].astype(np.float64))))
    if not head.size or not 0 < ordinary < np.median(np.abs(head)) / LIMITS.unlike_columns:
        return finding
    is_titles = _is_whole(head).all() and np.unique(head).size == head.size
    row = _rows(pair, slice(1), f"{pair.name}[:1]")
    titles_differ = _is_whole(row.actual) & (row.actual != row.expected)
    if is_titles and titles_differ.any():
        return replace(judge(_as_integers(row)), doubt=Doubt.WHOLE_COLUMN, patterns=())
    below = with_small_columns(judge(_rows(pair, slice(1, None), f"{pair.name}[1:]")), judge)
    if below.verdict is Verdict.MISMATCH and not (is_titles and head.size > 1):
        return replace(below, doubt=Doubt.SMALL_COLUMNS, patterns=())
    return finding if below.verdict is Verdict.ROUNDING else below


def with_whole_columns(finding: Finding, judge: Callable[[Pair], Finding]) -> Finding:
    """The finding on a grid's column of whole numbers, such as steps or ids, if any differs.

    It is in doubt, since a column with no name may be data that is whole by chance.
    """
    pair = finding.pair
    if not _is_open_text(finding) or not pair.titles:
        return finding
    differs = np.any((pair.actual != pair.expected) & ~np.isnan(pair.expected), axis=0)
    if not (is_whole := differs & _whole_columns(pair)).any():
        return finding
    own = judge(_as_integers(_part(pair, [int(is_whole.argmax())])))
    return replace(own, doubt=Doubt.WHOLE_COLUMN, patterns=())


def with_counts(finding: Finding, judge: Callable[[Pair], Finding]) -> Finding:
    """The finding on whole numbers that are stored as floats, as the step of torch's Adam is.

    Those that the declared arithmetic cannot hold were never rounded to it, and must be equal.
    A lone one that it can hold is in doubt, as are those so large that they may be whole by chance,
    those that the other side has as integers, and a log's.
    """
    pair, rule = finding.pair, finding.rule
    if finding.verdict is Verdict.MISMATCH or not isinstance(rule, Allowance):
        return finding
    actual, expected = np.atleast_1d(pair.actual, pair.expected)
    parts = (part for _, both in chunks(actual, expected) for part in both)
    if not all((_is_whole(part) | np.isnan(part)).all() for part in parts):
        return finding
    if any(digits and digits.step(expected).max() > 1 for digits in pair.digits):
        return finding  # 1.23e+05 is whole only because it was cut
    stored = max(pair.formats, key=lambda format: format.unit_roundoff)
    largest = np.nanmax(np.abs(expected, dtype=np.float64), keepdims=True)
    gap = stored.spacing(largest).item()
    is_wider = stored.unit_roundoff < rule.storage.unit_roundoff and gap <= 1
    is_unrounded = is_wider and not holds(rule.storage, actual.astype(np.float64))
    is_count = gap <= _BY_CHANCE
    may_be_ids = len(pair.formats) == 1 or pair.is_column or pair.is_plain
    if not (is_unrounded or may_be_ids or (actual.size == 1 and (is_wider or is_count))):
        return finding
    own = replace(judge(_as_integers(pair)), patterns=())
    return own if is_unrounded and is_count else replace(own, doubt=Doubt.WHOLE_COLUMN)


def with_typed_values(finding: Finding, judge: Callable[[Pair], Finding]) -> Finding:
    """The finding on floats that look typed in on both sides, as hyperparameters do.

    Those are Python's numbers, or a series that repeats a few values. No arithmetic gave them, so
    none excuses a difference, unless they were rounded afterwards.
    """
    pair, rule = finding.pair, finding.rule
    is_excused = finding.verdict is Verdict.ROUNDING and isinstance(rule, Allowance)
    if not (is_excused and (pair.is_column or pair.is_plain)):
        return finding
    is_written_exactly = pair.is_plain and not all(pair.digits)
    few = min(FORMAT_SHOWN_BY - 1, pair.expected.size // 2)
    if not is_written_exactly and np.unique(pair.expected).size > few:
        return finding
    values = np.append(pair.actual, pair.expected).astype(np.float64)
    if holds(FORMATS["bf16"], values) or holds(FORMATS["fp16"], values):
        return finding
    if not all(map(_looks_typed, values[np.isfinite(values)])):
        return finding
    return replace(judge(_as_integers(pair)), doubt=Doubt.TYPED, patterns=())


@np.errstate(invalid="ignore")
def with_wide_values(finding: Finding, judge: Callable[[Pair], Finding]) -> Finding:
    """The finding on values that have a fraction where fp32 has none, as a clock's seconds do.

    They were never held in fp32 or anything narrower, so its rule excuses no difference in them.
    """
    pair, rule = finding.pair, finding.rule
    is_excused = finding.verdict is Verdict.ROUNDING and isinstance(rule, Allowance)
    if not is_excused or not pair.actual.dtype == pair.expected.dtype == np.float64:
        return finding
    allowed = Allowance.of_formats(FORMATS["fp64"]).depth

    def differ(actual: Array, expected: Array) -> Array:
        is_wide = (np.abs(expected) >= WHOLE_IN_FP32) & (actual % 1 > 0) & (expected % 1 > 0)
        return np.asarray(is_wide & (np.abs(actual - expected) > allowed * np.abs(expected)))

    if not any(
        differ(*parts).any() for _, parts in chunks(*np.atleast_1d(pair.actual, pair.expected))
    ):
        return finding
    actual = np.where(differ(pair.actual, pair.expected), pair.actual, pair.expected)
    own = judge(_as_integers(replace(pair, actual=actual)))
    return replace(own, doubt=Doubt.WIDE_VALUES, patterns=())


def _looks_typed(value: float) -> bool:
    """It has few digits, or is a count. From 2^24 on, every value of fp32 is whole by chance."""
    if float(f"{value:.{LIMITS.typed_digits}g}") == value:
        return True
    is_whole = value.is_integer() and abs(value) < EXACT_INTEGERS
    return is_whole and (abs(value) < WHOLE_IN_FP32 or float(np.float32(value)) != value)


def with_small_columns(finding: Finding, judge: Callable[[Pair], Finding]) -> Finding:
    """The finding on the columns that others dwarf, if they fail at their own scale.

    It is a mismatch where an index shows them to be other quantities. Elsewhere they may
    be sums that cancelled.
    """
    pair, rule = finding.pair, finding.rule
    if finding.verdict is Verdict.MISMATCH or not isinstance(rule, Allowance):
        return finding
    shape = pair.expected.shape
    is_table = len(shape) > 1 and (pair.titles or shape[-1] <= LIMITS.table_columns)
    if not is_table or (rows := pair.expected.size // max(shape[-1], 1)) < 3:
        return finding
    chosen = np.unravel_index(np.arange(0, rows, 1 + rows // _SAMPLE), shape[:-1])
    sample = np.nan_to_num(pair.expected[chosen].astype(np.float64), posinf=0, neginf=0)
    sizes = np.abs(sample / len(sample)).sum(axis=0)
    is_small = sizes < sizes.max() / LIMITS.unlike_columns
    large, small = sample[:, ~is_small], np.flatnonzero(is_small)
    is_index = (large == np.trunc(large)).all() and (large[1:] >= large[:-1]).all()
    least = 0 if is_index else rule.cancelled * sizes.max()
    if sizes[small].max(initial=0) <= least or (rows < LIMITS.column_rows and not is_index):
        return finding
    own = judge(_part(pair, small.tolist()))
    own = with_small_columns(own, judge) if small.size > 1 else own
    if own.verdict is Verdict.MISMATCH and not is_index:
        return replace(own, doubt=Doubt.SMALL_COLUMNS, patterns=())
    return own if own.verdict is Verdict.MISMATCH or own.doubt is Doubt.SMALL_COLUMNS else finding


def _is_open_text(finding: Finding) -> bool:
    """Whether it came as text, and the default rule has found no mismatch in it."""
    is_by_rule = isinstance(finding.rule, Allowance) and finding.verdict is not Verdict.MISMATCH
    return is_by_rule and finding.pair.is_text


def _is_whole(values: Array) -> Array:
    return np.asarray(np.isfinite(values) & (values == np.trunc(values)))


def _as_integers(pair: Pair) -> Pair:
    """With no format, its values must be equal."""
    return replace(pair, formats=(), digits=(None, None), is_text=False)


def _rows(pair: Pair, rows: slice, name: str) -> Pair:
    actual, expected = pair.actual[rows], pair.expected[rows]
    return replace(pair, name=name, actual=actual, expected=expected, baseline=None)


def _part(pair: Pair, columns: list[int]) -> Pair:
    titles = [pair.titles[i] or str(i) if pair.titles else str(i) for i in columns]
    at = columns if columns[1:] else columns[0]
    name = f"{pair.table or pair.name}[..., {listed(titles, 3)}]"
    actual, expected = pair.actual[..., at], pair.expected[..., at]
    part = replace(pair, name=name, table=pair.table or pair.name, titles=titles, baseline=None)
    return replace(part, actual=actual, expected=expected)
