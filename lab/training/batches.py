"""Turning whatever users iterate over into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lab.errors import LabError
from lab.training.passes import Batch

_ONE_BATCH_STEPS = 100
UNSIZED_STEPS = 1000  # an iterable without a length may never end
_TARGET_KEYS = ("target", "targets", "label", "labels", "y")


def as_batch(item: Any) -> Batch:
    """Read `input`, `(input, target)` or `(input, ..., target)`.

    A tuple of inputs is passed by position and a dict by keyword. A dict by itself may hold its
    target under a usual name.
    """
    # Copies, since a loader may reuse its buffer while the lab looks one batch ahead.
    item = tree_map_only(Tensor, torch.clone, dict(item) if isinstance(item, Mapping) else item)
    item = tree_map_only(np.ndarray, lambda array: torch.from_numpy(array.copy()), item)
    if isinstance(item, Batch):
        return item
    if isinstance(item, Tensor):
        return Batch((item,))
    if isinstance(item, dict):
        targets = tuple(item.pop(key) for key in _TARGET_KEYS if key in item)
        return Batch(tuple(item.values()), targets) if len(item) == 1 else Batch((), targets, item)
    if not isinstance(item, tuple | list) or not item:
        raise LabError(f"batches: each should be (input, target), but one is {item!r:.80}.")
    inputs, targets = (item[:-1], (item[-1],)) if len(item) > 1 else (item, ())
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return Batch((), targets, dict(inputs[0]))
    is_packed = len(inputs) == 1 and isinstance(inputs[0], tuple | list)
    return Batch(tuple(inputs[0] if is_packed else inputs), targets)


def as_batches(batches: Any, steps: int | None) -> tuple[Iterator[Batch], int | None]:
    """The batch of each step, epoch after epoch, and the number of steps if it is known."""
    if _is_one_batch(batches):
        batches, steps = [batches], steps or _ONE_BATCH_STEPS
    if not isinstance(batches, Iterable) or isinstance(batches, str | bytes | Mapping):
        raise LabError(
            f"batches: give a list, a DataLoader or another iterable of (input, target), not a "
            f"{type(batches).__name__}."
        )
    if steps:
        return islice(_epochs(batches), steps), steps
    length = _length(batches)
    return islice(map(as_batch, batches), length or UNSIZED_STEPS), length


def _is_one_batch(batches: Any) -> bool:
    """Whether it is a bare `(inputs, targets)`, which is then the batch of every step."""
    is_pair = isinstance(batches, tuple) and len(batches) == 2
    return is_pair and all(isinstance(part, Tensor | np.ndarray) for part in batches)


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def _epochs(batches: Iterable[Any]) -> Iterator[Batch]:
    for _ in count():
        is_spent = True
        for item in batches:
            is_spent = False
            yield as_batch(item)
        if is_spent:
            return
