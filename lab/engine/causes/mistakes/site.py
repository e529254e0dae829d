"""A piece of the reference in which to look for a mistake, and ways to make one there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from torch import Tensor

from lab.engine.tape.tape import PRODUCTS, Node, Piece
from lab.engine.tape.trace import Trace

_DEEP = 12  # matmuls; in a longer piece only mistakes that every layer shares are tried
_KEPT = 2**28  # elements, shared out among the values that are kept to recognise a formula by
_WORK = 2**28  # elementwise steps that one general hypothesis may spend: about half a second
_WORK_PER_OP = 2**15  # what calling an op costs, in the same steps
_LEAST_RUNS = 8  # that a general hypothesis gets, however large the piece
_Option = TypeVar("_Option")


@dataclass(frozen=True)
class Site:
    """Values are numbers on the tape."""

    piece: Piece
    trace: Trace
    own_weights: Mapping[str, Tensor] = field(default_factory=dict)  # the candidate's, by name
    losses: tuple[int, ...] = ()  # how many rows each of the candidate's loss functions was given
    nearby: Mapping[int, Tensor] = field(default_factory=dict)  # the candidate's latest tensors
    as_held: Mapping[int, Tensor] = field(default_factory=dict)  # feeds, with no columns reordered
    quantised: Callable[[str, Tensor], Tensor] | None = None  # a weight in its declared format

    @property
    def held_edits(self) -> dict[int, Callable[[Tensor], Tensor]]:
        """Edits that give the piece its feeds `as_held`."""
        return {v: partial(lambda held, _: held.double(), t) for v, t in self.as_held.items()}

    @cached_property
    def are_exchanged(self) -> bool:
        """Whether the feeds `as_held` are two, each in the other's place."""
        held = [tensor.double() for tensor in self.as_held.values()]
        feeds = [self.piece.feeds[value].double() for value in reversed(list(self.as_held))]
        return len(held) == 2 and all(map(Tensor.equal, held, feeds))

    def nodes(self, *names: str) -> list[Node]:
        """Those that run any of these aten ops."""
        return [node for node in self.piece.nodes if node.name in names]

    def calling(self, op: Callable[..., Any], *names: str) -> Iterator[Piece]:
        """The piece with `op(original, *args, **kwargs)` for these aten ops, if it has any."""
        if nodes := self.nodes(*names):
            yield self.with_ops({node: partial(op, node.op) for node in nodes})

    def with_ops(self, ops: Mapping[Node, Callable[..., Any]]) -> Piece:
        return replace(self.piece, ops=ops)

    def with_edits(self, edits: Mapping[int, Callable[[Tensor], Tensor]]) -> Piece:
        return replace(self.piece, edits=edits)

    def with_formulas(
        self, formulas: Iterable[tuple[int, int, Callable[[Tensor], Tensor]]]
    ) -> Piece:
        """For each (x, y, f), the value y is f of the earlier value x."""
        seen: dict[int, Tensor] = {}

        def keep(value: int, tensor: Tensor) -> Tensor:
            seen[value] = tensor
            return tensor

        edits: dict[int, Callable[[Tensor], Tensor]] = {}
        for x, y, formula in formulas:
            edits.setdefault(x, partial(keep, x))
            edits[y] = partial(
                lambda x, y, f, own: keep(y, f(seen[x]).reshape(own.shape)), x, y, formula
            )
        return self.with_edits(edits)

    @cached_property
    def values(self) -> dict[int, Tensor]:
        """The activations and tables of one float64 run, but for the largest."""
        found: dict[int, Tensor] = {}

        def keep(value: int, tensor: Tensor) -> Tensor:
            found[value] = tensor
            return tensor

        tape = self.piece.tape
        sizes = {value: tape.shapes[value].numel() for value in self.used}
        computed, most = tape.activations | tape.tables, _KEPT // max(len(sizes), 16)
        wanted = [v for v, n in sizes.items() if n <= (most if v in computed else 2**14)]
        self.with_edits({value: partial(keep, value) for value in wanted})()
        return found

    @cached_property
    def used(self) -> list[int]:
        """Every value that the piece reads or makes, in order."""
        return sorted(
            {value for node in self.piece.nodes for value in (*node.reads, *node.results)}
        )

    @cached_property
    def weights(self) -> dict[str, int]:
        """The reference's parameters and buffers that the piece reads."""
        stored = self.piece.tape.leaves.keys() & self.used
        return {name: value for name, value in self.trace.weights.items() if value in stored}

    @cached_property
    def steps(self) -> list[Node]:
        """The nodes that compute floats, as opposed to views and indices."""
        floats = self.piece.tape.floats
        return [n for n in self.piece.nodes if not n.is_view and n.results[0] in floats]

    def affordable(self, options: Sequence[_Option], runs: int = 1) -> list[_Option]:
        """The first options that there is time to try, if each takes so many runs of the piece."""
        shapes, length = self.piece.tape.shapes, self.piece.longest_sum
        work = _WORK_PER_OP * max(len(self.piece.nodes), 8)
        work += sum(shapes[value].numel() for value in self.weights.values())
        for node in self.steps:
            # A matmul does some sixteen terms of its sums in the time of one elementwise step.
            work += shapes[node.results[0]].numel() * (1 + length // 16 * (node.name in PRODUCTS))
        return list(options[: max(_WORK // work, _LEAST_RUNS) // runs])

    def op_name(self, node: Node) -> str:
        """With its number, if the piece has several of the kind."""
        name = node.name.strip("_").removeprefix("native_")
        same = self.nodes(node.name)
        return f"{name} number {same.index(node) + 1}" if node in same and len(same) > 1 else name

    def called(self, value: int) -> str:
        """Words for a value: a weight's or a layer's name, or else the op that made it."""
        tape = self.piece.tape
        while True:
            if value in self._names:
                return self._names[value]
            if value in (inputs := sorted(tape.activations & tape.leaves.keys())):
                return f"input number {inputs.index(value) + 1}" if inputs[1:] else "the input"
            if (node := tape.producers.get(value)) is None:
                return f"the tensor of shape {list(self.shape(value))}"
            if not node.is_view:
                return f"the result of {self.op_name(node)}"
            value = node.reads[0]

    @cached_property
    def _names(self) -> dict[int, str]:
        named = (*reversed(self.trace.layers.items()), *self.trace.weights.items())
        return {value: name for name, value in named}

    @cached_property
    def is_deep(self) -> bool:
        return len(self.nodes(*PRODUCTS)) > _DEEP

    @cached_property
    def is_backward(self) -> bool:
        return any(node.is_backward for node in self.piece.nodes)

    def producer(self, value: int) -> Node | None:
        """The node that makes a value within the piece."""
        return None if value in self.piece.feeds else self.piece.tape.producers.get(value)

    def ancestors(self, value: int, through: Callable[[Node], bool]) -> list[int]:
        """A value and those that it comes from by some kinds of node, the latest first."""
        found, pending = set(), [value]
        while pending:
            if (each := pending.pop()) not in found:
                found.add(each)
                if (node := self.producer(each)) and through(node):
                    pending += node.reads
        return sorted(found, reverse=True)

    def shape(self, value: int) -> tuple[int, ...]:
        return tuple(self.piece.tape.shapes[value])

    def is_data(self, value: int) -> bool:
        tape = self.piece.tape
        return value in tape.floats and value in tape.activations and value not in tape.tables
