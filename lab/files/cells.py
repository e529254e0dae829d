"""Delimited text, cut into cells.

`numpy.loadtxt` splits them. Pandas' reader would fill a row that is cut short with NaN, and is
slow on tables as wide as a vocabulary.
"""

import csv
import re
from itertools import accumulate

import numpy as np

from lab.errors import LabError
from lab.files.layout import Array, listed
from lab.files.numerals import is_number, share_of_numbers

_SEPARATORS = {";": ";", "|": r"\|", ",": r",\s|,$|\s,|^,", "\t": "\t"}
_DECIMAL_COMMA = re.compile(r"[+\-\u2212]?\d+(,\d+)?([eE][+-]?\d+)?|[+-]?(nan|inf)", re.IGNORECASE)
_SPACED_COMMAS = re.compile(r"\d,\d+(e[+-]?\d+)? +\S|(\d|nan|inf) +[+-]?\d+,\d", re.IGNORECASE)
_QUOTED_CELL = re.compile(r'(?<![^,;\t\n])"(?:[^"]|"")*+"(?![^,;\t\n])')
_SPACED_QUOTE = re.compile(r' *("[^"]*")')
LINE_BREAK = "\u2424"  # stands for one inside a cell


def rows_by_line(text: str) -> dict[int, str]:
    """Each row by the number of its first line. A quoted cell may go on over several."""
    rows = _QUOTED_CELL.sub(lambda cell: cell[0].replace("\n", LINE_BREAK), text).split("\n")
    starts = accumulate((1 + row.count(LINE_BREAK) for row in rows), initial=1)
    return dict(zip(starts, rows, strict=False))


def find_separator(lines: list[str], decimal: str) -> tuple[str, str]:
    """The separator and any doubt of it. The last lines decide, as a title may hold any mark."""
    if _has_header_with_commas(lines):
        return ",", ""
    tail = [line[:2000].strip(" ") for line in lines[-500:]]
    data = [line for line in tail if _is_mostly_numbers(re.findall(r'[^\s,;|"]+', line))]
    unquoted = re.sub(r'"[^"\n]*("|$)', "0", "\n".join(data or tail), flags=re.MULTILINE)
    for mark, sign in _SEPARATORS.items():
        is_in_a_label = "," in unquoted and 2 * unquoted.count(mark) < unquoted.count("\n")
        if re.search(sign, unquoted) and not is_in_a_label:
            return mark, ""
    if "," not in unquoted or _SPACED_COMMAS.search(unquoted):
        return " ", ""
    if decimal == "point" or not data or not all(map(_DECIMAL_COMMA.fullmatch, data)):
        return ",", ""
    # Each line could be two whole numbers, or one number with a decimal comma.
    if decimal == "comma" or re.search(r",0\d|-0,|,\d+[eE]|^[^,\n]+$", unquoted, re.MULTILINE):
        return " ", ""
    return ",", (
        f"{data[0]!r} was read as two columns, but is ambiguous: it could be one number with a "
        "decimal comma. If so, set decimal to 'comma'."
    )


def _has_header_with_commas(lines: list[str]) -> bool:
    """Whether commas alone part some titles, and each row below has as many, whatever its words."""
    bare = [_QUOTED_CELL.sub("text", line) for line in lines[:20]]
    return any(
        re.search(r"[^\W\d],[^\W\d]", line)
        and not re.search(r"[;|\t]", line)
        and {row.count(",") for row in bare[at + 1 :]} == {line.count(",")}
        for at, line in enumerate(bare)
    )


def _is_mostly_numbers(cells: list[str]) -> bool:
    return share_of_numbers(cells) > 0.5 or (len(cells) == 2 and is_number(cells[1]))


def split_rows(lines: dict[int, str], mark: str) -> Array:
    """A separator may end some rows and not others, as in an array of C."""
    rows = [_SPACED_QUOTE.sub(r"\1", s) if mark != " " and '"' in s else s for s in lines.values()]
    if len({row.count(mark) for row in rows}) > 1:
        widths = {n: len(trimmed(split_line(line, mark))) for n, line in lines.items()}
        if len(set(widths.values())) == 1:
            rows = [re.sub(rf"({re.escape(mark)} *)+$", "", row) for row in rows]
    try:
        cells = np.loadtxt(rows, object, None, mark.strip(" ") or None, ndmin=2, quotechar='"')
    except ValueError:
        (top, above), *below = ((n, split_line(line, mark)) for n, line in lines.items())
        line, row = next(((n, row) for n, row in below if len(row) != len(above)), (top, above))
        raise LabError(
            f"Line {line} has {len(row)} cells ({listed(row, 3):.80}), but line {top} has "
            f"{len(above)}. Give every row as many numbers, or nan for a gap, and begin any remark "
            "with #."
        ) from None
    if len(cells) != len(rows):
        raise LabError("A quote is opened on one line and closed on another. Remove it.")
    return cells


def without_separators_space(cells: Array) -> Array:
    """A space that follows every separator belongs to it, and not to a word."""
    later = cells[:, 1:]
    if not all(cell.startswith(" ") for cell in later.flat if cell):
        return cells
    return np.hstack([cells[:, :1], np.frompyfunc(str.removeprefix, 2, 1)(later, " ")])


def split_line(line: str, mark: str) -> list[str]:
    if mark == " ":
        return [cell.strip('"') for cell in line.split()] or [""]
    try:
        return [c.strip() for c in next(csv.reader([line], delimiter=mark, skipinitialspace=True))]
    except csv.Error:
        return [line]


def trimmed(cells: list[str]) -> list[str]:
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell), default=0)]
