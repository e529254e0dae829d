"""Branches and loops, and the sequences in which loops collect their results."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lab.files import limits
from lab.frontends.onnx.rules.table import Body, integers, rule

_ENDLESS = 10**30


@rule("If")
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Any]:
    return (then_branch if condition else else_branch)()


@rule("Loop")
def loop(most: Tensor | None, condition: Tensor | None, *state: Any, body: Body) -> list[Any]:
    """The last state, and then each scan output with a first axis for the trips."""
    carried, trips = list(state), []
    goes_on, held = torch.tensor(True) if condition is None else condition, 0
    for trip in count() if most is None else range(int(most)):
        if not goes_on:
            break
        if trip == 1 and not body.can_stop:
            limits.STEPS.check(_ENDLESS if most is None else int(most), "A loop of the model")
        goes_on, *results = body(torch.tensor(trip), goes_on, *carried)
        carried, scanned = results[: len(state)], results[len(state) :]
        trips.append(scanned)
        held += sum(tensor.numel() for tensor in scanned)
        limits.check_elements(held, "What a loop of the model collects")
    return carried + _stacked(trips, body, 1 + len(state))


@rule("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Any]:
    kept = len(inputs) - num_scan_inputs
    state, sliced, trips = list(inputs[:kept]), list(inputs[kept:]), []
    for index, axis in enumerate(scan_input_axes):
        sliced[index] = sliced[index].movedim(axis, 0)
    for slices in zip(*_reversed(sliced, scan_input_directions), strict=True):
        results = body(*state, *slices)
        state = results[:kept]
        trips.append(results[kept:])
    stacks = _reversed(_stacked(trips, body, kept), scan_output_directions)
    for index, axis in enumerate(scan_output_axes):
        stacks[index] = stacks[index].movedim(0, axis)
    return state + stacks


def _stacked(trips: list[list[Tensor]], body: Body, first: int) -> list[Tensor]:
    if not trips:
        return body.no_results()[first:]
    return [torch.stack(each) for each in zip(*trips, strict=True)]


def _reversed(stacks: list[Tensor], directions: Sequence[int]) -> list[Tensor]:
    flags = directions or [0] * len(stacks)
    return [stack.flip(0) if flag else stack for stack, flag in zip(stacks, flags, strict=True)]


# A sequence is a list of tensors. A rule that makes one returns it as its only output.


@rule("SequenceEmpty", "SequenceConstruct")
def sequence_of(*tensors: Tensor, dtype: int = 0) -> tuple[list[Tensor]]:
    return (list(tensors),)


@rule("SequenceInsert")
def insert(sequence: list[Tensor], x: Tensor, place: Tensor | None = None) -> tuple[list[Tensor]]:
    at = len(sequence) if place is None else int(place)
    return ([*sequence[:at], x, *sequence[at:]],)


@rule("SequenceErase")
def erase(sequence: list[Tensor], place: Tensor | None = None) -> tuple[list[Tensor]]:
    left = list(sequence)
    del left[-1 if place is None else int(place)]
    return (left,)


@rule("SequenceAt")
def element(sequence: list[Tensor], place: Tensor) -> Tensor:
    return sequence[int(place)]


@rule("SequenceLength")
def length(sequence: list[Tensor]) -> Tensor:
    return torch.tensor(len(sequence))


@rule("ConcatFromSequence")
def joined(sequence: list[Tensor], axis: int, new_axis: int = 0) -> Tensor:
    return (torch.stack if new_axis else torch.cat)(sequence, axis)


@rule("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1
) -> tuple[list[Tensor]]:
    if split is None:
        return (list(x.split(1, axis) if keepdims else x.unbind(axis)),)
    return (list(x.split(integers(split) if split.ndim else int(split), axis)),)
