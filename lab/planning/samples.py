"""The user's samples, and which of them the search may see."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lab.engine.tape import trees
from lab.errors import LabError

_MOST_PARTS = 24  # into which one batch is cut
_MOST_SURVEYED = 16


@dataclass(frozen=True)
class Split:
    """Trials run on `searched`. Ranges and estimates come from only half of those."""

    searched: list[Any]
    held_back: list[Any]

    @classmethod
    def of(cls, samples: list[Any], held_back: list[Any] | None = None) -> "Split":
        """By default every third sample is held back. One that repeats another is left out."""
        kept = {_digest(sample): sample for sample in held_back or ()}
        rest = [s for key, s in {_digest(s): s for s in samples}.items() if key not in kept]
        if kept and rest:
            return cls(rest, list(kept.values()))
        if len(rest) < 2 or held_back is not None:
            raise LabError(
                "samples: give at least two that differ, since some are held back to verify the "
                "plan. Twenty or more make its figure steady."
            )
        last = min(2, len(rest) - 1)
        return cls([s for i, s in enumerate(rest) if i % 3 != last], rest[last::3])

    @property
    def surveyed(self) -> list[Any]:
        """The other half shows the trials what a range does to values that it was not made for."""
        return self.searched[:: max(2, math.ceil(len(self.searched) / _MOST_SURVEYED))]


def listed(samples: Any, batch: int | None = None, least: int = 1) -> list[Any]:
    """A list of inputs, from any iterable of them, or from one batch, which is cut into parts.

    So is the one item of a list, if at `least` two are needed. `batch` is the number of rows that
    the model takes, if that is fixed.
    """
    is_arguments = isinstance(samples, tuple) and all(hasattr(s, "shape") for s in samples)
    if is_arguments or isinstance(samples, Mapping) or hasattr(samples, "shape"):
        samples, least = [samples], 2
    if isinstance(samples, str | bytes) or not isinstance(samples, Iterable):
        raise LabError(f"samples: give a list of the model's inputs, not {samples!r:.80}.")
    found = [dict(each) if isinstance(each, Mapping) else each for each in samples]
    if not 0 < len(found) < least or not (rows := rows_of(found[0])):
        return found
    step = batch or math.ceil(rows / _MOST_PARTS)
    starts = range(0, rows - rows % (batch or 1), step)
    return [_rows(found[0], slice(start, start + step)) for start in starts]


def rows_of(sample: Any) -> int | None:
    """The length of the first axis, if all of a sample's arrays agree on it."""
    lengths = {len(part) for _, part in trees.leaves(sample) if getattr(part, "ndim", 0)}
    return lengths.pop() if len(lengths) == 1 else None


def _rows(sample: Any, rows: slice) -> Any:
    return trees.rebuilt(sample, lambda _, part: part[rows] if getattr(part, "ndim", 0) else part)


def _digest(sample: Any) -> bytes:
    digest = hashlib.sha256()
    for name, part in sorted(trees.leaves(sample), key=lambda leaf: leaf[0]):
        if isinstance(part, Tensor):
            part = (part.float() if part.is_floating_point() else part).numpy(force=True)
        is_array = isinstance(part, np.ndarray)
        digest.update(repr((name, part.shape if is_array else part)).encode())
        digest.update(part.tobytes() if is_array else b"")
    return digest.digest()
