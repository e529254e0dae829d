"""A run of the candidate as a graph of ops, each with its value and the line that ran it."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from itertools import count
from types import FrameType
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from lab.arithmetic.calls import Call, tensors_in
from lab.arithmetic.internals import OpOverload, TorchDispatchMode, pytree
from lab.engine.budget.promotion import dry_run
from lab.frontends.pytorch.source_lines import Stack, user_stack

_KEPT = 2**26  # elements; the oldest values are dropped, as only the culprit's are compared
# Besides the views: ops that only put values in other places.
_MOVES = frozenset(
    ("_unsafe_view", "cat", "clone", "copy", "flip", "repeat", "roll", "stack", "constant_pad_nd")
)


@dataclass(eq=False)
class Op:
    """One result of an op, or with no name a tensor from outside, such as a weight."""

    name: str
    value: Tensor | None  # None once it has been dropped
    position: int
    operands: tuple[Op, ...] = ()
    stack: Stack = ()
    is_view: bool = False
    call: Call | None = None  # with `Tensor` standing for each operand

    @property
    def is_move(self) -> bool:
        return self.is_view or self.name in _MOVES

    def results_with(self, stand_ins: Mapping[int, Tensor]) -> list[Tensor]:
        """Its result with other values in some operands, by index; none if it cannot run."""
        if not self.call or self.value is None or any(op.value is None for op in self.operands):
            return []
        given = [cast(Tensor, operand.value) for operand in self.operands]
        for index, values in stand_ins.items():
            given[index] = values.reshape(given[index].shape).to(given[index])
        args, kwargs = pytree.tree_map(
            lambda item: given.pop(0) if item is Tensor else item,
            (self.call.args, self.call.kwargs),
        )
        call = Call(self.call.op, args, kwargs).on_copies()
        try:
            results = _dense(call.run()) or call.written()
        except (RuntimeError, IndexError):
            return []
        return [tensor for tensor in results if tensor.shape == self.value.shape]


def ops_around(target: Tensor, run: Callable[[], object], seed: int) -> tuple[Op | None, Op | None]:
    """Run some code, and give its first op that yields exactly this tensor, and its next reader."""
    log = _OpLog(target, sys._getframe())
    with dry_run(seed), log:
        run()
    return log.found, log.reader


def ancestors(op: Op, is_known: Callable[[Op], bool]) -> list[Op]:
    """An op and those that it comes from, in order, back to but without the known ones."""
    seen, found, pending = {op}, [], [op]
    while pending:
        each = pending.pop()
        if each.name and each.value is not None and not is_known(each):
            found.append(each)
            pending += set(each.operands) - seen
            seen.update(each.operands)
    return sorted(found, key=lambda each: each.position)


def are_identical(first: Tensor, second: Tensor) -> bool:
    """In shape, dtype and every value. NaNs count as equal."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    first, second = first.cpu(), second.cpu()
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


@dataclass
class _Memory:
    """One storage."""

    writers: list[Op] = field(default_factory=list)  # the op that made it, and those that wrote
    readers: list[Op] = field(default_factory=list)  # every op whose value lies in it
    views: dict[Hashable, Op] = field(default_factory=dict)  # the latest of each geometry


class _OpLog(TorchDispatchMode):
    """Values are kept without copying, until an op is about to overwrite them."""

    def __init__(self, target: Tensor, caller: FrameType) -> None:
        super().__init__()
        self.found: Op | None = None
        self.reader: Op | None = None
        self._target, self._caller = target, caller
        self._memories: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()
        self._positions = count()
        self._kept: deque[tuple[Op, int]] = deque()  # with the elements that each is charged
        self._elements = 0

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        if self.found:
            self._note_reader(call, self.found)
            return call.run()
        takes_only_a_shape = call.name.endswith("_like") or call.name.startswith("new_")
        read = [] if takes_only_a_shape else _dense((*args, *call.kwargs.values()))
        operands = tuple(map(self._op_of, read))
        written = _dense(call.written())
        for tensor in written:
            self._copy_readers(self._memory(tensor))
        results = call.run()
        stack, is_view = user_stack(self._caller), func.is_view
        blank = Call(func, *pytree.tree_map_only(Tensor, lambda _: Tensor, (args, call.kwargs)))
        for tensor in _dense(results) or written:
            position = next(self._positions)
            op = Op(call.name, tensor.detach(), position, operands, stack, is_view, blank)
            self._hold(op, tensor, 0 if is_view else tensor.numel())
            if not is_view:
                self._memory(tensor).writers.append(op)
            if not self.found and are_identical(tensor, self._target):
                self.found = op
        return results

    def _note_reader(self, call: Call, op: Op) -> None:
        if self.reader is None and op.value is not None:
            storage = op.value.untyped_storage()
            if any(tensor.untyped_storage() is storage for tensor in _dense(call.tensors())):
                stack = user_stack(self._caller)
                self.reader = Op(call.name, op.value, next(self._positions), (op,), stack)

    def _op_of(self, tensor: Tensor) -> Op:
        """What gave a tensor its values. After writes to its parts, that is a view of them all."""
        memory = self._memory(tensor)
        if _geometry(tensor) not in memory.views:
            writers = tuple(memory.writers)
            name, stack = ("view", writers[-1].stack) if writers else ("", ())
            op = Op(name, tensor.detach(), next(self._positions), writers, stack, is_view=True)
            self._hold(op, tensor, 0)
        return memory.views[_geometry(tensor)]

    def _memory(self, tensor: Tensor) -> _Memory:
        return self._memories.setdefault(tensor.untyped_storage(), _Memory())

    def _hold(self, op: Op, tensor: Tensor, elements: int) -> None:
        memory = self._memory(tensor)
        memory.readers.append(op)
        memory.views[_geometry(tensor)] = op
        self._charge(op, elements)

    def _copy_readers(self, memory: _Memory) -> None:
        for op in memory.readers:
            if op.value is not None:
                op.value = op.value.clone()
                self._charge(op, op.value.numel())
        memory.readers.clear()
        memory.views.clear()

    def _charge(self, op: Op, elements: int) -> None:
        self._kept.append((op, elements))
        self._elements += elements
        while self._elements - elements > _KEPT:
            oldest, size = self._kept.popleft()
            oldest.value = None
            self._elements -= size


def _dense(values: Any) -> list[Tensor]:
    return [t for t in tensors_in(values) if t.layout == torch.strided and not t.is_nested]


def _geometry(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
