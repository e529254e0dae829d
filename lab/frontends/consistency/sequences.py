"""The user's token ids, as separate sequences without padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.errors import LabError

SHORTEST = 4  # tokens, which can still be split into a prompt and chunks
_CURE = "Give token ids: a tensor, a list of sequences, or what a tokeniser returns."


def sequences_of(inputs: Any) -> list[Tensor]:
    """From ids, `(ids,)`, `(ids, mask)`, a list of sequences or a tokeniser's dict."""
    ids, mask = _ids_and_mask(inputs)
    sequences = _rows(ids, "token ids")
    if mask is not None:
        masks = _rows(mask, "attention_mask")
        if [len(row) for row in masks] != [len(row) for row in sequences]:
            raise LabError("inputs: attention_mask must have the shape of the token ids.")
        if any(row.numel() and not 0 <= row.min() <= row.max() <= 1 for row in masks):
            raise LabError("inputs: attention_mask must hold only 0 and 1.")
        sequences = [row[kept.bool()] for row, kept in zip(sequences, masks, strict=True)]
    if (shortest := min(map(len, sequences), default=0)) < SHORTEST:
        raise LabError(
            f"inputs: a sequence has {shortest} tokens, and each needs at least {SHORTEST}. "
            "A few dozen are best."
        )
    if len(torch.cat(sequences).unique()) < 2:
        raise LabError("inputs: every token is the same, so none can be changed. Give some text.")
    return sequences


def _ids_and_mask(inputs: Any) -> tuple[Any, Any]:
    if isinstance(inputs, Mapping):
        given = dict(inputs)
        mask = given.pop("attention_mask", None)
        given.pop("labels", None)
        if "token_type_ids" in given and not torch.as_tensor(given["token_type_ids"]).any():
            del given["token_type_ids"]
        if len(given) != 1:
            raise LabError(
                f"inputs: only token ids and attention_mask can be rearranged, and these are "
                f"{', '.join(map(str, given)) or 'no ids'}. Bind any others in a wrapper."
            )
        return next(iter(given.values())), mask
    if isinstance(inputs, tuple) and len(inputs) == 1:
        return inputs[0], None
    if isinstance(inputs, tuple) and len(inputs) == 2 and getattr(inputs[0], "ndim", 0) == 2:
        return inputs
    return inputs, None


def _rows(values: Any, what: str) -> list[Tensor]:
    is_nested = isinstance(values, list | tuple) and not all(map(np.isscalar, values))
    rows = []
    for part in values if is_nested else [values]:
        try:
            tensor = torch.as_tensor(part).detach().cpu()
        except (TypeError, ValueError, RuntimeError):
            raise LabError(f"inputs: a {type(part).__name__} is no {what}. {_CURE}") from None
        is_whole = not tensor.is_floating_point() or what == "attention_mask"
        if tensor.ndim not in (1, 2) or (tensor.numel() and not is_whole):
            raise LabError(
                f"inputs: {tensor.dtype} of shape {tuple(tensor.shape)} is no {what}. {_CURE}"
            )
        rows += torch.atleast_2d(tensor).long().unbind()
    return rows
