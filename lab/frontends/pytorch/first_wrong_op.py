"""Which of the candidate's ops is the first to depart from the reference, and on which line.

The search walks back from the wrong tensor, and stops at each value that the reference has too.
So the steps of an equivalent spelling, which rejoin the reference, are never reached.
That op is then run again on the reference's operands. If this mends it, it is right in itself, and
the fault is in the line that rearranged an operand, left out a step or handed over another tensor.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice, product, takewhile
from operator import eq

from torch import Tensor

from lab.engine.tape.tape import Node
from lab.frontends.pytorch.counterparts import Counterparts
from lab.frontends.pytorch.op_log import Op, ancestors
from lab.frontends.pytorch.source_lines import Stack

_COMMUTING = ("add", "mul")
_MOST_RERUNS = 32  # of one op


@dataclass(frozen=True)
class Blame:
    op: Op
    stack: Stack  # its own, or the outer calls of it if the fault is in one of those


@dataclass(frozen=True)
class Search:
    counterparts: Counterparts
    reference_stacks: Sequence[Stack]  # by each node's position on the tape

    def first_wrong_op(self, last: Op, result: int, reader: Op | None) -> Blame | None:
        """`last` made the wrong tensor for `reader`. The reference has it as the value `result`."""
        strays = ancestors(last, lambda op: self.counterparts.of(op, any_layout=True) is not None)
        computing = [op for op in strays if not op.is_move and op.stack]
        # A mask or a table may be spelt otherwise and never rejoin, so ops on data come first.
        if first := next(iter(self._on_data(computing, strays) or computing), None):
            if self._works_in_pieces(first, computing):
                return None
            return self._in_operands(first) or Blame(first, first.stack)
        nodes = self.counterparts.site.piece.tape.readers.get(result)
        readers = (reader, nodes[0]) if reader and nodes else None
        blame = self._misplaced(last) or self._skipped(last, result, readers)
        # A right value in the place of another says nothing against the line that made it.
        is_suspect = bool(last.stack) and self.counterparts.of(last) is None
        return blame or (Blame(last, last.stack) if is_suspect else None)

    def _works_in_pieces(self, op: Op, strays: Sequence[Op]) -> bool:
        """Whether an op that the reference lacks also runs on other data, such as the next tile.

        Right code has no counterpart there either, so the first such op is no evidence.
        """
        repeats = (each for each in strays if (each.name, each.stack) == (op.name, op.stack))
        is_apart = any(op not in ancestors(each, lambda _: False) for each in repeats)
        return is_apart and self._same_op(op) is None

    def _on_data(self, ops: Sequence[Op], strays: Sequence[Op]) -> list[Op]:
        """Those of the ops that depend on an activation, through any of the strays."""
        reached: set[Op] = set()
        for op in strays:
            if any(operand in reached or self._is_activation(operand) for operand in op.operands):
                reached.add(op)
        return [op for op in ops if op in reached]

    def _is_activation(self, op: Op) -> bool:
        value = self.counterparts.of(op, any_layout=True)
        return value is not None and self.counterparts.site.is_data(value)

    def _in_operands(self, op: Op) -> Blame | None:
        """The fault in an operand, if the op is right in itself."""
        node, reads = self._same_op(op) or (None, ())
        values = self.counterparts.site.values
        wrong = {i: read for i, read in enumerate(reads) if not self._holds(op.operands[i], read)}
        if (index := self._operand_at_fault(op, wrong)) is None:
            is_in_large_weight = not wrong and any(read not in values for read in reads)
            return Blame(op, _outside_shared_code(op)) if is_in_large_weight else None
        operand = op.operands[index]
        if node is None or index not in wrong:
            return self._misplaced(self._reordering_step(operand))
        is_reordered = self._is_reordered(operand, wrong[index])
        moved = self._reordering_step(operand) if is_reordered else operand
        # If all its operands are in another layout, that may be the candidate's own and be right.
        blame = self._misplaced(moved, may_be_computed=len(wrong) < len(reads))
        blame = blame or self._skipped(operand, wrong[index], (op, node))
        return blame or Blame(op, _outside_shared_code(op, operand))

    def _operand_at_fault(self, op: Op, wrong: dict[int, int]) -> int | None:
        """The first of the fewest operands for which tensors of the reference mend the op.

        `wrong` has what the reference's same op reads instead, by the operand's index.
        """
        found = self.counterparts
        options = {index: [found.site.values[read]] for index, read in wrong.items()}
        for index, operand in enumerate(op.operands):
            if operand.is_move and operand.value is not None and found.of(operand) is None:
                others = [tensor for _, tensor in found.reorderings(operand.value)]
                options[index] = [*options.get(index, ()), *others[:3]]
        for stand_ins in islice(_fewest_first(options), _MOST_RERUNS):
            if any(map(found.has, op.results_with(stand_ins))):
                return min(stand_ins)
        return None

    def _reordering_step(self, op: Op) -> Op:
        """The op, or the one before the reshapes and copies that end in it."""
        while op.is_move and len(op.operands) == 1:
            given, made = op.operands[0].value, op.value
            if given is None or made is None or not self.counterparts.are_close(made, given):
                break
            op = op.operands[0]
        return op

    def _misplaced(self, op: Op, *, may_be_computed: bool = False) -> Blame | None:
        """The first step that made a wrong table, or put right activations in a wrong order."""
        strays = ancestors(op, lambda each: self.counterparts.of(each) is not None)
        computed = self._on_data([each for each in strays if not each.is_move], strays)
        if computed and not may_be_computed:
            return None
        steps = computed or [each for each in strays if self._reordering_step(each) is each]
        return next((Blame(each, each.stack) for each in steps if each.stack), None)

    def _skipped(self, op: Op, wanted: int, reader: tuple[Op, Node] | None) -> Blame | None:
        """The line that lacks a step, if the reference goes on from this op's result to `wanted`.

        It is the line of the op before the gap or of the op after it, whichever the reference has
        nearer to the missing step.
        """
        steps = self._steps_between(op, wanted)
        if not steps or not self.reference_stacks:
            return None
        producers, stacks = self.counterparts.site.piece.tape.producers, self.reference_stacks
        before = producers.get(self.counterparts.of(op) or -1)
        while before and before.is_view:
            before = producers.get(before.reads[0])
        op = _maker(op)
        sides = [(*reader, steps[-1], op)] if reader else []
        options = []
        for own, node, step, given in [*sides, (op, before, steps[0], None)] if before else sides:
            beside, missing = stacks[node.position], stacks[step.position]
            depth = len(own.stack) - max(len(beside) - len(missing), 0)
            if depth > 0:
                stack = _outside_shared_code(own, given)[:depth]
                options.append((_nearness(beside, missing), Blame(own, stack)))
        return max(options, key=lambda option: option[0], default=(0, None))[1]

    def _steps_between(self, op: Op, wanted: int) -> list[Node]:
        """The reference's ops that lead from a candidate's value to a later one."""
        if (start := self.counterparts.of(op)) is None:
            return []
        piece, reached, steps = self.counterparts.site.piece, {start}, []
        for node in piece.tape.between({start, *piece.feeds}, [wanted]):
            if not reached.isdisjoint(node.reads):
                reached.update(node.results)
                steps.append(node)
        return [node for node in steps if not node.is_view]

    def _same_op(self, op: Op) -> tuple[Node, tuple[int, ...]] | None:
        """The reference's op of that kind with the most alike operands, and what it reads."""
        site = self.counterparts.site
        shapes = [tuple(each.value.shape) for each in op.operands if each.value is not None]
        scores = {
            (node, reads): sum(map(self._likeness, op.operands, reads))
            for node in site.nodes(op.name)
            for reads in ((node.reads, node.reads[::-1]) if op.name in _COMMUTING else [node.reads])
            if len(reads) == len(op.operands) and [*map(site.shape, reads)] == shapes
        }
        best = max(scores, key=scores.__getitem__, default=None)
        return best if best and scores[best] else None

    def _likeness(self, operand: Op, read: int) -> int:
        """3 for the same tensor, 2 for its values in another order, 1 for an ancestor of it."""
        if self._holds(operand, read):
            return 3
        if self._is_reordered(operand, read):
            return 2
        return 1 if self._steps_between(operand, read) else 0

    def _is_reordered(self, operand: Op, read: int) -> bool:
        expected = self.counterparts.site.values[read]
        if operand.value is None or expected.is_complex():
            return False
        in_order = (each.flatten().sort().values for each in (operand.value, expected))
        return self.counterparts.are_close(*in_order)

    def _holds(self, operand: Op, read: int) -> bool:
        """Large weights are not kept, and are taken to agree."""
        expected = self.counterparts.site.values.get(read)
        if operand.value is None or expected is None:
            return True
        return self.counterparts.are_close(operand.value, expected)


def _fewest_first(options: dict[int, list[Tensor]]) -> Iterator[dict[int, Tensor]]:
    """Each way to take one option for some of the indices."""
    for count in range(1, len(options) + 1):
        for indices in combinations(options, count):
            for tensors in product(*(options[index] for index in indices)):
                yield dict(zip(indices, tensors, strict=True))


def _maker(op: Op) -> Op:
    """The op, or the one before the moves that end in it."""
    while op.is_move and len(op.operands) == 1 and op.operands[0].stack:
        op = op.operands[0]
    return op


def _outside_shared_code(op: Op, operand: Op | None = None) -> Stack:
    """The calls that led to an op, without the lines that were right when called from elsewhere.

    A wrong activation is followed out of all such calls, but not out of the one that made it.
    """
    earlier = {each.stack for each in ancestors(op, lambda _: False)} - {op.stack}
    shared = {_common_length(op.stack[::-1], stack[::-1]) for stack in earlier} - {0}
    if not shared:
        return op.stack
    if operand is None or (maker := _maker(operand)).is_move:  # a weight or an input
        return op.stack[: max(len(op.stack) - min(shared), 1)]
    return op.stack[: max(len(op.stack) - max(shared), _common_length(op.stack, maker.stack) + 1)]


def _common_length(first: Stack, second: Stack) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


def _nearness(first: Stack, second: Stack) -> int:
    """2 if one ran within the other's line, 1 if within the same function, and else 0."""
    depth = min(len(first), len(second))
    if first[:depth] == second[:depth]:
        return 2
    return int(first[: depth - 1] == second[: depth - 1] and len(second) == depth)
