"""Kernels that interpolate work out each source position in float32, whatever they store.

A position p is then off by about p roundoffs, which moves the result along the input's slope. As
in `inner_sums`, each function gives a standard deviation in units of roundoff.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from lab.arithmetic.calls import Call

_WEIGHTS = 3  # roundoffs by which the weights err at any position, as a cubic's do
_BORDER = 1  # the padding mode of `grid_sampler` that repeats the edge


def misplacement(x: Tensor, axes: Iterable[int]) -> Tensor:
    """The error of a value that is read near each element. Beyond the edges there may be zeros."""
    spread = _WEIGHTS * x.abs()
    for axis in axes:
        edge = torch.zeros_like(x.narrow(axis, 0, 1))
        steps = x.diff(dim=axis, prepend=edge, append=edge).abs()
        slope = steps.unfold(axis, 2, 1).amax(-1)
        positions = torch.arange(1, x.shape[axis] + 1, dtype=x.dtype)
        spread = spread.hypot(slope * positions.reshape(-1, *[1] * (x.ndim - axis - 1)))
    return spread


def sampling(call: Call, result: Tensor) -> Tensor:
    """The kernel itself carries the errors from the input's elements to the result's."""
    x, *rest = call.args
    carrying = Call(call.op, (misplacement(x, range(2, x.ndim)), *rest), call.kwargs)
    if call["padding_mode"] == 0:  # zeros would fade the error where the slope is steepest
        carrying = carrying.with_argument("padding_mode", _BORDER)
    spread: Tensor = carrying.run()
    return spread.abs()


def sampling_backward(call: Call, result: Tensor) -> Tensor:
    """Each gradient is shared out by weights that are off by as much as its position."""
    gradient, *rest = call.args
    image = result if call["input"] is None else call["input"]
    is_of_image = result.shape == image.shape and (call["output_mask"] or [True])[0]
    if not is_of_image:  # the grid's gradient, which is a slope of the image
        return max(image.shape[2:]) * result.square().mean().sqrt()
    squares = call.op(gradient.square(), *rest, **call.kwargs)
    sizes: Tensor = (squares if isinstance(squares, Tensor) else squares[0]).abs().sqrt()
    indices = [torch.arange(1, size + 1, dtype=result.dtype) for size in result.shape[2:]]
    positions: Tensor = torch.stack(torch.meshgrid(indices, indexing="ij")).norm(dim=0)
    return positions * sizes.hypot(sizes.square().mean().sqrt())


def affine_grid(call: Call, result: Tensor) -> Tensor:
    """A coordinate near zero is a sum of terms that are not."""
    rows: Tensor = call["theta"].norm(dim=-1)
    return rows.reshape(len(rows), *[1] * (result.ndim - 2), -1)
