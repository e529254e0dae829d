"""Text as editors, shells and spreadsheets save it."""

import codecs
import re

from lab.errors import LabError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark begins it
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode_text(data: bytes) -> str:
    """The text with plain line ends, and without hidden marks or the fence of a pasted block."""
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    text = re.sub("[\ufeff\u200b]", "", text).rstrip("\x1a\0")
    if "\0" in text:
        raise LabError("It is not text, or its end is cut off. Save it as UTF-8 text.")
    text = re.sub("\r+\n|\r", "\n", text)
    return re.sub(r"(?m)^```\w*$", "", text) if "```" in text else text


def _encoding(data: bytes) -> str:
    for mark, name in _MARKS.items():
        if data.startswith(mark):
            return name
    even, odd = data[:400:2].count(0), data[1:400:2].count(0)
    if max(even, odd) > len(data[:400]) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
