"""After a mismatch: the candidate's first wrong line, and its ops beside the reference's."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import zip_longest

import torch
from torch import Tensor

from lab.arithmetic.internals import dispatch_modes
from lab.engine.budget.reference import Tensors
from lab.engine.causes.mistakes import Site
from lab.engine.judge.driver import Examination
from lab.engine.judge.measures import relative_error, roundoff_level
from lab.engine.layers.alignment import TapeRegion
from lab.engine.tape.masks import Mask
from lab.engine.tape.tape import Node, Piece
from lab.engine.tape.trace import Forward, Trace, trace
from lab.engine.tape.tracing import Tracer
from lab.engine.thresholds import THRESHOLDS as T
from lab.frontends.pytorch.counterparts import Counterparts
from lab.frontends.pytorch.explanations import telling_fault
from lab.frontends.pytorch.first_wrong_op import Blame, Search
from lab.frontends.pytorch.op_log import Op, ancestors, are_identical, ops_around
from lab.frontends.pytorch.source_lines import Stack, source_line, user_stack
from lab.frontends.pytorch.trial import Trial
from lab.results import SourceLine, Table, Verdict

_LONGEST = 1024  # ops of the reference; each of the candidate's is held against them all
_SHOWN = 20  # rows on each side of the first wrong op
_COPIES = ("_to_copy", "clone", "detach", "_unsafe_view")


@dataclass(frozen=True)
class Departure:
    source: SourceLine
    ops: Table


@dataclass(frozen=True)
class _Fault:
    """A wrong tensor of the candidate, and the piece of the reference that it should equal."""

    site: Site
    tensor: Tensor  # as the candidate holds it
    error: float  # relative
    roundoff: float
    mask: Mask
    taps: Mapping[int, Tensor]  # the candidate's earlier tensors, by the values pinned to them
    is_argument: bool = False  # whether it was seen as a layer received it


def find_departure(new_trial: Callable[[], Trial], found: Examination) -> Departure | None:
    """None where the candidate's ops cannot be followed, or rounding would blur the place."""
    try:
        return _departure(new_trial(), found)
    except Exception:  # the verdict stands without a line, whatever users' code does in a rerun
        return None


def _departure(trial: Trial, found: Examination) -> Departure | None:
    reference, stacks = _traced_with_lines(trial)
    fault = _in_layer(found) if found.first_fault else _in_results(trial, found, reference)
    if fault is None or len(fault.site.steps) > _LONGEST:
        return None
    if fault.error < T.departs * fault.roundoff:
        return None
    last, reader = ops_around(fault.tensor, trial.rerun, trial.seed)
    if last is None:
        return None
    if _names(reference.tape.nodes) != _names(fault.site.trace.tape.nodes):
        stacks = []  # of another tape
    # Midway between rounding and the fault, but a fault may start far smaller than it ends.
    midway = math.sqrt(fault.error * fault.roundoff)
    tolerance = min(midway, max(T.departs**2 * fault.roundoff, T.tight_least))
    search = Search(Counterparts(fault.site, tolerance, fault.mask, fault.taps), stacks)
    (result,) = fault.site.piece.results.values()
    blame = search.first_wrong_op(last, result, reader if fault.is_argument else None)
    if blame is None:
        return None
    return Departure(source_line(blame.stack[-1]), _ops_table(search, last, blame))


def _traced_with_lines(trial: Trial) -> tuple[Trace, list[Stack]]:
    """The reference on tape, and the lines that ran each of its nodes."""
    reference, stacks = trial.definition.traceable(trial.mask), list[Stack]()
    caller = sys._getframe()

    def run(dtype: torch.dtype, forward: Forward) -> Tensors:
        (tracer,) = (mode for mode in dispatch_modes() if isinstance(mode, Tracer))
        scope = tracer.scope
        stacks.clear()

        def noting_lines() -> str:  # the tracer asks for the scope once for each node
            stacks.append(user_stack(caller))
            return scope()

        tracer.scope = noting_lines
        return reference.run(dtype, forward)

    dtype = torch.float64 if trial.arithmetic.storage == "fp64" else torch.float32
    taps = trial.run.taps, trial.run.output_taps
    return trace(replace(reference, run=run), trial.seed, dtype, *taps), stacks


def _in_layer(found: Examination) -> _Fault | None:
    finding = telling_fault(found.layers)
    if finding is None or not isinstance(region := finding.region, TapeRegion):
        return None
    site, pinned = region.site, region.alignment.pinned
    earlier = {value: pinned[value].held for value in sorted(region.pins) if value < site.value}
    return _Fault(
        Site(_with_side_branches(region), region.setting.trace),
        site.held[0] if site.held else site.actual(),
        finding.own,
        region.roundoff,
        region.setting.mask,
        {value: held[0] for value, held in earlier.items() if held},
        is_argument=site.tap is not None and not site.tap.is_result,
    )


def _with_side_branches(region: TapeRegion) -> Piece:
    """The region and the ops that ran in between, whose results the candidate may read."""
    piece, tape = region.piece, region.piece.tape
    feeds = (tape.activations - tape.tables).intersection(piece.feeds)
    first = min((tape.producers[value].position for value in feeds), default=None)
    if first is None or not piece.nodes or piece.nodes[-1].position - first > _LONGEST // 4:
        return piece
    between = [node.results[0] for node in tape.nodes[first : piece.nodes[-1].position]]
    wider = Piece.of(
        tape, {**{f"#{value}": value for value in between}, **piece.results}, region.pins
    )
    return replace(wider, results=piece.results)


def _in_results(trial: Trial, found: Examination, reference: Trace) -> _Fault | None:
    """For a kernel, which has no layers. A model whose layers all pass has no one wrong line."""
    wrong = (tensor.name for tensor in found.whole.tensors if tensor.verdict is Verdict.MISMATCH)
    name = next(wrong, None)
    if found.layers.findings or name not in reference.results or name not in trial.run.results:
        return None
    piece, actual = reference.whole([name]), trial.run.results[name]
    if actual.shape != reference.tape.shapes[reference.results[name]]:
        return None
    sides = (trial.finish(name, tensor.cpu()) for tensor in (actual, piece()[name]))
    roundoff = roundoff_level(trial.arithmetic, piece.longest_sum)
    # The candidate may make this result from steps that the reference takes only for the others.
    wider = replace(reference.whole(list(reference.results)), results=piece.results)
    site = Site(wider if len(wider.nodes) <= _LONGEST else piece, reference)
    return _Fault(site, actual, relative_error(*sides), roundoff, trial.mask, {})


def _names(ops: Sequence[Node] | Sequence[Op]) -> list[str]:
    return [op.name for op in ops]


def _ops_table(search: Search, last: Op, blame: Blame) -> Table:
    pairs = list(_side_by_side(search, last, blame.op))
    middle = next(index for index, (op, _) in enumerate(pairs) if op is blame.op)
    stacks, rows = search.reference_stacks, []
    for op, node in pairs[max(middle - _SHOWN, 0) : middle + _SHOWN + 1]:
        own = blame.stack if op is blame.op else op.stack if op else ()
        rows.append(
            (
                _value_cell(search, op, blame) if op else "",
                op.name if op else "",
                _line_cell(own),
                node.name if node else "",
                _line_cell(stacks[node.position] if node and stacks else ()),
            )
        )
    return Table(
        name="ops",
        title="The culprit's ops beside the reference's",
        section="Ops",
        help="A value agrees if the reference has it too, in any layout. Views are left out.",
        columns=("value", "candidate", "candidate's line", "reference", "reference's line"),
        rows=tuple(rows),
    )


def _side_by_side(search: Search, last: Op, blamed: Op) -> Iterator[tuple[Op | None, Node | None]]:
    """The region's ops on both sides, lined up by name."""
    taps, site = search.counterparts.taps.values(), search.counterparts.site

    def is_tap(op: Op) -> bool:
        return op.value is not None and any(are_identical(op.value, tap) for tap in taps)

    working = (op for op in ancestors(last, is_tap) if op.stack and not op.is_view)
    ops = sorted({blamed, *(op for op in working if op.name not in _COPIES)}, key=_position)
    region = site.piece.tape.between(site.piece.feeds, site.piece.results.values())
    nodes = [node for node in region if not node.is_view]
    matcher = SequenceMatcher(None, _names(ops), _names(nodes), autojunk=False)
    for _, op_from, op_to, node_from, node_to in matcher.get_opcodes():
        yield from zip_longest(ops[op_from:op_to], nodes[node_from:node_to])


def _position(op: Op) -> int:
    return op.position


def _value_cell(search: Search, op: Op, blame: Blame) -> str:
    if op is blame.op:
        return "✗ departs"
    if search.counterparts.of(op, any_layout=True) is not None:
        return "agrees"
    return "differs" if op.position > blame.op.position else "its own"


def _line_cell(stack: Stack) -> str:
    if not stack:
        return ""
    source = source_line(stack[-1])
    return f"{source.line}: {source.text}"
