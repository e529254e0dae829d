"""A run of torch code as a graph of aten ops, any stretch of which can be run again."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic import kinds
from lab.arithmetic.calls import Call, map_floats, tensors_in
from lab.arithmetic.internals import OpOverload, dispatch_modes, without_autocast
from lab.arithmetic.mode import place_ops
from lab.engine.budget.tables import keep_wide
from lab.engine.tape.heap import release_heap
from lab.errors import LabError, first_line

Values = dict[int, Tensor]
PRODUCTS = frozenset(("mm", "addmm", "bmm", "baddbmm", "convolution", "_grouped_mm"))
# Elements of a weight, since a vocabulary's would take gigabytes in float64. So few stay in the
# cache, but under a mode each piece has a cost of its own.
_PROMOTED_AT_ONCE = 2**17, 2**21
_SMALL = 2**14


class ReplayError(LabError, RuntimeError):
    """An op on the tape failed when it was run again, as one does that has no float64 kernel."""


@dataclass(frozen=True, slots=True)
class Read:
    """Stands for a value among a node's arguments."""

    value: int
    is_contiguous: bool = field(default=False, compare=False)  # which some kernels require


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One op. It changes nothing in place: what it wrote to is among its results."""

    name: str
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: tuple[int, ...]
    results: tuple[int, ...]
    position: int
    scope: str = ""  # the submodule that ran it
    is_view: bool = False
    is_backward: bool = False

    @property
    def aten(self) -> Any:
        """The op itself, which for one that writes in place is wrapped."""
        return getattr(self.op, "aten", self.op)

    @property
    def named_arguments(self) -> dict[str, Any]:
        """By their names in the aten op's schema. Tensors stand as `Read`."""
        return (
            Call(self.aten, self.args, self.kwargs).named()
            if isinstance(self.aten, OpOverload)
            else {}
        )

    def run_with(self, changes: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The op, with some arguments changed by name."""
        call = Call(self.aten, args, kwargs)
        for name, value in changes.items():
            call = call.with_argument(name, value)
        return self.op(*call.args, **call.kwargs)

    def arguments(self, fetch: Callable[[int], Tensor]) -> tuple[list[Any], dict[str, Any]]:
        args = [_filled(item, fetch) for item in self.args]
        return args, {name: _filled(item, fetch) for name, item in self.kwargs.items()}


def _filled(item: Any, fetch: Callable[[int], Tensor]) -> Any:
    """As a closure that calls itself, this would keep a run's values until garbage is collected."""
    if type(item) is Read:
        tensor = fetch(item.value)
        return tensor.contiguous() if item.is_contiguous else tensor
    return [_filled(part, fetch) for part in item] if type(item) is list else item


@dataclass
class Tape:
    """Values are numbered in the order in which they appeared."""

    nodes: list[Node] = field(default_factory=list)
    shapes: list[torch.Size] = field(default_factory=list)
    producers: dict[int, Node] = field(default_factory=dict)
    leaves: Values = field(default_factory=dict)  # inputs and weights, as they are stored
    floats: set[int] = field(default_factory=set)
    activations: set[int] = field(default_factory=set)  # those that depend on an input
    tables: set[int] = field(default_factory=set)  # those that see no data: see `WideTables`
    drawn_from: set[int] = field(default_factory=set)  # those that a random op read

    def between(self, known: Container[int], wanted: Iterable[int]) -> list[Node]:
        """The nodes that compute some values from the known ones, in order."""
        found: set[Node] = set()
        pending = list(wanted)
        while pending:
            value = pending.pop()
            node = None if value in known else self.producers.get(value)
            if node and node not in found:
                found.add(node)
                pending += node.reads
        return sorted(found, key=lambda node: node.position)

    def leading_to(self, wanted: Iterable[int]) -> set[int]:
        """The values that may bear on some. Indices and draws do so in ways that no node shows."""
        ends = {*wanted, *self.drawn_from, *(self.producers.keys() - self.floats)}
        return ends.union(*(node.reads for node in self.between((), ends)))

    @cached_property
    def readers(self) -> dict[int, list[Node]]:
        found: dict[int, list[Node]] = {}
        for node in self.nodes:
            for value in node.reads:
                found.setdefault(value, []).append(node)
        return found

    def promoted(self, value: int, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A stored tensor in the compute dtype. A large weight waits for the op that reads it."""
        tensor = tensor if tensor.is_cpu else tensor.cpu()
        if value in self.tables and dtype.itemsize < 4:
            return tensor
        if tensor.is_complex():
            return tensor.to(torch.promote_types(dtype, torch.complex64))
        if not tensor.is_floating_point() or (value in self.leaves and tensor.numel() > _SMALL):
            return keep_wide(tensor) if value in self.tables else tensor
        return (keep_wide(tensor) if value in self.tables else tensor).to(dtype)

    def step(
        self,
        node: Node,
        fetch: Callable[[int], Tensor],
        dtype: torch.dtype,
        op: Callable[..., Any] | None = None,
        rows: slice | None = None,
    ) -> Values:
        """One node's results, by its own op or another in its place. `rows` cuts a product's."""
        try:
            return self._step(node, fetch, dtype, op, rows)
        except RuntimeError as error:
            said = first_line(error).rstrip(".")
            raise ReplayError(
                f"The lab cannot replay the reference's {node.name}: {said}."
            ) from error

    def _step(
        self,
        node: Node,
        fetch: Callable[[int], Tensor],
        dtype: torch.dtype,
        op: Callable[..., Any] | None,
        rows: slice | None,
    ) -> Values:
        place_ops(node.scope)
        args, kwargs = node.arguments(fetch)
        if rows is not None:  # of the left operand, and of a bias that has as many
            height = len(args[-2])
            args[:-1] = [t[rows] if t.ndim == 2 and len(t) == height else t for t in args[:-1]]
        if node.is_view:
            return dict(
                zip(node.results, tensors_in((op or node.op)(*args, **kwargs)), strict=True)
            )
        is_native = dtype.itemsize < 4  # then the kernels choose what they keep wide
        if is_native and self.tables.issuperset(node.results):
            dtype = torch.float32
        if getattr(kwargs.get("dtype"), "is_floating_point", False):
            kwargs["dtype"] = dtype

        def promote(tensor: Tensor) -> Tensor:
            return tensor if tensor.dtype == dtype else tensor.to(dtype)

        is_matmul = op is None and node.name in ("mm", "addmm") and isinstance(node.op, OpOverload)
        if is_matmul and args[-1].numel() > 2 * (size := _PROMOTED_AT_ONCE[bool(dispatch_modes())]):
            results = _in_columns(node.op, args, kwargs, promote, size)
        else:
            if node.name not in kinds.LOOKUPS and not (is_native and node.name in _OWN_DTYPES):
                args = map_floats(promote, args)
                kwargs = {name: map_floats(promote, item) for name, item in kwargs.items()}
            results = (op or node.op)(*args, **kwargs)
        tensors = asked_for(results, args)
        release_heap(self.shapes[node.results[0]].numel())
        return dict(
            zip(node.results, tensors if is_native else map_floats(promote, tensors), strict=False)
        )


def asked_for(results: Any, args: Sequence[Any]) -> list[Tensor]:
    """An op's tensors. A backward kernel may return more than its mask asks for, in some dtypes."""
    mask = args[-1] if args else None
    if isinstance(results, tuple) and isinstance(mask, list) and len(mask) == len(results):
        results = [
            each for each, is_wanted in zip(results, mask, strict=True) if is_wanted is not False
        ]
    return list(tensors_in(results))


_OWN_DTYPES = ("_scaled_dot_product_flash_attention_for_cpu_backward",)


def _in_columns(
    op: Callable[..., Tensor],
    args: list[Tensor],
    kwargs: dict[str, Any],
    promote: Callable[[Tensor], Tensor],
    size: int,
) -> Tensor:
    *bias, x, weight = args
    x, width = promote(x), max(size // len(weight), 64)
    biases = [promote(b).expand(len(x), weight.shape[1]).split(width, 1) for b in bias]
    parts = zip(weight.split(width, 1), *biases, strict=True)
    products = (op(*b, x, promote(columns), **kwargs) for columns, *b in parts)
    if dispatch_modes():
        whole = torch.cat(list(products), 1)
        release_heap(weight.numel())  # each small product has kept its columns from being reused
        return whole
    whole = x.new_empty(len(x), weight.shape[1])  # joining the parts would hold them all twice
    for target, product in zip(whole.split(width, 1), products, strict=True):
        target.copy_(product)
    return whole


@dataclass(frozen=True)
class Piece:
    """Some nodes of a tape with their feeds: a program, as the verdict takes one.

    A hypothesis changes it: `ops` stand in for nodes' own, and `edits` alter values as they appear.
    """

    tape: Tape
    nodes: list[Node]
    feeds: Mapping[int, Tensor]
    results: Mapping[str, int]
    ops: Mapping[Node, Callable[..., Any]] = field(default_factory=dict)
    edits: Mapping[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    product_rows: Mapping[Node, slice] = field(default_factory=dict)  # see `on_rows`

    @classmethod
    def of(cls, tape: Tape, results: Mapping[str, int], pins: Mapping[int, Tensor]) -> Piece:
        """What makes some results from the nearest pinned values."""
        nodes = tape.between(pins, results.values())
        read = {*results.values(), *(value for node in nodes for value in node.reads)}
        return cls(tape, nodes, {value: pins[value] for value in read if value in pins}, results)

    def __call__(self, dtype: torch.dtype = torch.float64) -> dict[str, Tensor]:
        with torch.no_grad(), without_autocast():
            return self._run(dtype)

    def _run(self, dtype: torch.dtype) -> dict[str, Tensor]:
        tape, values = self.tape, Values()

        def keep(value: int, tensor: Tensor) -> None:
            values[value] = self.edits[value](tensor) if value in self.edits else tensor

        def fetch(value: int) -> Tensor:
            if value not in values:
                stored = self.feeds[value] if value in self.feeds else tape.leaves[value]
                keep(value, tape.promoted(value, stored, dtype))
            return values[value]

        for node in self.nodes:
            changes = self.ops.get(node), self.product_rows.get(node)
            for value, tensor in tape.step(node, fetch, dtype, *changes).items():
                if value not in self.feeds:
                    keep(value, tensor)
            for value in self._freed.get(node, ()):
                values.pop(value, None)
        results = {name: fetch(value) for name, value in self.results.items()}
        return {n: t.to(dtype) if t.is_floating_point() else t for n, t in results.items()}

    @cached_property
    def _freed(self) -> dict[Node, list[int]]:
        last = {value: node for node in self.nodes for value in (*node.results, *node.reads)}
        kept, freed = set(self.results.values()), dict[Node, list[int]]()
        for value, node in last.items():
            if value not in kept:
                freed.setdefault(node, []).append(value)
        return freed

    @property
    def longest_sum(self) -> int:
        """How many terms its contractions add up, at most."""
        shapes, lengths = self.tape.shapes, [1]
        for node in self.nodes:
            if node.name == "convolution":
                lengths.append(shapes[node.reads[1]][1:].numel())
            elif node.name in PRODUCTS:
                lengths.append(shapes[node.reads[node.name in ("addmm", "baddbmm")]][-1])
        return max(lengths)
