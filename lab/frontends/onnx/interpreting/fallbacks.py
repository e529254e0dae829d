"""Running one node that the interpreter has no rule for."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError, first_line
from lab.frontends.onnx.interpreting.draws import is_random
from lab.frontends.onnx.loading.graph import Graph, Node, coarsest
from lab.frontends.onnx.measures import gap, rms, size_of
from lab.frontends.onnx.rules.table import is_float
from lab.frontends.onnx.runtimes.session import Session
from lab.requests import get_arithmetic
from lab.results import Entry

_ROUNDINGS = 4  # that an op may make inside, where no noise reaches
_AT_LEAST = 2.0**-19  # for float32, in which its sums and library functions err too
# These have a position p in float32, which is off by about p roundoffs.
_INTERPOLATING = ("DeformConv", "GridSample", "Resize", "RoiAlign", "Upsample")


def unmodelled_error(node: Node, inputs: Mapping[str, Any], roundoff: float) -> float:
    """The error that an op without a rule may have, as a share of each result plus their RMS."""
    extent = max(inputs[node.inputs[0]].shape[2:], default=0) if node.op in _INTERPOLATING else 0
    return max(_ROUNDINGS * roundoff, _AT_LEAST, extent * 2.0**-24)


@dataclass(frozen=True)
class Fallback:
    """What stands in for a node's rule."""

    graph: Graph
    node: Node
    is_runtime: bool = False  # and not `onnx.reference`
    is_wide: bool = False  # whether it works in float64, and not in the file's own types
    doubt: str = ""  # a clause on why its results vouch for nothing

    @property
    def note(self) -> str:
        """A sentence on how the op ran, unless it is not judged at all."""
        if self.doubt:
            return ""
        if self.is_runtime:
            return f"The numbers of {self.node.op} are pinned to what the runtime drew."
        types = "" if self.is_wide else " in the file's own types"
        return (
            f"The rounding inside {self.node.op} is not modelled: it ran in onnx.reference{types}."
        )

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The node's outputs, in order."""
        graph, node = self.graph, self.node
        feeds = {name: _to_numpy(value) for name, value in inputs.items()}
        feeds = feeds if self.is_wide else _as_declared(graph, feeds)
        try:
            model = _alone(graph, node, feeds)
            results = (_by_runtime if self.is_runtime else _by_reference)(model, feeds)
        except Exception as error:  # neither library says which exceptions it raises
            raise LabError(
                f"The node {node.name} has an op, {node.op}, that cannot run here: "
                f"{first_line(error)}."
            ) from None
        return [results.get(name) for name in node.outputs]


def choose_fallback(graph: Graph, node: Node, inputs: Mapping[str, Any]) -> Fallback:
    """`onnx.reference`, unless it cannot run the node or the runtime contradicts it.

    Then the runtime's own results are taken, so that the nodes after it can still be judged.
    """
    if is_random(node):
        return Fallback(graph, node, is_runtime=True)
    stored = _as_declared(graph, {name: _to_numpy(value) for name, value in inputs.items()})
    wide = {name: _widened(value) for name, value in stored.items()}
    for is_wide, feeds in ((True, wide), (False, stored)):
        reference = Fallback(graph, node, is_wide=is_wide)
        if (expected := _attempt(reference, feeds)) is not None:
            break
    else:
        return Fallback(graph, node, is_runtime=True, doubt="only ONNX Runtime can run it")
    doubt = "onnx.reference and ONNX Runtime disagree on it"
    runtime = Fallback(graph, node, is_runtime=True, doubt=doubt)
    actual = _attempt(runtime, stored)
    storage = get_arithmetic(coarsest(graph.formats([node]))).storage_format
    level = unmodelled_error(node, stored, storage.unit_roundoff)
    is_sound = actual is None or _agree(actual, expected, level)
    return reference if is_sound else runtime


def fallback_entries(fallbacks: Iterable[Fallback]) -> Iterator[Entry]:
    """A node without a rule is judged by a fixed budget, or left open if its meaning is unknown."""
    for fallback in fallbacks:
        if fallback.doubt:
            reason = f"no rule covers that use of {fallback.node.op}, and {fallback.doubt}"
            yield Entry(name=fallback.node.name, status="open", reason=reason)
        else:
            yield Entry(name=fallback.node.name, allowance="opaque_kernel")


def _attempt(fallback: Fallback, feeds: Mapping[str, Any]) -> list[Any] | None:
    try:
        return fallback.run(feeds)
    except LabError:
        return None


def _agree(actual: Any, expected: Any, level: float) -> bool:
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(
            _agree(a, b, level) for a, b in zip(actual, expected, strict=True)
        )
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape or not is_float(actual.dtype):
        return np.array_equal(actual, expected)
    actual, expected = _widened(actual), _widened(expected)
    allowed = level * (np.abs(np.nan_to_num(expected, posinf=0, neginf=0)) + size_of(expected))
    shares = np.abs(gap(actual, expected)) / allowed
    return rms(shares) <= 1 and bool(shares.max(initial=0) <= T.worst)


def _to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_numpy(item) for item in value]
    return value.detach().numpy() if isinstance(value, Tensor) else value


def _widened(value: Any) -> Any:
    is_real = isinstance(value, np.ndarray) and is_float(value.dtype)
    return value.astype(np.float64) if is_real else value


def _as_declared(graph: Graph, values: Mapping[str, Any]) -> dict[str, Any]:
    def stored(value: Any, code: int | None) -> Any:
        if isinstance(value, list):
            return [stored(item, None) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        usual = np.float32 if is_float(value.dtype) else value.dtype
        with np.errstate(over="ignore"):
            return value.astype(helper.tensor_dtype_to_np_dtype(code) if code else usual)

    return {name: stored(value, graph.types.get(name)) for name, value in values.items()}


def _port(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, np.ndarray):
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(name, code, value.shape)
    if isinstance(value, list) and value:
        code = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, code, None)
    return onnx.ValueInfoProto(name=name)


def _alone(graph: Graph, node: Node, feeds: Mapping[str, Any]) -> onnx.ModelProto:
    inputs = [_port(name, value) for name, value in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    return onnx.ModelProto(
        ir_version=graph.model.ir_version,
        opset_import=graph.model.opset_import,
        graph=helper.make_graph([_written(node)], node.name, inputs, outputs),
    )


def _written(node: Node) -> onnx.NodeProto:
    """With the attributes that it has now, which a hypothesis may have changed."""
    proto, before = onnx.NodeProto(), Node.of(node.proto).attributes
    proto.CopyFrom(node.proto)
    del proto.attribute[:]
    for name, value in node.attributes.items():
        is_kept = name in before and np.array_equal(value, before[name])
        given = [a for a in node.proto.attribute if a.name == name and is_kept]
        proto.attribute.extend(given or [helper.make_attribute(name, value)])
    return proto


def _by_reference(model: onnx.ModelProto, feeds: dict[str, Any]) -> dict[str, Any]:
    evaluator = ReferenceEvaluator(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return dict(zip(evaluator.output_names, evaluator.run(None, feeds), strict=True))


def _by_runtime(model: onnx.ModelProto, feeds: dict[str, Any]) -> dict[str, Any]:
    return Session(model, optimise=False).run_interruptibly(feeds)
