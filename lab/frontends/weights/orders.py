"""Guesses that a weight's rows, columns or packed codes are in another order."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lab.files.layout import Array
from lab.frontends.weights import conventions
from lab.frontends.weights.guesses import Guess, Sample, cause_of
from lab.frontends.weights.search import MOST_PAIRS, nearest_lines, sketch
from lab.frontends.weights.stored import by_group
from lab.results import Cause

_PACKED_TOGETHER = 64  # values; an order that repeats within so many is that of packed codes
_BLOCK = 32  # values in the commonest group, whose halves GGUF packs together


def reordered_columns(sample: Sample) -> Iterator[Guess]:
    values, expected = sample.values, sample.expected
    if len(values) < 8 or values.shape[1] > 1 << 15:
        return
    order = nearest_lines(sketch(values[:256].T), sketch(expected[:256].T))
    if np.array_equal(order, np.arange(len(order))) or len(set(order)) < 0.9 * len(order):
        return
    if period := _period(order):
        order = (np.arange(0, len(order), len(period))[:, None] + period).ravel()
        cause = _packing(period, "along a row")
    elif np.mean(np.diff(order) == 1) > 0.8:
        cause = cause_of("group_order", "the groups of each row are in another order")
    else:
        cause = cause_of("column_order", "its columns are in another order")
    routes = sample.groups * len(order) + sample.groups[order]  # from one group to another
    groups = np.unique(routes, return_inverse=True)[1]
    yield from _moved_codes(sample, cause, expected[:, order], groups)


def reordered_rows(sample: Sample) -> Iterator[Guess]:
    piece = sample.piece
    if piece.length == 1:
        order = np.argsort(sample.expected[0])[np.argsort(np.argsort(sample.values[0]))]
        if len(order) >= 8:
            yield Guess(
                cause_of("row_order", "its values are in another order"), sample.expected[:, order]
            )
        return
    if len(piece.lines) * len(sample.at) > MOST_PAIRS:
        return
    source = sketch(piece.reference.lines(piece.reference_view, piece.reference_lines, 256))
    order = nearest_lines(sketch(sample.values[:, :256]), source)
    if np.array_equal(order, sample.at) or len(set(order)) < 0.9 * len(order):
        return
    cause = cause_of("row_order", "its rows are in another order")
    period, expected = _period(order - sample.at[0]), sample.finding.block(order)[1]
    if period is not None and len(period) <= 8 and not sample.fits(expected):
        cause = _packing(period, "down a column")
    elif len(order) == len(piece.lines) == len(set(order)):
        actual = replace(piece, lines=piece.lines[np.argsort(order)])
        if head := conventions.head_size(actual):
            usual = conventions.head_size(piece)
            meant = (
                f"where its heads have {usual}"
                if usual
                else "which suits only Q and K together, and code that rotates neighbouring pairs"
            )
            cause = cause_of(
                "row_order", f"its rows are interleaved as heads of {head}, {meant}", head
            )
    yield from _moved_codes(sample, cause, expected, sample.groups)


def _period(order: Array) -> list[int] | None:
    """The shortest stretch within which an order stays and by which it repeats."""
    for size in (size for size in (2, 4, 8, 16, 32, _PACKED_TOGETHER) if len(order) % size == 0):
        within = order.reshape(-1, size) - np.arange(0, len(order), size)[:, None]
        usual = np.median(within, axis=0).astype(int)
        moves_groups = size > _BLOCK and np.mean(np.diff(usual) == 1) > 0.8
        is_packing = sorted(usual) == list(range(size)) and np.any(np.diff(usual) < 0)
        if is_packing and not moves_groups and np.mean(within == usual) > 0.9:
            return [int(each) for each in usual]
    return None


def _packing(period: list[int], direction: str) -> Cause:
    order = ", ".join(map(str, period[:8])) + (" and so on" if len(period) > 8 else "")
    text = f"each {len(period)} codes {direction} are packed in the order {order}"
    return cause_of("nibble_order", text, len(period))


def _moved_codes(sample: Sample, cause: Cause, moved: Array, groups: Array) -> Iterator[Guess]:
    """Codes that move to another group take its scale and its zero point."""
    yield Guess(cause, moved)
    if not sample.grid.format:
        sizes = np.bincount(groups)
        moved = moved - (by_group(np.add, moved, groups) / sizes)[:, groups]
        means = (by_group(np.add, sample.values, groups) / sizes)[:, groups]
        yield Guess(cause, means + moved * sample.slopes(moved, groups)[:, groups], "many numbers")
