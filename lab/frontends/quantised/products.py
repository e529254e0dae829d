"""The reference's products with stored weights, each rounding its activations as the engine did."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lab.arithmetic.internals import dispatch_modes, without_modes
from lab.engine.budget.noise import Noise
from lab.engine.tape.tape import PRODUCTS, Node, Piece, Tape
from lab.engine.thresholds import THRESHOLDS as T
from lab.frontends.quantised.quantisers import NONE, Quantiser, usual_for

_BLOCK = 32


class Storage(NamedTuple):
    """What a checkpoint says of one weight's products."""

    name: str  # of the weight, in the reference
    format: str
    bits: float
    is_scaled: bool  # unlike a plain cast, beside which no engine quantises activations
    static: tuple[Quantiser, ...] = ()  # by a scale of activations that is stored with it

    @property
    def is_gguf(self) -> bool:
        return self.format.isupper()


@dataclass(eq=False)
class StoredProduct:
    """Stands for a matmul or a convolution on the tape."""

    aten: Callable[..., Tensor]
    storage: Storage
    slot: int  # of the activations among the op's tensors
    weight_slot: int
    is_convolution: bool
    dtype: torch.dtype  # in which the engine holds its activations
    quantiser: Quantiser
    unexplained: float = 0.0  # an RMS error that no quantiser gives, over the largest activation
    is_ruined: bool = False  # by the stored scale of its activations, which the engine follows

    def __call__(self, *args: Any, is_pinned: bool = True, **kwargs: Any) -> Tensor:
        if self.quantiser is NONE and not self.unexplained:
            return self.aten(*args, **kwargs)
        x, noise = args[self.slot], active_noise()
        with without_modes():
            x = x.mT if self.slot > self.weight_slot else x
            held = self.rows_of(x).to(self.dtype)
            rounded = self.quantiser(held).to(x.dtype).contiguous()
            if noise:
                noise.perturb(rounded, lambda: self._spread(held, is_pinned).to(x.dtype))
            rounded = rounded.view(x.shape)
            rounded = rounded.mT if self.slot > self.weight_slot else rounded
        result = self.aten(*args[: self.slot], rounded, *args[self.slot + 1 :], **kwargs)
        is_linear = self.slot < self.weight_slot and not self.is_convolution
        if noise and is_linear and self.storage.format in ("Q4_1", "Q5_1"):
            with without_modes():
                result += self._error_of_sums(noise, rounded, *args[self.weight_slot :])
        return result

    def rows_of(self, x: Tensor) -> Tensor:
        """One for each token, or for each image."""
        return x.flatten(1) if self.is_convolution else x.flatten(0, -2)

    def _spread(self, x: Tensor, is_pinned: bool) -> Tensor:
        """How far the engine's rounded activations may lie from these.

        From the engine's own input, only a tie can fall otherwise. From one that the reference
        computed, one flip leads to the next, until the two roundings are independent.
        """
        if is_pinned:
            nudge = torch.finfo(self.dtype).eps
            spread = (self.quantiser(x, nudge) - self.quantiser(x, -nudge)).abs() / 2
        else:
            lost = self.quantiser(x) - x
            spread = sqrt(2) * lost.square().mean(1, keepdim=True).sqrt().expand_as(x)
        if self.unexplained:
            spread = torch.hypot(spread, self.unexplained * x.double().abs().max())
        return spread

    def _error_of_sums(self, noise: Noise, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        """A GGUF type with an offset multiplies that by the sum of each block of activations.

        The sum is stored in fp16, and is made with the block's scale before that is rounded too.
        """
        sums = x.unflatten(-1, (-1, _BLOCK)).sum(-1)
        errors = torch.zeros_like(sums)
        noise.perturb(errors, lambda: sqrt(2) * T.rounding_error * 2.0**-11 * sums.abs())
        offsets = weight.unflatten(-2, (-1, _BLOCK)).amin(-2)
        if not rest:
            return torch.matmul(errors, offsets)
        spread_out = errors.repeat_interleave(_BLOCK, -1) / _BLOCK  # for a product by experts
        return self.aten(spread_out, offsets.repeat_interleave(_BLOCK, -2), *rest)


def active_noise() -> Noise | None:
    return next((mode for mode in dispatch_modes() if isinstance(mode, Noise)), None)


def put_on_tape(tape: Tape, weights: Mapping[int, Storage], dtype: torch.dtype) -> None:
    """Make a StoredProduct of each product of activations with one of these weights."""
    for node in (node for node in tape.nodes if node.name in PRODUCTS):
        left = int(node.name in ("addmm", "baddbmm"))  # whose bias comes first
        for slot, weight_slot in ((left, left + 1), (left + 1, left)):
            *_, weight = _copies_back(tape, node.reads[weight_slot])
            if (storage := weights.get(weight)) and node.reads[slot] in tape.activations:
                operands = storage, slot, weight_slot, node.name == "convolution"
                product = StoredProduct(node.op, *operands, dtype, usual_for(storage.format))
                replace_op(tape, node, product)


def replace_op(tape: Tape, node: Node, op: Callable[..., Any]) -> None:
    """In place, before any piece of the tape is in use."""
    tape.nodes[node.position] = changed = replace(node, op=op)
    tape.producers.update(dict.fromkeys(node.results, changed))
    vars(tape).pop("readers", None)


def products_in(nodes: Sequence[Node]) -> list[StoredProduct]:
    return [node.op for node in nodes if isinstance(node.op, StoredProduct)]


def has_pinned_input(piece: Piece, node: Node) -> bool:
    """Whether a stored product starts from the engine's own activations."""
    assert isinstance(node.op, StoredProduct)
    sources = _copies_back(piece.tape, node.reads[node.op.slot])
    return any(value in piece.feeds or value in piece.tape.leaves for value in sources)


def with_unpinned_inputs(piece: Piece) -> Piece:
    """The piece, with each product told if its input is not the engine's own."""
    ops = {
        node: partial(node.op, is_pinned=False)
        for node in piece.nodes
        if isinstance(node.op, StoredProduct) and not has_pinned_input(piece, node)
    }
    return replace(piece, ops={**ops, **piece.ops})


def _copies_back(tape: Tape, value: int) -> Iterator[int]:
    """A value, and each one of which it is a view, a copy or some rows."""
    yield value
    while (node := tape.producers.get(value)) and (
        node.is_view or node.name in ("clone", "_to_copy", "_unsafe_view", "index", "index_select")
    ):
        yield (value := node.reads[0])
