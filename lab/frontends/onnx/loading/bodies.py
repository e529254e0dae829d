"""The graphs inside branches and loops."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import onnx

from lab.frontends.onnx.loading.graph import Graph, Node, Port
from lab.frontends.onnx.loading.weights import Weights

_READ: WeakKeyDictionary[Graph, dict[Node, dict[str, Graph]]] = WeakKeyDictionary()


def bodies(graph: Graph, node: Node) -> dict[str, Graph]:
    """A node's graphs by attribute. They have the opsets of the graph around them."""
    protos = {k: v for k, v in node.attributes.items() if isinstance(v, onnx.GraphProto)}
    if not protos:
        return {}
    read = _READ.setdefault(graph, {})
    if node not in read:
        read[node] = {name: _body(graph, node, proto) for name, proto in protos.items()}
    return read[node]


def at_any_depth(graph: Graph, nodes: Iterable[Node]) -> Iterator[tuple[Graph, Node]]:
    """Some nodes and those in their bodies, each with the graph that holds it."""
    for node in nodes:
        yield graph, node
        for body in bodies(graph, node).values():
            yield from at_any_depth(body, body.nodes)


def _body(outer: Graph, owner: Node, proto: onnx.GraphProto) -> Graph:
    declared = {
        value.name: value.type.tensor_type
        for value in (*proto.value_info, *proto.input, *proto.output)
        if value.type.tensor_type.elem_type
    }
    shapes = {name: tuple(a.dim_value for a in t.shape.dim) for name, t in declared.items()}
    nodes = [Node.of(node) for node in proto.node]
    fed = [value.name for value in proto.input]
    fed += [name for name in owner.reads if name in outer.activations and name not in fed]
    return replace(
        outer,
        nodes=tuple(replace(n, name=n.name or f"{owner.name}/{n.op}") for n in nodes),
        weights=Weights.of(proto, None),
        ports={name: Port(name, np.dtype(object), None) for name in fed},
        outputs=tuple(value.name for value in proto.output),
        types=outer.types | {name: tensor.elem_type for name, tensor in declared.items()},
        shapes=outer.shapes | shapes,
    )
