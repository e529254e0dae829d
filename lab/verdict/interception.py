"""Running a program with its calls of torch functions in other hands."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lab.formats import Format, round_to
from lab.verdict.reference import Program, Tensors, in_float64

_SCALING = re.compile(r"_*[ri]?(mul(tiply)?|(?P<divides>(true_?)?div(ide)?))_*")


def intercepted(program: Program, call: Callable[..., Any], seed: int) -> Tensors:
    """The float64 results, with `call(function, *args, **kwargs)` in place of each such call."""

    def changed(dtype: torch.dtype) -> Tensors:
        with _Intercept(call):
            return program(dtype)

    return in_float64(changed, seed)


def with_rounded_factors(program: Program, to: Format, seed: int) -> Iterator[Tensors]:
    """The float64 results, with each plain number that scales a tensor stored in a format.

    Torch keeps such numbers wide, but a port often does not. It may store a divisor or its
    reciprocal, so there is a run for each.
    """

    def stored(value: float) -> float:
        if not to.min_normal <= abs(value) <= to.max_value:
            return value  # losing it would be a fault, not rounding
        return float(round_to(torch.tensor(value, dtype=torch.float64), to.name))

    def call(inverts: bool, function: Any, *args: Any, **kwargs: Any) -> Any:
        scaling = _SCALING.fullmatch(getattr(function, "__name__", ""))
        match args:
            case (Tensor() as x, int() | float() as number) if scaling and not kwargs:
                if number and x.is_floating_point():
                    is_inverted = inverts and scaling["divides"]
                    args = (x, 1 / stored(1 / number) if is_inverted else stored(number))
        return function(*args, **kwargs)

    for inverts in (False, True):
        yield intercepted(program, partial(call, inverts), seed)


class _Intercept(TorchFunctionMode):
    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, *args, **(kwargs or {}))
