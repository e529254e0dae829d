"""Tables that a candidate stores rounded and that meet positions, as rotary frequencies do.

`model.bfloat16()` rounds them with the weights, and their error then grows with the position. The
layers are judged on such a table as it is stored, so that it hides no wrong formula. The outputs
are judged on the reference's own, so that the loss counts where it moves them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from lab.engine.tape.tape import Piece, Tape
from lab.engine.tape.trace import Trace


@dataclass(frozen=True)
class PositionTable:
    """One stored vector of the reference."""

    name: str
    value: int  # on the tape
    exact: Tensor  # the reference's own
    rounded: Tensor  # as the candidate stores it
    last_position: int


def position_tables(
    trace: Trace, rounded: Mapping[str, tuple[Tensor, Tensor]]
) -> list[PositionTable]:
    """Those of some tables, given exact and rounded, that meet positions.

    Their steps are marked on the tape as ones that stay wide.
    """
    tape, found = trace.tape, []
    for name, versions in rounded.items():
        steps, last_position = _follow(tape, trace.weights[name])
        if last_position:
            tape.tables.update(steps)
            found.append(PositionTable(name, trace.weights[name], *versions, last_position))
    return found


def _follow(tape: Tape, table: int) -> tuple[set[int], int]:
    """The values made from a table without data, and the largest whole number that it meets."""
    steps, last_position = {table}, 0
    for node in tape.nodes:
        others = set(node.reads) - steps
        if len(others) == len(set(node.reads)) or not others & tape.floats <= tape.tables:
            continue
        steps.update(tape.floats.intersection(node.results))
        for value in () if last_position else others & tape.floats:
            operand = Piece.of(tape, {"": value}, {})()[""]
            if (
                operand.is_floating_point()
                and operand.numel()
                and operand.eq(operand.round()).all()
            ):
                last_position = int(operand.nan_to_num(0, 0, 0).abs().max())
    return steps, last_position
