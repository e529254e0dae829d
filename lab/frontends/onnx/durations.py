"""Sizes that a model predicts and then rounds, as a speech model does its phonemes' durations.

One that lies near a tie may round either way, and the outputs then have other shapes. So every run
is given the same whole numbers, and what the model predicted is judged as one more output.
"""

from collections.abc import Mapping
from dataclasses import replace

import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from lab.files.layout import listed
from lab.frontends.onnx.interpreting.runs import Run
from lab.frontends.onnx.loading.graph import Array, Graph, Node
from lab.frontends.onnx.nodes.matching import family

_ROUNDING = ("Ceil", "Floor", "Round")
_PREDICTING = ("Conv", "MatMul")
_SIZES_FROM = {  # ops, and the first of their inputs that sets a size
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Slice", "Split", "Tile", "TopK"), 1),
    "Resize": 2,
}

ReferenceModel = Graph | nn.Module | None


def with_durations_pinned(
    meaning: Run, reference: ReferenceModel
) -> tuple[Run, ReferenceModel, tuple[str, ...]]:
    """A model's meaning and its reference with the same durations, and a note on that.

    They stay as they are unless both are graphs that round alike.
    """
    nodes = [] if meaning.failure or isinstance(reference, nn.Module) else _rounders(meaning.graph)
    if not nodes:
        return meaning, reference, ()
    durations = [meaning.values[node.outputs[0]] for node in nodes]
    if isinstance(reference, Graph):
        counterparts = _rounders(reference)
        if [node.op for node in counterparts] != [node.op for node in nodes]:
            return meaning, reference, ()
        reference = _pinned(reference, dict(zip(counterparts, durations, strict=True)))
    values = dict(meaning.values)
    for index, node in enumerate(nodes):
        values[_predicted(index)] = values[node.inputs[0]]
        values[_rounded(index)] = values.pop(node.outputs[0])
    graph = _pinned(meaning.graph, dict(zip(nodes, durations, strict=True)))
    note = (
        f"The result of {listed([node.name for node in nodes], 2)} sets the size of later tensors, "
        "so it is pinned to its float64 value, and judged before rounding as one more output."
    )
    return replace(meaning, graph=graph, values=values), reference, (note,)


def _predicted(index: int) -> str:
    return f"sizes before rounding ({index + 1})" if index else "sizes before rounding"


def _rounded(index: int) -> str:
    return _predicted(index).replace("before", "after")


def _rounders(graph: Graph) -> list[Node]:
    """The nodes that round a layer's result on its way to becoming a size."""
    sizes = [n for node in graph.nodes if node.op in _SIZES_FROM for n in _sizes_read(node)]

    def is_end(name: str) -> bool:
        node = graph.producers.get(name)
        return name not in graph.activations or node is None or node.op in _ROUNDING

    walked = graph.between(is_end, [name for name in sizes if not is_end(name)])
    met = {*sizes, *(name for node in walked for name in node.reads)} & graph.activations
    return [
        node
        for node in graph.nodes
        if node.op in _ROUNDING and node.outputs[0] in met and node.outputs[0] not in graph.outputs
        if any(family(n) in _PREDICTING for n in graph.between(lambda _: False, node.inputs))
    ]


def _sizes_read(node: Node) -> tuple[str, ...]:
    return node.inputs[_SIZES_FROM[node.op] :]


def _pinned(graph: Graph, durations: Mapping[Node, Array]) -> Graph:
    """Each node still runs, and is judged, but a weight has taken its place for later nodes."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    protos = {proto.name: proto for proto in model.graph.node}
    weights, types, added = {}, dict(graph.types), []
    for index, (node, values) in enumerate(durations.items()):
        name, output = node.outputs[0], _predicted(index)
        code = types[output] = types[_rounded(index)] = types.get(name, TensorProto.FLOAT)
        weights[name] = values.astype(helper.tensor_dtype_to_np_dtype(code))
        protos[node.name].output[0] = _rounded(index)
        model.graph.initializer.append(numpy_helper.from_array(weights[name], name))
        model.graph.node.append(helper.make_node("Identity", node.inputs, [output], output))
        model.graph.output.append(helper.make_tensor_value_info(output, code, None))
        added.append(output)
    nodes = tuple(Node.of(p) for p in model.graph.node if p.output[0] not in graph.weights)
    return replace(
        graph,
        model=model,
        nodes=nodes,
        weights=graph.weights | weights,
        outputs=(*graph.outputs, *added),
        types=types,
    )
