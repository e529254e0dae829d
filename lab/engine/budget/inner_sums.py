"""The errors of kernels that add up inside, where no mode sees the terms.

Each function gives the standard deviation of a result's error, in units of roundoff.
"""

from collections.abc import Callable, Sequence
from math import log2, prod, sqrt

from torch import Tensor

from lab.arithmetic import kinds
from lab.arithmetic.calls import Call, tensors_in
from lab.engine.budget import positions
from lab.engine.budget.units import safe_unit
from lab.engine.thresholds import THRESHOLDS as T


def inner_spread(call: Call, result: Tensor) -> Tensor:
    """For a complex result, that of each of its parts."""
    return _BY_NAME.get(call.name, _complex_sum)(call, result)


def _fourier(call: Call, result: Tensor) -> Tensor:
    """Every bin errs alike, by the RMS of them all, and each of the log N stages adds to that."""
    axes = call["dim"]
    length = prod(max(result.shape[axis], call.args[0].shape[axis]) for axis in axes)
    return T.fourier_stage * sqrt(log2(length)) * _rms(result, axes)


def _distance(call: Call, result: Tensor) -> Tensor:
    """A sum of powers, none of which cancels another."""
    return _growth(call.args[0].shape[-1], call["p"]) * result.abs()


def _distance_backward(call: Call, result: Tensor) -> Tensor:
    """A point's gradient sums over all the other points, in terms alike for each coordinate."""
    others = call["x2" if call.name == "_cdist_backward" else "self"].shape[-2]
    return _growth(others, call["p"]) * _rms(result, [-1])


def _growth(length: int, power: float) -> float:
    return T.add_error * sqrt(length + (0 if power in (1, 2) else T.approximation**2))


def _complex_sum(call: Call, result: Tensor) -> Tensor:
    """A sum or a matmul, from the same op on the squared moduli."""
    squares = [
        each.abs().square() if isinstance(each, Tensor) and each.is_complex() else each
        for each in call.args
    ]
    *_, last = tensors_in(call.args)
    if call.name in kinds.SUMS | kinds.MEANS:
        length = last.numel() // result.numel()
        if call.name == "cumsum" and last.ndim:
            length = last.shape[call["dim"]]
    else:
        length = last.shape[-min(last.ndim, 2)]
    terms: Tensor = call.op(*squares, **call.kwargs).abs()
    return T.add_error * (terms if call.name in kinds.MEANS else terms * length).sqrt()


def _rms(values: Tensor, axes: Sequence[int]) -> Tensor:
    sizes = values.abs().double().nan_to_num(0, 0, 0)
    unit = safe_unit(float(sizes.max()))
    return (sizes / unit).square().mean(list(axes), keepdim=True).sqrt() * unit


_BY_NAME: dict[str, Callable[[Call, Tensor], Tensor]] = {
    **dict.fromkeys(kinds.FOURIER, _fourier),
    **dict.fromkeys(("_cdist_forward", "_pdist_forward"), _distance),
    **dict.fromkeys(("_cdist_backward", "_pdist_backward"), _distance_backward),
    **dict.fromkeys(kinds.SAMPLERS, positions.sampling),
    **dict.fromkeys(kinds.SAMPLERS_BACKWARD, positions.sampling_backward),
    "affine_grid_generator": positions.affine_grid,
}
