"""The arguments and results of users' functions, with a name for each tensor."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lab.arithmetic.internals import pytree
from lab.engine.tape import trees
from lab.errors import LabError
from lab.frontends.pytorch.devices import on_cpu
from lab.frontends.pytorch.gradients import as_real
from lab.frontends.pytorch.holders import is_helper

_T = TypeVar("_T")


class Inputs:
    """A call's arguments, with the tensors among them named after the function's parameters."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], function: Any) -> None:
        paths, self._structure = pytree.tree_flatten_with_path((args, dict(kwargs)), _is_shape)
        self._positional = _parameter_names(function)
        self._leaves = {_argument_name(path, self._positional): leaf for path, leaf in paths}
        self._arrays = {
            path: part
            for name, leaf in self._leaves.items()
            for path, part in trees.leaves(leaf, name)
            if isinstance(part, Tensor | np.ndarray) or is_jax(part)
        }
        self.tensors = {name: _with_strides(array) for name, array in self._arrays.items()}
        self.plain = [name for name in self.tensors if name in self._leaves]  # in no object
        self.others = [item for item in self._leaves.items() if item[0] not in self.tensors]

    @classmethod
    def of(cls, inputs: Any, function: Any) -> Inputs:
        """From a tuple of arguments, a dict of named ones, or the only one."""
        if isinstance(inputs, Mapping):
            return cls((), inputs, function)
        return cls(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}, function)

    def holding(self, tensors: Mapping[str, Tensor]) -> Inputs:
        """The same arguments with other tensors."""
        other = copy(self)
        other.tensors = dict(tensors)
        return other

    def require_gradients(self) -> None:
        """Ask for the gradient of every floating-point tensor. The caller's are unchanged."""
        for name, tensor in self.tensors.items():
            if tensor.is_floating_point() or tensor.is_complex():
                self.tensors[name] = tensor.detach().requires_grad_()

    @property
    def has_arrays(self) -> bool:
        return not all(isinstance(array, Tensor) for array in self._arrays.values())

    @property
    def batches(self) -> set[int]:
        """The sizes that a batch could have."""
        return {len(t) for t in self.tensors.values() if t.ndim and not t.is_nested}

    @property
    def token_shape(self) -> tuple[int, ...]:
        """That of the first tensor of whole numbers, such as token ids. Empty if there is none."""
        whole = (t for t in self.tensors.values() if t.dtype in (torch.int64, torch.int32))
        return next((tuple(tensor.shape) for tensor in whole), ())

    @property
    def has_jax(self) -> bool:
        return any(map(is_jax, self._arrays.values()))

    def arguments(self, tensors: Mapping[str, Any]) -> Any:
        """The positional and named arguments, with these tensors.

        An object such as a cache is a copy, which the call may fill.
        """

        def given(name: str, leaf: Any) -> Any:
            return tensors.get(name, copy(leaf) if _is_bare_object(leaf) else leaf)

        leaves = [trees.rebuilt(leaf, given, name) for name, leaf in self._leaves.items()]
        return pytree.tree_unflatten(leaves, self._structure)

    def replaced(self, values: Mapping[str, Any]) -> Any:
        """As `of` takes them and in the framework that they came in, with some other values."""

        def as_given(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if isinstance(given := self._arrays[name], Tensor):
                return value.detach().requires_grad_(given.requires_grad)
            return (
                sys.modules["jax"].numpy.array(as_array(value))
                if is_jax(given)
                else as_array(value)
            )

        changed = {name: as_given(name, value) for name, value in values.items()}
        args, kwargs = self.arguments(changed)
        return kwargs or args

    def name_of(self, array: Any) -> str | None:
        return next((name for name, given in self._arrays.items() if given is array), None)

    def held(self, arguments: Any) -> dict[str, Tensor]:
        """The tensors that some `arguments` now hold, in containers and objects such as a cache."""
        return self._within(arguments, trees.tensors)

    def numbers(self, arguments: Any) -> dict[str, float]:
        """The Python numbers that they hold."""

        def find(leaf: Any, name: str) -> dict[str, float]:
            return trees.numbers(trees.attributes_of(leaf) if _is_bare_object(leaf) else leaf, name)

        return self._within(arguments, find)

    def _within(self, arguments: Any, find: Callable[[Any, str], dict[str, _T]]) -> dict[str, _T]:
        paths = pytree.tree_leaves_with_path(arguments, is_leaf=_is_shape)
        named = ((_argument_name(path, self._positional), leaf) for path, leaf in paths)
        return {path: part for name, leaf in named for path, part in find(leaf, name).items()}


def _is_bare_object(value: Any) -> bool:
    """Whether an object holds no tensor or container yet, though a call may fill or advance it."""
    is_bare = is_helper(value) and not callable(value) and not trees.is_object(value)
    return is_bare and bool(trees.attributes_of(value))


def _is_shape(value: Any) -> bool:
    return isinstance(value, torch.Size)


def is_jax(value: Any) -> bool:
    """Whether it is a JAX array of numbers, which a random key is not."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array) and isinstance(value.dtype, np.dtype)


def coarsest(tensors: Mapping[str, Tensor]) -> torch.dtype | None:
    dtypes = [tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()]
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)


def is_same(before: Tensor, after: Tensor) -> bool:
    """Whether a tensor still has its values, in the dtype that it has afterwards."""
    before, after = (as_real(on_cpu(tensor).detach()) for tensor in (before, after))
    before = before.to(after.dtype)
    if after.itemsize == 1 and after.is_floating_point():  # torch cannot compare float8
        before, after = before.float(), after.float()
    return before.shape == after.shape and torch.allclose(before, after, 0, 0, equal_nan=True)


def as_tensor(value: Any) -> Tensor:
    """A tensor of the same dtype, from NumPy too, bfloat16 and big-endian included."""
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    if not isinstance(dtype := getattr(torch, array.dtype.name, None), torch.dtype):
        raise LabError(f"torch has no dtype for an array of {array.dtype}. Pass numbers.")
    plain = array.dtype.newbyteorder("=") if array.dtype.kind in "biufc" else np.float32
    return torch.from_numpy(array.astype(plain, order="C")).to(dtype)


def as_array(tensor: Tensor) -> NDArray[Any]:
    """The same memory and strides in NumPy, where bfloat16 and float8 are those of `ml_dtypes`."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if not (name := str(tensor.dtype).removeprefix("torch.")).startswith(("bfloat", "float8")):
        return tensor.numpy()
    import ml_dtypes  # which takes longer than a small check

    dtype = getattr(ml_dtypes, name)
    bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
    return np.asarray(bits.numpy().view(dtype))


def _with_strides(array: Any) -> Tensor:
    """torch has none that are negative."""
    tensor = as_tensor(array)
    if not isinstance(array, np.ndarray) or array.flags.c_contiguous or min(array.strides) < 0:
        return tensor
    strides = [stride // array.itemsize for stride in array.strides]
    strided = tensor.new_zeros(_span(array.shape, strides)).as_strided(array.shape, strides)
    as_array(strided)[...] = array
    return strided


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def leaf_copy(tensor: Tensor, dtype: torch.dtype, device: Any = "cpu") -> Tensor:
    """A copy with no history. Whole numbers keep their dtype, and complex ones their kind."""
    if tensor.is_complex():
        dtype = torch.promote_types(dtype, torch.complex64)
    elif not tensor.is_floating_point():
        dtype = tensor.dtype
    if dtype == tensor.dtype and tensor.device == torch.device(device):
        copy = writable_copy(tensor.detach())
    else:  # in two steps, since Apple's GPUs have no float64
        copy = tensor.detach().to(device).to(dtype, copy=True)
    return copy.requires_grad_(tensor.requires_grad)


def writable_copy(tensor: Tensor) -> Tensor:
    """A differentiable copy that lies in memory as the tensor does, which a bug may depend on."""
    is_usual = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized
    if is_usual or not tensor.numel() or (tensor.is_contiguous() and not tensor.storage_offset()):
        return tensor.clone()
    copy: Tensor = _StridedCopy.apply(tensor)  # type: ignore[no-untyped-call]
    return copy


class _StridedCopy(torch.autograd.Function):
    """Keeps strides of 0, the values in the gaps, and an offset that is not far."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        span = _span(shape, strides)
        lead = offset if offset <= span else 0
        memory = tensor.as_strided((lead + span,), (1,), offset - lead).clone()
        return memory.new_empty(0).set_(memory.untyped_storage(), lead, shape, strides)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _parameter_names(function: Any) -> list[str]:
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):  # a built-in
        return []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, p in signature.parameters.items() if p.kind in positional]


def _argument_name(path: tuple[Any, ...], positional: list[str]) -> str:
    group, key, *rest = path
    if group.idx == 1:
        return f"{key.key}{pytree.keystr(tuple(rest))}"
    name = positional[key.idx] if key.idx < len(positional) else f"input{key.idx}"
    return f"{name}{pytree.keystr(tuple(rest))}"
