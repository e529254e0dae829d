"""Torch keeps the plain numbers that scale a tensor wide, but a port often stores them narrow."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.internals import TorchFunctionMode
from lab.formats import Format, round_to
from lab.requests import Arithmetic

_SCALING = re.compile(r"_*[ri]?(mul(tiply)?|(?P<divides>(true_?)?div(ide)?))_*(\.\w+)?")


def with_rounded_factors(
    program: Callable[[torch.dtype], Mapping[str, Tensor]],
    arithmetic: Arithmetic,
    inverts: bool,
    dtype: torch.dtype,
) -> Mapping[str, Tensor]:
    """The results with each such number as stored. `inverts` stores a divisor's reciprocal."""
    with _RoundFactors(arithmetic.storage_format, inverts):
        return program(dtype)


class _RoundFactors(TorchFunctionMode):
    def __init__(self, storage: Format, inverts: bool) -> None:
        super().__init__()
        self.storage, self.inverts = storage, inverts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        scaling = _SCALING.fullmatch(getattr(func, "__name__", ""))
        match args:
            case (Tensor() as x, int() | float() as number) if scaling and not kwargs:
                if number and x.is_floating_point():
                    is_inverted = self.inverts and scaling["divides"]
                    args = x, 1 / self._stored(1 / number) if is_inverted else self._stored(number)
        return func(*args, **(kwargs or {}))

    def _stored(self, value: float) -> float:
        if not self.storage.min_normal <= abs(value) <= self.storage.max_value:
            return value  # losing it would be a fault, not rounding
        return float(round_to(torch.tensor(value, dtype=torch.float64), self.storage.name))
