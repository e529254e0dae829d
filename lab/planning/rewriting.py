"""What the plans for ONNX share: a graph as a subject, and writing a changed copy of it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper
from torch import Tensor, float32

from lab.errors import LabError, first_line
from lab.frontends.onnx.interpreting.interpreter import Interpreter, Step, Values
from lab.frontends.onnx.interpreting.slabs import whole
from lab.frontends.onnx.loading.graph import Array, Graph, Node, names_read
from lab.frontends.onnx.loading.inputs import Feeds, checked_inputs
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.runtimes.session import Model, Session
from lab.planning.subject import Built, Runner

RUNTIME = "ONNX Runtime, CPU"
_OLDEST_OPSET = 13
_ONE_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes


class GraphSubject:
    """An ONNX graph in float32."""

    def __init__(self, graph: Graph) -> None:
        weights = graph.weights.data.values()
        if (size := sum(w.size * w.dtype.itemsize for w in weights)) > _ONE_FILE:
            raise LabError(
                f"The model has {size / 1e9:.2g} GB of weights, and a plan is written as one file "
                "of at most 2 GB. Plan its parts, or the torch module."
            )
        size = graph.model.ByteSize() + sum(file.stat().st_size for file in graph.data_files)
        self.original = Built([in_runtime(graph)], size)
        self.graph = _upgraded(graph)
        self.interpreter = Interpreter(self.graph)

    def sample(self, given: Any) -> Feeds:
        feeds = checked_inputs(self.graph, given)
        for name in feeds.keys() & self.graph.weights.keys():
            raise LabError(f"samples: {name!r} is a weight, which a plan fixes. Leave it out.")
        return feeds

    def run(self, feeds: Feeds, step: Step) -> Any:
        """The original in torch, with `step` at each node. It gets even large weights whole."""

        def loaded(node: Node, inputs: Values) -> Values:
            return step(node, {name: whole(value) for name, value in inputs.items()})

        return self.interpreter.run(feeds, float32, step=loaded)

    def step(self, node: Node, inputs: Values) -> Values:
        """A node's wide results. One that torch cannot differentiate gets plain values."""
        with suppress(LabError, RuntimeError):
            return self.interpreter.step(node, inputs, float32)
        return self.interpreter.step(node, detached(inputs), float32)


def detached(values: Values) -> Values:
    return {name: v.detach() if isinstance(v, Tensor) else v for name, v in values.items()}


def in_runtime(model: Model) -> Runner:
    """As users deploy it, with the runtime's optimisations. It is loaded when first run."""
    session = cache(partial(Session, model))
    return Runner(RUNTIME, lambda feeds: session().run(feeds))


class Writer:
    """Collects the nodes and weights of a new graph with the same inputs and outputs."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[NodeProto] = []
        self.weights: dict[str, Array] = {}
        self._taken = {*graph.producers, *graph.weights, *graph.ports}
        self._taken.update(node.name for node in graph.nodes)

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def constant(self, name: str, values: Any) -> str:
        self.weights[name := self.fresh(name)] = np.asarray(values)
        return name

    def add(self, op: str, inputs: Sequence[str], name: str, results: int = 1, **attrs: Any) -> str:
        """Append a node, and give the name of its first result."""
        outputs = [self.fresh(f"{name}/{op}_output_{index}") for index in range(results)]
        self.nodes.append(
            helper.make_node(op, inputs, outputs, self.fresh(f"{name}/{op}"), **attrs)
        )
        return outputs[0]

    def finish(self) -> bytes:
        """The file, without whatever nothing reads any more."""
        source, needed, nodes = self.graph.model, set(self.graph.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(names_read(node))
                nodes.append(node)
        model = onnx.ModelProto(ir_version=max(source.ir_version, 7), producer_name="numerics-lab")
        model.opset_import.extend(source.opset_import)
        model.metadata_props.extend(source.metadata_props)
        for domain in sorted({node.domain for node in nodes} - {"ai.onnx", *self.graph.opsets}):
            model.opset_import.append(helper.make_opsetid(domain, 1))
        model.graph.name = source.graph.name or "planned"
        model.graph.node.extend(reversed(nodes))
        model.graph.input.extend(v for v in source.graph.input if v.name in self.graph.inputs)
        model.graph.output.extend(source.graph.output)
        for weights in (self.graph.weights, self.weights):
            for name in filter(needed.__contains__, weights):
                model.graph.initializer.append(numpy_helper.from_array(weights[name], name))
        data: bytes = model.SerializeToString()
        return data


def _upgraded(graph: Graph) -> Graph:
    if (opset := graph.opsets.get("", 0)) >= _OLDEST_OPSET:
        return graph
    try:
        model = onnx.version_converter.convert_version(graph.self_contained(), _OLDEST_OPSET)
    except Exception as error:  # the converter's exceptions share no base class
        raise LabError(
            f"The model has opset {opset}, and cannot be converted to {_OLDEST_OPSET}: "
            f"{first_line(error)}. Export it again with a newer one."
        ) from None
    return read_graph(model)
