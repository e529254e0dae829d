"""The stretch of two graphs between matched tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lab.frontends.onnx.budgets import Piece
from lab.frontends.onnx.interpreting.interpreter import Interpreter
from lab.frontends.onnx.interpreting.runs import Run
from lab.frontends.onnx.loading.graph import Array, Graph, Node
from lab.frontends.onnx.nodes.matching import Pairs, codes_behind, family
from lab.frontends.onnx.quantised.quantisers import codes_read, coding_of, quantises

_WEIGHTY = ("Conv", "MatMul", "Gather", "Attention")


@dataclass(frozen=True)
class MatchedRuns:
    """A candidate's run beside the reference's in float64, and their matched tensors."""

    candidate: Run
    reference: Run
    pairs: Pairs

    @property
    def is_alone(self) -> bool:
        """Whether the graph is its own reference."""
        return self.candidate.graph is self.reference.graph

    @cached_property
    def interpreters(self) -> tuple[Interpreter, Interpreter]:
        return Interpreter(self.reference.graph), Interpreter(self.candidate.graph)

    def computed(self) -> list[str]:
        """The reference's matched tensors that a node computes, in the candidate's order."""
        graph = self.candidate.graph
        names = [
            name
            for name, partner in self.pairs.items()
            if partner in graph.producers
            and partner in self.candidate.values
            and name in self.reference.values
        ]
        return sorted(names, key=lambda name: graph.order[graph.producers[self.pairs[name]]])

    def stretch(self, name: str, partner: str) -> "Stretch":
        return Stretch(self, self._reference_piece(name, partner), self._candidate_piece(partner))

    @cached_property
    def _taken(self) -> set[str]:
        """The candidate's matched tensors, and the codes that stand for some of them."""
        codes = (codes_behind(self.candidate.graph, name) for name in self.pairs.values())
        return {*self.pairs.values(), *filter(None, codes)}

    def received(self, name: str, partner: str = "") -> Array:
        """The candidate's value for one of the reference's tensors."""
        partner = partner or self.pairs[name]
        is_float = self.reference.everything[name].dtype.kind == "f"
        return self.candidate.real(partner) if is_float else self.candidate.values[partner]

    def _reference_piece(self, name: str, partner: str) -> Piece:
        def is_matched(tensor: str) -> bool:
            return self.pairs.get(tensor) in self.candidate.values

        nodes = self.reference.graph.between(
            lambda t: is_matched(t) or _is_given(self.reference, t), [name]
        )
        feeds = {
            tensor: self.received(tensor) if is_matched(tensor) else self.reference.values[tensor]
            for tensor in _read_from_outside(nodes) or ([] if nodes else [name])
            if is_matched(tensor) or tensor in self.reference.values
        }
        return Piece(self.interpreters[0], nodes, feeds, {partner: name})

    def _candidate_piece(self, partner: str) -> Piece:
        run = self.candidate
        own = None if self.is_alone else codes_behind(run.graph, partner)
        nodes = run.graph.between(
            lambda t: (t in self._taken and t != own) or _is_given(run, t), [partner]
        )
        feeds = {t: run.values[t] for t in _read_from_outside(nodes) if t in run.values}
        return Piece(self.interpreters[1], nodes, feeds, {partner: partner})


def _is_given(run: Run, name: str) -> bool:
    """Whether a tensor holds sizes, axes or stored codes that no input's values bear on."""
    is_static = name in run.values and name not in run.graph.activations
    node = run.graph.producers.get(name)
    is_rounded = node is not None and (quantises(node) or bool(codes_read(node)))
    return is_static and run.values[name].dtype.kind != "f" and not is_rounded


def _read_from_outside(nodes: list[Node]) -> list[str]:
    made = {name for node in nodes for name in node.outputs}
    return [name for node in nodes for name in node.reads if name not in made]


@dataclass(frozen=True)
class Stretch:
    """What makes one matched tensor on each side. Both start from what the candidate received."""

    runs: MatchedRuns
    reference: Piece
    candidate: Piece

    @property
    def tensor(self) -> str:
        """Its name in the candidate."""
        return next(iter(self.reference.results))

    @property
    def reference_tensor(self) -> str:
        return self.reference.results[self.tensor]

    @property
    def actual(self) -> Array:
        return self.runs.received(self.reference_tensor, self.tensor)

    @property
    def interpreted(self) -> Array:
        """What `actual` would be if the candidate's nodes had computed just what they mean."""
        seen = self.runs.candidate.values[self.tensor]
        return np.asarray(self.actual + (self.candidate()[self.tensor].numpy() - seen) * self.unit)

    @property
    def unit(self) -> float:
        """What 1 in the candidate's tensor is worth in `actual`: the scale, if that is decoded."""
        run = self.runs.candidate
        coding = coding_of(run.graph, self.tensor, run.everything)
        return coding.scale if coding and self.actual.dtype != run.values[self.tensor].dtype else 1

    @property
    def free_running(self) -> Array:
        """The reference's value when it runs from the model's inputs."""
        return self.runs.reference.values[self.reference_tensor]

    @cached_property
    def node(self) -> Node:
        """The candidate's node that the stretch goes by."""
        return principal(self.candidate)

    @property
    def module(self) -> str:
        """By the reference first, since a folded node may go by the norm that it took in."""
        nodes = [
            *([principal(self.reference)] if self.reference.nodes else []),
            self.node,
            *self.reference.nodes,
        ]
        return next((n.module for n in nodes if n.module), "")

    @property
    def longest_sum(self) -> int:
        """How many terms the stretch's contractions add up, at most."""
        run = self.runs.reference
        lengths = [1]
        for node in self.reference.nodes:
            if node.op in ("Conv", "MatMul", "Gemm"):
                first, second = (
                    run.values[name].shape if name in run.values else run.graph.shapes[name]
                    for name in node.inputs[:2]
                )
                lengths.append(int(np.prod(second[1:])) if node.op == "Conv" else first[-1])
        return max(lengths)


def working_nodes(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """Those that compute with the inputs' values, leaving out casts and quantisers."""
    return [node for node in nodes if family(node) and node.outputs[0] in graph.activations]


def has_weights(node: Node) -> bool:
    return family(node) in _WEIGHTY


def principal(piece: Piece) -> Node:
    """The node that stands for a piece: its last layer with weights, or else its last node."""
    working = working_nodes(piece.graph, piece.nodes) or piece.nodes
    return ([*filter(has_weights, working)] or working)[-1]
