"""x86 without VNNI adds pairs of uint8 by int8 products in 16 bits, where they can clip."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lab.frontends.onnx.interpreting.interpreter import Interpreter, Values, carried
from lab.frontends.onnx.interpreting.runs import Run
from lab.frontends.onnx.loading.graph import Graph, Node
from lab.frontends.onnx.measures import gap, relative_error
from lab.frontends.onnx.quantised.quantisers import can_saturate, codes_read
from lab.results import Cause

ELSEWHERE = (
    "Its int8 weights use all 8 bits. That shows no harm here, but on x86 without VNNI pairs of "
    "products can clip at 16 bits. session.x64quantprecision or reduce_range prevents it."
)
_PAST_ROUNDING = 1e-4  # relative error of integer sums that are scaled in float32
_LARGEST_SAFE = 64  # two products of 255 and this weight fit in 16 bits
_WORTH_SAYING = 1.0  # dB


@dataclass(frozen=True)
class Saturation:
    """Where pairs were clipped, and the first output's SNR with and without that."""

    nodes: tuple[Node, ...]
    clipped: float
    exact: float

    @property
    def place(self) -> str:
        first, *others = self.nodes
        return f"{first.name} and {len(others):,} more" if others else first.name

    @property
    def cause(self) -> Cause:
        text = (
            "int8 saturation: pairs of products are clipped to 16 bits, as on x86 without VNNI, "
            f"in {self.place}; session.x64quantprecision "
        )
        if self.exact == math.inf:
            text += "makes the output exact"
        elif self.exact - self.clipped >= _WORTH_SAYING:
            text += f"lifts the SNR from {self.clipped:.0f} dB to {self.exact:.0f}"
        else:
            text += "prevents it"
        fix = (
            "Set the session option session.x64quantprecision to 1, or quantise with reduce_range."
        )
        return Cause(name="saturation", text=text, fix=fix)


def may_saturate(graph: Graph) -> bool:
    """Whether it reads int8 weights that are large enough, and makes or takes codes for them."""
    read = {name for node in graph.nodes for name in codes_read(node)}
    stored = (name for name in read if name in graph.weights)
    is_dynamic = any("DynamicQuantize" in node.op or "QAtt" in node.op for node in graph.nodes)
    return (is_dynamic or not graph.activations.isdisjoint(read)) and any(
        np.abs(graph.weights[name], dtype=np.int16).max(initial=0) > _LARGEST_SAFE
        for name in stored
        if graph.weights.data[name].dtype == np.int8 and graph.weights.data[name].size > 1
    )


def saturated_nodes(run: Run) -> tuple[Node, ...]:
    """Those that could clip their pairs, and gave other results than exact sums do."""
    interpreter = Interpreter(run.graph)

    def differs(node: Node) -> bool:
        if not can_saturate(node, run.everything) or (inputs := inputs_of(run, node)) is None:
            return False
        seen, exact = run.values[node.outputs[0]], interpreter.step(node, inputs)[node.outputs[0]]
        if exact.is_floating_point():
            return relative_error(seen, exact.numpy()) > _PAST_ROUNDING
        return bool(np.abs(gap(seen, exact.numpy())).max(initial=0) > 1)  # a tie moves a code by 1

    return tuple(filter(differs, run.graph.nodes))


def inputs_of(run: Run, node: Node) -> Values | None:
    """What a node read, if all of that and its result were recorded."""
    values = run.everything
    if not all(name in values for name in (*node.reads, node.outputs[0])):
        return None
    return {name: carried(values[name], torch.float64) for name in node.reads}
