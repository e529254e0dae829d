"""Random nodes. With a seed, each draws the same numbers in every session, and when run alone."""

from dataclasses import replace

import onnx

from lab.frontends.onnx.loading.bodies import at_any_depth
from lab.frontends.onnx.loading.graph import Graph, Node
from lab.frontends.onnx.loading.weights import graphs_in

_RANDOM = (
    *(f"Random{law}{like}" for law in ("Normal", "Uniform") for like in ("", "Like")),
    *("Bernoulli", "Multinomial"),
)
_SEEDS = 2**23  # the attribute is a float32


def is_random(node: Node) -> bool:
    return node.op in _RANDOM


def draws_in_loop(graph: Graph, node: Node) -> bool:
    """Each trip draws anew, which a node that is run alone cannot repeat."""
    inside = at_any_depth(graph, [node]) if node.op in ("Loop", "Scan") else ()
    return any(is_random(inner) for _, inner in inside)


def seeded(graph: Graph, seed: int) -> Graph:
    """With a seed in each random node that lacks one. Two graphs get the same seeds in order."""
    if not _unseeded(graph.model):
        return graph
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    for index, node in enumerate(_unseeded(model)):
        own = (seed * 1024 + index) % _SEEDS + 1
        kind = int if node.op_type == "Dropout" else float
        node.attribute.append(onnx.helper.make_attribute("seed", kind(own)))
    nodes = (Node.of(node) for node in model.graph.node if node.output[0] not in graph.weights)
    return replace(graph, model=model, nodes=tuple(nodes))


def _unseeded(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [
        node
        for body in graphs_in(model.graph)
        for node in body.node
        if node.op_type in _RANDOM or (node.op_type == "Dropout" and len(node.input) > 2)
        if not any(attribute.name == "seed" for attribute in node.attribute)
    ]
