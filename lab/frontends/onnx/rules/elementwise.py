"""Ops that treat each element alone, and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from lab.frontends.onnx.rules.table import Ints, Rule, counting, integers, noisy_format, rule

_PLAIN: dict[str, Rule] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Add": torch.add,
    "And": torch.logical_and,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atanh": torch.atanh,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "Mish": functional.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Softplus": partial(functional.softplus, threshold=40),
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
    "Max": lambda *inputs: reduce(torch.maximum, inputs),
    "Mean": lambda *inputs: reduce(torch.add, inputs) / len(inputs),
    "Min": lambda *inputs: reduce(torch.minimum, inputs),
    "Sum": lambda *inputs: reduce(torch.add, inputs),
}
for _op, _function in _PLAIN.items():
    rule(_op)(lambda *inputs, _function=_function: _function(*inputs))


@rule("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@rule("Mod")
def modulo(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@rule("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    # As a number: a budget would put noise on a tensor, and (-3) ** 2.001 is NaN.
    result = base ** exponent.item() if exponent.numel() == 1 else base**exponent
    return result.to(base.dtype).expand(torch.broadcast_shapes(base.shape, exponent.shape))


@rule("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


@rule("Elu")
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@rule("Gelu", "com.microsoft.Gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@rule("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@rule("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@rule("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@rule("Selu")
def selu(x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * functional.elu(x, alpha)


@rule("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x.where(x > alpha, 0)


@rule("IsInf")
def is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf() & torch.where(x < 0, bool(detect_negative), bool(detect_positive))


@rule("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    """ONNX Runtime adds a half to an odd function, so its small results err as a half does."""
    if (storage := noisy_format()) and storage.bits == 32:
        return (0.5 + 0.5 * torch.tanh(0.5 * x)).clamp(0, 1)
    return torch.sigmoid(x)


@rule("Swish")
def swish(x: Tensor, alpha: float = 1.0) -> Tensor:
    return x * sigmoid(alpha * x)


def _extreme(x: Tensor, axes: list[int], keepdim: bool, *, sign: int) -> Tensor:
    if x.numel():
        return (torch.amax if sign > 0 else torch.amin)(x, axes, keepdim)
    if x.is_floating_point() or x.dtype == torch.bool:
        nothing = -sign * math.inf if x.is_floating_point() else sign < 0
    else:
        nothing = torch.iinfo(x.dtype).min if sign > 0 else torch.iinfo(x.dtype).max
    return torch.full(x.sum(axes, keepdim).shape, nothing, dtype=x.dtype)


def _total(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    with counting(x):
        return x.sum(axes, keepdim)


def _product(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    kept = reduce(lambda part, axis: part.prod(axis, keepdim=True), axes, x)
    return kept if keepdim else kept.squeeze(axes)


_Reducer = Callable[[Tensor, list[int], bool], Tensor]
_REDUCERS: dict[str, _Reducer] = {
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceL2": lambda x, axes, keep: torch.linalg.vector_norm(x * 1.0, 2, axes, keep),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": partial(_extreme, sign=1),
    "ReduceMean": lambda x, axes, keep: (x if x.is_floating_point() else x.double()).mean(
        axes, keep
    ),
    "ReduceMin": partial(_extreme, sign=-1),
    "ReduceProd": _product,
    "ReduceSum": _total,
    "ReduceSumSquare": lambda x, axes, keep: (x * x).sum(axes, keep),
}


def _reduction(
    reducer: _Reducer,
    x: Tensor,
    axes: Ints | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    over = [] if axes is None else integers(axes)
    if not over and (noop_with_empty_axes or not x.ndim):
        return reducer(x[None], [0], False).to(x.dtype)  # any square or logarithm still applies
    return reducer(x, over or list(range(x.ndim)), bool(keepdims)).to(x.dtype)


def _position(
    find: Rule, x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    found: Tensor = find(x.flip(axis) if select_last_index else x, axis, bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


for _op, _reducer in _REDUCERS.items():
    rule(_op)(partial(_reduction, _reducer))
rule("ArgMax")(partial(_position, torch.argmax))
rule("ArgMin")(partial(_position, torch.argmin))


@rule("CumSum")
def running_sum(x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0) -> Tensor:
    along = int(axis)
    terms = x.flip(along) if reverse else x
    if exclusive:
        first = torch.zeros_like(terms.narrow(along, 0, 1))
        terms = torch.cat([first, terms.narrow(along, 0, x.shape[along] - 1)], along)
    with counting(x):
        sums = terms.cumsum(along, dtype=x.dtype)
    return sums.flip(along) if reverse else sums
