"""Turning whatever users iterate over into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from inspect import signature
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.arithmetic.internals import pytree
from lab.engine.tape.trees import rebuilt
from lab.errors import LabError
from lab.training.passes import Batch, Loss

_ONE_BATCH_STEPS = 100
UNSIZED_STEPS = 1000  # an iterable without a length may never end
_TARGET_KEYS = ("target", "targets", "label", "labels", "y")


def takes_target(loss: Loss) -> bool:
    """Whether the loss has a second argument. If not, the module computes it from the labels."""
    try:
        signature(getattr(loss, "forward", loss)).bind_partial("output", "target")
    except TypeError:
        return False
    except ValueError:  # a built-in has no signature
        return True
    return True


def as_batch(item: Any, has_target: bool = True) -> Batch:
    """Read `input`, `(input, target)` or `(input, ..., target)`.

    A tuple of inputs is passed by position and a dict by keyword. A dict by itself may hold its
    target under a usual name. Without `has_target` the module gets that entry too.
    """
    # Copies on the CPU, since a loader may reuse its buffer while the lab looks one batch ahead.
    item = dict(item) if isinstance(item, Mapping) else item
    item = rebuilt(item, lambda _, t: t.to("cpu", copy=True) if isinstance(t, Tensor) else t)
    # Only in plain containers: an object's own code may expect its arrays.
    item = pytree.tree_map_only(np.ndarray, lambda array: torch.from_numpy(array.copy()), item)
    if isinstance(item, Batch):
        return item
    if isinstance(item, Tensor):
        return Batch((item,))
    if isinstance(item, dict):
        targets = tuple(item.pop(key) for key in _TARGET_KEYS if has_target and key in item)
        return Batch(tuple(item.values()), targets) if len(item) == 1 else Batch((), targets, item)
    if not isinstance(item, tuple | list) or not item:
        raise LabError(f"batches: each should be (input, target), but one is {item!r:.80}.")
    inputs, targets = (item[:-1], (item[-1],)) if len(item) > 1 else (item, ())
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return Batch((), targets, dict(inputs[0]))
    is_packed = len(inputs) == 1 and isinstance(inputs[0], tuple | list)
    return Batch(tuple(inputs[0] if is_packed else inputs), targets)


def as_batches(
    batches: Any, steps: int | None, has_target: bool = True
) -> tuple[Iterator[Batch], int | None]:
    """The batch of each step, epoch after epoch, and the number of steps if it is known."""
    if _is_one_batch(batches):
        batches, steps = [batches], steps or _ONE_BATCH_STEPS
    if not isinstance(batches, Iterable) or isinstance(batches, str | bytes | Mapping):
        raise LabError(
            f"batches: give a list, a DataLoader or another iterable of (input, target), not a "
            f"{type(batches).__name__}."
        )
    read = partial(as_batch, has_target=has_target)
    if steps:
        return islice(map(read, _epochs(batches)), steps), steps
    length = _length(batches)
    return islice(map(read, batches), length or UNSIZED_STEPS), length


def _is_one_batch(batches: Any) -> bool:
    """Whether it is a bare `(inputs, targets)`, which is then the batch of every step."""
    is_pair = isinstance(batches, tuple) and len(batches) == 2
    return is_pair and all(isinstance(part, Tensor | np.ndarray) for part in batches)


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


def _epochs(batches: Iterable[Any]) -> Iterator[Any]:
    for _ in count():
        is_spent = True
        for item in batches:
            is_spent = False
            yield item
        if is_spent:
            return
