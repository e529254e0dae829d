"""A matmul or convolution in an arithmetic: quantise the operands, then accumulate."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lab.arithmetic.bilinear import (
    Convolution,
    Geometry,
    InputGradient,
    Lowered,
    Matmul,
    Product,
    WeightGradient,
)
from lab.arithmetic.operands import Operand, quantise
from lab.arithmetic.rounding import memory_of, tensor_of
from lab.formats import BlockFormat
from lab.requests import Arithmetic

__all__ = [
    "Convolution",
    "Geometry",
    "InputGradient",
    "Matmul",
    "Product",
    "WeightGradient",
    "contract",
    "quantise_operands",
]


def quantise_operands(
    product: Product, a: Tensor, b: Tensor, arithmetic: Arithmetic
) -> tuple[Tensor, Tensor]:
    """The values that the arithmetic would multiply, in the operands' shapes and dtype."""
    first, second = _operands(product, a, b, arithmetic)
    return first.decode(), second.decode()


def contract(product: Product, a: Tensor, b: Tensor, arithmetic: Arithmetic) -> Tensor:
    """The accumulator's value in a's dtype, from operands that are in the storage format."""
    return accumulate(product, *_operands(product, a, b, arithmetic), arithmetic)


def accumulate(
    product: Product, a: Operand, b: Operand, arithmetic: Arithmetic, start: Tensor | None = None
) -> Tensor:
    """Sum the products of the codes as the arithmetic says, and apply both steps.

    `start` is the accumulator's first value in a `Matmul`. It is added last under a step.
    """
    step = a.step * b.step
    if arithmetic.sums_natively:
        dtype = torch.float32 if arithmetic.accumulator == "fp32" else torch.float64
        total = product.native(_as(a.codes, dtype), _as(b.codes, dtype))
    elif step == 1:
        total, start = _modelled(product, a, b, arithmetic, start), None
    else:
        total = _modelled(product, a, b, arithmetic, None)
    if step != 1:
        total = total.double().mul_(step)
    return _as(total if start is None else total + start, a.codes.dtype)


def _modelled(
    product: Product, a: Operand, b: Operand, arithmetic: Arithmetic, start: Tensor | None
) -> Tensor:
    from lab.arithmetic.accumulators import Factors, multiply  # loads Numba

    lowered = product.lower(a.codes, b.codes)
    left, right = _matrices(lowered, arithmetic)
    sizes: tuple[Any, Any] = (None, None)
    if a.sizes is not None and b.sizes is not None:
        sizes = _matrices(product.lower(a.sizes, b.sizes), arithmetic)
    shape = (*left.shape[:2], right.shape[2])
    c = np.zeros(shape, np.float32) if start is None else memory_of(start).reshape(shape).copy()
    if arithmetic.saturate_pairs and not a.unsigned:
        # x86 multiplies unsigned by signed bytes, so libraries add 128 and take it off the sums.
        if lowered.swapped:
            right, c = right + 128, c - 128 * left.sum(2, np.float64, keepdims=True)
        else:
            left, c = left + 128, c - 128 * right.sum(1, np.float64, keepdims=True)
    total = multiply(Factors(left, sizes[0]), Factors(right, sizes[1]), c, arithmetic)
    return lowered.restore(tensor_of(total).contiguous())


def _matrices(lowered: Lowered, arithmetic: Arithmetic) -> tuple[NDArray[Any], NDArray[Any]]:
    left, right, format = lowered.left, lowered.right, arithmetic.operand_format
    if arithmetic.unit and isinstance(format, BlockFormat):  # it takes whole blocks of channels
        missing = -left.shape[2] % format.size
        left = torch.constant_pad_nd(left.transpose(2, 3), (0, missing))
        right = torch.constant_pad_nd(right.transpose(1, 2), (0, 0, 0, missing))
    return memory_of(left.flatten(2)), memory_of(right.flatten(1, 2))


def _operands(
    product: Product, a: Tensor, b: Tensor, arithmetic: Arithmetic
) -> tuple[Operand, Operand]:
    if arithmetic.operands == arithmetic.storage:
        return Operand(a), Operand(b)
    (along_a, along_b), length = product.sum_axes(), product.length(a, b)
    return quantise(a, along_a, length, arithmetic), quantise(b, along_b, length, arithmetic)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
