"""Refusing a tensor that is too large before the node that would make it has run."""

import math
from collections.abc import Iterator
from contextlib import suppress

import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from lab.files import limits
from lab.frontends.onnx.interpreting.interpreter import Values
from lab.frontends.onnx.loading.graph import Graph, Node

# The size of any other op's result is at most the product of its inputs' sizes.
_SIZED_BY_SETTINGS = (
    *("ConstantOfShape", "Expand", "Tile", "Range", "OneHot", "Pad", "CenterCropPad"),
    *("Resize", "Upsample", "AffineGrid", "Col2Im", "RoiAlign", "MaxRoiPool", "MaxUnpool"),
    *("Conv", "ConvInteger", "ConvTranspose", "QLinearConv", "AveragePool", "LpPool", "MaxPool"),
    *("RandomNormal", "RandomUniform", "Multinomial", "DFT", "STFT", "MelWeightMatrix"),
    *("BlackmanWindow", "HammingWindow", "HannWindow"),
)
_SETTING = 64  # elements; inference reads the values of no larger input
_UNPACKED = 8  # values that one stored element may hold


def check_result_sizes(graph: Graph, node: Node, inputs: Values) -> None:
    """Raise a `LimitError` if ONNX's shape inference foresees too large a result."""
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    sizes = [
        math.prod(filter(None, tensors[name].shape)) for name in node.inputs if name in tensors
    ]
    most = limits.ELEMENTS.value
    if node.op not in _SIZED_BY_SETTINGS and max(math.prod(sizes), sum(sizes)) <= most:
        return
    if graph.activations.isdisjoint(node.reads) and node.op not in _SIZED_BY_SETTINGS:
        most = max(
            most, _UNPACKED * max(sizes, default=0)
        )  # a large weight may be turned or decoded
    for size in _result_sizes(graph, node, tensors):
        if size > most:
            limits.check_elements(size, f"The output of {node.name}")


def _result_sizes(graph: Graph, node: Node, inputs: dict[str, Tensor]) -> Iterator[int]:
    codes = {
        name: graph.types.get(
            name, TensorProto.FLOAT if x.is_floating_point() else TensorProto.INT64
        )
        for name, x in inputs.items()
    }
    results = {}
    with suppress(Exception):  # what is wrong with the node shows when it runs
        types = {n: helper.make_tensor_type_proto(codes[n], x.shape) for n, x in inputs.items()}
        settings = {
            n: numpy_helper.from_array(x.numpy().astype(helper.tensor_dtype_to_np_dtype(codes[n])))
            for n, x in inputs.items()
            if x.numel() <= _SETTING
        }
        schema = onnx.defs.get_schema(node.op, graph.opsets.get("", 1))
        results = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, settings)
    for result in results.values():
        yield math.prod(axis.dim_value for axis in result.tensor_type.shape.dim)
