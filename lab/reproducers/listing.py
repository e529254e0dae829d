"""A program as Python source."""

import inspect
import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.calls import Call
from lab.arithmetic.internals import OpOverload, schema_returns
from lab.engine.tape.tape import Node
from lab.frontends.pytorch.devices import moved_with_strides
from lab.reproducers.calls import ImportedCall
from lab.reproducers.programs import Program
from lab.reproducers.user_code import literal

_IDLE = {"layout": torch.strided, "pin_memory": False}
_WIDTH = 100


def listing(program: Program, name: str, tensors: Mapping[str, Tensor]) -> str:
    """A function of its tensors. A reference's computes in float64."""
    parameters = list(dict.fromkeys(program.leaves.values()))
    names, numbers, lines, comment = dict(program.leaves), count(1), [], ""
    if program.tape is not None:
        lines += [f"{p} = {p}.cpu().double()" for p in parameters if tensors[p].is_floating_point()]
    for node in program.nodes:
        if (said := program.comments.get(node.results[0], comment)) != comment:
            lines.append(f"# {''.join(filter(str.isprintable, comment := said))}"[: _WIDTH - 4])
        made = [f"t{next(numbers)}" for _ in node.results]
        *before, last = _statements(_in_float64(node, program), names, made)
        lines += [*before, f"{last}  # {list(program.shapes[node.results[0]])}"]
        names = dict(zip(node.results, made, strict=True)) | names  # a leaf keeps its own name
    head = textwrap.fill(f"def {name}({', '.join(parameters)}):", _WIDTH, subsequent_indent=" " * 8)
    return "\n    ".join([head, *lines, f"return {names[program.result]}"]) + "\n"


def helpers(*programs: Program) -> Iterator[str]:
    """The source of each function other than an aten op that the listings call."""
    nodes = [node for program in programs for node in program.nodes]
    yield from (node.op.source for node in nodes if isinstance(node.op, ImportedCall))
    needed = list(dict.fromkeys(node.op for node in nodes if _is_helper(node)))
    for function in needed:
        called = inspect.getclosurevars(function).globals.values()
        needed += [each for each in called if inspect.isfunction(each) and each not in needed]
    yield from map(inspect.getsource, needed)


def as_listed(program: Program, tensors: Mapping[str, Tensor]) -> Tensor:
    """What its listing gives."""
    scope: dict[str, Any] = {"torch": torch, "aten": torch.ops.aten, "math": math}
    sources = *helpers(program), listing(program, "listed", tensors)
    exec("\n".join(["from __future__ import annotations", *sources]), scope)
    result: Tensor = scope["listed"](**{name: tensors[name] for name in program.leaves.values()})
    return result


def _is_helper(node: Node) -> bool:
    """Such as the tape's own functions for a view of memory that was written to."""
    is_tapes = inspect.isfunction(node.op) and node.op.__module__ == "lab.engine.tape.tracing"
    return is_tapes or node.op is moved_with_strides


def _in_float64(node: Node, program: Program) -> Node:
    if program.tape is None or node.results[0] not in program.tape.floats:
        return node
    has_dtype = "dtype" in node.kwargs or (not node.reads and "dtype" in node.named_arguments)
    return replace(node, kwargs=node.kwargs | {"dtype": torch.float64}) if has_dtype else node


def _statements(node: Node, names: Mapping[int, str], made: list[str]) -> Iterator[str]:
    """An op that writes in place gets copies, as it does on the tape."""
    spelt: dict[int, str] = {}

    def stand_in(value: int) -> Tensor:
        spelt[id(tensor := torch.empty(0))] = names[value]
        return tensor

    args, kwargs = node.arguments(stand_in)
    written = Call(node.aten, tuple(args), kwargs).written() if node.op is not node.aten else []
    returned = made[: len(made) - len(written)]
    for tensor, name in zip(written, made[len(returned) :], strict=True):
        yield f"{name} = {spelt[id(tensor)]}.clone()"
        spelt[id(tensor)] = name
    idle = _IDLE | ({} if node.reads else {"device": torch.device("cpu")})
    given = [literal(arg, spelt) for arg in args]
    given += [f"{k}={literal(v, spelt)}" for k, v in kwargs.items() if idle.get(k, ...) != v]
    yield f"{_targets(node, returned, args)}{_name(node)}({', '.join(given)})"


def _targets(node: Node, made: list[str], args: list[Any]) -> str:
    if not made:
        return ""
    returns = schema_returns(node.aten) if isinstance(node.aten, OpOverload) else ["Tensor"]
    mask, names = args[-1] if args else None, iter(made)
    if len(returns) > 1 and isinstance(mask, list) and len(mask) == len(returns):
        made = ["_" if is_wanted is False else next(names) for is_wanted in mask]
    return f"{', '.join(made)} = " if returns == ["Tensor"] or made[1:] else f"({made[0]},) = "


def _name(node: Node) -> str:
    if isinstance(node.aten, OpOverload):
        return str(node.aten).removesuffix(".default")
    if isinstance(node.op, ImportedCall):
        return "call"
    return node.op.__name__ if _is_helper(node) else f"aten.{node.name}"
