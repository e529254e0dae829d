"""Vocabularies of two sizes. The rows that both sides have are judged, and the rest are named."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lab.files.layout import Array
from lab.frontends.weights import names
from lab.frontends.weights.sources import Checkpoint
from lab.frontends.weights.stored import Stored, chunks
from lab.results import Entry

_HEAD = re.compile(r"(.*[./])?(lm_head(\.decoder)?|head|output|embed_out)\.(weight|bias)")
_SAMPLED = 256  # rows that stand for the tokens
_ALIKE = 0.1  # of the tokens' spread, within which rows were never told apart by training
_LARGER = 2.0  # times the longest token's row, beyond which padding would outscore the tokens
_LOUD = "the candidate's padding is NaN or far larger than its tokens, so it could be sampled"
_PADDING = "it pads the vocabulary"
_MAYBE_TOKENS = "the candidate lacks these rows, and they differ as tokens do, unlike padding"


@dataclass(frozen=True)
class Vocabulary:
    """Both sides, with their embeddings and heads cut to the rows that they share."""

    candidate: Checkpoint
    reference: Checkpoint
    entries: tuple[Entry, ...] = ()  # for the rows that were cut
    sizes: tuple[int, int] = (0, 0)  # the candidate's and the reference's, if they differ

    @classmethod
    def of(cls, candidate: Checkpoint, reference: Checkpoint) -> "Vocabulary":
        """Nothing is cut if a special token would go with it, so the shapes are then a mismatch."""
        shapes = [_embedding_shape(side) for side in (candidate, reference)]
        (held, width), (wanted, reference_width) = shapes
        shared = min(held, wanted)
        if not shared or held == wanted or width != reference_width:
            return cls(candidate, reference)
        if any(shared <= token < wanted for token in _special_tokens(reference.config)):
            return cls(candidate, reference)
        larger, rows = (candidate, held) if held > wanted else (reference, wanted)
        padded = [
            tensor
            for name, tensor in larger.tensors.items()
            if names.is_embedding(name) or _HEAD.fullmatch(names.plain(name))
            if tensor.shape in ((rows, width), (rows,))
        ]
        cut = replace(larger, tensors=larger.tensors | {t.name: _cut(t, shared) for t in padded})
        matrices = (tensor for tensor in padded if not tensor.is_vector)
        is_padding, doubt = (_is_quiet, _LOUD) if held > wanted else (_is_untrained, _MAYBE_TOKENS)
        doubt = "" if all(is_padding(tensor, shared) for tensor in matrices) else doubt
        entries = tuple(_entry(f"{t.name}[{shared}:{rows}]", doubt) for t in padded)
        sides = (cut, reference) if held > wanted else (candidate, cut)
        return cls(*sides, entries, (held, wanted))


def _entry(name: str, doubt: str) -> Entry:
    if doubt:
        return Entry(name=name, status="open", reason=doubt)
    return Entry(name=name, status="exempt", reason=_PADDING, allowance="padded_vocabulary")


def _embedding_shape(side: Checkpoint) -> tuple[int, ...]:
    """Zeros, unless all its tables of tokens have one shape."""
    shapes = {
        tensor.shape
        for name, tensor in side.tensors.items()
        if names.is_embedding(name) and len(tensor.shape) == 2 and not names.numbers(name)
    }
    return shapes.pop() if len(shapes) == 1 else (0, 0)


def _special_tokens(config: Mapping[str, Any]) -> list[int]:
    tokens = []
    for key, value in config.items():
        if isinstance(value, Mapping):
            tokens += _special_tokens(value)
        elif str(key).endswith(("token_id", "token_index")):
            given = value if isinstance(value, list) else [value]
            tokens += [token for token in given if isinstance(token, int)]
    return tokens


def _cut(tensor: Stored, rows: int) -> Stored:
    if tensor.array is not None:
        plain = Stored.plain(tensor.name, tensor.array[:rows])
        return replace(plain, grid=tensor.grid, on_release=tensor.on_release)
    kept = np.arange(rows)
    return replace(
        tensor, shape=(rows, tensor.width), read=lambda index: tensor.read(kept[index]), _kept={}
    )


def _is_untrained(tensor: Stored, shared: int) -> bool:
    """Whether the rows after the shared ones are all but equal. A single one must be near zero."""
    limit = _ALIKE * np.linalg.norm(_some_tokens(tensor, shared).std(0))
    centre = tensor.read(slice(shared, shared + 1)) if tensor.shape[0] > shared + 1 else 0.0
    return all(_longest(rows - centre) <= limit for rows in _padding(tensor, shared))


def _is_quiet(tensor: Stored, shared: int) -> bool:
    limit = _LARGER * _longest(_some_tokens(tensor, shared))
    return all(_longest(rows) <= limit for rows in _padding(tensor, shared))


def _some_tokens(tensor: Stored, shared: int) -> Array:
    return tensor.read(np.arange(0, shared, -(-shared // _SAMPLED)))


def _padding(tensor: Stored, shared: int) -> Iterator[Array]:
    return map(tensor.read, chunks(np.arange(shared, tensor.shape[0]), tensor.width))


def _longest(rows: Array) -> float:
    return float(np.linalg.norm(rows.astype(np.float64), axis=1).max())
