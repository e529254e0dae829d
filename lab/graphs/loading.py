"""Reading a user's ONNX model, and refusing what is not one."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_tensor

from lab.errors import LabError, first_line
from lab.files import limits
from lab.graphs.graph import Array, Graph, Node, Port, names_read
from lab.graphs.session import Model

_SHAPE_LIKE = 64  # elements; type inference needs the values of no larger weight
_CONSTANT_TYPES = {"value_float": "f", "value_floats": "f", "value_int": "q", "value_ints": "q"}


def read_graph(source: Model) -> Graph:
    """The graph of a path, of a file's bytes or of a `ModelProto`, which is left unchanged."""
    model = read_model(source)
    _name_nodes(model.graph)
    try:
        weights = {w.name: numpy_helper.to_array(w) for w in model.graph.initializer}
        nodes = [Node.of(proto) for proto in _in_running_order(model.graph)]
        for node in nodes:
            if (value := _constant(node)) is not None:
                weights[node.outputs[0]] = value
        return Graph(
            model,
            tuple(node for node in nodes if node.outputs[0] not in weights),
            weights,
            {value.name: _port(value) for value in model.graph.input},
            tuple(dict.fromkeys(value.name for value in model.graph.output)),
            *_infer(model, nodes, weights),
        )
    except LabError:
        raise
    except (ValueError, TypeError, LookupError) as error:
        raise LabError(f"The model is damaged: {first_line(error)}. Export it again.") from None


def read_model(source: Model) -> ModelProto:
    """A model of our own, with its external data inside it and its functions written out."""
    path = Path(source) if isinstance(source, str | PathLike) else None
    name = path.name if path else "The model"
    model = _parse(_read_bytes(path) if path else source, name)
    limits.NODES.check(len(model.graph.node), name)
    _load_weights(model, path, name)
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model)
        except Exception as error:
            raise LabError(f"{name} has a damaged function: {first_line(error)}.") from None
        limits.NODES.check(len(model.graph.node), name)
    return model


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


def _tensors(message: Any) -> Iterator[TensorProto]:
    """Every tensor that a model holds, at any depth."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None and field.message_type.name != "ValueInfoProto":
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors(part)


def _load_weights(model: ModelProto, path: Path | None, name: str) -> None:
    loaded = 0
    for tensor in _tensors(model):
        limits.FILE_ELEMENTS.check(math.prod(tensor.dims), f"The weight {tensor.name!r}")
        if tensor.data_location != TensorProto.EXTERNAL:
            continue
        if path is None:
            raise LabError(f"{name} keeps its weights in another file. Give its path instead.")
        try:
            stored = ExternalDataInfo(tensor)
            file = path.parent / stored.location
            if not file.resolve().is_relative_to(path.parent.resolve()):
                raise LabError(
                    f"{name} keeps weights in {stored.location!r}, outside its own folder, which "
                    "the lab does not read. Save the model with its data beside it."
                )
            loaded += stored.length or file.stat().st_size
            limits.UNPACKED_BYTES.check(loaded, name)
            load_external_data_for_tensor(tensor, str(path.parent))
        except LabError:
            raise
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise LabError(
                f"The external data of {name} cannot be read: {first_line(error)}. "
                "Keep the data file beside the model, or save the model as one file."
            ) from None
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def _name_nodes(graph: onnx.GraphProto) -> None:
    """Give every node a name of its own, so that a finding and the runtime can point at it."""
    taken: set[str] = set()
    for index, node in enumerate(graph.node):
        if not node.output:
            raise LabError(f"The node {node.name or node.op_type!r} has no output. Remove it.")
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}_{index}"
        taken.add(node.name)


def _in_running_order(graph: onnx.GraphProto) -> list[NodeProto]:
    """The file's own order, but for nodes that a converter has put after their readers."""
    given = {value.name for value in (*graph.input, *graph.initializer)}
    given.update(weight.values.name for weight in graph.sparse_initializer)
    nodes = list(graph.node)
    missing = [set(names_read(node)) - given for node in nodes]
    waiting = defaultdict(list)
    for index, names in enumerate(missing):
        for name in names:
            waiting[name].append(index)
    ready, ordered = [index for index, names in enumerate(missing) if not names], []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)])
        given.update(ordered[-1].output)
        for name in ordered[-1].output:
            for index in waiting.pop(name, ()):
                missing[index].remove(name)
                if not missing[index]:
                    heapq.heappush(ready, index)
    for name in (*waiting, *(value.name for value in graph.output if value.name not in given)):
        raise LabError(
            f"The model needs a tensor {name!r} that no node computes first. Export it again."
        )
    return ordered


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


def _infer(
    model: ModelProto, nodes: list[Node], weights: dict[str, Array]
) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    """Types and shapes. Inference copies its model, so it gets one with no large weights."""
    shapes = {name: weight.shape for name, weight in weights.items()}
    types = {name: int(helper.np_dtype_to_tensor_dtype(w.dtype)) for name, w in weights.items()}
    listed = {value.name for value in model.graph.input}
    large = [name for name, w in weights.items() if w.size > _SHAPE_LIKE and name not in listed]
    bare = ModelProto(ir_version=onnx.IR_VERSION, opset_import=model.opset_import)
    bare.graph.node.extend(node.proto for node in nodes if node.outputs[0] not in weights)
    bare.graph.input.extend(model.graph.input)
    bare.graph.input.extend(
        helper.make_tensor_value_info(name, types[name], weights[name].shape) for name in large
    )
    bare.graph.initializer.extend(
        numpy_helper.from_array(w, name) for name, w in weights.items() if w.size <= _SHAPE_LIKE
    )
    bare.graph.output.extend(model.graph.output)
    try:
        inferred = list(onnx.shape_inference.infer_shapes(bare).graph.value_info)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = []  # the runtime will say what is wrong
    for value in (*model.graph.value_info, *inferred, *model.graph.input, *model.graph.output):
        if code := value.type.tensor_type.elem_type:
            types[value.name] = code
            shapes[value.name] = tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim)
    return types, shapes
