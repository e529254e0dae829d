"""JSON and JSON Lines."""

import json
import math
import re
from numbers import Number
from pathlib import Path
from typing import Any

from lab.errors import LabError
from lab.files import layout, limits, trees
from lab.files.layout import UNNAMED, Contents, Hints
from lab.files.leaves import add_leaf
from lab.files.text import decode_text

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")

_VOCABULARY = 100  # entries, from which a dict of distinct whole numbers is taken for one
_SPARSEST = 32  # cells for each value; sparser keys are data, such as tokens, and name no columns
_QUOTED_FLOAT = re.compile(r"-?(\d+\.\d+(e[+-]?\d+)?|\d+e-\d+|NaN|Infinity)")


def read_json(path: Path, hints: Hints) -> Contents:
    """One document, or one on each line. A list of records gives a tensor for each key."""
    limits.TEXT_BYTES.check(path.stat().st_size, "It")
    contents = Contents()
    with layout.damaged("JSON"):
        text = decode_text(path.read_bytes(), "strict")
        tree = _lines(text) if path.suffix.lower() != ".json" else json.loads(text)
        if isinstance(tree, dict) and "weight_map" in tree:
            raise LabError("It is an index, which only lists a model's shards. Give its folder.")
        if _is_vocabulary(tree):
            return Contents(literals={UNNAMED: [f"{key}: {tree[key]}" for key in sorted(tree)]})
        for name, leaf in trees.every_leaf(by_key(tree)).items():
            add_leaf(contents, name, leaf, "text")
    return contents


def _lines(text: str) -> list[Any]:
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                records.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise LabError(
                f"Line {number}, {line!r:.60}, is not JSON ({error.msg}). Correct or remove it."
            ) from None
    return records


def by_key(node: Any) -> Any:
    """With a list of records as a record of lists. Among numbers, a null or a gap is NaN."""
    if isinstance(node, dict):
        return {key: by_key(value) for key, value in node.items()}
    if _is_quoted_float(node):
        return float(node)
    if not isinstance(node, list) or not (given := [item for item in node if item is not None]):
        return node
    if all(isinstance(item, Number) or _is_quoted_float(item) for item in given):
        return [math.nan if item is None else by_key(item) for item in node]
    if all(isinstance(item, str) for item in given):
        return node
    if all(isinstance(item, dict) for item in given):
        keys = dict.fromkeys(key for item in given for key in item)
        if 0 < len(keys) * len(node) <= _SPARSEST * sum(map(len, given)):
            return {key: by_key([(item or {}).get(key) for item in node]) for key in keys}
    return [by_key(item) for item in node]


def _is_quoted_float(node: Any) -> bool:
    return isinstance(node, str) and bool(_QUOTED_FLOAT.fullmatch(node))


def _is_vocabulary(tree: Any) -> bool:
    values = list(tree.values()) if isinstance(tree, dict) else []
    return all(type(v) is int for v in values) and len(set(values)) == len(values) > _VOCABULARY
