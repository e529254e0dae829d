"""What a function returned, as named tensors, and which of them belong together."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lab.engine.tape import trees
from lab.files.pairing import pair_names
from lab.frontends.pytorch.arguments import as_tensor
from lab.frontends.pytorch.gradients import as_real


@dataclass(frozen=True)
class Outputs:
    """The numbers in whatever a function returned."""

    tensors: dict[str, Tensor]
    extras: frozenset[str] = frozenset()  # those inside objects, such as a cache
    unread: tuple[str, ...] = ()  # parts that hold no numbers that the lab can find
    is_record: bool = False  # whether it came as a dataclass, as transformers' outputs do

    @classmethod
    def of(cls, value: Any) -> Outputs:
        tensors, extras, unread = {}, set[str](), []
        for name, part in trees.contents(value, "output"):
            if hasattr(part, "__array__") or isinstance(part, int | float):
                tensors[name] = as_real(as_tensor(part))
                continue
            held = {n: t for n, t in trees.leaves(part, name) if hasattr(t, "__array__")}
            tensors |= {path: as_real(as_tensor(tensor)) for path, tensor in held.items()}
            extras.update(held)
            if not held and part is not None:
                unread.append(name)
        return cls(tensors, frozenset(extras), tuple(unread), dataclasses.is_dataclass(value))

    @property
    def without_extras(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name not in self.extras}


@dataclass(frozen=True)
class OutputPairing:
    """The outputs of both sides, under the candidate's names."""

    reference: Mapping[str, Tensor]  # without the spare ones
    spare: tuple[str, ...]  # those that one side may return and the other not


def pair_outputs(candidate: Outputs, reference: Outputs, tokens: tuple[int, ...]) -> OutputPairing:
    """By name, or else by position, as between a tuple and a dict.

    One side may return more where that is inside an object, or where its dataclass faces a plain
    tensor or tuple: a port need not return a cache, nor have its private attributes. A model of
    `tokens` may return the last position alone, as one that generates does.
    """
    actual, expected = candidate.tensors, reference.tensors
    pairs = dict(pair_names(actual, expected, lone=False).pairs)
    is_lenient = candidate.is_record != reference.is_record
    if not pairs:
        sides = [side.without_extras for side in (candidate, reference)]
        if len(actual) == len(expected):
            pairs = dict(zip(actual, expected, strict=True))
        elif is_lenient or len(sides[0]) == len(sides[1]) or min(map(len, sides)) == 1:
            pairs = _in_order(*sides)
    is_lenient = is_lenient and bool(pairs) and not actual.keys() & expected.keys()
    alone = [(candidate, n) for n in actual if n not in pairs]
    alone += [(reference, n) for n in expected if n not in pairs.values()]
    has_extras = bool(candidate.extras) and bool(reference.extras)
    is_whole = not has_extras or candidate.extras.isdisjoint(reference.extras)
    spare = [
        name
        for side, name in alone
        if pairs
        if (is_lenient and side.is_record) or (name in side.extras and (is_whole or "._" in name))
    ]
    renamed = {other: name for name, other in pairs.items()}
    kept = {renamed.get(n, n): t for n, t in expected.items() if n in renamed or n not in spare}
    for name, tensor in kept.items():
        is_per_token = len(tokens) == 2 and tensor.shape[:-1] == tokens and tokens[1] > 1
        if is_per_token and name in actual:
            for last in (slice(-1, None), -1):
                if tensor[:, last].shape == actual[name].shape:
                    kept[name] = tensor[:, last]
                    spare.append(f"{name}[:, :-1]")
    return OutputPairing(kept, tuple(spare))


def _in_order(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, str]:
    """By position. The longer side passes over tensors of another width, such as a loss."""
    if len(first) > len(second):
        return {own: other for other, own in _in_order(second, first).items()}
    pairs, left = dict[str, str](), list(second)
    for name, tensor in first.items():
        room = left[: len(left) - (len(first) - len(pairs)) + 1]
        alike = (other for other in room if second[other].shape[-1:] == tensor.shape[-1:])
        pairs[name] = next(alike, left[0])
        left = left[left.index(pairs[name]) + 1 :]
    return pairs
