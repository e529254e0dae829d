"""An ONNX graph as plain data: nodes in running order, weights, and the tensors' types."""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from lab.frontends.onnx.loading.weights import Array as Array
from lab.frontends.onnx.loading.weights import Stored, Weights, self_contained

FLOAT_FORMATS = {
    TensorProto.BFLOAT16: "bf16",
    TensorProto.FLOAT16: "fp16",
    TensorProto.FLOAT: "fp32",
}
_COARSEST_FIRST = ("bf16", "fp16", "tf32", "fp32")
_LARGE_CONSTANT = 2**18  # elements
_SHAPE_READERS = ("Shape", "Size")


@dataclass(frozen=True, eq=False)
class Node:
    """One op. An input or output that is left out has the empty name."""

    name: str
    op: str  # with its domain, unless that is ONNX's own
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    proto: onnx.NodeProto = field(repr=False)
    opset: int | None = None  # which defines it, if a hypothesis has put aside its graph's

    @classmethod
    def of(cls, proto: onnx.NodeProto) -> Node:
        domain = "" if proto.domain in ("", "ai.onnx") else f"{proto.domain}."
        attributes = {a.name: _plain(onnx.helper.get_attribute_value(a)) for a in proto.attribute}
        ports = tuple(proto.input), tuple(proto.output)
        return cls(proto.name, domain + proto.op_type, *ports, attributes, proto)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and what the body of a branch or loop takes from outside."""
        return tuple(dict.fromkeys(names_read(self.proto)))

    @property
    def module(self) -> str:
        """The torch submodule that it came from, where either exporter says."""
        for entry in self.proto.metadata_props:
            if entry.key == "pkg.torch.onnx.name_scopes":
                return _last_scope(entry.value)
        path: list[str] = []
        for scope in self.name.split("/")[1:-1] if self.name.startswith("/") else ():
            repeats_parent = path and scope.startswith(f"{path[-1]}.")  # /layer1/layer1.0/conv1
            path = [*path[:-1], scope] if repeats_parent else [*path, scope]
        return ".".join(path)


@dataclass(frozen=True)
class Port:
    """An input. An axis is a size, or a name if it is dynamic; the rank may be unknown."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True, eq=False)
class Graph:
    """A model that `read_graph` has checked. `Constant` nodes count among the weights."""

    model: onnx.ModelProto  # its large weights may be in files of `folder`
    nodes: tuple[Node, ...]
    weights: Weights
    ports: dict[str, Port]  # one that is also a weight may be left out of the feeds
    outputs: tuple[str, ...]
    types: dict[str, int]  # of the tensors whose type can be inferred
    shapes: dict[str, tuple[int, ...]]  # likewise, with 0 for an axis of unknown size
    folder: Path | None = None

    def self_contained(self) -> onnx.ModelProto:
        """A copy of the model with all its weights inside, for a tool to change."""
        return self_contained(self.model, self.folder)

    @property
    def data_files(self) -> set[Path]:
        return {w.file for w in self.weights.data.values() if isinstance(w, Stored)}

    @cached_property
    def opsets(self) -> dict[str, int]:
        entries = self.model.opset_import
        return {"" if e.domain == "ai.onnx" else e.domain: e.version for e in entries}

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """Those that must be fed."""
        return tuple(name for name in self.ports if name not in self.weights)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                readers[name].append(node)
        return readers

    @cached_property
    def order(self) -> dict[Node, int]:
        return {node: index for index, node in enumerate(self.nodes)}

    @cached_property
    def activations(self) -> set[str]:
        """The tensors that depend on the inputs' values, and not just on their shapes."""
        found = set(self.inputs)
        for node in self.nodes:
            if node.op not in _SHAPE_READERS and not found.isdisjoint(node.reads):
                found.update(filter(None, node.outputs))
        return found

    @cached_property
    def large_constants(self) -> set[str]:
        """Those that nodes make from weights alone, as by turning or decoding one."""
        made = self.producers.keys() - self.downstream(self.inputs) - set(self.outputs)
        return {name for name in made if math.prod(self.shapes.get(name, ())) > _LARGE_CONSTANT}

    @cached_property
    def index_arithmetic(self) -> set[Node]:
        """Nodes that see no data and whose floats become whole numbers, as T5's buckets do."""
        floats = {name for name, kind in self.types.items() if kind in FLOAT_FORMATS}
        rounded = [
            node.inputs[0]
            for node in self.nodes
            if node.op in ("Floor", "Ceil") or (node.op == "Cast" and node.outputs[0] not in floats)
        ]
        static = (floats - self.activations).intersection(rounded)
        return set(self.between(lambda name: name not in floats, static))

    def downstream(self, names: Iterable[str]) -> set[str]:
        """Some tensors, and all that are computed from them."""
        found = set(names)
        for node in self.nodes:
            if not found.isdisjoint(node.reads):
                found.update(node.outputs)
        return found

    def users(self, name: str) -> list[Node]:
        """The nodes that read a tensor's values."""
        return [node for node in self.consumers[name] if node.op not in _SHAPE_READERS]

    def between(self, is_given: Callable[[str], bool], wanted: Iterable[str]) -> list[Node]:
        """The nodes that compute the wanted tensors from given ones, in running order."""
        found: set[Node] = set()
        pending = [self.producers[name] for name in wanted if name in self.producers]
        while pending:
            node = pending.pop()
            if node not in found:
                found.add(node)
                needed = (name for name in node.reads if not is_given(name))
                pending += [self.producers[name] for name in needed if name in self.producers]
        return sorted(found, key=self.order.__getitem__)

    def formats(self, nodes: Iterable[Node]) -> set[str]:
        """The floating-point formats that some nodes read and write."""
        types = {self.types.get(name) for node in nodes for name in (*node.reads, *node.outputs)}
        return {name for code, name in FLOAT_FORMATS.items() if code in types}


def coarsest(formats: Iterable[str]) -> str:
    """The least precise of some floating-point formats, and at best fp32."""
    return min([*formats, "fp32"], key=_COARSEST_FIRST.index)


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for body in _subgraphs(node):
        own = {value.name for value in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in names_read(inner)]
        yield from (name for name in (*used, *(v.name for v in body.output)) if name not in own)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def _last_scope(text: str) -> str:
    """From a list that ends with the innermost module and then the op."""
    try:
        return str(ast.literal_eval(text[:2000])[-2])
    except (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
        return ""
