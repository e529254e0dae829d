"""Numbers as programs print them and people type them, and the digits that they keep."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from lab.files.layout import Array

_NUMBER = re.compile(r"[+-]?([.,]?\d[\d.,]*(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_SPELLINGS: dict[str, Any] = {
    r"[\uff01-\uff5e]": lambda wide: chr(ord(wide[0]) - 0xFEE0),  # typed in full width
    r"[\u2212\u2013]": "-",
    r"0x[\da-f]{1,20}\.?[\da-f]*p[+-]?\d{1,3}\b": lambda found: f"{float.fromhex(found[0]):.17e}",
    r"\b[qs]?nan\b(\(\w*\))?|1\.#(ind|[qs]nan)0*": "nan",  # as C libraries print it
    r"\u221e|1\.#inf0*": "inf",
    r"(?<=[\d.])d(?=[+-]?\d)": "e",  # Fortran's exponent
    r"(?<=[\d.])f\b": "",  # C's suffix
    r"(?<=\d)\\x(a0|92)(?=\d)": " ",  # Windows' marks for thousands
    r"(?<=\d)[ \u00a0]?%": "e-2",
    r"\btrue\b": "1",
    r"\bfalse\b": "0",
}
_SAMPLE = 10_000

FORMAT_SHOWN_BY = 8  # distinct values; fewer may all have as many digits by chance
EXACT_INTEGERS = 2**53  # float64 holds every integer below this
WHOLE_IN_FP32 = 2**24  # every fp32 value from here on is a whole number
UNDECODED = re.compile(r"\\x[89a-f][\da-f]")  # a byte that was not UTF-8


def respelt(text: str) -> str:
    """The text with its numbers spelt as Python does, but for points and commas."""
    if re.search(r"[^-+.,eE0-9\n]", text):
        for spelling, plain in _SPELLINGS.items():
            text = re.sub(spelling, plain, text, flags=re.IGNORECASE)
    return ungrouped(text, " '\u00a0\u202f\u2019")


def ungrouped(text: str, marks: str) -> str:
    """Without these marks wherever they set off thousands."""
    if not any(mark in text for mark in marks):
        return text
    grouped = rf"(?<![\w.,])[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+(?!\d)"
    return re.sub(grouped, lambda number: re.sub(r"\D", "", number[0]), text)


def is_number(cell: str) -> bool:
    """Whether a cell spells a number under either decimal mark."""
    return len(cell) < 400 and bool(_NUMBER.fullmatch(respelt(cell)))


def share_of_numbers(cells: list[str]) -> float:
    """Among the first cells that are not empty."""
    filled = [cell for cell in cells[:100] if cell]
    return sum(map(is_number, filled)) / max(len(filled), 1)


def are_integers_with_gaps(values: Array) -> bool:
    """Whether they are floats only because some are missing, as in a column of ids with a null."""
    if values.dtype.kind != "f" or not 0 < (gaps := np.isnan(values)).sum() < values.size:
        return False
    given = values[~gaps].astype(np.float64)
    return bool(np.all((given == np.trunc(given)) & (np.abs(given) < EXACT_INTEGERS)))


@dataclass(frozen=True, slots=True)
class Digits:
    """The most that any number of a text keeps. `%.4f` fixes the first, and `%.4g` the second."""

    decimals: int
    significant: int

    @classmethod
    def of(cls, cells: list[str]) -> "Digits | None":
        """None if no number has a fraction or an exponent."""
        sample = [*cells[:: 1 + len(cells) // _SAMPLE], max(cells, key=len, default="")]
        numerals = [cell for cell in sample if re.fullmatch(r"[-+.\d]+([eE][+-]?\d{1,3})?", cell)]
        found = [Decimal(numeral).as_tuple() for numeral in numerals]
        if not any(number.exponent for number in found):
            return None
        return cls(max(-int(n.exponent) for n in found), max(len(n.digits) for n in found))

    @classmethod
    def of_column(cls, cells: list[str], table: "Digits | None") -> "Digits | None":
        """The column's own, or the table's if it has too few values to show a format."""
        own = cls.of(cells)
        return own if own is None or len(set(cells)) >= FORMAT_SHOWN_BY else table

    @classmethod
    def of_rounded(cls, values: Array) -> "Digits | None":
        """Of Python's floats, which are written exactly, if a whole column was rounded first.

        Nine in ten of them then use every decimal, or every significant digit.
        """
        sample = np.unique(values.ravel()[:: 1 + values.size // 1000])
        cells = [*map(repr, sample[np.isfinite(sample)].tolist())]
        if values.size < FORMAT_SHOWN_BY or (digits := cls.of(cells)) is None:
            return None
        # A metric that has levelled off repeats a few values, but they are not round as rates are.
        if len(cells) < FORMAT_SHOWN_BY and min(len(cells), digits.significant) < 2:
            return None
        full = sum(
            own.exponent == -digits.decimals or len(own.digits) == digits.significant
            for own in (Decimal(cell).as_tuple() for cell in cells)
        )
        return digits if 2 * full > len(cells) else None

    @np.errstate(all="ignore")
    def step(self, values: Array) -> Array:
        """The worth of each value's last digit."""
        leading = np.floor(np.log10(np.abs(values, dtype=np.float64)))
        place = np.where(np.isfinite(leading), leading + 1 - self.significant, -np.inf)
        return np.asarray(10.0 ** np.maximum(place, -self.decimals))

    def are_fixed(self, values: Array) -> bool:
        """Whether every value ends at the same decimal place."""
        return self.decimals > 0 and bool(np.ptp(self.step(values)) == 0)

    def describe(self, values: Array) -> str:
        """Such as "4 decimals", or "6 significant digits" if those are what cuts the values."""
        if self.are_fixed(values):
            return f"{self.decimals} decimal{'s' * (self.decimals > 1)}"
        return f"{self.significant} significant digit{'s' * (self.significant > 1)}"
