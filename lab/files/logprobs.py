"""Files of log-probs, token ids and masks: JSON, JSON Lines, or any file of tensors."""

import json
import re
from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

from lab.errors import LabError
from lab.files.layout import Hints
from lab.files.limits import TEXT_BYTES
from lab.files.paths import AnyPath, as_path
from lab.files.reading import read_contents, read_tensors, reading
from lab.files.text import decode_text

NAMES = {  # under which trainers keep each part of a batch
    "logprobs": ("logprobs", "rollout_log_probs"),
    "trainer": ("trainer", "old_log_probs", "log_probs"),
    "input_ids": ("input_ids", "tokens"),
    "attention_mask": ("attention_mask",),
    "mask": ("mask", "response_mask", "loss_mask", "loss_masks"),
}
_BLANK = re.compile(r"\s*")


def read_parts(path: AnyPath, part: str) -> dict[str, Any]:
    """What a file holds, by the keys of `NAMES`. It must have `part`, under a name or alone."""
    if as_path(path).suffix.lower() in (".json", ".jsonl"):
        value = _read_json(path)
        found = batch_in(value) if part == "logprobs" else _named_parts(value)
        return found if part in found else {part: value}
    entries = read_contents(path, Hints(plain_numbers=True)).tensors
    if part in (found := _named_parts(_with_rows_listed(entries))):
        return found
    if len(held := read_tensors(path)) > 1:
        raise LabError(f"{path}: It holds several tensors, and none is called {NAMES[part][0]}.")
    return {part: next(iter(held.values()))}


def batch_in(value: Any) -> dict[str, Any]:
    """The parts of a trainer's batch. A server's answer has none, though it may use one name."""
    found = _named_parts(value)
    return found if found.keys() >= {"logprobs", "input_ids"} else {}


def _with_rows_listed(entries: Mapping[str, Any]) -> dict[str, Any]:
    """A ragged part is read as an entry for each row: `tokens.0`, `tokens.1` and so on."""
    held = dict(entries)
    for name in (name for names in NAMES.values() for name in names if f"{name}.0" in entries):
        rows = (f"{name}.{row}" for row in count())
        held[name] = [entries[row] for row in takewhile(entries.__contains__, rows)]
    return held


def _named_parts(held: Any) -> dict[str, Any]:
    if isinstance(held, list) and held and all(isinstance(each, Mapping) for each in held):
        shared = set.intersection(*map(set, held))
        held = {name: [each[name] for each in held] for name in shared}
    if not isinstance(held, Mapping):
        return {}
    return {part: held[n] for part, names in NAMES.items() for n in names[::-1] if n in held}


def _read_json(path: AnyPath) -> Any:
    """One value, or a list of those that follow one another."""
    with reading(path) as source:
        TEXT_BYTES.check(source.stat().st_size, "It")
        text, values, at = decode_text(source.read_bytes()).strip(), [], 0
        try:
            while at < len(text):
                value, at = json.JSONDecoder().raw_decode(text, at)
                values.append(value)
                at = _BLANK.match(text, at).end()  # type: ignore[union-attr]
        except (ValueError, RecursionError) as error:
            raise LabError(f"It is not valid JSON ({error}). Save the answer as it came.") from None
    return values[0] if len(values) == 1 else values
