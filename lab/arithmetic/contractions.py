"""The aten ops that multiply and add, each rewritten around the mode's `multiply`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lab.arithmetic.calls import Call
from lab.arithmetic.products import (
    Convolution,
    Geometry,
    InputGradient,
    Matmul,
    WeightGradient,
)

if TYPE_CHECKING:
    from lab.arithmetic.mode import ArithmeticMode


def _matmul(mode: ArithmeticMode, a: Tensor, b: Tensor) -> Tensor:
    """Matrices, batches of them, or vectors."""
    if b.ndim > 1:
        return mode.multiply(Matmul(), a, b)
    return mode.multiply(Matmul(), torch.atleast_2d(a), b[:, None]).reshape(a.shape[:-1])


def _plain(mode: ArithmeticMode, call: Call) -> Tensor:
    return _matmul(mode, *call.args[:2])


def _biased(mode: ArithmeticMode, call: Call) -> Tensor:
    bias, a, b = call.args[:3]
    total = _matmul(mode, a, b)
    if call.name == "addbmm":
        total = total.sum(0)
    if call["alpha"] != 1:
        total.mul_(call["alpha"])
    if call["beta"] != 0:  # with beta 0, even a NaN in the bias is ignored
        total.add_(bias, alpha=call["beta"])
    return total


def _activated(mode: ArithmeticMode, call: Call) -> Tensor:
    total = _biased(mode, call)
    return torch.nn.functional.gelu(total) if call["use_gelu"] else total.relu_()


def _geometry(call: Call) -> Geometry:
    axes = call["weight"].ndim - 2

    def per_axis(name: str) -> tuple[int, ...]:
        values: tuple[int, ...] = tuple(call[name])
        return values * axes if len(values) == 1 else values

    return Geometry(
        stride=per_axis("stride"),
        padding=per_axis("padding"),
        dilation=per_axis("dilation"),
        transposed=call["transposed"],
        output_padding=per_axis("output_padding"),
        groups=call["groups"],
    )


def _convolution(mode: ArithmeticMode, call: Call) -> Tensor:
    total = mode.multiply(Convolution(_geometry(call)), call["input"], call["weight"])
    if call["bias"] is not None:
        total.add_(call["bias"].reshape(-1, *[1] * (total.ndim - 2)))
    return total


def _convolution_backward(mode: ArithmeticMode, call: Call) -> tuple[Tensor | None, ...]:
    gradient, x, weight = call.args[:3]
    geometry = _geometry(call)
    for_x, for_weight, for_bias = call["output_mask"]
    over_positions = Call(torch.ops.aten.sum.dim_IntList, (gradient, [0, *range(2, x.ndim)]), {})
    return (
        mode.multiply(InputGradient(geometry, tuple(x.shape)), gradient, weight) if for_x else None,
        mode.multiply(WeightGradient(geometry, tuple(weight.shape)), gradient, x)
        if for_weight
        else None,
        mode.add_up(over_positions) if for_bias else None,
    )


CONTRACTIONS: dict[str, Callable[[ArithmeticMode, Call], Any]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), _plain),
    **dict.fromkeys(("addmm", "addmv", "addbmm", "baddbmm"), _biased),
    "_addmm_activation": _activated,
    "convolution": _convolution,
    "_convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
