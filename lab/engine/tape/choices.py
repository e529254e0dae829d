"""Discrete choices, such as a router's experts, which the reference takes over from the candidate.

Near a tie either choice is right, and a reference that went its own way would fall out of step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.calls import Call
from lab.arithmetic.internals import without_modes
from lab.engine.tape.taps import CHOICES, Tap
from lab.engine.tape.tracing import Tracer
from lab.engine.thresholds import THRESHOLDS as T


@dataclass(frozen=True)
class Choice:
    """One op that picks indices by score."""

    scores: int  # on the tape
    dim: int | None
    largest: bool
    own: Tensor  # what the reference picks, with `dim` kept
    indices: int  # on the tape
    tap: Tap | None  # the candidate's, if the reference took those over
    is_minimum: bool = False  # which picks a NaN, where a rising order puts it last

    @property
    def taken(self) -> Tensor:
        assert self.tap is not None
        return self.tap.value.long().reshape(self.own.shape)

    def best(self, scores: Tensor) -> Tensor:
        """The scores that should be picked, in order."""
        scores, dim = self._along(scores)
        if self.is_minimum:
            return scores.amin(dim, keepdim=True)
        return scores.topk(self.own.shape[dim], dim, self.largest).values

    def picked(self, scores: Tensor, *, in_order: bool) -> Tensor:
        """The scores that the candidate picked: in its own order, or else in the right one."""
        scores, dim = self._along(scores)
        picked = scores.gather(dim, self.taken)
        return picked if in_order else picked.sort(dim, self.largest).values

    def _along(self, scores: Tensor) -> tuple[Tensor, int]:
        return (scores.reshape(-1), 0) if self.dim is None else (scores, self.dim)


class Chooser:
    """Swaps indices while a tape is written. `forced` gives some by the ordinal of their choice."""

    def __init__(self, taps: Sequence[Tap], forced: dict[int, Tap]) -> None:
        self.choices: list[Choice] = []
        self._spare = [
            t for t in taps if not t.value.is_floating_point() and t.value.dtype != torch.bool
        ]
        self._forced = forced

    def __call__(self, tracer: Tracer, call: Call, results: Any) -> Any:
        """The op's results by the candidate's choice, taped. None if it is no such op."""
        own = results[-1] if isinstance(results, tuple | list) else results
        if call.name not in CHOICES or own.is_floating_point() or not call.args[0].ndim:
            return None
        scores, dim = call.args[0], call["dim"]
        if not scores.is_floating_point() or not own.numel():
            return None
        largest = {"topk": call["largest"], "sort": call["descending"]}.get(
            call.name, "max" in call.name
        )
        with without_modes():
            kept = (
                own.reshape(1)
                if dim is None
                else own
                if own.ndim == scores.ndim
                else own.unsqueeze(dim)
            )
            size = scores.numel() if dim is None else scores.shape[dim]
            tap = self._forced.get(len(self.choices)) or self._likest(kept, dim or 0, size)
            indices = own if tap is None else tap.value.long().reshape(own.shape).clone()
        source = tracer.value_of(scores)
        if tap is None:
            tensors = list(results) if isinstance(results, tuple | list) else [results]
            values = tracer.add(call.name, call.op, call.args, call.kwargs, tensors)
            for tensor, value in zip(tensors, values, strict=True):
                tracer.bind(tensor, value)
        elif isinstance(results, tuple | list):
            with tracer:
                picked = scores.gather(dim, indices.reshape(kept.shape)).reshape(own.shape)
            results = picked, indices
        else:
            results = indices
        order = source, dim, bool(largest)
        self.choices.append(Choice(*order, kept, tracer.value_of(indices), tap, "min" in call.name))
        return results

    def _likest(self, own: Tensor, dim: int, size: int) -> Tap | None:
        def agreement(tap: Tap) -> float:
            if not is_valid(tap.value, own, dim, size):
                return 0.0
            taken = tap.value.reshape(own.shape).movedim(dim, -1)
            if own.shape[dim] == size:  # a whole sort, in which only the order can differ
                return float((taken == own.movedim(dim, -1)).double().mean())
            chosen = torch.zeros(*taken.shape[:-1], size, dtype=torch.bool)
            chosen.scatter_(-1, own.movedim(dim, -1), True)
            return float(chosen.gather(-1, taken.long()).double().mean())

        best = max(self._spare, key=agreement, default=None)
        if best is None or agreement(best) <= T.same_choice:
            return None
        self._spare.remove(best)
        return best


def is_valid(indices: Tensor, own: Tensor, dim: int, size: int) -> bool:
    """Whether indices could be those of a choice: as many, in range, and none of them twice."""
    if indices.squeeze().shape != own.squeeze().shape and indices.shape[-1:] != own.shape[-1:]:
        return False
    if indices.numel() != own.numel() or indices.min() < 0 or indices.max() >= size:
        return False
    return bool(indices.reshape(own.shape).sort(dim).values.diff(dim=dim).all())
