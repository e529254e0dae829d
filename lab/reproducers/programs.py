"""A stretch of aten ops on named tensors, which can be run at other sizes."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.internals import without_autocast
from lab.engine.tape.layouts import Layout
from lab.engine.tape.tape import Node, Piece, Read, Tape, asked_for
from lab.frontends.pytorch.devices import moved_with_strides
from lab.reproducers.shrinking import Cut

aten = torch.ops.aten
_CPU = torch.device("cpu")
_SIZES = ("size", "normalized_shape", "input_sizes", "bias_sizes", "output_size", "end", "n")
_UNCHECKED = ("attention", "batch_norm", "rnn", "_backward")
_RESERVED = re.compile(r"t\d+|aten|torch|math|call|culprit|output|roots|leaf|expected|tolerance")
_added = count(-1, -1)  # values of the nodes that are added here, which no tape has


def added(op: Any, *args: Any) -> Node:
    """A new node with one result."""
    reads = [
        item.value
        for arg in args
        for item in (arg if isinstance(arg, list) else [arg])
        if isinstance(item, Read)
    ]
    name = op.overloadpacket.__name__ if hasattr(op, "overloadpacket") else "call"
    is_view = getattr(op, "is_view", False)
    return Node(name, op, args, {}, tuple(reads), (next(_added),), -1, is_view=is_view)


@dataclass
class Data:
    """The tensors of both sides, on the CPU and by names that are also Python's."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    activations: set[str] = field(default_factory=set)
    homes: dict[str, torch.device] = field(default_factory=dict)  # where each came from

    def add(self, label: str, tensor: Tensor, *, is_activation: bool) -> str:
        stem = re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_") or "tensor"
        stem = f"layer_{stem}" if stem[0].isdigit() else stem
        if keyword.iskeyword(stem) or _RESERVED.fullmatch(stem):
            stem += "_"
        names = (f"{stem}_{n}" if n > 1 else stem for n in count(1))
        name = next(name for name in names if name not in self.tensors)
        self.tensors[name] = moved_with_strides(tensor.detach(), _CPU)
        self.homes[name] = tensor.device
        if is_activation:
            self.activations.add(name)
        return name

    def share(self, label: str, tensor: Tensor, *, is_activation: bool) -> str:
        """An equal tensor that is held already, the nearest in name; or else a new one."""
        equals = [name for name, held in self.tensors.items() if is_equal(held, tensor)]
        nearest = get_close_matches(label, equals, 1, cutoff=0)
        self.activations.update(nearest * is_activation)
        return nearest[0] if nearest else self.add(label, tensor, is_activation=is_activation)


def is_equal(first: Tensor, second: Tensor) -> bool:
    """In value, whatever the widths of their floats."""
    if first.shape != second.shape or first.is_floating_point() != second.is_floating_point():
        return False
    if not first.is_floating_point() and first.dtype != second.dtype:
        return False
    first, second = first.detach().cpu(), second.detach().cpu()
    if first.dtype != second.dtype:
        first, second = first.double(), second.double()
    return first.equal(second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


@dataclass(frozen=True)
class Program:
    nodes: Sequence[Node]
    leaves: Mapping[int, str]  # the name of each among the data
    result: int
    tape: Tape | None = None  # of a reference, which computes in any one dtype
    shapes: Mapping[int, torch.Size] = field(default_factory=dict)  # in its last run
    comments: Mapping[int, str] = field(default_factory=dict)  # by a node's first result
    needs: frozenset[torch.device] = frozenset()  # other than the CPU

    @classmethod
    def of_leaf(cls, name: str) -> Program:
        return cls([], {(value := next(_added)): name}, value)

    def then(self, op: Any, *args: Any) -> Program:
        """With one more op on its result."""
        node = added(op, Read(self.result), *args)
        return replace(self, nodes=[*self.nodes, node], result=node.results[0])

    def leaf(self, name: str) -> tuple[Program, Read]:
        value = next(_added)
        return replace(self, leaves={**self.leaves, value: name}), Read(value)

    def on_cpu(self) -> Program:
        """The same ops, with the CPU for each device that they name."""
        nodes = [
            replace(node, kwargs=node.kwargs | {"device": _CPU})
            if "device" in node.kwargs
            else node
            for node in self.nodes
        ]
        return replace(self, nodes=nodes)

    def on_devices(
        self, homes: Mapping[int, torch.device], needs: frozenset[torch.device]
    ) -> Program:
        """It first moves each leaf to where it was, and ends by bringing its result to the CPU."""
        if not needs:
            return self
        leaves, moves = {}, []
        for value, name in self.leaves.items():
            if homes[value] == _CPU:
                leaves[value] = name
                continue
            leaves[stored := next(_added)] = name
            move = added(moved_with_strides, Read(stored), homes[value])
            moves.append(replace(move, results=(value,)))
        moving = replace(self, nodes=[*moves, *self.nodes], leaves=leaves, needs=needs)
        return moving.then(moved_with_strides, _CPU)

    def laid_out(self, layout: Layout, shape: torch.Size, data: Data) -> Program:
        """Its result, which has this shape, in the layout of the reference."""
        program = self
        if layout.axes is not None:
            program = program.then(aten.reshape.default, [size for size in shape if size != 1])
            program = program.then(aten.permute.default, list(layout.axes))
        if layout.columns is not None:
            program, index = program.leaf(
                data.share("columns", layout.columns, is_activation=False)
            )
            program = program.then(aten.index_select.default, -1, index)
        is_done = layout.is_plain and shape == layout.shape
        return program if is_done else program.then(aten.reshape.default, list(layout.shape))

    def piece(self, tensors: Mapping[str, Tensor]) -> Piece:
        """A reference, as the verdict takes it."""
        assert self.tape is not None
        feeds = {value: tensors[name] for value, name in self.leaves.items()}
        return Piece(self.tape, list(self.nodes), feeds, {"result": self.result})

    def run(self, tensors: Mapping[str, Tensor], cut: Cut | None = None) -> tuple[Program, Tensor]:
        """Itself and its result. After a cut, the sizes in its ops follow the data's."""
        values = {value: tensors[name] for value, name in self.leaves.items()}
        if self.tape is not None:
            values = {v: self.tape.promoted(v, t, torch.float64) for v, t in values.items()}
        shapes, nodes = {value: tensor.shape for value, tensor in values.items()}, []
        last = {value: node for node in self.nodes for value in node.reads}
        with torch.no_grad(), without_autocast():
            for node in self.nodes:
                nodes.append(_resized(node, self.shapes, shapes, cut) if cut else node)
                made = self._step(nodes[-1], values)
                values |= made
                shapes |= {value: tensor.shape for value, tensor in made.items()}
                for value in {v for v in node.reads if last[v] is node and v != self.result}:
                    del values[value]
        return replace(self, nodes=nodes, shapes=shapes), values[self.result]

    def constants(self) -> Iterator[float]:
        """The numbers that it computes with, as opposed to sizes and axes."""
        for node in self.nodes:
            for name, value in node.named_arguments.items():
                is_operand = name in ("other", "self", "alpha", "value", "s") and value != 1
                if type(value) is float or (type(value) is int and is_operand):
                    yield value

    def _step(self, node: Node, values: Mapping[int, Tensor]) -> dict[int, Tensor]:
        if self.tape is not None:
            return self.tape.step(node, values.__getitem__, torch.float64)
        args, kwargs = node.arguments(values.__getitem__)
        results = asked_for(node.op(*args, **kwargs), args)
        if "empty" in node.name and results[0].is_floating_point():
            results[0].fill_(math.nan)  # or what another kernel wrote there might still be there
        return dict(zip(node.results, results, strict=node.is_view))  # a split must keep its parts


def _resized(
    node: Node, before: Mapping[int, torch.Size], now: Mapping[int, torch.Size], cut: Cut
) -> Node:
    def shortened(size: Any) -> Any:
        if isinstance(size, list):
            return list(map(shortened, size))
        return cut.length if type(size) is int and size == cut.size else size

    given = node.named_arguments
    _require_safe(node, before, now)
    changes = {name: shortened(value) for name, value in given.items() if name in _SIZES}
    if node.reads:
        old, new, result = before[node.reads[0]], now[node.reads[0]], before[node.results[0]]
        if node.op is aten.reshape.default:
            changes = {"shape": _reshaped(old, new, result, cut)}
        elif node.name == "expand":
            kept = zip(old, new, changes["size"][len(result) - len(old) :], strict=True)
            changes["size"][len(result) - len(old) :] = [n if o > 1 else s for o, n, s in kept]
        elif node.name == "slice" and old[given["dim"]] == new[given["dim"]]:
            changes = {}
        elif "HxW" in given:  # a group norm
            changes = {"N": new[0], "C": new[1], "HxW": new[2:].numel()}
    args = [changes.get(name, arg) for name, arg in zip(given, node.args, strict=False)]
    kwargs = {name: changes.get(name, value) for name, value in node.kwargs.items()}
    return replace(node, args=(*args, *node.args[len(args) :]), kwargs=kwargs)


def _require_safe(
    node: Node, before: Mapping[int, torch.Size], now: Mapping[int, torch.Size]
) -> None:
    """These kernels leave it to their callers to check sizes, and would read past their tensors."""
    if not any(word in node.name for word in _UNCHECKED):
        return
    cuts = {pair for value in node.reads for pair in zip(before[value], now[value], strict=True)}
    if len(cuts) > len(dict(cuts)):
        raise ValueError(f"{node.name} would get unequal sizes where it had equal ones")


def _reshaped(old: torch.Size, new: torch.Size, target: torch.Size, cut: Cut) -> list[int]:
    """A reshape's target for a source that was cut. Axes go in groups with equal products."""
    sizes, source = list(target), [(o, n) for o, n in zip(old, new, strict=True) if o > 1]
    waiting = [axis for axis, size in enumerate(target) if size > 1]
    while source:
        (was, is_now), group = source.pop(0), [waiting.pop(0)]
        while was != (product := math.prod(target[axis] for axis in group)):
            if was > product:
                group.append(waiting.pop(0))
            else:
                was, is_now = (a * b for a, b in zip((was, is_now), source.pop(0), strict=True))
        for axis in group:
            if target[axis] == cut.size and math.prod(sizes[a] for a in group) > is_now:
                sizes[axis] = cut.length
        # Otherwise there are fewer of the outermost, such as heads.
        sizes[group[0]], rest = divmod(is_now, math.prod(sizes[axis] for axis in group[1:]))
        if rest:
            raise ValueError("the cut does not keep whole groups")
    return sizes
