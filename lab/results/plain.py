"""A Result as values that strict JSON can hold."""

import math
from enum import Enum
from typing import Any

import numpy as np

from lab.results.record import Record
from lab.results.result import Result

_BULKY = ("map", "files")


def to_plain(result: Result) -> dict[str, Any]:
    """The answer first, then the evidence. NaN and infinities are spelt out as strings."""
    fields = dict(result)
    answer = {
        "verdict": result.verdict,
        "summary": fields.pop("answer"),
        "causes": result.causes,
        "culprit": result.culprit,
        "rtol": result.rtol,
        "atol": result.atol,
    }
    return {key: _plain(value) for key, value in (answer | fields).items() if key not in _BULKY}


def spell(value: float) -> str:
    """A NaN or an infinity, as both Python and JavaScript read it."""
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _plain(value: Any) -> Any:
    match value:
        case Enum():
            return value.value
        case Record():
            return {key: _plain(item) for key, item in value if key not in _BULKY}
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case np.ndarray() | np.generic():
            return _plain(value.tolist())
        case float() if not math.isfinite(value):
            return spell(value)
    return value
