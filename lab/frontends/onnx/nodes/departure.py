"""Where in a faulty stretch the candidate's values first leave the reference's.

A stretch is long where no tensors pair, as when a batch runs in pieces or a layer in shards. Each
piece is still a block of one of the reference's tensors, up to the node that is at fault.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

import torch

from lab.frontends.onnx.loading.graph import Array, Node
from lab.frontends.onnx.nodes.likeness import REACH, distance
from lab.frontends.onnx.nodes.regions import Stretch, has_weights, working_nodes


def departure(stretch: Stretch, tolerance: float) -> Node | None:
    """The first node on the way from tensors that are within a relative tolerance to the result.

    None if there is no choice, or if quantisers move every tensor.
    """
    run, piece = stretch.runs.candidate, stretch.candidate
    working = working_nodes(piece.graph, piece.nodes)
    if len(working) < 2 or piece.is_quantised or stretch.reference.is_quantised:
        return None
    expected, made = _reference_tensors(stretch), {n for node in piece.nodes for n in node.outputs}

    @cache
    def gap(name: str) -> float:
        """From the nearest block of the reference's, or infinite if none has its shape."""
        if name not in run.values or run.values[name].dtype.kind != "f":
            return math.inf
        values = run.values[name]
        blocks = (block for whole in expected for block in _blocks(whole, values.shape))
        return min((distance(values, block) for block in blocks), default=math.inf)

    def leading_to(name: str) -> list[Node]:
        nodes = piece.graph.between(lambda n: n not in made or gap(n) <= tolerance, [name])
        return working_nodes(piece.graph, nodes)

    results = (name for node in leading_to(stretch.tensor) for name in node.outputs)
    wrong = next((name for name in results if tolerance < gap(name) < math.inf), stretch.tensor)
    nodes = leading_to(wrong) or [stretch.node]
    return next(filter(has_weights, nodes), nodes[0])


def _reference_tensors(stretch: Stretch) -> list[Array]:
    """All that the reference's side receives and computes from the inputs' values."""
    piece = stretch.reference
    names = {name for node in piece.nodes for name in (*node.reads, *node.outputs)}
    results = replace(piece, results={name: name for name in names & piece.graph.activations})()
    return [y.numpy() for y in results.values() if torch.is_tensor(y) and y.is_floating_point()]


def _blocks(whole: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The parts of that shape into which a tensor could have been cut, if they are not many."""
    if whole.ndim != len(shape) or not all(
        0 < a <= b for a, b in zip(shape, whole.shape, strict=True)
    ):
        return
    cuts = [
        [slice(start, start + size) for start in (*range(0, full - size, size), full - size)]
        for size, full in zip(shape, whole.shape, strict=True)
    ]
    if math.prod(map(len, cuts)) <= REACH:
        yield from (whole[index] for index in product(*cuts))
