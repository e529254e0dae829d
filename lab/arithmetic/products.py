"""A matmul or convolution in an arithmetic: quantise the operands, then accumulate."""

import torch
from torch import Tensor

from lab.arithmetic.bilinear import (
    Convolution,
    Geometry,
    InputGradient,
    Matmul,
    Product,
    WeightGradient,
)
from lab.arithmetic.operands import Operand, quantise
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


def accumulate(product: Product, a: Operand, b: Operand, arithmetic: Arithmetic) -> Tensor:
    """Sum the products of the codes as the arithmetic says, and apply both steps."""
    if arithmetic.sums_natively:
        dtype = torch.float32 if arithmetic.accumulator == "fp32" else torch.float64
        total = product.native(_as(a.codes, dtype), _as(b.codes, dtype))
    else:
        raise NotImplementedError
    if (step := a.step * b.step) != 1:
        total = total.double().mul_(step)
    return _as(total, a.codes.dtype)


def _operands(
    product: Product, a: Tensor, b: Tensor, arithmetic: Arithmetic
) -> tuple[Operand, Operand]:
    if arithmetic.operands == arithmetic.storage:
        return Operand(a), Operand(b)
    (along_a, along_b), length = product.sum_axes(), product.length(a, b)
    return quantise(a, along_a, length, arithmetic), quantise(b, along_b, length, arithmetic)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
