"""What a stored tensor becomes on its way into a multiplier."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lab.arithmetic.bilinear import SumAxis
from lab.arithmetic.rounding import memory_of, round_tensor, tensor_of
from lab.formats import (
    FORMATS,
    INTEGER_BITS,
    BlockFormat,
    Scaled,
    quantise_blocks,
    quantise_max_abs,
    quantise_scaled,
    round_blocks,
)
from lab.requests import Arithmetic


class Operand(NamedTuple):
    """A tensor as `codes * step`. The unit multiplies the codes, and the steps come last."""

    codes: Tensor
    step: float = 1.0
    sizes: Tensor | None = None  # under block scales: values with the exponents that a unit sees
    unsigned: bool = False

    def decode(self) -> Tensor:
        if self.step == 1:
            return self.codes
        return tensor_of(Scaled(memory_of(self.codes), self.step).decode())


def quantise(tensor: Tensor, along: SumAxis, length: int, arithmetic: Arithmetic) -> Operand:
    """One operand of sums that are `length` long."""
    format, mode = arithmetic.operand_format, arithmetic.operand_rounding
    if format is None:
        scaled = quantise_max_abs(memory_of(tensor), INTEGER_BITS[arithmetic.operands])
    elif isinstance(format, BlockFormat):
        return _in_blocks(tensor, along, format, arithmetic)
    elif arithmetic.scales_operands:
        # Two full-scale e4m3 codes already overflow an fp16 accumulator, so leave it room.
        room = math.sqrt(arithmetic.accumulator_format.max_value / (2 * max(length, 1)))
        scaled = quantise_scaled(memory_of(tensor), format, min(format.max_value, room), mode)
    else:
        return Operand(round_tensor(tensor, format, mode))
    return Operand(tensor_of(scaled.codes), scaled.step)


def _in_blocks(
    tensor: Tensor, along: SumAxis, format: BlockFormat, arithmetic: Arithmetic
) -> Operand:
    rows = tensor.movedim(along.axis, -1)
    length = rows.shape[-1] // along.groups
    grouped = memory_of(rows).reshape(*rows.shape[:-1], along.groups, length)

    def arranged(values: NDArray[Any]) -> Tensor:
        return tensor_of(values.reshape(rows.shape)).movedim(-1, along.axis).contiguous()

    if arithmetic.unit is None:
        return Operand(arranged(round_blocks(grouped, format, arithmetic.operand_rounding)))
    values, scales, step = quantise_blocks(grouped, format, arithmetic.operand_rounding)
    if arithmetic.unit.group == 1:  # a subnormal element has the exponent that its format stores
        sizes = np.maximum(np.abs(values), scales * format.element.min_normal)
    else:  # a group is aligned by its scales alone
        sizes = np.maximum(scales, FORMATS["e4m3"].min_normal if format.rule == "e4m3" else 0)
    return Operand(arranged(values), step, arranged(np.where(values == 0, values, sizes)))
