"""One call of an aten op, as a dispatch mode sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor, strided
from torch._ops import OpOverload


@dataclass(frozen=True, slots=True)
class Call:
    """An op and its arguments."""

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return plain_name(self.op)

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def __getitem__(self, name: str) -> Any:
        """An argument by its name in the op's schema, or its default, or None."""
        position, default = _parameters(self.op).get(name, (len(self.args), None))
        if name in self.kwargs:
            return self.kwargs[name]
        return self.args[position] if position < len(self.args) else default

    def tensors(self) -> list[Tensor]:
        """Every floating-point argument."""
        return list(floats((self.args, tuple(self.kwargs.values()))))

    def written(self) -> list[Tensor]:
        """The arguments that the op changes in place."""
        names = _written(self.op)
        if self.name == "native_batch_norm" and self["training"]:
            names = ("running_mean", "running_var")  # its schema does not own up to this
        return list(tensors_in([self[name] for name in names])) if names else []

    def map(self, convert: Callable[[Tensor], Tensor]) -> Call:
        """The same call with each floating-point argument converted."""
        kwargs = {name: map_floats(convert, value) for name, value in self.kwargs.items()}
        return Call(self.op, map_floats(convert, self.args), kwargs)


@cache
def plain_name(op: OpOverload) -> str:
    """The name that an op shares with its in-place and list forms."""
    name: str = op.overloadpacket.__name__
    return name.removeprefix("_foreach_").removesuffix("_")


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def floats(value: Any) -> Iterator[Tensor]:
    """The dense floating-point tensors in nested lists and tuples."""
    return (tensor for tensor in tensors_in(value) if _is_float(tensor))


def map_floats(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Convert the dense floating-point tensors in nested lists and tuples."""
    if isinstance(value, Tensor):
        return convert(value) if _is_float(value) else value
    if type(value) in (list, tuple):
        return type(value)([map_floats(convert, item) for item in value])
    return value


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == strided


@cache
def _parameters(op: OpOverload) -> dict[str, tuple[int, Any]]:
    return {a.name: (i, a.default_value) for i, a in enumerate(op._schema.arguments)}


@cache
def _written(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)
