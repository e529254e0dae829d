"""An ONNX graph in fp16, but for the nodes that would overflow or lose too much.

ONNX Runtime's CPU computes most fp16 nodes in float32, which hides both. So a plan is judged on the
written file in emulated fp16, and must meet its goal in the runtime too.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import torch
from onnx import NodeProto, TensorProto

from lab.arithmetic.precision import Precision
from lab.errors import LabError
from lab.frontends.onnx.interpreting.interpreter import Values, carried
from lab.frontends.onnx.interpreting.runs import emulate_graph, is_real
from lab.frontends.onnx.loading.graph import Array, Graph, Node, names_read
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.loading.reading import read_graph
from lab.planning.counting import Counting
from lab.planning.rewriting import GraphSubject, Writer, detached, in_runtime
from lab.planning.sensitivity import MASK, Sensitivity
from lab.planning.subject import NARROW, WIDE, Built, Choices, Layer, Runner
from lab.requests import get_arithmetic

_FP16 = get_arithmetic("fp16")
_NARROW_MASK = -30_000.0  # two of them still add up to a finite number
_SHAPE_READERS = ("Shape", "Size")
_TYPED_BY_ATTRIBUTE = ("dtype", "value", "sparse_value", "output_dtype")


class HalfGraph(GraphSubject):
    """Its layers are the nodes with a float32 result. Its inputs and outputs keep their types."""

    share_of, overhead = "work", 1.0

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        graph = self.graph
        self.nodes = [n for n in graph.nodes if self._is_float(n.outputs[0])]
        matrices = {n for n, w in graph.weights.data.items() if sum(d > 1 for d in w.shape) > 1}
        data = graph.activations | matrices
        for node in graph.nodes:
            if node.op not in _SHAPE_READERS and not data.isdisjoint(node.reads):
                data.update(node.outputs)
        # What sees no data, such as a table of angles, may go wrong at sizes that no sample has.
        found = {node: self._half_ports(node) for node in self.nodes if node.outputs[0] in data}
        self.ports = {node: ports for node, ports in found.items() if ports}
        if not self.ports:
            raise LabError("The model has no float32 node that fp16 can run. Give the original.")

    def survey(self, samples: Sequence[Feeds], sensitivity: Sensitivity) -> list[Layer]:
        work = Counter[str]()

        def tap(node: Node, inputs: Values) -> Values:
            outputs = self.step(node, inputs)
            if node not in self.ports:
                work[node.name] += sum(t.numel() for t in outputs.values() if is_real(t))
                return outputs
            reads, writes = (
                [names[i] for i in slots]
                for names, slots in zip((node.inputs, node.outputs), self.ports[node], strict=True)
            )
            given = detached(inputs) | {
                name: carried(_in_range(self.graph.weights[name]), torch.float32)
                for name in reads
                if name in self.graph.weights
            }
            with Counting(_FP16) as mode:
                results = self.interpreter.step(node, given, torch.float32)
                narrow = {name: mode.load(results[name]) for name in writes}
            work[node.name] += mode.multiply_adds + sum(t.numel() for t in narrow.values())
            seen = [*(given[name] for name in reads), *(outputs[name] for name in writes)]
            lost = torch.inf if sensitivity.overflows(node.name, seen, _FP16.storage_format) else 0
            for name in writes:
                variants = {NARROW: narrow[name] + lost}
                outputs[name] = sensitivity.tap(node.name, outputs[name], variants)
            return outputs

        sensitivity.measure(partial(self.run, step=tap), samples)
        return [self._layer(node, work[node.name]) for node in self.nodes]

    def build(self, choices: Choices) -> Built:
        file = _HalfWriter(self, choices).finish()
        graph = cache(partial(read_graph, file))

        def emulated(feeds: Feeds) -> Any:
            values = emulate_graph(graph(), feeds, _FP16, 0).everything
            return {name: values[name] for name in graph().outputs}

        wide = {name: "fp32" for name, choice in choices.items() if choice == WIDE}
        runners = [Runner("emulated fp16", emulated, is_native=False), in_runtime(file)]
        return Built(runners, len(file), file, Precision(_FP16, wide))

    def notes(self, choices: Choices) -> list[str]:
        return [
            "The CPU computes most fp16 nodes in float32, so the file was also run in emulated "
            "fp16, which overflows as a device does. The CPU's time says nothing of a device's."
        ]

    def _layer(self, node: Node, work: int) -> Layer:
        stored = self.graph.weights.data
        weights = sum(stored[name].size for name in node.reads if name in stored)
        costs = {NARROW: 0.0, WIDE: 1.0} if node in self.ports else {WIDE: 1.0}
        return Layer(node.name, node.op, weights, work, costs, node.module)

    def _is_float(self, name: str) -> bool:
        return self.graph.types.get(name) == TensorProto.FLOAT

    def _half_ports(self, node: Node) -> tuple[list[int], list[int]] | None:
        """The inputs and outputs that become fp16, by position, if the op's schema lets them."""
        is_typed = all(name in self.graph.types for name in (*node.inputs, *node.outputs) if name)
        has_body = any(attribute.HasField("g") for attribute in node.proto.attribute)
        if (
            "." in node.op
            or has_body
            or not is_typed
            or node.attributes.keys() & _TYPED_BY_ATTRIBUTE
        ):
            return None
        schema = onnx.defs.get_schema(node.op, self.graph.opsets[""])

        def slots(names: Sequence[str], formal: Sequence[Any]) -> list[int]:
            allowed = [formal[min(i, len(formal) - 1)].types for i in range(len(names))]
            floats = (i for i, name in enumerate(names) if self._is_float(name))
            return [i for i in floats if "tensor(float16)" in allowed[i]]

        reads, writes = slots(node.inputs, schema.inputs), slots(node.outputs, schema.outputs)
        if node.op == "Resize":
            reads = reads[:1]  # its region of interest is in coordinates
        return (reads, writes) if 0 in writes and (reads or node.op == "Cast") else None


class _HalfWriter(Writer):
    """A tensor keeps its name in float32. Casts are added where a reader needs the other type."""

    def __init__(self, subject: HalfGraph, choices: Choices) -> None:
        super().__init__(subject.graph)
        self.halves: dict[str, str] = {}
        self.only_half: set[str] = set()
        for node in self.graph.nodes:
            is_narrow = choices.get(node.name) == NARROW
            self._copy(node, *(subject.ports[node] if is_narrow else ([], [])))
        for name in self.graph.outputs:
            self._widen(name)

    def _copy(self, node: Node, reads: list[int], writes: list[int]) -> None:
        copy = NodeProto()
        copy.CopyFrom(node.proto)
        if node.op in _SHAPE_READERS and node.inputs[0] in self.halves:
            reads = [0]
        for slot in reads:
            copy.input[slot] = self._narrow(node.inputs[slot])
        for name in names_read(copy):
            self._widen(name)
        for slot in writes:
            name = node.outputs[slot]
            copy.output[slot] = self.halves[name] = self.fresh(f"{name}_fp16")
            self.only_half.add(name)
        for attribute in copy.attribute:
            if writes and node.op == "Cast" and attribute.name == "to":
                attribute.i = TensorProto.FLOAT16
        self.nodes.append(copy)

    def _narrow(self, name: str) -> str:
        if name not in self.halves and name in self.graph.weights:
            with np.errstate(over="ignore"):
                values = _in_range(self.graph.weights[name]).astype(np.float16)
            self.halves[name] = self.constant(f"{name}_fp16", values)
        elif name not in self.halves:
            self.halves[name] = self.add("Cast", [name], name, to=TensorProto.FLOAT16)
        return self.halves[name]

    def _widen(self, name: str) -> None:
        if name in self.only_half:
            self.only_half.remove(name)
            self.add("Cast", [self.halves[name]], name, to=TensorProto.FLOAT)
            self.nodes[-1].output[0] = name


def _in_range(values: Array) -> Array:
    """A finite mask stays finite, since zero times minus infinity is NaN."""
    is_mask = (values <= MASK) & np.isfinite(values)
    return np.where(is_mask, np.float32(_NARROW_MASK), values) if is_mask.any() else values
