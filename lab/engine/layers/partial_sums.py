"""The noise of a result that the candidate adds up from parts, each stored in 16 bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from lab.engine.budget.pooling import pooled
from lab.engine.tape.tape import PRODUCTS, Piece
from lab.engine.tape.taps import Tap

Steps = dict[int, Callable[[Tensor], Tensor]]
"""By a value of the tape: steps that leave it as it is, but round as the parts did."""


def split_products(piece: Piece, unmatched: Iterable[Tap]) -> Steps:
    """The noise of each product that the candidate computed as several narrow ones.

    `unmatched` are the candidate's taps within the piece, such as the shards of a split-K layer.
    """
    shapes, steps = piece.tape.shapes, Steps()
    results = (tap for tap in unmatched if tap.frame.is_function and tap.is_result)
    narrow = [tap.value for tap in results if tap.value.itemsize == 2]
    products = [node.results[0] for node in piece.nodes if node.name in PRODUCTS]
    for value in products:
        size = shapes[value].numel()
        parts = [part.reshape(shapes[value]) for part in narrow if part.numel() == size]
        if len(parts) > sum(shapes[other].numel() == size for other in products):
            # Each addition rounds a running sum, which has half the parts' energy on average.
            energy = len(parts) / 2 * torch.stack(parts).float().square().sum(0)
            steps[value] = partial(rounded_at, energy.nan_to_num(0, 0, 0).sqrt())
    return steps


def accumulated_gradient(value: int, gradient: Tensor, calls: int) -> Steps:
    """The noise of a weight's gradient that was added up over calls, as on micro-batches."""
    if calls < 2:
        return {}
    return {value: partial(rounded_at, accumulation_size(gradient, calls) * (gradient.abs() > 0))}


def accumulation_size(gradient: Tensor, count: int, parts: float = 0.0) -> Tensor:
    """A number that rounds as `count` additions to a gradient do together.

    `parts` is the mean energy of what was added, which exceeds the gradient's where they cancel.
    """
    squares = gradient.nan_to_num(0, 0, 0).square()
    cancelled = max(parts - float(squares.mean()), 0.0) if math.isfinite(parts) else 0.0
    # Each addition rounds a running sum, which has half the final energy on average.
    return (count / 2 * (pooled(squares) + cancelled * (squares > 0))).sqrt()


def rounded_at(size: Tensor, tensor: Tensor) -> Tensor:
    """The same values, which under a budget's noise err as numbers of that size do."""
    is_whole = size.shape == tensor.shape  # a large tensor's budget is drawn on some of its rows
    offset = (size if is_whole else size.square().mean().sqrt()).to(tensor.dtype)
    return (tensor + offset) - offset
