"""Hypotheses that need no template: any one step, operand or value of the region is otherwise."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lab.engine.causes.fitting import Rank
from lab.engine.causes.mistakes.site import Site
from lab.engine.causes.mistakes.table import Variant, known_mistake
from lab.engine.tape.tape import Node, Piece, Read
from lab.results.fixes import FIXES

_RUNS_TO_FIT = 5  # that a wrong hypothesis with a parameter takes, on average


@known_mistake("missing_step", "", "Add that step.")
def missing_step(site: Site) -> Iterator[Variant]:
    """An op gives one of its operands back unchanged.

    One line of code may run several times, so ops with the same arguments are also left out
    together.
    """
    alike: dict[tuple[str, int, str], list[Node]] = {}
    for node in reversed(site.steps):
        constants = repr([each for each in node.args if not isinstance(each, Read | list)])
        for slot, value in enumerate(node.reads):
            result = node.results[0]
            is_passed = site.shape(value) == site.shape(result) and value in site.piece.tape.floats
            if is_passed and site.is_data(value) == site.is_data(result):
                alike.setdefault((node.name, slot, constants), []).append(node)
    together = [(nodes, slot) for (_, slot, _), nodes in alike.items() if len(nodes) > 1]
    singly = [([node], slot) for (_, slot, _), nodes in alike.items() for node in nodes]
    for nodes, slot in site.affordable([*singly, *together]):
        skipped = [(node.reads[slot], node.results[0], torch.clone) for node in nodes]
        text = f"it leaves out the reference's {_step(site, nodes, slot)}"
        yield Variant(partial(site.with_formulas, skipped), text, rank=Rank.GENERAL)


def _step(site: Site, nodes: Sequence[Node], kept: int) -> str:
    """Words for ops that are left out, and for what they would have brought in."""
    node = nodes[0]
    others = [f"{each:.4g}" for each in node.args if type(each) in (int, float)]
    if len(nodes) == 1:
        others += [site.called(value) for slot, value in enumerate(node.reads) if slot != kept]
    op = site.op_name(node) if len(nodes) == 1 else f"{len(nodes)} calls of {node.name}"
    word = {"mul": "by", "div": "by", "add": "of", "sub": "of"}.get(node.name)
    return f"{op} {word} {others[0]}" if word and others else op


@known_mistake("wrong_tensor", "", "Give that step the tensor that the reference gives it.")
def wrong_tensor(site: Site) -> Iterator[Variant]:
    """An op reads another activation of the same size, as when one variable stands for another."""
    tensors = {**site.values, **{value: tensor.double() for value, tensor in site.nearby.items()}}
    distinct: dict[tuple[int, int, bytes], int] = {}
    for value, tensor in sorted(tensors.items()):
        if site.is_data(value) and tensor.ndim:
            sample = tensor.flatten()[:: max(tensor.numel() // 61, 1)]
            distinct.setdefault((tensor.numel(), tensor.shape[-1], sample.numpy().tobytes()), value)
    options = [
        (node, value, other)
        for node in site.steps
        for value in dict.fromkeys(filter(site.is_data, node.reads))
        for other in distinct.values()
        if other < node.results[0] and other != value and _could_stand_for(site, other, value)
    ]
    options.sort(key=lambda option: abs(option[1] - option[2]))
    for node, value, other in site.affordable(options):
        op = partial(_with_operand, node, value, tensors[other].reshape(site.shape(value)))
        text = (
            f"its {site.op_name(node)} reads {site.called(other)}, "
            f"where the reference's reads {site.called(value)}"
        )
        yield Variant(partial(site.with_ops, {node: op}), text, rank=Rank.SEARCHED)


def _could_stand_for(site: Site, other: int, value: int) -> bool:
    shapes = site.piece.tape.shapes
    return (
        shapes[other].numel() == shapes[value].numel() and shapes[other][-1:] == shapes[value][-1:]
    )


def _with_operand(node: Node, value: int, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run a node with another tensor wherever it reads one value."""

    def replaced(recorded: Any, given: Any) -> Any:
        if isinstance(recorded, list):
            return list(map(replaced, recorded, given))
        return other if recorded == Read(value) else given

    return node.op(*map(replaced, node.args, args), **kwargs)


@known_mistake("constant_factor", "", FIXES["constant_factor"])
def extra_factor(site: Site) -> Iterator[Variant]:
    for value in _inner_values(site):
        text = f"it behaves as if {site.called(value)} were multiplied by {{}}"
        yield Variant(partial(_altered, site, torch.mul, value), text, (1.0,), rank=Rank.SEARCHED)


@known_mistake("constant_offset", "", FIXES["constant_offset"])
def extra_offset(site: Site) -> Iterator[Variant]:
    for value in _inner_values(site):
        text = f"it behaves as if {{}} were added to {site.called(value)}"
        yield Variant(partial(_altered, site, torch.add, value), text, (0.0,), rank=Rank.SEARCHED)


def _inner_values(site: Site) -> list[int]:
    """What the region receives and computes, the latest first. Its results are left to patterns."""
    received = [v for v in site.used if site.is_data(v) and not site.producer(v)]
    computed = {node.results[0] for node in site.steps} - set(site.piece.results.values())
    inner = sorted({*received, *computed}, reverse=True)
    return site.affordable(inner, runs=_RUNS_TO_FIT)


def _altered(site: Site, op: Any, value: int, parameter: float) -> Piece:
    return site.with_edits({value: lambda tensor: op(tensor, parameter)})
