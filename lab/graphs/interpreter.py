"""Runs an ONNX graph on torch, which gives float64, emulation and the budget at once."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from inspect import Parameter, signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.errors import LabError, first_line
from lab.graphs.fallbacks import run_elsewhere
from lab.graphs.graph import Graph, Node
from lab.graphs.rules import Rule, rule_for
from lab.graphs.rules.table import to_tensor

Values = dict[str, Any]  # tensors, but for the odd sequence that a fallback makes
Step = Callable[[Node, Values], Values]
"""Gives a node's outputs from what it reads, both by name."""


class NodeError(LabError):
    """A node cannot run on the tensors that reach it."""


class Interpreter:
    """One dtype, the carrier, holds every floating-point tensor, whatever its type in the file."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.fallbacks: dict[Node, str] = {}  # the nodes that had no rule, and what ran them

    def run(
        self,
        feeds: Mapping[str, Any],
        carrier: torch.dtype = torch.float64,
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
                given = feeds[name] if name in feeds else self.graph.weights[name]
                values[name] = carried(given, carrier)
            return values[name]

        for node in nodes:
            inputs = {name: fetch(name) for name in node.reads}
            values |= step(node, inputs) if step else self.step(node, inputs, carrier)
            for name in node.reads:
                if last_reader[name] is node and name not in wanted:
                    del values[name]
        return {name: fetch(name) for name in wanted}

    def step(self, node: Node, inputs: Values, carrier: torch.dtype = torch.float64) -> Values:
        """One node's outputs."""
        try:
            results = self._by_rule(node, inputs, carrier)
        except NotImplementedError:
            self.fallbacks[node], found = run_elsewhere(self.graph, node, inputs)
            results = [carried(value, carrier) for value in found]
        except LabError:
            raise
        except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise NodeError(f"The node {node.name} cannot run: {first_line(error)}") from None
        return {name: value for name, value in zip(node.outputs, results, strict=False) if name}

    def _by_rule(self, node: Node, inputs: Values, carrier: torch.dtype) -> Sequence[Any]:
        rule = rule_for(node.op, self.graph.opsets.get("", 1))
        if rule is None or not all(isinstance(value, Tensor) for value in inputs.values()):
            raise NotImplementedError
        names, takes_any = _parameters(rule)
        if not (takes_any or names >= node.attributes.keys()):
            raise NotImplementedError
        output_count = max(index for index, name in enumerate(node.outputs, 1) if name)
        offered = {
            "carrier": carrier,
            "output_count": output_count,
            "output_type": self.graph.types.get(node.outputs[0], 0),
        }
        extras = {name: value for name, value in offered.items() if name in names}
        results = rule(*(inputs.get(name) for name in node.inputs), **node.attributes, **extras)
        results = [results] if isinstance(results, Tensor) else results
        if len(results) < output_count:
            raise NotImplementedError
        return results


def carried(value: Any, carrier: torch.dtype) -> Any:
    """An array of numbers as a tensor in the carrier. Anything else stays as it is."""
    if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != carrier:
        value = value.detach().numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUSc":
        return to_tensor(np.asarray(value), carrier)
    return value


@cache
def _parameters(rule: Rule) -> tuple[set[str], bool]:
    """The names that a rule takes, and whether it takes any other."""
    parameters = signature(rule).parameters
    return set(parameters), any(p.kind is Parameter.VAR_KEYWORD for p in parameters.values())
