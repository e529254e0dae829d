"""Reading a user's ONNX model, and refusing what is not one."""

from collections.abc import Iterable
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto, helper, numpy_helper

from lab.errors import LabError, first_line
from lab.files import limits
from lab.frontends.onnx.exporting.export import root_cause
from lab.frontends.onnx.loading.bodies import bodies
from lab.frontends.onnx.loading.element_types import with_types_passed_on
from lab.frontends.onnx.loading.graph import Graph, Node, Port, names_read
from lab.frontends.onnx.loading.weights import Array, Weights, densify, graphs_in, locate_data
from lab.frontends.onnx.runtimes.session import Model

_SHAPE_LIKE = 64  # elements; type inference needs the values of no larger weight
_CONSTANT_TYPES = {"value_float": "f", "value_floats": "f", "value_int": "q", "value_ints": "q"}


def read_graph(source: Model, data: str | PathLike[str] | None = None) -> Graph:
    """The graph of a path, of a file's bytes or of a `ModelProto`, which is left unchanged.

    `data` is its file of external weights, if that is not beside it under the name that it gives.
    """
    if isinstance(source, Graph):
        return source
    path = Path(source) if isinstance(source, str | PathLike) else None
    name = path.name if path else "The model"
    model = _parse(_read_bytes(path) if path else source, name)
    try:
        limits.NODES.check(_count_nodes(model), name)
        folder = locate_data(model, path, name, Path(data) if data else None)
        densify(model.graph)
        return _graph_of(_in_running_order(model), folder)
    except LabError:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise LabError(f"{name} is damaged: {root_cause(error)} Export it again.") from None


def read_model(source: Model) -> ModelProto:
    """A model of our own, with its external data inside it and its functions written out."""
    return read_graph(source).self_contained()


def _graph_of(model: ModelProto, folder: Path | None) -> Graph:
    _name_nodes(model.graph)
    weights = Weights.of(model.graph, folder)
    nodes = [Node.of(proto) for proto in model.graph.node]
    known = {*weights, *(value.name for value in model.graph.input)}
    known.update(name for node in nodes for name in node.outputs)
    outputs = tuple(dict.fromkeys(value.name for value in model.graph.output))
    for name in (*(name for node in nodes for name in node.reads), *outputs):
        if name not in known:
            raise LabError(
                f"The model needs a tensor {name!r} that no node computes first. Export it again."
            )
    for node in nodes:
        if (value := _constant(node)) is not None:
            weights[node.outputs[0]] = value
    return Graph(
        model,
        tuple(node for node in nodes if node.outputs[0] not in weights),
        weights,
        {value.name: _port(value) for value in model.graph.input},
        outputs,
        *_infer(model, nodes, weights),
        folder,
    )


def _read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise LabError(f"{path} is not a file. Give the path of an ONNX model.")
    try:
        limits.UNPACKED_BYTES.check(path.stat().st_size, path.name)
        return path.read_bytes()
    except OSError as error:
        raise LabError(f"{path} cannot be read: {error.strerror}.") from None


def _parse(data: Any, name: str) -> ModelProto:
    model = ModelProto()
    if isinstance(data, ModelProto):
        model.CopyFrom(data)
    elif not isinstance(data, bytes):
        raise LabError(
            f"Give an ONNX model as a path, bytes or a ModelProto, not a {type(data).__name__}. "
            "`lab.export` writes one from a module."
        )
    elif not data:
        raise LabError(f"{name} is empty. Export or copy it again.")
    else:
        try:
            model.ParseFromString(data)
        except DecodeError:
            model.Clear()
    if not (model.graph.output and model.opset_import):
        raise LabError(
            f"{name} is not an ONNX model, or is truncated. Export or copy it again; "
            "a torch checkpoint needs `lab.export` first."
        )
    return model


def _count_nodes(model: ModelProto) -> int:
    """With the functions written out. A few that each call the next twice make very many."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}

    @cache
    def count(key: tuple[str, str, str] | None) -> int:
        bodies = graphs_in(model.graph if key is None else functions[key])
        calls = [(n.domain, n.op_type, n.overload) for body in bodies for n in body.node]
        return sum(max(count(call), 1) if call in functions else 1 for call in calls)

    return count(None)


def _in_running_order(proto: ModelProto) -> ModelProto:
    """With functions written out, and after the nodes that a converter has put too late."""
    if not proto.functions and _is_sorted(proto.graph):
        return proto
    import onnx_ir as ir  # it loads sympy, which takes longer than many a check
    from onnx_ir.passes.common import InlinePass

    model = ir.serde.deserialize_model(proto)
    if model.functions:
        InlinePass()(model)
    model.graph.sort()
    return ir.serde.serialize_model(model)


def _is_sorted(graph: onnx.GraphProto) -> bool:
    for body in graphs_in(graph):
        later = {name for node in body.node for name in node.output}
        for node in body.node:
            if not later.isdisjoint(names_read(node)):
                return False
            later.difference_update(node.output)
    return True


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Give every node a name of its own, so that a finding and the runtime can point at it."""
    taken: set[str] = set()
    for index, node in enumerate(graph.node):
        if not node.output:
            raise LabError(f"The node {node.name or node.op_type!r} has no output. Remove it.")
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_{index}"
        taken.add(node.name)


def _constant(node: Node) -> Array | None:
    if node.op != "Constant" or len(node.attributes) != 1:
        return None
    ((kind, value),) = node.attributes.items()
    if kind in _CONSTANT_TYPES:
        return np.array(value, _CONSTANT_TYPES[kind])
    return value if kind == "value" else None


def _port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    if tensor.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        raise LabError(
            f"The input {value.name!r} is not a tensor of numbers. Cut the model after the step "
            "that makes one, with `onnx.utils.extract_model`."
        )
    axes = tuple(
        axis.dim_value if axis.dim_value > 0 else axis.dim_param or f"{value.name}[{index}]"
        for index, axis in enumerate(tensor.shape.dim)
    )
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Port(value.name, dtype, axes if tensor.HasField("shape") else None)


def defect_of(graph: Graph) -> str:
    """What ONNX's own checker finds wrong with the nodes, if anything. Sizes are left to a run."""
    outline = _outline(graph.model, graph.nodes, graph.weights)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, graph.opsets
    made = [name for node in graph.nodes for name in node.outputs if name]
    if len(set(made)) < len(made):
        return "two nodes have the same output"
    try:
        for node in graph.nodes:
            if not bodies(graph, node) and onnx.defs.has(node.op, graph.opsets.get("", 1)):
                onnx.checker.check_node(node.proto, context)
        onnx.shape_inference.infer_shapes(outline, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        return first_line(error)
    return ""


def _outline(model: ModelProto, nodes: Iterable[Node], stored: Weights) -> ModelProto:
    """The model without its large weights, for tools that would copy them."""
    weights, listed = stored.data, {value.name for value in model.graph.input}
    bare = ModelProto(ir_version=onnx.IR_VERSION, opset_import=model.opset_import)
    bare.graph.node.extend(node.proto for node in nodes if node.outputs[0] not in weights)
    bare.graph.input.extend(model.graph.input)
    bare.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(w.dtype), w.shape)
        for name, w in weights.items()
        if w.size > _SHAPE_LIKE and name not in listed
    )
    bare.graph.initializer.extend(
        numpy_helper.from_array(w, name) for name, w in weights.items() if w.size <= _SHAPE_LIKE
    )
    bare.graph.output.extend(model.graph.output)
    return bare


def _infer(
    model: ModelProto, nodes: list[Node], stored: Weights
) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    """Types and shapes."""
    weights, bare = stored.data, _outline(model, nodes, stored)
    shapes = {name: weight.shape for name, weight in weights.items()}
    types = {name: int(helper.np_dtype_to_tensor_dtype(w.dtype)) for name, w in weights.items()}
    try:
        inferred = list(onnx.shape_inference.infer_shapes(bare).graph.value_info)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = []  # the runtime will say what is wrong
    for value in (*model.graph.value_info, *inferred, *model.graph.input, *model.graph.output):
        if code := value.type.tensor_type.elem_type:
            types[value.name] = code
            shapes[value.name] = tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)
    return with_types_passed_on(nodes, types), shapes
