"""Weight-only quantisation: a weight is stored in few bits, and decoded before it is multiplied."""

import torch
from torch import Tensor
from torch.nn import functional

from lab.arithmetic.internals import without_dispatch, without_function_modes
from lab.arithmetic.rounding import memory_of, round_tensor, tensor_of
from lab.formats import BLOCK_FORMATS, get_format, round_blocks
from lab.formats.grouped import NF4_LEVELS, WeightSpec


class WeightFormat(WeightSpec):
    """A format for weights, and the rounding of torch tensors to it."""

    __slots__ = ()

    def encode(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Signed integer codes as (rows, blocks, block), padded with zeros, and their scales.

        Below eight bits the value of largest magnitude gets the most negative code, so that no
        code goes unused, and its scale may be negative.
        """
        blocks, half = self._blocks(rows), 2 ** (int(self.bits) - 1)
        low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
        extreme = torch.where(high > -low, high, low)
        scales = extreme / -half if self.bits < 8 else extreme.abs() / (half - 1)
        scales = scales.where(scales != 0, 1)
        return (blocks / scales).round_().clamp_(-half, half - 1), scales

    def rounded(self, weight: Tensor) -> Tensor:
        """The values that a stored weight decodes to. Its first axis counts the rows."""
        with without_dispatch(), without_function_modes(), torch.no_grad():
            rows = weight.detach().flatten(1).float().contiguous()
            if self.is_integer:
                codes, scales = self.encode(rows)
                values = codes.mul_(scales).flatten(1)[:, : rows.shape[1]]
            elif self.is_normal_float:
                values = _normal_floats(self._blocks(rows)).flatten(1)[:, : rows.shape[1]]
            elif self.name in BLOCK_FORMATS:
                values = tensor_of(round_blocks(memory_of(rows), BLOCK_FORMATS[self.name]))
            elif self.is_scaled:
                scales = rows.abs().amax(1, keepdim=True) / get_format(self.name).max_value
                scales = scales.where(scales != 0, 1)
                values = round_tensor(rows / scales, self.name) * scales
            else:
                values = round_tensor(rows, self.name)
            return values.reshape(weight.shape).to(weight.dtype)

    def _blocks(self, rows: Tensor) -> Tensor:
        block = self.block or rows.shape[1]
        if missing := -rows.shape[1] % block:
            rows = functional.pad(rows, (0, missing))
        return rows.reshape(len(rows), -1, block)


def _normal_floats(blocks: Tensor) -> Tensor:
    """Each value at the nearest level, with its block's largest magnitude on the outermost."""
    levels, scales = blocks.new_tensor(NF4_LEVELS), blocks.abs().amax(-1, keepdim=True)
    codes = torch.bucketize(blocks / scales.where(scales != 0, 1), (levels[1:] + levels[:-1]) / 2)
    return levels[codes] * scales


def is_matrix(tensor: Tensor) -> bool:
    """Whether a weight format applies to a parameter. Biases and norms' scales are left alone."""
    return tensor.is_floating_point() and tensor.ndim > 1 and 1 < tensor.shape[0] < tensor.numel()
