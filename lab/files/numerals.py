"""Numbers as programs print them and people type them."""

import re
from typing import Literal

Decimal = Literal["point", "comma"]

_SPELLINGS = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u00a0": " ", "\u202f": " ", "\u2019": "'"}
)
_WORDS = {
    r"true": "1",
    r"false": "0",
    r"[qs]?nan(\(\w*\))?|1\.#(ind|qnan|snan)0*": "nan",
    r"inf|infinity|\u221e|1\.#inf0*": "inf",
}
_SIGNED_WORDS = {re.compile(f"([+-]?)(?:{word})"): value for word, value in _WORDS.items()}
_HEXADECIMAL = re.compile(r"[+-]?0x[0-9a-f]*\.?[0-9a-f]+\.?p[+-]?\d{1,3}")


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{grouping} ']\d{{3}})+"
    return re.compile(
        rf"(?P<sign>[+-]?)(?=[{decimal}]?\d)(?P<whole>{whole})?(?:[{decimal}](?P<part>\d*))?"
        r"(?:[ed](?P<power>[+-]?\d+))?f?"
    )


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


def parse_number(text: str, decimal: Decimal) -> float | None:
    """The number that a cell spells under one decimal mark, if it spells one."""
    if decimal == "point" and "_" not in text:
        try:
            return float(text)
        except ValueError:
            pass
    text = text.translate(_SPELLINGS).strip().lower()
    if match := _PATTERNS[decimal].fullmatch(text):
        whole = re.sub(r"\D", "", match["whole"] or "0")
        return float(f"{match['sign']}{whole}.{match['part'] or 0}e{match['power'] or 0}")
    for word, value in _SIGNED_WORDS.items():
        if match := word.fullmatch(text):
            return float(match[1] + value)
    return float.fromhex(text) if len(text) < 30 and _HEXADECIMAL.fullmatch(text) else None


def is_number(text: str) -> bool:
    """Whether a cell spells a number under either decimal mark."""
    return parse_number(text, "point") is not None or parse_number(text, "comma") is not None
