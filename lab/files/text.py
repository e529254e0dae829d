"""One tensor written as CSV, as columns of text, or as NumPy and torch print it."""

import re
from pathlib import Path

import numpy as np

from lab.errors import LabError
from lab.files import layout, limits
from lab.files.encoding import decode_text
from lab.files.layout import UNNAMED, Array, Contents, Hints
from lab.files.numerals import Decimal, is_number, parse_number
from lab.files.tables import Row, TextTable, find_table

_PRINTED = re.compile(r"\s*(?:[\w.]+\()?(\[[\s\[]*(?:[-+.\d\]]|nan|inf|true|false))", re.IGNORECASE)
_EXACT_WHOLE = 2.0**53


def read_text(path: Path, hints: Hints) -> Contents:
    """A matrix, or a vector if there is one row or column. Whole numbers alone give int64."""
    limits.TEXT_BYTES.check(path.stat().st_size, "It")
    text = decode_text(path.read_bytes())
    contents = Contents(text={UNNAMED})
    if printed := _PRINTED.match(text):
        values = _read_printed(text, printed.start(1))
    else:
        table = find_table(text, hints.decimal)
        values = _read_table(table, hints).squeeze()
        contents.notes, contents.headers[UNNAMED] = table.notes, table.header
        if table.doubt:
            contents.doubts[UNNAMED] = table.doubt
    if hints.shape is not None:
        shape = layout.fit_shape(hints.shape, values.size)
        if layout.check_shape(shape, "It") != values.size:
            raise LabError(f"It has {values.size:,} numbers, which do not fill the shape {shape}.")
        values = values.reshape(shape)
    contents.add(UNNAMED, values)
    return contents


def _read_table(table: TextTable, hints: Hints) -> Array:
    if hints.decimal != "auto":
        return _numbers(table.rows, hints.decimal)
    with_commas = [(line, c) for line, cells in table.rows for c in cells if "," in c]
    if not with_commas:
        return _numbers(table.rows, "point")
    if any(parse_number(cell, "point") is None for _, cell in with_commas):
        return _numbers(table.rows, "comma")
    # Every comma could set off thousands.
    if any(parse_number(c, "comma") is None for _, cells in table.rows for c in cells):
        return _numbers(table.rows, "point")
    if table.delimiter == ";" and not any("." in c for _, cells in table.rows for c in cells):
        return _numbers(table.rows, "comma")
    line, cell = with_commas[0]
    raise LabError(
        f"Line {line}: {cell!r} is ambiguous, since its comma could mark decimals or thousands. "
        "Set decimal to 'comma' or 'point'."
    )


def _numbers(rows: list[Row], decimal: Decimal) -> Array:
    values = np.empty((len(rows), len(rows[0].cells)))
    for position, (line, cells) in enumerate(rows):
        numbers = [parse_number(cell, decimal) for cell in cells]
        if None in numbers:
            raise _not_a_number(line, cells[numbers.index(None)], decimal)
        values[position] = numbers
    if not np.all(np.isfinite(values) & (values == np.trunc(values))):
        return values
    if np.abs(values).max(initial=0) < _EXACT_WHOLE:
        return values.astype(np.int64)
    try:
        return np.array([[int(cell) for cell in row.cells] for row in rows], np.int64)
    except (ValueError, OverflowError):
        return values


def _not_a_number(line: int, cell: str, decimal: Decimal) -> LabError:
    if is_number(cell):
        return LabError(
            f"Line {line}: {cell!r:.60} is no number under a decimal {decimal}, which the rest "
            "has or was said to have. Use one decimal mark throughout."
        )
    return LabError(
        f"Line {line}: {cell!r:.60} is not a number. Correct it, or begin the line with # if it "
        "is a remark."
    )


def _read_printed(text: str, start: int) -> Array:
    """Nested brackets, whose depth and lengths give the shape."""
    if "..." in text:
        raise LabError("It is a printout with '...' for most values. Save it with numpy.save.")
    uneven = LabError("Its brackets do not nest evenly. Give every row as many numbers.")
    sizes: dict[int, int] = {}  # by depth
    counts: list[int] = []  # of the items in each bracket that is open
    cells, depths = [], set()
    for token in re.compile(r"[\[\]]|[^\s,\[\]]+").finditer(text, start):
        if token[0] == "]":
            if sizes.setdefault(len(counts), counts[-1]) != counts.pop():
                raise uneven
            if not counts:
                break
            continue
        if counts:
            counts[-1] += 1
        if token[0] == "[":
            counts.append(0)
        elif is_number(token[0]):
            cells.append(token[0])
            depths.add(len(counts))
        else:
            raise _not_a_number(text.count("\n", 0, token.start()) + 1, token[0], "point")
    if counts or depths - {len(sizes)} or re.match(r"\s*[^\s,)]|[^[]*\[", text[token.end() :]):
        raise uneven
    shape = [sizes[depth] for depth in sorted(sizes)]
    layout.check_shape(shape, "It")
    return _numbers([Row(1, cells)], "point").reshape(shape)
