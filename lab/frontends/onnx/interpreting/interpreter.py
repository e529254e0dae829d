"""Runs an ONNX graph on torch, which gives float64, emulation and the budget at once."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from inspect import Parameter, signature
from itertools import count
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from lab.arithmetic.internals import without_modes
from lab.arithmetic.mode import active_mode, place_ops
from lab.engine.budget.tables import WideTables
from lab.errors import LabError, first_line
from lab.files import limits
from lab.frontends.onnx.interpreting.draws import draws_in_loop
from lab.frontends.onnx.interpreting.fallbacks import Fallback, choose_fallback
from lab.frontends.onnx.interpreting.slabs import Large, in_slabs, large_weight, whole
from lab.frontends.onnx.loading.bodies import bodies
from lab.frontends.onnx.loading.graph import Graph, Node
from lab.frontends.onnx.quantised.quantisers import output_type
from lab.frontends.onnx.rules import Codes, Rule, rule_for
from lab.frontends.onnx.rules.table import to_tensor

Values = dict[str, Any]  # tensors, but for the odd sequence of them
Step = Callable[[Node, Values], Values]
"""Gives a node's outputs from what it reads, both by name."""


class NodeError(LabError):
    """A node cannot run on the tensors that reach it."""


@dataclass(frozen=True)
class Inside:
    """A budget's way into a node: the steps of its body, and the codes of a fused op."""

    steps: Callable[["Interpreter"], Step] | None = None
    codes: Codes = field(default_factory=Codes)


_UNTOUCHED = Inside()


class Interpreter:
    """The compute dtype holds every floating-point tensor, whatever its type in the file."""

    def __init__(self, graph: Graph, outer: "Interpreter | None" = None) -> None:
        """`outer` runs the graph of which this one is a body."""
        self.graph = graph
        # Of the nodes that had no rule, at any depth.
        self.fallbacks: dict[Node, Fallback] = outer.fallbacks if outer else {}
        # Nested loops count their trips together.
        self.trips: Iterator[int] | None = (outer.trips or count(1)) if outer else None

    def run(
        self,
        feeds: Mapping[str, Any],
        compute_dtype: torch.dtype = torch.float64,
        wanted: Collection[str] | None = None,
        nodes: Sequence[Node] | None = None,
        step: Step | None = None,
    ) -> Values:
        """The wanted tensors, by default the outputs. `step` takes the place of `self.step`."""
        wanted = dict.fromkeys(self.graph.outputs if wanted is None else wanted)
        nodes = self.graph.nodes if nodes is None else nodes
        last_reader = {name: node for node in nodes for name in node.reads}
        values: Values = {}

        def fetch(name: str) -> Any:
            if name not in values:
                large = None if name in feeds else large_weight(self.graph, name, compute_dtype)
                given = feeds[name] if name in feeds else large or self.graph.weights[name]
                values[name] = carried(given, compute_dtype)
            return values[name]

        for node in nodes:
            inputs = {name: fetch(name) for name in node.reads}
            values |= step(node, inputs) if step else self.step(node, inputs, compute_dtype)
            for name in node.reads:
                if last_reader[name] is node and name not in wanted:
                    del values[name]
        return {name: whole(fetch(name)) for name in wanted}

    def step(
        self,
        node: Node,
        inputs: Values,
        compute_dtype: torch.dtype = torch.float64,
        inside: Inside = _UNTOUCHED,
    ) -> Values:
        """One node's outputs."""
        place_ops(node.name)
        if any(isinstance(value, Large) for value in inputs.values()):
            return in_slabs(node, inputs, lambda part: self.step(node, part, compute_dtype, inside))
        if node in self.graph.index_arithmetic and (
            compute_dtype == torch.float64 or isinstance(active_mode(), WideTables)
        ):
            return self._in_float32(node, inputs, compute_dtype)
        try:
            results = self._by_rule(node, inputs, compute_dtype, inside)
        except NotImplementedError:
            if node not in self.fallbacks:
                self.fallbacks[node] = choose_fallback(self.graph, node, inputs)
            results = carried(self.fallbacks[node].run(inputs), compute_dtype)
        except LabError:
            raise
        except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise NodeError(f"The node {node.name} cannot run: {first_line(error)}") from None
        return {name: value for name, value in zip(node.outputs, results, strict=False) if name}

    def _in_float32(self, node: Node, inputs: Values, compute_dtype: torch.dtype) -> Values:
        """With no noise. An index lands on a whole number there, and just short in float64."""
        with without_modes():
            narrow = {name: carried(x, torch.float32) for name, x in inputs.items()}
            outputs = self.step(node, narrow, torch.float32)
            return {name: carried(y, compute_dtype) for name, y in outputs.items()}

    def _by_rule(
        self, node: Node, inputs: Values, compute_dtype: torch.dtype, inside: Inside
    ) -> Sequence[Any]:
        rule = rule_for(node.op, node.opset or self.graph.opsets.get("", 1))
        if rule is None or not all(map(_is_numbers, inputs.values())):
            raise NotImplementedError
        if draws_in_loop(self.graph, node):
            raise NotImplementedError
        names, takes_any = _parameters(rule)
        if not (takes_any or names >= node.attributes.keys()):
            raise NotImplementedError
        wanted = [index for index, name in enumerate(node.outputs) if name]
        offered = {
            "compute_dtype": compute_dtype,
            "output_count": max(wanted, default=0) + 1,
            "output_type": output_type(self.graph, node),
            "codes": inside.codes,
        }
        extras = {name: value for name, value in offered.items() if name in names}
        extras |= {
            name: _Body(Interpreter(body, self), inputs, compute_dtype, inside)
            for name, body in bodies(self.graph, node).items()
        }
        results = rule(*(inputs.get(name) for name in node.inputs), **node.attributes | extras)
        results = [results] if isinstance(results, Tensor) else results
        if any(index >= len(results) or results[index] is None for index in wanted):
            raise NotImplementedError
        return results


@dataclass(frozen=True)
class _Body:
    interpreter: Interpreter
    outer: Values
    compute_dtype: torch.dtype
    inside: Inside

    def __call__(self, *inputs: Any) -> list[Any]:
        graph, steps = self.interpreter.graph, self.inside.steps
        limits.STEPS.check(next(self.interpreter.trips or count()), "A loop of the model")
        feeds = {name: value for name, value in self.outer.items() if name not in graph.weights}
        feeds.update(zip(graph.ports, inputs, strict=False))
        step = steps(self.interpreter) if steps else None
        values = self.interpreter.run(feeds, self.compute_dtype, step=step)
        return [values[name] for name in graph.outputs]

    @property
    def can_stop(self) -> bool:
        graph = self.interpreter.graph
        trip, _, *state = (value for value in graph.ports if value not in self.outer)
        return graph.outputs[0] in graph.downstream([trip, *state])

    def no_results(self) -> list[Tensor]:
        graph = self.interpreter.graph
        return [
            to_tensor(
                np.empty(
                    (0, *graph.shapes.get(name, ())),
                    helper.tensor_dtype_to_np_dtype(graph.types.get(name, TensorProto.FLOAT)),
                ),
                self.compute_dtype,
            )
            for name in graph.outputs
        ]


def _is_numbers(value: Any) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, list) else isinstance(value, Tensor)


def carried(value: Any, compute_dtype: torch.dtype) -> Any:
    """An array of numbers as a tensor in the compute dtype. Anything else stays as it is."""
    if isinstance(value, list):
        return [carried(item, compute_dtype) for item in value]
    if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != compute_dtype:
        value = value.detach().numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUSc":
        return to_tensor(np.asarray(value), compute_dtype)
    return value


@cache
def _parameters(rule: Rule) -> tuple[set[str], bool]:
    """The names that a rule takes, and whether it takes any other."""
    parameters = signature(rule).parameters
    return set(parameters), any(p.kind is Parameter.VAR_KEYWORD for p in parameters.values())
