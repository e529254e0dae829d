"""One tensor written as CSV, as columns of text, or as NumPy and torch print it."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from lab.errors import LabError
from lab.files import layout, limits
from lab.files.layout import UNNAMED, Array, Contents, Hints
from lab.files.numerals import (
    EXACT_INTEGERS,
    UNDECODED,
    WHOLE_IN_FP32,
    Digits,
    are_integers_with_gaps,
    is_number,
    respelt,
    ungrouped,
)
from lab.files.tables import Table, find_table

_PRINTED = re.compile(r"\s*(?:[\w.]+\()?(\[[\s\[]*(?:[-+.\d\]]|nan|inf|true|false))", re.IGNORECASE)
_TOKEN = re.compile(r"[^\s,\[\]]+")


@dataclass(frozen=True)
class Written:
    """What a tensor's text says beyond its values."""

    digits: Digits | None
    dtype: str | None = None  # as a printout states it
    titles: Sequence[str] = ()  # of the columns
    others: Sequence[tuple[Array, str]] = ()  # readings of other shapes, and what each assumes
    doubt: str = ""  # of a reading that only the user can choose
    labels: Mapping[str, list[Any]] = field(default_factory=dict)  # what was left out, by its place
    words: Mapping[str, list[Any]] = field(default_factory=dict)  # the same, by its title
    column_digits: Sequence[Digits | None] = ()  # one for each title
    column_dtypes: Sequence[str] = ()  # the same, of a DataFrame
    index: str = ""  # the title of a first column that may only number the rows
    remarks: Sequence[str] = ()  # comments, and titles but for the header

    def place(self, title: str) -> int | None:
        """Of the column of numbers that has the title, in either case."""
        return self._places.get(title.casefold())

    @cached_property
    def _places(self) -> dict[str, int]:
        return {title.casefold(): at for at, title in enumerate(self.titles) if title}

    def of_columns(self, places: Sequence[int]) -> "Written":
        """What it says of these columns alone."""
        digits = self.column_digits and [self.column_digits[at] for at in places]
        dtypes = self.column_dtypes and [self.column_dtypes[at] for at in places]
        titles = [self.titles[at] for at in places]
        return replace(self, titles=titles, column_digits=digits, column_dtypes=dtypes, others=())

    def of_column(self, at: int) -> "Written":
        """The digits and the dtype of one column."""
        return Written(
            self.column_digits[at] if self.column_digits else self.digits,
            self.column_dtypes[at] if self.column_dtypes else self.dtype,
        )


def decode_text(data: bytes, errors: str = "replace") -> str:
    """UTF-8, UTF-16 or UTF-32, with plain line ends and without the fence of a pasted block."""
    text = data.decode(json.detect_encoding(data), errors)
    text = re.sub("[\ufeff\u200b]", "", text).rstrip("\x1a\0")
    if "\0" in text:
        raise LabError("It is not text, or its end is cut off. Save it as UTF-8 text.")
    return re.sub(r"(?m)^```\w*$", "", re.sub("\r+\n|\r", "\n", text))


def read_text(path: Path, hints: Hints) -> Contents:
    """A matrix, or a vector if there is one row or column. Whole numbers alone give int64."""
    limits.TEXT_BYTES.check(path.stat().st_size, "It")
    # Words in another encoding are spelt as escapes, so that those which differ still do.
    text = decode_text(data := path.read_bytes(), "backslashreplace")
    if printed := _PRINTED.match(text):
        values, written, notes = _read_printed(text, printed.start(1))
    else:
        is_exported = b"\r" in data or data.startswith(BOM_UTF8)
        table = find_table(text, hints.decimal, is_exported=is_exported)
        values, written, notes = _read_table(table, hints.decimal)
    if hints.shape is not None:
        shape = layout.fit_shape(hints.shape, values.size)
        if layout.check_shape(shape, "It") != values.size:
            raise LabError(f"It has {values.size:,} numbers, which do not fill the shape {shape}.")
        values = values.reshape(shape)
        if shape[-1:] != (len(written.titles),):
            written = written.of_columns(())
    return Contents({UNNAMED: values}, notes, {UNNAMED: written})


def _read_table(table: Table, decimal: str) -> tuple[Array, Written, list[str]]:
    cells, numbers = _numbers(table, decimal)
    readings: dict[tuple[int, ...], tuple[Array, str]] = {}
    for rows, columns in product(table.rows, table.columns):
        if (shape := (rows.kept.sum(), columns.kept.sum())) not in readings:
            kept = np.ix_(rows.kept, columns.kept)
            note = f"{rows.note} {columns.note}".strip()
            readings[shape] = _typed(numbers[kept], cells[kept]).squeeze(), note
    (values, _), *others = readings.values()
    rows, columns = table.rows[0], table.columns[0]
    if empty := np.count_nonzero(table.cells[np.ix_(rows.kept, columns.kept)] == ""):
        table.notes.append(f"{empty:,} of its cells {'are' if empty > 1 else 'is'} empty: NaN.")
    titles = table.header
    if len(titles) == columns.kept.size:
        titles = np.array(titles)[columns.kept].tolist()
    titles = titles if len(titles) == columns.kept.sum() else []
    digits = Digits.of(cells.ravel().tolist())
    if len(titles) > 1 and any(title[:1].isalpha() for title in titles):
        table.labels["titles"] = [title.casefold() for title in titles]
    kept = np.ix_(rows.kept, columns.kept)
    spelt, is_large = cells[kept], np.abs(numbers[kept]) >= EXACT_INTEGERS
    for at in np.flatnonzero(is_large.any(axis=0)):  # floats would round these
        large = list(_beyond_floats(spelt[is_large[:, at], at]))
        if large and values.dtype.kind == "f":
            table.labels.setdefault("large integers", []).extend(large)
        if large and titles:
            table.words[titles[at]] = large
    is_whole = are_integers_with_gaps(values) and not (digits and digits.step(values).max() > 1)
    dtype = "int64" if is_whole else None
    own = [Digits.of_column(column.tolist(), digits) for column in spelt.T] if titles else []
    written = Written(
        digits,
        dtype,
        titles,
        others,
        table.doubt,
        table.labels,
        table.words,
        own,
        index=table.index,
        remarks=table.remarks,
    )
    return values, written, table.notes


def _beyond_floats(cells: Array) -> Iterator[int | str]:
    """Of cells with large values, the integers, and the ids such as `12e45678` that overflow."""
    for cell in cells:
        if re.fullmatch(r"[+-]?\d{,400}", cell):
            yield int(cell)
        elif cell[-1].isdigit() and np.isinf(float(cell)):
            yield cell


def _numbers(table: Table, decimal: str) -> tuple[Array, Array]:
    """The cells as Python spells numbers, and their values."""
    text = respelt("\n".join(table.cells.flat))
    decimal = _decimal_mark(text, table) if decimal == "auto" else decimal
    if decimal == "comma":
        text = ungrouped(text, ".").translate(str.maketrans(",.", ".,"))
    spelt = (ungrouped(text, ",") if decimal == "point" else text).replace("_", "?").split("\n")
    cells = np.array([cell or "nan" for cell in spelt][: table.cells.size], object)
    cells = cells.reshape(table.cells.shape)
    try:
        return cells, cells.astype(np.float64)
    except ValueError:
        at = next(at for at, cell in np.ndenumerate(cells) if not _is_float(cell))
        raise _not_a_number(table.lines[at[0]], str(table.cells[at]), decimal) from None


def _decimal_mark(text: str, table: Table) -> str:
    """The one under which every cell is a number, or else the comma that goes with semicolons."""
    if "," not in text:
        return "point"
    if "," in ungrouped(text, ","):
        return "comma"
    if "." in ungrouped(text, ".") or re.search(r",\d+[,.]", text):
        return "point"
    if table.separator == ";" and "." not in text:
        return "comma"
    at = next(at for at, cell in np.ndenumerate(table.cells) if "," in cell)
    raise LabError(
        f"Line {table.lines[at[0]]}: {table.cells[at]!r} is ambiguous, since its comma could mark "
        "decimals or thousands. Set decimal to 'comma' or 'point'."
    )


def _typed(values: Array, cells: Array) -> Array:
    """As int64 if they are spelt as integers, or are whole where a float need not be."""
    if not np.all(np.isfinite(values) & (values == np.trunc(values))):
        return values
    if np.abs(values).max(initial=0) < WHOLE_IN_FP32:
        return values.astype(np.int64)
    try:
        return cells.astype(np.int64)
    except (ValueError, OverflowError):
        return values


def _is_float(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _not_a_number(line: int, cell: str, decimal: str) -> LabError:
    if is_number(cell):
        problem = (
            f"is no number under a decimal {decimal}, which the rest has or was said to have. Use "
            "one decimal mark throughout"
        )
    elif UNDECODED.search(cell):
        problem = "has a character that is not UTF-8. Save the file as UTF-8"
    else:
        problem = "is not a number. Correct it, or begin the line with # if it is a remark"
    return LabError(f"Line {line}: {cell!r:.60} {problem}.")


def _read_printed(text: str, start: int) -> tuple[Array, Written, list[str]]:
    """Nested brackets, whose depth and lengths give the shape."""
    if "..." in text:
        raise LabError("It is a printout with '...' for most values. Save it with numpy.save.")
    end = text.rfind("]") + 1
    body, rest = text[start:end], text[end:]
    try:
        nesting = re.sub(r"(?<=[]0])[\s,]*(?=[\[0])", ",", _TOKEN.sub("0", body))
        shape = np.shape(json.loads(re.sub(r"[\s,]+\]", "]", nesting)))
        if re.match(r"\s*[^\s,)]", rest):
            raise ValueError
    except (ValueError, RecursionError):
        raise LabError("Its brackets do not nest evenly. Give every row as many numbers.") from None
    layout.check_shape(shape, "It")
    lines = enumerate(body.split("\n"), text.count("\n", 0, start) + 1)
    tokens = [(number, token) for number, line in lines for token in _TOKEN.findall(line)]
    table = Table(np.array([[token] for _, token in tokens], object), [n for n, _ in tokens])
    cells, numbers = _numbers(table, "point")
    stated = re.search(r"dtype=(?:torch\.)?(b?float16)", rest)
    written = Written(Digits.of(cells.ravel().tolist()), stated and stated[1])
    return _typed(numbers, cells).reshape(shape), written, []
