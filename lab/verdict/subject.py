"""Users' functions and modules, run so that each result has a name and nothing changes."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from lab.errors import LabError


class Inputs:
    """A call's arguments, with the tensors among them named after the function's parameters."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], function: Any) -> None:
        paths, self._structure = pytree.tree_flatten_with_path((args, dict(kwargs)))
        positional = _parameter_names(function)
        self._leaves = {_argument_name(path, positional): leaf for path, leaf in paths}
        self.tensors = {
            name: as_tensor(leaf)
            for name, leaf in self._leaves.items()
            if isinstance(leaf, Tensor | np.ndarray)
        }

    @property
    def has_arrays(self) -> bool:
        return any(isinstance(leaf, np.ndarray) for leaf in self._leaves.values())

    def arguments(self, tensors: Mapping[str, Tensor], *, as_given: bool = False) -> Any:
        """The positional and named arguments, with these tensors, or with NumPy's where given."""
        leaves = [
            leaf.copy() if as_given and isinstance(leaf, np.ndarray) else tensors.get(name, leaf)
            for name, leaf in self._leaves.items()
        ]
        return pytree.tree_unflatten(leaves, self._structure)


def as_tensor(value: Any) -> Tensor:
    """A tensor of the same dtype, from NumPy too, bfloat16 and big-endian included."""
    if isinstance(value, Tensor):
        return value
    array = np.asarray(value)
    if not isinstance(dtype := getattr(torch, array.dtype.name, None), torch.dtype):
        raise LabError(f"torch has no dtype for an array of {array.dtype}. Pass numbers.")
    plain = array.dtype.newbyteorder("=") if array.dtype.kind in "biufc" else np.float32
    return torch.from_numpy(array.astype(plain, order="C")).to(dtype)


def writable_copy(tensor: Tensor) -> Tensor:
    """A differentiable copy that keeps the strides, which a kernel's bug may depend on."""
    if (
        tensor.is_contiguous()
        or 0 in tensor.stride()
        or torch._debug_has_internal_overlap(tensor) == 1
    ):
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def named_outputs(value: Any, name: str = "output") -> dict[str, Tensor]:
    """The numbers in whatever a function returned."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = [named_outputs(item, f"{name}[{key}]") for key, item in items]
        return {key: tensor for part in parts for key, tensor in part.items()}
    if not (hasattr(value, "__array__") or isinstance(value, int | float)):
        return {}
    tensor = as_tensor(value).to_dense()
    return {name: torch.view_as_real(tensor) if tensor.is_complex() else tensor}


def unwrapped(name: str) -> str:
    """A parameter's or submodule's name without the wrapper that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def state_of(function: Any) -> dict[str, Tensor]:
    """A module's floating-point parameters and buffers. A plain function has none."""
    if not isinstance(function, nn.Module):
        return {}
    named = (*function.named_parameters(), *function.named_buffers())
    return {unwrapped(name): tensor for name, tensor in named if tensor.is_floating_point()}


@contextmanager
def buffers_kept(function: Any) -> Iterator[None]:
    """Put a module's buffers, such as running statistics, back as they were."""
    owners = function.modules() if isinstance(function, nn.Module) else ()
    saved = [
        (owner, name, buffer, buffer.detach().clone())
        for owner in owners
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for owner, name, buffer, before in saved:
            buffer.data = before
            setattr(owner, name, buffer)


def with_state(
    function: Callable[..., Any], state: dict[str, Tensor], args: Any, kwargs: Any
) -> tuple[Any, dict[str, Tensor]]:
    """Call a module with other parameters and buffers, and give them back as it leaves them."""
    if not isinstance(function, nn.Module):
        return function(*args, **kwargs), state
    holder = _Holder(function)
    named = dict((*holder.named_parameters(), *holder.named_buffers()))
    swapped = {
        name: state[unwrapped(name)] if unwrapped(name) in state else tensor.to("cpu", copy=True)
        for name, tensor in named.items()
    }
    output = torch.func.functional_call(holder, swapped, args, kwargs)
    return output, {unwrapped(name): tensor for name, tensor in swapped.items()}


class _Holder(nn.Module):
    """Lets `functional_call` take a scripted module. `unwrapped` drops the name it is held by."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._orig_mod = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)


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
