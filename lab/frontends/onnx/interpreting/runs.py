"""Running a candidate so that every tensor inside it can be seen."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from lab.arithmetic.emulation import Emulation
from lab.arithmetic.precision import Precision
from lab.errors import LabError, LimitError
from lab.files import limits
from lab.frontends.onnx.interpreting.blow_ups import check_result_sizes
from lab.frontends.onnx.interpreting.fallbacks import Fallback
from lab.frontends.onnx.interpreting.interpreter import Inside, Interpreter, Step, Values
from lab.frontends.onnx.loading.graph import Array, Graph, Node, coarsest
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.quantised.quantisers import coding_of
from lab.frontends.onnx.runtimes.session import check_for_memory
from lab.requests import Arithmetic, get_arithmetic

_BYTES_PER_ELEMENT = 24  # of every tensor: as seen, free-running, and from what its node received


@dataclass(frozen=True)
class Failure:
    """Where the interpreter stopped."""

    node: Node
    error: LabError


@dataclass(frozen=True)
class Run:
    """A graph, and the inputs and computed tensors of one run of it."""

    graph: Graph
    values: dict[str, Array]
    emulated: Arithmetic | None = None
    fallbacks: tuple[Fallback, ...] = ()  # of the nodes that the interpreter had no rule for
    formats: frozenset[str] = frozenset()  # in which a runtime chose to compute
    failure: Failure | None = None
    least_error: float = 0.0  # that the runtime's own approximations may give any node

    @property
    def feeds(self) -> Feeds:
        return {name: self.values[name] for name in self.graph.ports if name in self.values}

    @property
    def everything(self) -> Mapping[str, Array]:
        """With the weights."""
        return ChainMap(self.values, self.graph.weights, _LargeConstants(self.graph))  # type: ignore[arg-type]

    def real(self, name: str) -> Array:
        """A tensor, decoded if it is quantised."""
        values, coding = self.everything[name], coding_of(self.graph, name, self.everything)
        return (values - coding.zero_point) * coding.scale if coding else values


@dataclass(frozen=True)
class _LargeConstants(Mapping[str, Array]):
    """No run keeps them, as they would double its weights. They are computed when asked for."""

    graph: Graph

    def __getitem__(self, name: str) -> Array:
        if name not in self:
            raise KeyError(name)
        nodes = self.graph.between(self.graph.weights.__contains__, [name])
        return np.asarray(Interpreter(self.graph).run({}, torch.float32, [name], nodes)[name])

    def __contains__(self, name: object) -> bool:
        return name in self.graph.large_constants

    def __iter__(self) -> Iterator[str]:
        return iter(self.graph.large_constants)

    def __len__(self) -> int:
        return len(self.graph.large_constants)


def emulate_graph(graph: Graph, feeds: Feeds, arithmetic: Arithmetic, seed: int) -> Run:
    """The interpreter's run in an arithmetic.

    In a 16-bit graph, a node that the file keeps in float32 stays there: that is how overflow is
    cured, and the cure must show.
    """
    if isinstance(arithmetic, Precision):
        arithmetic = arithmetic.of_nodes({node.name: node.module for node in graph.nodes})
    interpreter, mode = Interpreter(graph), Emulation(arithmetic, seed)
    compute_dtype = torch.float64 if arithmetic.storage == "fp64" else torch.float32
    is_mixed = coarsest(graph.formats(graph.nodes)) != "fp32"

    def step(node: Node, inputs: Values) -> Values:
        is_kept_wide = is_mixed and graph.types.get(node.outputs[0]) == TensorProto.FLOAT
        with nullcontext() if is_kept_wide else mode:
            outputs = interpreter.step(node, inputs, compute_dtype)
            if is_kept_wide:
                return outputs
            return {n: mode.load(t) if is_real(t) else t for n, t in outputs.items()}

    wanted = [*(graph.producers.keys() - graph.large_constants), *graph.outputs]
    values = interpreter.run(feeds, compute_dtype, wanted, step=step)
    return Run(graph, feeds | arrays(values), arithmetic)


def meaning(graph: Graph, feeds: Mapping[str, Array]) -> Run:
    """The graph's own meaning, in float64."""
    run = attempt(graph, feeds)
    if run.failure:
        raise run.failure.error
    return run


def attempt(graph: Graph, feeds: Mapping[str, Array]) -> Run:
    """The graph's meaning as far as it goes. A blow-up is refused before it is made."""
    interpreter, values, reached = Interpreter(graph), dict(feeds), list[Node]()
    held, room = 0, limits.memory()

    def guarded(inner: Interpreter) -> Step:
        return partial(_guarded_step, inner, Inside(guarded))

    def step(node: Node, inputs: Values) -> Values:
        nonlocal held
        reached[:] = [node]
        outputs = guarded(interpreter)(node, inputs)
        kept = arrays({n: y for n, y in outputs.items() if n not in graph.large_constants})
        values.update(kept)
        if (held := held + _BYTES_PER_ELEMENT * sum(y.size for y in kept.values())) > room:
            limits.check_memory(held, f"The model up to {node.name}", "Give smaller inputs.")
        return outputs

    failure = None
    try:
        values.update(arrays(interpreter.run(feeds, step=step)))
    except LimitError:
        raise
    except LabError as error:
        check_for_memory(error, "The check")
        failure = Failure(reached[0], error.with_traceback(None))
    return Run(graph, values, fallbacks=(*interpreter.fallbacks.values(),), failure=failure)


def _guarded_step(interpreter: Interpreter, inside: Inside, node: Node, inputs: Values) -> Values:
    check_result_sizes(interpreter.graph, node, inputs)
    return interpreter.step(node, inputs, inside=inside)


def arithmetic_of(*formats: set[str]) -> Arithmetic:
    """The arithmetic that some tensors' types imply."""
    return get_arithmetic(coarsest(set().union(*formats)))


def is_real(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def arrays(values: Mapping[str, Any]) -> dict[str, Array]:
    """The tensors of numbers among some values, as arrays."""
    found = {n: v.detach().numpy() if isinstance(v, torch.Tensor) else v for n, v in values.items()}
    numbers = {
        n: v for n, v in found.items() if isinstance(v, np.ndarray) and v.dtype.kind in "biuf"
    }
    for name, array in numbers.items():
        limits.check_elements(array.size, f"The tensor {name!r}")
    return numbers
