"""NumPy and JAX functions as functions of tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import update_wrapper
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lab.arithmetic.internals import without_modes
from lab.arithmetic.mode import active_mode
from lab.engine.budget.noise import Noise
from lab.engine.tape import trees
from lab.frontends.pytorch.arguments import as_array, as_tensor, coarsest


class Foreign(ABC):
    """A candidate gets its inputs as they are. A reference gets noise at its edges."""

    framework: ClassVar[str]

    def __init__(self, function: Callable[..., Any], *, is_reference: bool = False) -> None:
        update_wrapper(self, function, updated=())
        self.function, self.is_reference = function, is_reference

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = trees.tensors((args, kwargs))

        def call(arrays: Mapping[str, Any]) -> Any:
            own, named = trees.rebuilt((args, kwargs), lambda name, leaf: arrays.get(name, leaf))
            return self.function(*own, **named)

        return self._run(call, tensors, _Edge(tensors) if self.is_reference else _Plain())

    @abstractmethod
    def _run(self, call: _Call, tensors: dict[str, Tensor], edge: _Plain) -> Any: ...


_Call = Callable[[Mapping[str, Any]], Any]
"""Calls the function with these arrays in place of its tensors."""


class NumPy(Foreign):
    """A candidate's arrays share their tensors' memory and strides."""

    framework = "NumPy"

    def _run(self, call: _Call, tensors: dict[str, Tensor], edge: _Plain) -> Any:
        arrays = {name: edge.array(tensor) for name, tensor in tensors.items()}
        is_copy = [name for name, t in tensors.items() if self.is_reference or not t.is_cpu]
        before = {name: arrays[name].tobytes() for name in is_copy}
        with np.errstate(all="ignore"):  # the verdict speaks of overflows
            returned = call(arrays)
        for name in (name for name in is_copy if arrays[name].tobytes() != before[name]):
            tensors[name].detach().copy_(edge.tensor(arrays[name]))
        if not self.is_reference:
            return returned
        return trees.rebuilt(returned, lambda _, x: edge.tensor(x) if _has_numbers(x) else x)


class Jax(Foreign):
    """Its backward pass is `jax.vjp`. Arrays are copied, since JAX takes no strides."""

    framework = "JAX"

    def _run(self, call: _Call, tensors: dict[str, Tensor], edge: _Plain) -> Any:
        run = _JaxRun(call, tensors, edge, self.is_reference)
        results = iter(_JaxFunction.apply(run, *tensors.values()))  # type: ignore[no-untyped-call]
        return trees.rebuilt(run.returned, lambda _, x: next(results) if _has_numbers(x) else x)


class _JaxRun:
    def __init__(
        self, call: _Call, tensors: dict[str, Tensor], edge: _Plain, is_reference: bool
    ) -> None:
        self.call, self.tensors, self.edge, self.is_reference = call, tensors, edge, is_reference

    def forward(self) -> tuple[Tensor, ...]:
        import jax

        given = {name: self.edge.array(tensor) for name, tensor in self.tensors.items()}
        self._is_wide = any(map(_needs_64_bits, given.values())) or (
            self.is_reference and coarsest(self.tensors) is None
        )
        self._arrays = {name: np.array(array) for name, array in given.items()}
        with self._settings():
            self.returned = self.call(jax.tree.map(jax.numpy.array, self._arrays))
        return tuple(map(self.edge.tensor, _numbers(self.returned)))

    def backward(self, upstream: tuple[Tensor, ...]) -> list[Tensor | None]:
        import jax

        def is_real(array: Any) -> bool:
            return bool(jax.numpy.issubdtype(jax.numpy.result_type(array), jax.numpy.inexact))

        def floats(trained: Mapping[str, Any]) -> list[Any]:
            return list(filter(is_real, _numbers(self.call({**arrays, **trained}))))

        pairs = zip(_numbers(self.returned), upstream, strict=True)
        given = [self.edge.array(gradient) for array, gradient in pairs if is_real(array)]
        with self._settings():
            arrays = jax.tree.map(jax.numpy.array, self._arrays)
            trained = {name: arrays[name] for name, t in self.tensors.items() if t.requires_grad}
            results, pull_back = jax.vjp(floats, trained)
            # The two frameworks' gradients of complex numbers are each other's conjugates.
            cotangents = zip(given, results, strict=True)
            (found,) = pull_back([jax.numpy.array(g, y.dtype).conj() for g, y in cotangents])
            found = {name: gradient.conj() for name, gradient in found.items()}
        return [
            self.edge.tensor(found[name]).to(tensor) if name in found else None
            for name, tensor in self.tensors.items()
        ]

    @contextmanager
    def _settings(self) -> Iterator[None]:
        import jax

        with ExitStack() as stack:
            if self._is_wide:  # JAX would narrow the values without a word
                stack.enter_context(jax.enable_x64(True))
            if self.is_reference:
                stack.enter_context(jax.default_matmul_precision("highest"))
            yield


class _JaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _JaxRun, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.run = run
        return run.forward()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.run.backward(upstream)


class _Plain:
    """Where values leave torch and come back."""

    def array(self, tensor: Tensor) -> Any:
        return as_array(tensor)

    def tensor(self, array: Any) -> Tensor:
        return as_tensor(array)


class _Edge(_Plain):
    """The budget cannot see the ops inside, so their noise is put on what goes in and comes out.

    The code runs in float32 at least: NumPy's sums in 16 bits err so much as to excuse anything.
    """

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self._dtype = coarsest(inputs)
        self._terms = max((size for t in inputs.values() for size in t.shape), default=1)

    def array(self, tensor: Tensor) -> Any:
        copy, mode = tensor.detach().clone(), active_mode()
        with without_modes():
            if copy.is_floating_point() and copy.itemsize < 4:
                copy = copy.float()
            if copy.is_floating_point() and isinstance(mode, Noise):
                mode.disturb(copy, self._terms)
            return as_array(copy)

    def tensor(self, array: Any) -> Tensor:
        mode = active_mode()
        with without_modes():
            tensor = as_tensor(array)
            if not tensor.is_floating_point():
                return tensor
            tensor = tensor.to(self._dtype or torch.float64)
            if isinstance(mode, Noise):
                mode.disturb(tensor, self._terms)
            if mode:
                mode.store(tensor)
        return tensor


def _has_numbers(value: Any) -> bool:
    return hasattr(value, "__array__") or isinstance(value, float)


def _numbers(returned: Any) -> list[Any]:
    found: list[Any] = []

    def keep(_: str, leaf: Any) -> Any:
        found.extend([leaf] * _has_numbers(leaf))
        return leaf

    trees.rebuilt(returned, keep)
    return found


def _needs_64_bits(array: Any) -> bool:
    if array.dtype in (np.int64, np.uint64):
        return not np.array_equal(array, array.astype(np.int32))
    return array.dtype in (np.float64, np.complex128)
