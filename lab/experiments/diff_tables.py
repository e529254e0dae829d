"""A table whose header names its columns is a set of named columns, each judged by itself."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lab.diffing.columns import as_column
from lab.diffing.findings import Pair
from lab.experiments.diff_literals import Literals
from lab.experiments.diff_sides import Side
from lab.files.leaves import cells_of
from lab.files.numerals import is_number
from lab.files.text import Written
from lab.results.ledger import Entry, Status, waived

_WIDEST = 1000  # more titles than this are an axis, such as a vocabulary
_NO_TABLE = Written(None)


def names_columns(titles: Sequence[str]) -> bool:
    """Numbers do not, and neither does a count such as c0, c1, c2."""
    if all(not title or is_number(title) for title in titles):
        return False
    stem = re.sub(r"\d+$", "", titles[0])
    counted = [re.sub(rf"^{re.escape(stem)}0*(?=\d)", "", title) for title in titles]
    return all(counted != [str(start + i) for i in range(len(titles))] for start in (0, 1))


@dataclass
class Tables:
    """The tensors of one pair, of which either may be a table. What it finds goes to `literals`."""

    literals: Literals
    name: str
    partner: str
    label: str

    def align(self) -> None:
        """Compare the words, and leave both sides with the same columns of numbers, in order."""
        (actual, found), (expected, wanted) = self._sides()
        remarks = zip(found.remarks, wanted.remarks, strict=False)
        if differing := next(((a, e) for a, e in remarks if a != e), None):
            reason = "titles and comments may differ ({!r:.80} for {!r:.80})".format(*differing)
            self._add(f"{self.label}[remarks]", "exempt", reason)
        shared = [title for title in wanted.titles if found.place(title) is not None]
        is_named = names_columns(found.titles) or names_columns(wanted.titles)
        if shared and (is_named or len(shared) == len(found.titles) == len(wanted.titles)):
            self._compare_by_title(shared)
            actual.keep_columns(self.name, shared)
            expected.keep_columns(self.partner, shared)
            return
        self._compare_by_place()
        if actual.tensors[self.name].size != expected.tensors[self.partner].size:
            for side, name, table in ((actual, self.name, found), (expected, self.partner, wanted)):
                if kept := [title for title in table.titles if not self._is_waived(title)]:
                    side.keep_columns(name, kept)

    def split(self, pair: Pair) -> list[Pair]:
        """A pair for each named column, or else the one matrix. Waived columns are left out."""
        places = [self._columns(pair, side, name) for side, name in self._named()]
        tables = [table for table in reversed(places) if table.titles]
        if not tables or pair.actual.shape != pair.expected.shape:
            return [pair]
        titles = tables[0].titles
        kept = [
            at
            for at in range(len(titles))
            if not any(self._is_waived(table.titles[at]) for table in tables)
        ]
        if len(titles) > _WIDEST or not any(names_columns(table.titles) for table in tables):
            if len(kept) == len(titles):
                return [pair]
            grid = _with_columns(pair, len(titles), kept)
            return [replace(grid, titles=[titles[at] for at in kept])] if kept else []
        columns = [self._column(pair, titles, at, [t.of_column(at) for t in places]) for at in kept]
        filled = [column for column in columns if not _is_blank(column)]
        for column in filter(_is_blank, columns if filled else ()):
            self._add(column.name, "exempt", "it is empty or NaN throughout on both sides")
        return filled or columns

    def _column(self, pair: Pair, titles: Sequence[str], at: int, written: list[Written]) -> Pair:
        """`written` is what each side says of the column."""
        sides = zip(self._named(), written, strict=True)
        column = replace(
            _with_columns(pair, len(titles), at),
            name=f"{pair.name}[{titles[at] or at}]" if titles[1:] else pair.name,
            formats=tuple(f for (side, name), own in sides for f in side.format(name, own)),
            digits=tuple(own.digits for own in written),
        )
        are_floats = all(own.digits or "float" in (own.dtype or "") for own in written)
        return as_column(column, are_floats=are_floats)

    def _named(self) -> list[tuple[Side, str]]:
        return [(self.literals.actual, self.name), (self.literals.expected, self.partner)]

    def _sides(self) -> list[tuple[Side, Written]]:
        return [(side, side.text.get(name, _NO_TABLE)) for side, name in self._named()]

    def _columns(self, pair: Pair, side: Side, name: str) -> Written:
        """The side's table as the pair has it, which may be without its index."""
        table = side.text.get(name, _NO_TABLE)
        rows = side.tensors[name].size // max(len(table.titles), 1)
        for start in (0, 1):
            width = len(table.titles) - start
            has_gaps = rows > 1 and pair.expected.shape[1:] == (width,)
            if width > 0 and (rows * width == pair.expected.size or has_gaps):
                return table.of_columns(range(start, len(table.titles)))
        return replace(table, titles=(), column_digits=(), column_dtypes=())

    def _compare_by_title(self, shared: list[str]) -> None:
        """All but the columns of numbers that both sides have."""
        (_, found), (_, wanted) = self._sides()
        ours, theirs = (dict(_literal_columns(*named, shared)) for named in self._named())
        for key, (title, cells) in theirs.items():
            if self._is_waived(title):
                continue
            name = f"{self.label}[{title or 'labels'}]"
            if key in ours:
                self.literals.judge(name, *_comparable(ours[key][1], cells))
            elif found.place(title) is not None:
                continue  # its large integers were compared as the numbers that they are
            elif not title or title == wanted.index:
                self._add(name, "exempt", "it is an index that only the expected table has")
            else:
                self._add(name, "open", "it is only in expected")
        for key, (title, _) in ours.items():
            is_extra = key not in theirs and wanted.place(title) is None
            if is_extra and title and not self._is_waived(title):
                status: Status = "open" if self.literals.same_names else "exempt"
                self._add(f"{self.label}[{title}]", status, "it is only in actual")
        if "title" in found.labels or "title" in wanted.labels:
            self._compare_by_place("title")

    def _compare_by_place(self, *places: str) -> None:
        (_, found), (_, wanted) = self._sides()
        for place in places or wanted.labels:
            if place in found.labels and place in wanted.labels:
                name = f"{self.label}[{place}]"
                self.literals.judge(name, found.labels[place], wanted.labels[place])
            elif place in wanted.labels:  # an array has no room for them
                self._add(f"{self.label}[{place}]", "exempt", "only the expected table has them")

    def _is_waived(self, title: str) -> bool:
        """A pattern covers a column as `time` or as `metrics[time]`. The ledger is told of it."""
        tables = [self.label, *(s for side, name in self._named() for s in side.spellings(name))]
        names = [*(f"{table}[{title}]" for table in tables), title]
        covered = [waived(name) for name in names if title and name in self.literals.waivers]
        if covered and covered[0] not in self.literals.entries:
            self.literals.entries.append(covered[0])
        return bool(covered)

    def _add(self, name: str, status: Status, reason: str) -> None:
        self.literals.entries.append(Entry(name=name, status=status, reason=reason))


def _literal_columns(
    side: Side, name: str, shared: list[str]
) -> Iterator[tuple[str, tuple[str, list[Any]]]]:
    """The title and cells of each column that is no shared one of numbers, by its folded title."""
    table, taken = side.text[name], {title.casefold() for title in shared}
    values = side.tensors[name].reshape(-1, len(table.titles))
    for at, title in enumerate(table.titles):
        if title.casefold() not in taken:
            called = title or f"column {at}"
            yield called.casefold(), (called, list(cells_of(values[:, at])))
    for title, cells in table.words.items():
        yield title.casefold(), (title, cells)


def _comparable(*columns: list[Any]) -> Sequence[list[Any]]:
    """If one side has a column as numbers, the other's cells are numbers where they can be."""
    if all(isinstance(cell, str) for cells in columns for cell in cells):
        return columns
    return [[*map(_as_number, cells)] for cells in columns]


def _as_number(cell: Any) -> Any:
    try:
        return float(cell) if isinstance(cell, str) else cell
    except ValueError:
        return cell or None


def _with_columns(pair: Pair, width: int, at: int | list[int]) -> Pair:
    actual, expected, baseline = (
        None if values is None else values.reshape(-1, width)[:, at]
        for values in (pair.actual, pair.expected, pair.baseline)
    )
    assert actual is not None
    assert expected is not None
    return replace(pair, actual=actual, expected=expected, baseline=baseline)


def _is_blank(pair: Pair) -> bool:
    return bool(np.isnan(pair.actual).all() and np.isnan(pair.expected).all())
