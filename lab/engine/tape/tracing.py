"""Writing a tape while torch code runs, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from lab.arithmetic.calls import Call, tensors_in
from lab.arithmetic.decompositions import WRITTEN_OUT
from lab.arithmetic.internals import (
    OpOverload,
    TorchDispatchMode,
    is_composite,
    is_in_backward,
    without_modes,
)
from lab.engine.tape.tape import Node, Read, Tape, asked_for

aten = torch.ops.aten
Geometry = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset
Chooser = Callable[["Tracer", Call, Any], Any]

_COPIES = ("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy")
_RESHAPES = (aten.view.default, aten._unsafe_view.default)  # a pin may have other strides


@dataclass(slots=True)
class _Memory:
    """One storage: the value that fills it, and those of its views since it was last written."""

    base: int | None  # None for one from outside that has only been read
    geometry: Geometry
    views: dict[tuple[Geometry, torch.dtype], int] = field(default_factory=dict)


class Tracer(TorchDispatchMode):
    """Tensors are known by their place in memory, so saved and detached ones are recognised."""

    def __init__(self, inputs: Sequence[Tensor], tables: Sequence[Tensor], choose: Chooser) -> None:
        super().__init__()
        self.tape = Tape()
        self.scope: Callable[[], str] = str
        self.flaw = ""  # why the tape would not replay truly
        self._choose = choose
        self._memories: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()
        self._inputs = {t.untyped_storage() for t in inputs if t.layout == torch.strided}
        self._tables = {t.untyped_storage() for t in tables}

    def value_of(self, tensor: Tensor) -> int:
        """The value that a tensor now holds. One from outside becomes a leaf."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return self._leaf(tensor)
        key = _geometry(tensor), tensor.dtype
        memory = self._memories.setdefault(tensor.untyped_storage(), _Memory(None, key[0]))
        if key not in memory.views:
            if memory.base is None:
                memory.views[key] = self._leaf(tensor)
            else:
                args = Read(memory.base), memory.geometry, key[0]
                (memory.views[key],) = self.add("view", _view_of, args, {}, [tensor], is_view=True)
        return memory.views[key]

    def add(
        self,
        name: str,
        op: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: Sequence[Tensor],
        *,
        is_view: bool = False,
    ) -> tuple[int, ...]:
        """Append a node, and give the values of its results."""
        tape, reads = self.tape, list[int]()

        def read(item: Any) -> Any:
            if isinstance(item, Tensor):
                is_dense = item.layout == torch.strided and not is_view and item.is_contiguous()
                item = Read(self.value_of(item), is_dense)
            if type(item) is Read:
                reads.append(item.value)
            return [read(part) for part in item] if isinstance(item, list) else item

        args, kwargs = tuple(map(read, args)), {key: read(item) for key, item in kwargs.items()}
        values = tuple(map(self._new, results))
        is_backward = is_in_backward()
        place = len(tape.nodes), self.scope(), is_view, is_backward
        tape.nodes.append(Node(name, op, args, kwargs, tuple(reads), values, *place))
        tape.producers.update(dict.fromkeys(values, tape.nodes[-1]))
        if not tape.activations.isdisjoint(reads):
            tape.activations.update(values)
        if all(value in tape.tables or value not in tape.floats for value in reads):
            tape.tables.update(tape.floats.intersection(values))
        return values

    def bind(self, tensor: Tensor, value: int) -> None:
        """From now on, the tensor holds this value."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            self.flaw = "the reference computes with sparse, nested or quantised tensors"
            return
        geometry = _geometry(tensor)
        memory = self._memories.setdefault(tensor.untyped_storage(), _Memory(value, geometry))
        memory.views[geometry, tensor.dtype] = value

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        if _is_random(call):
            self.tape.drawn_from.update(map(self.value_of, call.tensors()))
        if torch.Tag.inplace_view in func.tags or call.name in ("as_strided", "_reshape_alias"):
            self.value_of(args[0])  # the new view is found from its memory when it is next read
            return self._run_in_place(call, [args[0]])
        if is_composite(func):  # only in inference mode
            with self:
                return func.decompose(*call.args, **call.kwargs)
        if written := call.written():
            return self._write(call, written)
        results = call.run()
        tensors = asked_for(results, args)
        if not tensors:
            self._note_escape(call, results)
        elif _is_copy(call, tensors[0]):
            self.bind(tensors[0], self.value_of(args[0]))
        elif _is_random(call):
            for tensor in tensors:
                self.bind(tensor, self._leaf(tensor.clone()))
        elif (chosen := self._choose(self, call, results)) is not None:
            return chosen
        else:
            op = aten.reshape.default if func in _RESHAPES else WRITTEN_OUT.get(call.name, func)
            is_view = func.is_view or func in _RESHAPES
            values = self.add(call.name, op, args, call.kwargs, tensors, is_view=is_view)
            for tensor, value in zip(tensors, values, strict=True):
                self.bind(tensor, value)
        return results

    def _write(self, call: Call, written: list[Tensor]) -> Any:
        """An op in place is taped as one that works on copies."""
        for tensor in written:
            self._own(tensor)
        results = self._run_in_place(call, written)
        others = [t for t in tensors_in(results) if all(t is not w for w in written)]
        if _is_random(call):
            values = tuple(self._leaf(tensor.clone()) for tensor in (*others, *written))
        else:
            op = _OnCopies(call.op)
            values = self.add(call.name, op, call.args, call.kwargs, [*others, *written])
        for tensor, value in zip(written, values[len(others) :], strict=True):
            memory, geometry = self._memories[tensor.untyped_storage()], _geometry(tensor)
            if geometry != memory.geometry:
                assert memory.base is not None
                args = Read(memory.base), Read(value), memory.geometry, geometry
                whole = torch.empty(memory.geometry[0], dtype=tensor.dtype, device="meta")
                (memory.base,) = self.add("scatter_view", _written_through, args, {}, [whole])
            else:
                memory.base = value
            memory.views = {(geometry, tensor.dtype): value}
        for tensor, value in zip(others, values, strict=False):
            self.bind(tensor, value)
        return results

    def _run_in_place(self, call: Call, changed: list[Tensor]) -> Any:
        dense = [tensor for tensor in changed if tensor.layout == torch.strided]
        sizes = [tensor.untyped_storage().nbytes() for tensor in dense]
        results = call.run()
        if call.name != "set" and sizes != [t.untyped_storage().nbytes() for t in dense]:
            self.flaw = "the reference resizes a tensor in place"
        return results

    def _own(self, tensor: Tensor) -> None:
        """Before memory from outside is written, its leaves take copies."""
        self.value_of(tensor)
        memory = self._memories[tensor.untyped_storage()]
        if memory.base is None:
            with without_modes():
                for value in memory.views.values():
                    self.tape.leaves[value] = self.tape.leaves[value].detach().clone()
                whole = tensor.new_empty(0).set_(tensor.untyped_storage())
                memory.base, memory.geometry = self._leaf(whole.clone()), _geometry(whole)

    def _note_escape(self, call: Call, result: Any) -> None:
        if isinstance(result, float) and self.is_data(call.args[0]):
            self.flaw = "the reference turns an activation into a Python number"

    def is_data(self, tensor: Tensor) -> bool:
        """Whether a tensor holds floats that rounding has a bearing on."""
        value, tape = self.value_of(tensor), self.tape
        is_computed = value in tape.activations and value in tape.producers
        return is_computed and value in tape.floats and value not in tape.tables

    def _leaf(self, tensor: Tensor) -> int:
        value = self._new(tensor)
        self.tape.leaves[value] = tensor
        memory = tensor.untyped_storage() if tensor.layout == torch.strided else None
        if memory is not None and memory in self._inputs:
            self.tape.activations.add(value)
        if memory is not None and memory in self._tables:
            self.tape.tables.add(value)
        return value

    def _new(self, tensor: Tensor) -> int:
        self.tape.shapes.append(torch.Size() if tensor.is_nested else tensor.shape)
        if tensor.is_floating_point() or tensor.is_complex():
            self.tape.floats.add(len(self.tape.shapes) - 1)
        return len(self.tape.shapes) - 1


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _is_copy(call: Call, result: Tensor) -> bool:
    """Casts between floats count, since a replay has one dtype for them all."""
    if call.name == "_to_copy":
        source = call.args[0]
        is_cast = source.is_floating_point() and result.is_floating_point()
        return is_cast or source.dtype == result.dtype
    return call.name in _COPIES


def _is_random(call: Call) -> bool:
    return torch.Tag.nondeterministic_seeded in call.op.tags and "attention" not in call.name


@dataclass(frozen=True)
class _OnCopies:
    """An op that writes, made to return what it wrote instead."""

    aten: OpOverload

    def __call__(self, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        call = Call(self.aten, args, kwargs).on_copies()
        written = call.written()
        return [*(t for t in tensors_in(call.run()) if all(t is not w for w in written)), *written]


def _laid_out(base: Tensor, geometry: Geometry) -> Tensor:
    shape, strides, offset = geometry
    size = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    memory = base.new_zeros(max(size, 0))
    memory.as_strided(*geometry).copy_(base)
    return memory


def _view_of(base: Tensor, geometry: Geometry, view: Geometry) -> Tensor:
    return _laid_out(base, geometry).as_strided(*view)


def _written_through(base: Tensor, part: Tensor, geometry: Geometry, view: Geometry) -> Tensor:
    memory = _laid_out(base, geometry)
    memory.as_strided(*view).copy_(part)
    return memory.as_strided(*geometry)
