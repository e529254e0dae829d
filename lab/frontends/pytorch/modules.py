"""The modules behind a callable: finding them, swapping their state, and leaving no trace."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lab.arithmetic.internals import (
    WRAPPED,
    unwrapped,
    version_of,
    view_base,
    without_function_modes,
    without_modes,
)
from lab.engine.budget.tables import is_table
from lab.engine.tape import trees
from lab.errors import LabError
from lab.frontends.pytorch.arguments import is_same
from lab.frontends.pytorch.devices import on_cpu
from lab.frontends.pytorch.holders import (
    Slot,
    own_state,
    packing_kept,
    restored,
    slots,
    without_steps,
)
from lab.frontends.pytorch.offloading import bypass_hooks, frozen_if_offloaded, offloaded
from lab.frontends.pytorch.references import referred

T = TypeVar("T")
_BUILT_IN = frozenset(vars(nn.Module()))


class Modules(nn.Module):
    """A module, or those that a function refers to, as a wrapper for autocast or a loss does.

    A single one keeps its own names, so that it pairs with the bare module.
    """

    def __init__(self, function: Any, arguments: Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__()
        self.is_wrapper = not isinstance(function, nn.Module)
        self._named = referred(function)
        self._outside = own_state(self._named)
        reached = [*self._named, *(arguments if self.is_wrapper else ())]
        # A parameter that is also held by a name of its own cannot be swapped there.
        self._loose = [value for _, value in reached if isinstance(value, Tensor)]
        self.aliased = set(map(id, self._loose))
        found = {id(m): (n, m) for n, m in reached if isinstance(m, nn.Module)}
        for name, module in found.values():
            self._modules[name if len(found) > 1 else WRAPPED] = module
        self._ordinary: dict[int, Tensor] = {}
        self._offloaded: dict[str, Tensor] = {}
        self._declared = frozenset(name for name, _ in self.named_buffers(remove_duplicate=False))
        if lazy := [name for name, tensor in self._tensors() if nn.parameter.is_lazy(tensor)]:
            raise LabError(f"{unwrapped(lazy[0])} has no values yet. Call its lazy module once.")

    def state(self) -> dict[str, Tensor]:
        """The floating-point parameters and buffers."""
        floats = ((name, t) for name, t in self._tensors() if t.is_floating_point())
        return {
            unwrapped(name): self._loaded(name, tensor) if tensor.is_meta else self._usable(tensor)
            for name, tensor in floats
        }

    def counters(self) -> dict[str, Tensor]:
        """The parameters and buffers that are not floats, such as a cache's position."""
        tensors = self._tensors()
        return {unwrapped(n): t for n, t in tensors if not (t.is_floating_point() or t.is_meta)}

    def attributes(self) -> dict[str, Tensor]:
        """The tensors in plain attributes, containers and helpers, and buffers that were empty."""
        with without_function_modes():
            found = {
                path: tensor
                for _, _, name, value in self._holders()
                for path, tensor in trees.contents(value, name)
                if type(tensor) is Tensor and tensor.layout == torch.strided
                if not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
            }
        if not found:
            return found
        buffers = (t for name, t in self.named_buffers() if name in self._declared)
        registered = set(map(id, (*self.parameters(), *buffers)))  # an LSTM also lists its weights
        return {name: tensor for name, tensor in found.items() if id(tensor) not in registered}

    def set_attributes(self, tensors: Mapping[str, Tensor]) -> None:
        """Put other tensors in some of the `attributes`, in copies of their containers."""
        for holder, key, name, value in list(self._holders()) if tensors else ():
            if any(path in tensors for path, _ in trees.contents(value, name)):
                holder[key] = trees.rebuilt(value, tensors.get, name)

    def set_state(self, tensors: Mapping[str, Tensor]) -> None:
        """Put other tensors in some attributes and buffers. Only `kept` undoes that."""
        self.set_attributes(tensors)
        for path, _ in list(self.named_buffers()):
            if unwrapped(path) in tensors:
                owner, _, name = path.rpartition(".")
                setattr(self.get_submodule(owner), name, tensors[unwrapped(path)])

    def watch_attributes(self, compared: Collection[str]) -> Callable[[], dict[str, Tensor]]:
        """A function that gives those of the `attributes` that have been written since.

        A write through `.data` or by a kernel shows only in those whose values are `compared`.
        """
        with without_modes():
            before = {name: (t, version_of(t)) for name, t in self.attributes().items()}
            values = {
                name: t.detach().clone() for name, (t, _) in before.items() if name in compared
            }

        def is_written(name: str, tensor: Tensor) -> bool:
            held, version = before.get(name, (None, 0))
            if held is not tensor or version != version_of(tensor):
                return True
            return name in values and not is_same(values[name], tensor)

        def written() -> dict[str, Tensor]:
            with without_modes():
                return {n: t for n, t in self.attributes().items() if is_written(n, t)}

        return written

    def numbers(self) -> dict[str, float]:
        """The numbers outside torch in plain attributes, containers and helpers."""
        parts = (each for *_, name, held in self._holders() for each in trees.contents(held, name))
        return trees.as_numbers(parts)

    def _holders(self) -> Iterator[Slot]:
        """Each attribute that could hold state."""
        seen = set[int]()
        for path, module in islice(self.named_modules(), 1, None):
            late = (k for k, _ in module._buffers.items() if f"{path}.{k}" not in self._declared)
            plain = (key for key in vars(module) if key not in _BUILT_IN)
            for holder, keys in (vars(module), plain), (module._buffers, late):
                yield from slots(holder, keys, unwrapped(path) or "self", seen)
        for name, outside in self._outside.items():
            yield from slots(outside, outside, name, seen)

    def floats(self) -> set[Tensor]:
        """The same tensors as they are held, which may be without values."""
        return {tensor for _, tensor in self._tensors() if tensor.is_floating_point()}

    def offloaded_weights(self) -> set[str]:
        return {unwrapped(name) for name, weight in self.named_parameters() if weight.is_meta}

    def _loaded(self, name: str, placeholder: Tensor) -> Tensor:
        """An offloaded tensor's values. They have no gradient, as they are dropped after use."""
        if name not in self._offloaded:
            values = offloaded(self, name).to(placeholder.dtype)
            is_parameter = isinstance(placeholder, nn.Parameter)
            self._offloaded[name] = nn.Parameter(values, False) if is_parameter else values
        return self._offloaded[name]

    @cached_property
    def loose_tables(self) -> list[Tensor]:
        """Those that the code holds outside any buffer: in an attribute, a closure or a global."""
        kinds = {type(m) for m in self.modules() if not type(m).__module__.startswith("torch.")}
        held = [value for kind in kinds for _, value in referred(kind.forward)]
        held += [value for module in self.modules() for value in vars(module).values()]
        tensors = [*self._loose, *(value for value in held if isinstance(value, Tensor))]
        with without_function_modes():  # which would widen a tensor on its device
            return [tensor for tensor in tensors if tensor.is_floating_point() and is_table(tensor)]

    def by_name(self) -> dict[str, nn.Module]:
        return {unwrapped(name): module for name, module in self.named_modules()}

    def run_with(
        self, state: Mapping[str, Tensor], work: Callable[[], T]
    ) -> tuple[T, dict[str, Tensor]]:
        """Do some work with other parameters and buffers, and give those back as it leaves them."""
        swapped = {
            name: state[unwrapped(name)] if unwrapped(name) in state else on_cpu(t).clone()
            for name, t in self._tensors()
        }
        with self._attributes_kept():
            bypass_hooks(self)
            result = torch.func.functional_call(self, swapped, (work,))
        return result, {unwrapped(name): tensor for name, tensor in swapped.items()}

    def forward(self, work: Callable[[], T]) -> T:
        return work()

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Put back whatever a run changes: running statistics, counters, caches and gradients."""
        with self._attributes_kept():
            for owner in self.modules():
                for held in (owner._parameters, owner._buffers):
                    for name, tensor in list(held.items()):
                        if tensor is not None and tensor.is_inference():
                            held[name] = self._usable(tensor)  # type: ignore[assignment]
            with packing_kept(self), self._values_kept(), frozen_if_offloaded(self):
                yield

    def _usable(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy if it was made in inference mode, where autograd refuses it."""
        if not tensor.is_inference():
            return tensor
        if id(tensor) not in self._ordinary:
            with torch.inference_mode(False):
                clone = tensor.detach().clone()
                is_parameter = isinstance(tensor, nn.Parameter)
                self._ordinary[id(tensor)] = (
                    nn.Parameter(clone, tensor.requires_grad) if is_parameter else clone
                )
        return self._ordinary[id(tensor)]

    @contextmanager
    def _values_kept(self) -> Iterator[None]:
        buffers = [
            (owner, name, buffer, buffer.detach().clone())
            for owner in self.modules()
            for name, buffer in owner.named_buffers(recurse=False)
        ]
        with without_modes():
            loose = [(t, t.detach().clone(), t.is_leaf) for t in self.attributes().values()]
        gradients = [(parameter, parameter.grad) for parameter in self.parameters()]
        try:
            for parameter, _ in gradients:
                parameter.grad = None
            yield
        finally:
            for owner, name, buffer, before in buffers:
                buffer.data = before
                setattr(owner, name, buffer)
            with without_modes():
                for tensor, before, was_leaf in loose:
                    if not is_same(before, tensor):
                        is_alike = tensor.shape == before.shape
                        tensor.data = tensor.data.copy_(before) if is_alike else before
                    if was_leaf and not tensor.is_leaf and view_base(tensor) is None:
                        tensor.detach_()
            for parameter, gradient in gradients:
                parameter.grad = gradient

    @contextmanager
    def _attributes_kept(self) -> Iterator[None]:
        held = [vars(module) for module in self.modules() if module is not self]
        with restored([*held, *self._outside.values()]), without_steps(self._named):
            yield

    def _tensors(self) -> list[tuple[str, Tensor]]:
        return [*self.named_parameters(), *self.named_buffers()]
