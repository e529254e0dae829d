"""Which cells of delimited text are its numbers, and which its titles, header and labels."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from lab.errors import LabError
from lab.files.cells import (
    LINE_BREAK,
    find_separator,
    rows_by_line,
    split_line,
    split_rows,
    trimmed,
    without_separators_space,
)
from lab.files.layout import Array, listed
from lab.files.numerals import UNDECODED, is_number, respelt, share_of_numbers, ungrouped

_COMMENT = re.compile(r"(?:^|\s)(?:#(?![A-Z]{3}|N/A)|//).*|^%.*")  # but not #N/A or #NUM!
_ERROR_CELL = re.compile(r"#(N/A|[A-Z/0]+[!?])")  # as a spreadsheet writes it
_SLIP = re.compile(r"\W?[\d.,]+\S{0,2}|#\S+|n/?a|null|none", re.IGNORECASE)


class Choice(NamedTuple):
    """One way to read a table's rows or its columns."""

    kept: Array  # a mask
    note: str = ""


@dataclass(slots=True)
class Table:
    """Cells that should be numbers or empty. Of the choices along each axis, the first is taken."""

    cells: Array
    lines: list[int]
    separator: str = ","  # a space stands for any run of blanks
    header: list[str] = field(default_factory=list)
    rows: list[Choice] = field(default_factory=list)
    columns: list[Choice] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubt: str = ""  # of the separator
    index: str = ""  # the title of a first column that may only number the rows
    remarks: list[str] = field(default_factory=list)  # comments, and titles but for the header
    labels: dict[str, list[Any]] = field(default_factory=dict)  # columns that were left out
    words: dict[str, list[Any]] = field(default_factory=dict)  # the same, by their titles


def find_table(text: str, decimal: str, *, is_exported: bool) -> Table:
    """The table in the text. What is left out is noted, and what is unclear is refused.

    `is_exported` says that the file has a spreadsheet's line ends or byte order mark.
    """
    declared = re.match(r'\s*"?sep=([^"\n])"?[;,\t]*\n', text, re.IGNORECASE)
    whole = rows_by_line(ungrouped(text, "\u00a0\u202f"))
    lines = {n: _COMMENT.sub("", s) if re.search("[#/%]", s) else s for n, s in whole.items()}
    filled = [n for n, line in lines.items() if re.search(r'[^\s,;|"]', line)]
    mark, doubt = (
        (declared[1], "") if declared else find_separator([lines[n] for n in filled], decimal)
    )
    cut = {n: line for n, line in whole.items() if line != lines[n]}
    rows = _labelled_rows(cut, {n: lines[n] for n in filled if n not in cut}, mark) if cut else {}
    comments = [line.removeprefix(lines[n]).strip() for n, line in cut.items() if n not in rows]
    lines, filled = lines | rows, sorted({*filled, *rows})
    first, unsure = _first_row([lines[n] for n in filled], mark)
    above = {n: split_line(lines[n], mark) for n in filled[:first]}
    last = split_line(lines[filled[-1]], mark)
    top = _header_line(above, len(last))
    header = above.get(top, [])
    is_title = 0 < len(trimmed(header)) < len(trimmed(last))
    # Pandas writes a row of NaN as empty cells. Below a title, the table has not begun yet.
    gaps = [
        n
        for n in lines.keys() - filled
        if n > (filled[first] if is_title else max(above, default=0))
        if lines[n].strip(None if mark == " " else " ")
        if split_line(lines[n], mark) == [""] * len(last)
    ]
    body = sorted([*filled[first:], *gaps])
    written = split_rows({n: lines[n] for n in body}, mark)
    if header and lines[top].count(mark) == lines[top].count(f"{mark} "):
        written = without_separators_space(written)
    header = header or _commented_titles([s for n, s in cut.items() if n < body[0]], last, mark)
    stripped = np.asarray(np.frompyfunc(str.strip, 1, 1)(written))
    table = Table(stripped, body, mark, header, doubt=doubt)
    if above:
        dropped = [f"line {n} ({listed(trimmed(cells), 4):.60})" for n, cells in above.items()]
        table.notes.append(f"Read as a title or header: {listed(dropped, 3)}.")
    titles = [cells for n, cells in above.items() if n != top or len(trimmed(cells)) == 1]
    table.remarks = [*(", ".join(trimmed(cells)) for cells in titles), *comments]
    if rows_above := [lines[n] for n in above if n != top and _may_be_a_row(above[n], last)]:
        table.labels["title"] = rows_above
    is_sheet = (mark == ";" or (is_exported and mark != " ")) and not _counts(header)
    _choose_rows(table, ~np.isin(body, gaps), unsure=unsure, is_sheet=is_sheet)
    _choose_columns(table, written)
    if "#" in text:
        _set_marked_cells_aside(table)
    return table


def _header_line(above: dict[int, list[str]], width: int) -> int:
    """The last line above the numbers, unless that is a rule or units below fuller titles."""

    def words(line: int) -> int:
        return len({cell for cell in above[line] if re.search(r"[^\W\d]", cell)})

    lowest = max(above, default=0)
    has_two = all(len(above.get(line, ())) == width for line in (lowest - 1, lowest))
    if has_two and not share_of_numbers(above[lowest]) and words(lowest - 1) > words(lowest):
        return lowest - 1
    return lowest


def _may_be_a_row(cells: list[str], last: list[str]) -> bool:
    """Whether a line above the header could be data or an upper level of the header."""
    spans_columns = len(cells) == len(last) and sum(map(bool, cells)) > 1
    return spans_columns or share_of_numbers(cells) > 0


def _labelled_rows(remarks: dict[int, str], others: dict[int, str], mark: str) -> dict[int, str]:
    """The lines that only look like comments: rows of the table with a label such as `##ing`."""
    if not (table := [split_line(line, mark) for line in others.values()]):
        return {}
    start = min(others)

    def numbered(rows: Iterable[list[str]]) -> list[list[str]]:
        return [row for row in rows if len(row) == len(table[-1]) > 1 and share_of_numbers(row)]

    data = numbered(table) or numbered(split_line(s, mark) for n, s in remarks.items() if n > start)
    if not data:
        return {}
    has_text = [
        any(cell and not is_number(cell) for cell in column)
        for column in zip(*(data[1:] or data), strict=True)
    ]
    has_text[0] |= _is_indexed(table[0], table[-1]) or _is_label(data[0][0])

    def is_row(cells: list[str], *, in_body: bool) -> bool:
        if len(cells) != len(has_text):
            return False
        if re.fullmatch(r"#\d\S*", cells[0]):
            return True
        cells = ["" if _ERROR_CELL.fullmatch(cell) else cell for cell in cells]
        if in_body and re.fullmatch(r"#\s*\S+", cells[0]):
            cells[0] = ""
        values = [cell for cell, is_text in zip(cells, has_text, strict=True) if not is_text]
        return bool(values) and all(is_number(cell) or not cell for cell in values)

    return {n: s for n, s in remarks.items() if is_row(split_line(s, mark), in_body=n > start)}


def _commented_titles(remarks: list[str], last: list[str], mark: str) -> list[str]:
    """From the last comment above the table that has a word for each column, as NumPy writes."""
    headers = (
        split_line(line.lstrip("# "), mark) for line in remarks[::-1] if line.startswith("#")
    )
    for cells in headers:
        are_words = all(re.search(r"^$|[^\W\d]", c) and not re.search(r":( |$)", c) for c in cells)
        if len(cells) == len(last) > 1 and are_words and not share_of_numbers(cells):
            return cells
    return []


def _set_marked_cells_aside(table: Table) -> None:
    """Among numbers, a cell such as `#1` or `#DIV/0!` is NaN, and is compared as text."""
    marked = np.asarray(np.frompyfunc(str.startswith, 2, 1)(table.cells, "#"), bool)
    if marked.any():
        table.notes.append("Cells that begin with # were read as NaN.")
        table.labels["marked cells"] = table.cells[marked].tolist()
        if len(table.header) == marked.shape[1]:
            for at in np.flatnonzero(marked.any(axis=0)):
                table.words[table.header[at]] = table.cells[marked[:, at], at].tolist()
        table.cells[marked] = "nan"


def _is_indexed(header: list[str], last: list[str]) -> bool:
    """Whether the header leaves the first column untitled, as pandas does for its index."""
    return len(header) == len(last) and not header[0]


def _first_row(lines: list[str], mark: str) -> tuple[int, bool]:
    """Where the numbers begin, and whether that row could be pandas' header 0, 1, 2."""
    last = split_line(lines[-1], mark) if lines else []
    width, outer = len(last), len([*takewhile(_is_label, last[1:-1])])
    tail = [row for line in lines[1:][-20:] if len(row := split_line(line, mark)) == width]

    def has_words(at: int) -> bool:
        column = [row[at] for row in tail]
        has_units = len(column) > 1 and all(column) and not share_of_numbers(column)  # as in 12ms
        return has_units or (_is_label(last[at]) if last[at] else _are_labels(column))

    places = [at for at in range(outer, width) if at == outer or not has_words(at)]

    def inner(line: str) -> list[str]:
        """Without the outer levels of an index that has several, and later columns of words."""
        cells = split_line(line, mark)
        return [cells[at] for at in places] if len(cells) == width else cells

    last = [last[at] for at in places]
    labelled = bool(lines) and (
        _is_label(last[0])
        or _is_indexed(inner(lines[0]), last)
        or _are_labels(inner(line)[0] for line in lines[1:][-20:])
    )
    first = next((i for i, line in enumerate(lines) if _is_data(inner(line), last, labelled)), None)
    if first is None:
        raise LabError("It holds no row of numbers. Save one tensor, a row to a line.")
    cells, *below = map(inner, lines[first : first + 20])
    titled = not is_number(cells[0])
    if not below or not _counts(trimmed(cells)[titled:]):
        return first, False
    if titled and (not cells[0] or is_number(last[0])):
        return first + all(row[0] for row in below), False
    is_header = len(cells) > 2 and not any(c.lstrip("+-").isdigit() for row in below for c in row)
    return first + is_header, not is_header


def _is_data(cells: list[str], last: list[str], labelled: bool) -> bool:
    """Lenient, so that a row with a slip in it is refused later rather than dropped as a title."""
    cells = ["nan" if _ERROR_CELL.fullmatch(c) else UNDECODED.sub("", c) for c in cells]
    is_row = labelled and len(cells) == len(last) > 2 and _is_label(cells[0])
    if is_row and share_of_numbers(cells[1:]) >= 0.5:
        return True
    filled, share = [cell for cell in cells if cell], share_of_numbers(cells)
    if share == 1 or (len(cells) != len(last) and len(trimmed(cells)) != len(trimmed(last))):
        return share == 1
    if len(cells) == 1:
        return bool(_SLIP.fullmatch(cells[0]))
    return share >= 0.5 and (
        len(filled) > 2 or is_number(filled[0]) or filled[0].startswith("#") or labelled
    )


def _choose_rows(table: Table, filled: Array, *, unsure: bool, is_sheet: bool) -> None:
    """A row of empty cells is NaN. Only at a spreadsheet's end may it be padding."""
    table.rows = [Choice(filled | True)]
    if is_sheet:
        unpadded = np.arange(filled.size) <= np.flatnonzero(filled)[-1]
        table.rows = [Choice(unpadded), Choice(filled | True, "Empty rows were read as NaN.")]
        if not unpadded.all():
            table.notes.append("Rows of empty cells at its end were taken for padding.")
    if unsure:
        note = f"Line {table.lines[0]} was taken for a header that counts the columns."
        below = np.arange(filled.size) > filled.argmax()
        table.rows += [Choice(kept & below, note) for kept, _ in table.rows]
        if _counts(table.header) or not (is_sheet or filled.all()):  # pandas wrote it
            table.rows.reverse()
            table.notes.append(note)


def _choose_columns(table: Table, written: Array) -> None:
    """Without empty margins, a first column that names or counts the rows, and columns of words."""
    cells = table.cells[table.rows[0].kept]
    has_titles = len(table.header) == cells.shape[1]
    table.header = distinct(table.header)
    titles = np.array(table.header if has_titles else [""] * cells.shape[1], object)
    used = np.flatnonzero((cells != "").any(axis=0) | (titles != ""))
    left, right = (used[0], used[-1]) if used.size else (0, 0)
    column, title = cells[:, left].tolist(), titles[left].lower() if has_titles else None
    is_index = title in ("", "unnamed: 0") and not any(re.match(r"-?\d*[.,]\d", c) for c in column)
    is_count = title in ("", "unnamed: 0", "index") and (_counts(column) or _counts(["0", *column]))
    labels = np.zeros(cells.shape[1], bool)
    # Spaces count in text, as in the token " cat", but not around the numbers of an index.
    is_digits = [all(map(str.isdigit, column)) for column in cells.T]
    text = np.where(is_digits, cells, written[table.rows[0].kept])
    if left < right and (is_index or is_count or (len(column) > 1 and _are_labels(column))):
        table.notes.append("The first column was taken for the rows' labels, and left out.")
        table.index = titles[left] if is_index or is_count else ""
        start, left = left, left + 1
        while left < right and _is_level(cells[:, left], titles[left] if has_titles else None):
            left += 1
        labels[start:left] = True
        table.labels["labels"] = [", ".join(row) for row in text[:, start:left]]
    words = np.array([bool(t) and _is_text(cells[:, at]) for at, t in enumerate(titles)]) & ~labels
    while left < right and (words[right] or (len(cells) > 1 and _are_labels(cells[:, right]))):
        words[right], right = True, right - 1
    if words.any() and not words[left : right + 1].all():
        table.notes.append("Its columns of words were read as text.")
        labels, table.labels["words"] = labels | words, [*map(", ".join, text[:, words])]
    for at in np.flatnonzero(labels):
        table.words[titles[at]] = [cell.replace(LINE_BREAK, "\n") for cell in text[:, at]]
    if (untitled := labels & (titles == "")).any():
        table.words[""] = [*map(", ".join, text[:, untitled])]
    table.cells[:, labels] = ""
    place = np.arange(cells.shape[1])
    inner = (left <= place) & (place <= right) & ~labels
    table.columns = [Choice(inner), Choice(~labels, "Columns of empty cells were read as NaN.")]
    column = cells[:, left].tolist()
    is_numbered = all(map(str.isdigit, column)) if title else _counts(column)
    if is_numbered and inner[left] and inner.sum() > 1:
        note = "The first column was taken for the rows' index, and left out."
        table.columns.append(Choice(inner & (place > left), note))
        table.index = table.index or titles[left]


def distinct(titles: Iterable[str]) -> list[str]:
    """A title that repeats is numbered, as pandas does it: `loss`, `loss.1`."""
    seen: Counter[str] = Counter()
    found = []
    for title in titles:
        repeats = seen[title.casefold()]
        found.append(f"{title}.{repeats}" if title and repeats else title)
        seen[title.casefold()] += 1
    return found


def _is_text(column: Array) -> bool:
    """Whether most of what a titled column holds is no number. Else the rest are slips."""
    filled = column[column != ""]
    sample = filled[:: 1 + filled.size // 20]
    try:
        sample.astype(np.float64)
    except ValueError:
        return share_of_numbers(sample.tolist()) < 0.5 or _are_labels(sample)
    return False


def _is_level(column: Array, title: str | None) -> bool:
    """Whether a column beside the rows' labels is a further level of them."""
    return _are_labels(column) or all(
        _is_label(cell) or (title == "" and cell.isdigit()) for cell in column
    )


def _counts(cells: list[str]) -> bool:
    try:
        return bool(cells) and all(float(respelt(cell)) == i for i, cell in enumerate(cells))
    except ValueError:
        return False


def _are_labels(column: Iterable[str]) -> bool:
    """Whether words outnumber numbers. A cell such as `NA` or `None` goes with either."""
    return sum(1 if _is_label(cell) else -is_number(cell) for cell in column) > 0


def _is_label(cell: str) -> bool:
    """A word, a date, a time, a path, or a token such as `##ing`."""
    if re.match(r"\d{4}-\d\d-\d\d|\d\d?\.\d\d?\.\d{4}", cell) or _COMMENT.match(cell):
        return True
    return bool(cell) and not (is_number(cell) or _SLIP.fullmatch(cell))
