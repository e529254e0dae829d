"""Files of log-probs, token ids and masks: JSON, JSON Lines, or any file of tensors."""

import json
import re
from collections.abc import Mapping
from typing import Any

from lab.errors import LabError
from lab.files.limits import TEXT_BYTES
from lab.files.paths import AnyPath, as_path
from lab.files.reading import read_tensors, reading
from lab.files.text import decode_text

NAMES = {  # under which trainers keep each part of a batch
    "logprobs": ("logprobs", "rollout_log_probs"),
    "trainer": ("trainer", "old_log_probs", "log_probs"),
    "input_ids": ("input_ids", "tokens"),
    "attention_mask": ("attention_mask",),
    "mask": ("mask", "response_mask", "loss_mask"),
}
_BLANK = re.compile(r"\s*")


def read_parts(path: AnyPath, part: str) -> dict[str, Any]:
    """What a file holds, by the keys of `NAMES`. It must have `part`, under a name or alone."""
    is_json = as_path(path).suffix.lower() in (".json", ".jsonl")
    held = _read_json(path) if is_json else read_tensors(path)
    found = _named_parts(held)
    # A server's answer may use one of the names for something else, such as `tokens`.
    if part in found and (not is_json or part != "logprobs" or "input_ids" in found):
        return found
    if is_json:
        return {part: held}
    if len(held) > 1:
        raise LabError(f"{path}: It holds several tensors, and none is called {NAMES[part][0]}.")
    return {part: next(iter(held.values()))}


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
