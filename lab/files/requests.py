"""Requests from TOML and JSON files."""

import json
import re
import tomllib
from typing import Any

from lab.errors import LabError
from lab.files.limits import TEXT_BYTES
from lab.files.outputs import note_inputs
from lab.files.paths import AnyPath, as_path
from lab.files.reading import reading
from lab.files.text import decode_text
from lab.requests import Request

_SLIPS = {
    r"[\u2018\u2019\u201c\u201d\u201e]": "Use straight quotes.",
    r"[=:]\s*[+-]?\d+,\d": "Write decimals with a point, and a list in square brackets.",
    r"\[.*;.*\]": "Separate a list's items with commas.",
    r'"[^"]*\\[^"]*"': "Write a path with / between its folders.",
    r"\b(True|False|TRUE|FALSE)\b": "Write true or false in small letters.",
    r"[=:]\s*[+-]?\.\d": "Write a 0 before the decimal point.",
    r",\s*[\]}]|^[\]}]": "Remove the comma before the closing bracket.",
    r"=\s*\[?\s*[A-Za-z]": "Put text in double quotes.",
    r"^[^=:\[\]{}]*$": "Remove the line, or in TOML begin it with #.",
}
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[{{,])[ \t\[]*+(?:{_KEY_PART}\.){{32}}", re.MULTILINE)


def read_request(path: AnyPath) -> Request:
    """The request in a file. Its relative paths start from the file's own folder."""
    with reading(path) as source:
        TEXT_BYTES.check(source.stat().st_size, "It")
        request = parse_request(source.read_bytes())
    request = request.with_files(lambda name: str(source.parent / as_path(name)))
    note_inputs(request.to_dict())
    return request


def parse_request(data: bytes) -> Request:
    """The request in the bytes of a TOML or JSON file, with its paths as they were written."""
    text = decode_text(data).replace("\u00a0", " ")
    is_json = re.search(r'^\s*(\{\s*("\w+"\s*:|\}|$)|\[\s*\{)', text, re.MULTILINE) and not (
        re.search(r"^\s*\w+\s*=", text, re.MULTILINE)
    )
    try:
        if is_json:
            fields = json.loads(text, object_pairs_hook=_without_repeats)
        elif _LONG_KEY.search(text):  # tomllib's memory grows with the square of a key's parts
            raise RecursionError
        else:
            fields = tomllib.loads(text)
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        raise LabError(_explain("JSON" if is_json else "TOML", error, text)) from None
    except RecursionError:
        raise LabError("It is nested too deeply to be a request. Check the file.") from None
    except ValueError as error:
        raise LabError(str(error)) from None
    if not isinstance(fields, dict):
        raise LabError('A request is one object, such as {"kind": "smooth_l1"}, not a list.')
    if "verdict" in fields and "summary" in fields:
        raise LabError(
            "It is a report, which holds too little to be opened again. Give the saved run, a "
            ".lab file, or the request file."
        )
    if "\ufffd" in repr(fields):
        raise LabError("A name or a path in it is not UTF-8. Save the file as UTF-8.")
    return Request.from_dict(fields)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise LabError(f"{key}: it is given twice. Remove one.")
        fields[key] = value
    return fields


def _explain(language: str, error: ValueError, text: str) -> str:
    lines = text.rstrip().split("\n")
    found = re.search(r"line (\d+)", str(error))
    number = min(int(found[1]), len(lines)) if found else len(lines)
    line = lines[number - 1].strip()[:200]
    problem = re.sub(r" \(at .*|: line \d+.*", "", str(error))
    cure = next((cure for slip, cure in _SLIPS.items() if re.search(slip, line)), "Correct it.")
    return f"Line {number}, {line!r:.60}, is not valid {language} ({problem}). {cure}"
