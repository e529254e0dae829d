"""Running one node that the interpreter has no rule for."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from lab.errors import LabError, first_line
from lab.graphs.graph import Graph, Node
from lab.graphs.rules.table import is_float
from lab.graphs.session import Session


def run_elsewhere(graph: Graph, node: Node, inputs: Mapping[str, Any]) -> tuple[str, list[Any]]:
    """What ran the node, and its outputs. The first way that works is the most precise."""
    wide = {name: _to_numpy(value) for name, value in inputs.items()}
    declared = {name: _as_declared(value, graph.types.get(name)) for name, value in wide.items()}
    ways = (
        ("onnx.reference", _by_reference, wide),
        ("onnx.reference in the file's own types", _by_reference, declared),
        ("ONNX Runtime itself", _by_runtime, declared),
    )
    for label, way, feeds in ways:
        try:
            results = way(_alone(graph, node, feeds), feeds)
        except Exception as error:  # neither library says which exceptions it raises
            problem = first_line(error)
        else:
            return label, [results.get(name) for name in node.outputs]
    raise LabError(f"The node {node.name} has an op, {node.op}, that cannot run here: {problem}.")


def _to_numpy(value: Any) -> Any:
    return value.detach().numpy() if isinstance(value, Tensor) else value


def _as_declared(value: Any, code: int | None) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    usual = np.float32 if is_float(value.dtype) else value.dtype
    with np.errstate(over="ignore"):
        return value.astype(helper.tensor_dtype_to_np_dtype(code) if code else usual)


def _alone(graph: Graph, node: Node, feeds: Mapping[str, Any]) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
        if isinstance(v, np.ndarray)
        else onnx.ValueInfoProto(name=name)
        for name, v in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    return onnx.ModelProto(
        ir_version=graph.model.ir_version,
        opset_import=graph.model.opset_import,
        graph=helper.make_graph([node.proto], node.name, inputs, outputs),
    )


def _by_reference(model: onnx.ModelProto, feeds: dict[str, Any]) -> dict[str, Any]:
    evaluator = ReferenceEvaluator(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


def _by_runtime(model: onnx.ModelProto, feeds: dict[str, Any]) -> dict[str, Any]:
    return Session(model, optimise=False).run(feeds)
