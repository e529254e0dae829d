"""Finding the block of numbers in delimited text, among titles, headers and blank rows."""

import csv
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from lab.errors import LabError
from lab.files.layout import listed
from lab.files.numerals import is_number

_COMMENT = re.compile(r"(?:^|\s)(?:#(?![A-Z]{3}|N/A)|//).*|^%.*")  # but not #N/A or #NUM!
_DECIMAL_COMMA = re.compile(r"[+\-\u2212]?\d+(,\d+)?([eE][+-]?\d+)?|[+-]?(nan|inf)", re.IGNORECASE)
_SPACED_COMMAS = re.compile(r"\d,\d+(e[+-]?\d+)? +\S|(\d|nan|inf) +[+-]?\d+,\d", re.IGNORECASE)
_GAPS = ("na", "n/a", "null", "none")  # missing numbers, which are refused rather than dropped
_SLIP = re.compile(r"[+(-]?[\d.,]+\S{0,2}|#\S+")
_INDEX_TITLES = ("", "index", "unnamed: 0")


class NoNumbersError(LabError):
    """The text is prose, or empty."""


class Row(NamedTuple):
    """The cells of one line."""

    line: int
    cells: list[str]


@dataclass(slots=True)
class TextTable:
    """Rows of equal width that should hold only numbers."""

    rows: list[Row]
    delimiter: str  # a space stands for any run of blanks
    header: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubt: str = ""  # another way to read it, which would give another shape


def find_table(text: str, decimal: str) -> TextTable:
    """The table in the text. What is left out is noted, and what is unclear is refused."""
    declared = re.match(r'\s*"?sep=(.)"?[;,\t]*\n', text, re.IGNORECASE)
    lines = {
        number: bare
        for number, line in enumerate(text.split("\n"), 1)
        if (bare := _uncommented(line)).strip(' \t,;|\u00a0"') or bare == '""'  # pandas' NaN
    }
    delimiter, doubt = (declared[1], "") if declared else _delimiter([*lines.values()], decimal)
    table = TextTable([Row(n, _split(n, line, delimiter)) for n, line in lines.items()], delimiter)
    table.doubt = doubt
    table.header = _drop_headings(table)
    _drop_labels(table)
    _drop_remarks(table)
    _check_cells(table.rows)
    return table


def _uncommented(line: str) -> str:
    return _COMMENT.sub("", line) if "#" in line or "/" in line or "%" in line else line


def _split(number: int, line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        cells = [cell.strip('"') for cell in re.findall(r"[^ \t]+", line)]
    elif '"' in line:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except (csv.Error, ValueError) as error:
            raise LabError(f"Line {number} cannot be split ({error}). Check its quotes.") from None
    else:
        cells = line.split(delimiter)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _delimiter(lines: list[str], decimal: str) -> tuple[str, str]:
    """Going by the last lines, since a title may hold any punctuation."""
    tail = [line.strip(" ") for line in lines[-2000:]]
    data = [line for line in tail if _mostly_numbers(re.split(r'[\s,;|"]+', line[:2000]))]
    unquoted = re.sub(r'"[^"\n]*"', "0", "\n".join(data or tail))
    for delimiter, sign in {";": ";", "|": r"\|", ",": r",\s|,$|\s,", "\t": "\t"}.items():
        if re.search(sign, unquoted):
            return delimiter, ""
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


def _mostly_numbers(cells: list[str]) -> bool:
    filled = [cell for cell in cells[:100] if cell]
    numbers = sum(map(is_number, filled))
    return 2 * numbers > len(filled) or (len(filled) == 2 and is_number(filled[1]))


def _drop_headings(table: TextTable) -> list[str]:
    """Drop the lines above the numbers, and give the last of them."""
    rows = table.rows
    width = len(rows[-1].cells) if rows else 0
    labelled = bool(width) and not is_number(rows[-1].cells[0]) and _mostly_numbers(rows[-1].cells)

    def is_data(cells: list[str]) -> bool:
        """Lenient, so that a row with a slip in it is refused later rather than dropped now."""
        filled = [cell for cell in cells[:100] if cell]
        numbers = sum(map(is_number, filled))
        if numbers == len(filled) or len(cells) != width:
            return numbers == len(filled) > 0
        if width == 1:
            return cells[0].lower() in _GAPS or bool(_SLIP.fullmatch(cells[0]))
        return 2 * numbers >= len(filled) and (is_number(filled[0]) or labelled or numbers > 1)

    first = next((i for i, row in enumerate(rows) if is_data(row.cells)), None)
    if first is None:
        raise NoNumbersError("It holds no row of numbers. Save one tensor, a row to a line.")
    first += _is_numbered_header(table, first)
    if first:
        dropped = listed([f"line {n} ({listed(cells, 4):.60})" for n, cells in rows[:first]], 3)
        table.notes.append(f"Taken for a title or header, and left out: {dropped}.")
    table.rows = rows[first:]
    return rows[first - 1].cells if first else []


def _is_numbered_header(table: TextTable, first: int) -> bool:
    """Pandas heads its columns 0, 1, 2, which a row of data could be too."""
    (line, cells), *below = table.rows[first : first + 100]
    numbers = cells[1:] if not cells[0] else cells
    if not below or numbers != [str(i) for i in range(len(numbers))]:
        return False
    if not cells[0]:
        return all(row.cells[:1] != [""] for row in below)
    fractions = [not cell.lstrip("+-").isdigit() for row in below for cell in row.cells]
    if len(cells) > 2 and all(fractions):
        return True
    table.doubt = table.doubt or (
        f"Line {line} was read as numbers, but is ambiguous: it could be a header that counts the "
        "columns. If so, remove it."
    )
    return False


def _drop_labels(table: TextTable) -> None:
    """Drop empty columns on the left, and a first column that names or counts the rows."""
    rows, header = table.rows, table.header
    margin = min(next((i for i, c in enumerate(row.cells) if c), len(row.cells)) for row in rows)
    if all(len(row.cells) > margin + 1 for row in rows):
        column = [row.cells[margin] for row in rows]
        untitled = len(header) == len(rows[0].cells) and header[margin].lower() in _INDEX_TITLES
        counts = untitled and any(
            column == [str(start + i) for i in range(len(rows))] for start in (0, 1)
        )
        names = len(rows) > 1 and all(map(_is_word, column))
        if counts or names:
            table.notes.append("The first column was taken for the rows' labels, and left out.")
            margin += 1
    if margin:
        table.rows = [Row(row.line, row.cells[margin:]) for row in rows]


def _drop_remarks(table: TextTable) -> None:
    """Drop a last column of words."""
    rows = table.rows
    if len(rows) > 1 and all(len(cells) > 1 and _is_word(cells[-1]) for _, cells in rows):
        table.notes.append("The last column holds only words, and was left out.")
        table.rows = [Row(line, cells[:-1]) for line, cells in rows]


def _is_word(cell: str) -> bool:
    return cell[:1].isalpha() and not is_number(cell) and cell.lower() not in _GAPS


def _check_cells(rows: list[Row]) -> None:
    width = len(rows[0].cells)
    for line, cells in rows:
        if "" in cells or not cells:
            raise LabError(f"Line {line} has an empty cell. Write a number there, or nan.")
        if len(cells) != width:
            raise LabError(
                f"Line {line} has {len(cells)} cells ({listed(cells, 3):.80}), but line "
                f"{rows[0].line} has {width}. Give every row as many numbers, or nan for a gap, "
                "and begin any remark with #."
            )
