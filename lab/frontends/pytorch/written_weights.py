"""Parameters that a forward pass writes, as a codebook's moving average does, and their return."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from lab.arithmetic.calls import tensors_in
from lab.arithmetic.internals import (
    TorchFunctionMode,
    is_transformed,
    without_function_modes,
    without_modes,
)

_IN_PLACE = re.compile(r".*[^_]_|__set(item)?__|__i(add|sub|mul|truediv|pow)__")
_COPIED_UNSEEN = 2**22  # weights, up to which all are copied if their writes cannot be watched


class WrittenWeights(TorchFunctionMode):
    """Copies a parameter just before it is first written, since copying all would cost too much."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self._by_memory: dict[UntypedStorage, list[nn.Parameter]] = {}
        for parameter in filter(_has_memory, parameters):
            self._by_memory.setdefault(parameter.untyped_storage(), []).append(parameter)
        self._before: dict[int, tuple[nn.Parameter, Tensor, Tensor]] = {}  # with memory and values

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._before

    @contextmanager
    def restored(self, *, is_watched: bool) -> Iterator[None]:
        """Put back the memory and the values of each parameter that is written meanwhile."""
        if (
            not is_watched
            and sum(p.numel() for ps in self._by_memory.values() for p in ps) <= _COPIED_UNSEEN
        ):
            self._save([parameters[0] for parameters in self._by_memory.values()])
        try:
            yield
        finally:
            with without_modes():
                for parameter, memory, values in self._before.values():
                    parameter.data = memory if torch.equal(memory, values) else memory.copy_(values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._by_memory:
            if _IN_PLACE.fullmatch(getattr(func, "__name__", "")):
                self._save(tensors_in(args[:1] or kwargs.get("tensor")))
            if kwargs.get("max_norm") is not None:  # an embedding renormalises its rows
                self._save(tensors_in(args))
            self._save(tensors_in(kwargs.get("out")))
        return func(*args, **kwargs)

    def _save(self, targets: Iterable[Tensor]) -> None:
        for target in targets:
            with without_function_modes(), without_modes():
                sharing = (
                    self._by_memory.get(target.untyped_storage(), ()) if _has_memory(target) else ()
                )
                for parameter in (each for each in sharing if each not in self):
                    self._before[id(parameter)] = parameter, parameter.data, parameter.data.clone()


def _has_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not is_transformed(tensor)
    return is_plain and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
