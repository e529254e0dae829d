"""Matmul, convolution and its two gradients: each native, and each as a batch of matmuls.

A convolution's sums run over channels and then kernel positions, in the order of a flattened
filter. A weight gradient's run over the batch and then output positions.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Sizes = tuple[int, ...]


class Lowered(NamedTuple):
    """A product as `restore(left @ right)`, with the axis of the sum still split in two."""

    left: Tensor  # (batch, rows, channels, positions)
    right: Tensor  # (batch, channels, positions, columns)
    restore: Callable[[Tensor], Tensor]
    swapped: bool = False  # whether `left` holds the second operand


class SumAxis(NamedTuple):
    """The axis of an operand that becomes `Lowered`'s channels, in so many separate groups."""

    axis: int
    groups: int = 1


class Product(Protocol):
    """A function that is linear in each of two tensors."""

    def native(self, a: Tensor, b: Tensor, /) -> Tensor:
        """The result of torch's own kernel."""

    def length(self, a: Tensor, b: Tensor, /) -> int:
        """The number of terms in each sum."""

    def sum_axes(self) -> tuple[SumAxis, SumAxis]: ...

    def lower(self, a: Tensor, b: Tensor, /) -> Lowered: ...


class Geometry(NamedTuple):
    """A convolution's settings, in aten's order, with one entry for each spatial axis."""

    stride: Sizes
    padding: Sizes
    dilation: Sizes
    transposed: bool
    output_padding: Sizes
    groups: int


@dataclass(frozen=True, slots=True)
class Matmul:
    """a @ b, for matrices or batches of them."""

    def native(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.matmul(a, b)

    def length(self, a: Tensor, b: Tensor) -> int:
        return a.shape[-1]

    def sum_axes(self) -> tuple[SumAxis, SumAxis]:
        return SumAxis(-1), SumAxis(-2)

    def lower(self, a: Tensor, b: Tensor) -> Lowered:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        rows, (length, columns), count = a.shape[-2], b.shape[-2:], math.prod(batch)
        return Lowered(
            a.expand(*batch, rows, length).reshape(count, rows, length, 1),
            b.expand(*batch, length, columns).reshape(count, length, 1, columns),
            lambda total: total.reshape(*batch, rows, columns),
        )


@dataclass(frozen=True, slots=True)
class Convolution:
    """The output, from the input and the weight."""

    geometry: Geometry

    def native(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.convolution(x, weight, None, *self.geometry)

    def length(self, x: Tensor, weight: Tensor) -> int:
        stride, _, dilation, transposed, _, groups = self.geometry
        kernel: Sizes = weight.shape[2:]
        if transposed:  # only some of the filter's taps reach any one output
            taps = zip(kernel, stride, dilation, strict=True)
            kernel = tuple(math.ceil(k * math.gcd(s, d) / s) for k, s, d in taps)
        return x.shape[1] // groups * math.prod(kernel)

    def sum_axes(self) -> tuple[SumAxis, SumAxis]:
        groups = self.geometry.groups
        return SumAxis(1, groups), SumAxis(0, groups) if self.geometry.transposed else SumAxis(1)

    def lower(self, x: Tensor, weight: Tensor) -> Lowered:
        geometry = self.geometry
        if geometry.transposed:
            x, weight, geometry = _as_direct(x, weight, geometry)
        groups, kernel, axes = geometry.groups, weight.shape[2:], x.ndim - 2
        windows = _windows(x, kernel, geometry)
        batch, outputs = x.shape[0], windows.shape[2 + axes :]
        rows, channels, taps = weight.shape[0], weight.shape[1], math.prod(kernel)
        columns = batch * math.prod(outputs)
        return Lowered(
            weight.reshape(groups, rows // groups, channels, taps),
            windows.movedim(0, 1 + axes).reshape(groups, channels, taps, columns),
            lambda total: total.reshape(rows, batch, *outputs).transpose(0, 1).contiguous(),
            swapped=True,
        )


@dataclass(frozen=True, slots=True)
class InputGradient:
    """A convolution's gradient for its input, from the output's gradient and the weight."""

    geometry: Geometry
    input_shape: Sizes

    def native(self, gradient: Tensor, weight: Tensor) -> Tensor:
        x = gradient.new_empty(1).expand(self.input_shape)
        return _backward(gradient, x, weight, self.geometry, 0)

    def length(self, gradient: Tensor, weight: Tensor) -> int:
        return self._adjoint().length(gradient, weight)

    def sum_axes(self) -> tuple[SumAxis, SumAxis]:
        return self._adjoint().sum_axes()

    def lower(self, gradient: Tensor, weight: Tensor) -> Lowered:
        adjoint, sizes = self._adjoint(), self.input_shape[2:]
        if adjoint.geometry.transposed:  # up to stride - 1 inputs lie past the last window
            spare = tuple(s - 1 for s in self.geometry.stride)
            adjoint = Convolution(adjoint.geometry._replace(output_padding=spare))
        lowered = adjoint.lower(gradient, weight)
        inside = _corner(sizes)
        return lowered._replace(restore=lambda total: lowered.restore(total)[inside].contiguous())

    def _adjoint(self) -> Convolution:
        return Convolution(self.geometry._replace(transposed=not self.geometry.transposed))


@dataclass(frozen=True, slots=True)
class WeightGradient:
    """A convolution's gradient for its weight, from the output's gradient and the input."""

    geometry: Geometry
    weight_shape: Sizes

    def native(self, gradient: Tensor, x: Tensor) -> Tensor:
        weight = gradient.new_empty(1).expand(self.weight_shape)
        return _backward(gradient, x, weight, self.geometry, 1)

    def length(self, gradient: Tensor, x: Tensor) -> int:
        return x.shape[0] * math.prod((x if self.geometry.transposed else gradient).shape[2:])

    def sum_axes(self) -> tuple[SumAxis, SumAxis]:
        return SumAxis(0), SumAxis(0)

    def lower(self, gradient: Tensor, x: Tensor) -> Lowered:
        small, large = (x, gradient) if self.geometry.transposed else (gradient, x)
        groups, (batch, rows, *outputs) = self.geometry.groups, small.shape
        positions, columns = math.prod(outputs), math.prod(self.weight_shape[1:])
        windows = _windows(large, self.weight_shape[2:], self.geometry)[_corner(outputs)]
        return Lowered(
            small.transpose(0, 1).reshape(groups, rows // groups, batch, positions),
            windows.reshape(batch, groups, columns, positions).permute(1, 0, 3, 2),
            lambda total: total.reshape(self.weight_shape),
            swapped=self.geometry.transposed,
        )


def _backward(
    gradient: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, which: int
) -> Tensor:
    wanted = [which == 0, which == 1, False]
    both = torch.ops.aten.convolution_backward(gradient, x, weight, None, *geometry, wanted)
    result: Tensor = both[which]
    return result


def _corner(sizes: Sequence[int]) -> tuple[Any, ...]:
    """The index of the first so many entries along each of the last axes."""
    return (..., *map(slice, sizes))


def _pad(x: Tensor, before: Sizes, after: Sizes) -> Tensor:
    """Zeros around the spatial axes. A negative amount crops."""
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    return torch.constant_pad_nd(x, amounts) if any(amounts) else x


def _windows(x: Tensor, kernel: Sizes, geometry: Geometry) -> Tensor:
    """A view of shape (batch, channels, *kernel, *outputs)."""
    x = _pad(x, geometry.padding, geometry.padding)
    axes = list(zip(kernel, geometry.stride, geometry.dilation, x.shape[2:], strict=True))
    outputs = [(size - d * (k - 1) - 1) // s + 1 for k, s, d, size in axes]
    taps = [step * d for step, d in zip(x.stride()[2:], geometry.dilation, strict=True)]
    moves = [step * s for step, s in zip(x.stride()[2:], geometry.stride, strict=True)]
    return x.as_strided((*x.shape[:2], *kernel, *outputs), (*x.stride()[:2], *taps, *moves))


def _as_direct(x: Tensor, weight: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor, Geometry]:
    """A transposed convolution is a direct one of the flipped filter, on an input spread out."""
    stride, padding, dilation, _, extra, groups = geometry
    axes = len(stride)
    spread_sizes = [(size - 1) * s + 1 for size, s in zip(x.shape[2:], stride, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *spread_sizes)
    spread[(slice(None),) * 2 + tuple(slice(None, None, s) for s in stride)] = x
    reach = zip(weight.shape[2:], dilation, padding, strict=True)
    before = tuple(d * (k - 1) - p for k, d, p in reach)
    after = tuple(b + e for b, e in zip(before, extra, strict=True))
    flipped = weight.flip(list(range(2, 2 + axes)))
    swapped = flipped.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    direct = Geometry((1,) * axes, (0,) * axes, dilation, False, (0,) * axes, groups)
    return _pad(spread, before, after), swapped, direct
