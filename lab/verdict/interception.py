"""Running a program with its calls of torch functions in other hands."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lab.verdict.reference import Program, Tensors, in_float64


def intercepted(program: Program, call: Callable[..., Any], seed: int) -> Tensors:
    """The float64 results, with `call(function, *args, **kwargs)` in place of each such call."""

    def changed(dtype: torch.dtype) -> Tensors:
        with _Intercept(call):
            return program(dtype)

    return in_float64(changed, seed)


class _Intercept(TorchFunctionMode):
    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, *args, **(kwargs or {}))
