"""A model and its reference on one set of inputs: the facts that all runs of the model share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lab.engine.budget.reference import Reference
from lab.engine.judge.cost import OutputCost
from lab.engine.judge.subject import Display, Subject
from lab.errors import LabError
from lab.frontends.onnx.budgets import GraphReference, Piece, covers, tensors
from lab.frontends.onnx.clamps import Clamp, clamp_note, find_clamps, harmless, with_clamps
from lab.frontends.onnx.durations import ReferenceModel, with_durations_pinned
from lab.frontends.onnx.interpreting.runs import Run, arithmetic_of, attempt, meaning
from lab.frontends.onnx.loading.graph import Array, Graph, Node
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.measures import relative_error
from lab.frontends.onnx.nodes.inspection import NodeRegion
from lab.frontends.onnx.nodes.matching import match
from lab.frontends.onnx.nodes.ranking import outputs_with
from lab.frontends.onnx.nodes.regions import MatchedRuns
from lab.frontends.onnx.quantised.cost import cost_of
from lab.frontends.onnx.quantised.quantisers import is_quantised
from lab.frontends.onnx.quantised.saturation import Saturation
from lab.frontends.onnx.references import ReferenceRun, overridden, run_reference
from lab.requests import Arithmetic
from lab.results.ledger import Entry, Waivers

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Check:
    """What the user asked for, whatever the inputs."""

    graph: Graph
    reference: ReferenceModel
    seed: int
    waivers: Waivers

    def on(self, feeds: Feeds, *, is_generated: bool) -> "Comparison":
        """The interpreter runs before any runtime, so that none is given a model that blows up."""
        return Comparison(self, attempt(overridden(self.graph, feeds), feeds), is_generated)


class Comparison:
    """`meaning` is the model's run in float64. `is_generated` says that the lab made the inputs."""

    def __init__(self, check: Check, meaning: Run, is_generated: bool) -> None:
        self.check, self.is_generated = check, is_generated
        self.meaning, self._model, self.notes = with_durations_pinned(meaning, check.reference)
        self.graph, self.feeds = self.meaning.graph, self.meaning.feeds
        self._budgets: dict[tuple[Graph, Arithmetic, float], Reference] = {}

    @property
    def has_reference(self) -> bool:
        """Whether the model is held against another, and not against its own meaning."""
        return self._model is not None

    @cached_property
    def reference(self) -> ReferenceRun:
        """With those of the candidate's clamped constants that do not move the outputs."""
        plain = run_reference(self.meaning, self._model)
        graph = plain.run.graph
        clamps = [] if graph is self.graph else find_clamps(self.graph, graph)
        if not clamps:
            return plain
        clamped = with_clamps(graph, clamps)
        budget = self._budget(clamped, plain, arithmetic_of({"fp16"}))

        def moves(some: list[Clamp]) -> bool:
            """Whether it matters that these are clamped, with all the others clamped."""
            others = [clamp for clamp in clamps if not any(clamp is one for one in some)]
            piece = Piece.whole(with_clamps(graph, others), plain.feeds, plain.outputs)
            return not covers(budget, piece())

        if not (kept := harmless(clamps, moves)):
            return plain
        graph = clamped if len(kept) == len(clamps) else with_clamps(graph, kept)
        notes = (*plain.notes, clamp_note(kept))
        entries = (*plain.exceptions, Entry(name="constants", allowance="harmless_clamp"))
        return replace(plain, run=meaning(graph, plain.feeds), notes=notes, exceptions=entries)

    @cached_property
    def own_reference(self) -> ReferenceRun:
        """The model's meaning, as a reference for a runtime."""
        return run_reference(self.meaning, None)

    @cached_property
    def expected(self) -> Arrays:
        """The reference's outputs, found without exporting a module. A `NodeError` if it fails."""
        known = vars(self).get("reference")
        return (known or run_reference(self.meaning, self._model, with_nodes=False)).expected

    @cached_property
    def distances(self) -> dict[str, float]:
        """How far each output's meaning is from the reference's, with no runtime's rounding."""
        values = self.meaning.values
        return {n: relative_error(values[n], y) for n, y in self.expected.items() if n in values}

    def arithmetic(self, chosen: frozenset[str] = frozenset()) -> Arithmetic:
        """The coarsest that either file declares, or that the runtime has chosen."""
        graphs = (self.graph, self.reference.run.graph)
        return arithmetic_of(set(chosen), *(graph.formats(graph.nodes) for graph in graphs))

    def costs(self, outputs: Arrays) -> dict[str, OutputCost]:
        """What quantising costs each output of floats, if the reference is a float model."""
        is_float = self.has_reference and not (
            isinstance(self._model, Graph) and is_quantised(self._model)
        )
        if not (is_float and is_quantised(self.graph)):
            return {}
        return {
            name: cost_of(self.graph, self.feeds, name, outputs[name], y)
            for name, y in self.reference.expected.items()
            if name in outputs and y.dtype.kind == "f"
        }

    def saturation(
        self, nodes: tuple[Node, ...], clipped: Arrays, exact: Arrays
    ) -> Saturation | None:
        """What it costs the first output that these nodes clipped their sums, if any did."""
        if not nodes:
            return None
        name, y = next(iter(self.reference.expected.items()))
        costs = (cost_of(self.graph, self.feeds, name, run[name], y) for run in (clipped, exact))
        return Saturation(nodes, *(cost.snr_db for cost in costs))

    def subject(
        self, outputs: Arrays, arithmetic: Arithmetic, runs: MatchedRuns | None = None
    ) -> Subject:
        """A run's outputs with their budget. The reference goes on from waived nodes of `runs`."""
        actual = tensors({n: outputs[n] for n in self.reference.outputs if n in outputs})
        expected = tensors(self.reference.expected)
        is_comparable = all(expected[name].shape == actual[name].shape for name in actual)
        shows_cost = is_comparable and is_quantised(self.graph) and self.has_reference
        # A quantised file declares its quantisers, so its outputs are held to its own meaning.
        is_declared = is_quantised(self.graph) and self.reference.program is None
        reference = self.own_reference if is_declared else self.reference
        least_error = runs.candidate.least_error if runs else 0.0
        budget = self._budget(reference.run.graph, reference, arithmetic, least_error)
        if runs and not is_declared and not reference.program and (pins := self._waived(runs)):
            graph, feeds = reference.run.graph, reference.feeds | pins
            nodes = graph.between(feeds.__contains__, list(reference.outputs.values()))
            piece = replace(Piece.whole(graph, feeds, reference.outputs), nodes=nodes)
            budget = GraphReference(piece, arithmetic, self.check.seed, least_error=least_error)
        return Subject(actual, budget, display=Display(expected if shows_cost else None))

    def moves_output(self, region: NodeRegion, budget: Reference) -> bool:
        """Whether a node's own error, put into the reference, takes its outputs beyond a budget."""
        values = region.values()
        if values is None or values[0].shape != values[1].shape:
            return True
        actual, expected = values[0].double(), values[1]

        def with_error(y: Tensor) -> Tensor:
            return (y + actual - expected).where(actual.isfinite() & expected.isfinite(), actual)

        change = {region.stretch.reference_tensor: with_error}
        try:
            moved = outputs_with(self.reference.run, change, torch.float64)
        except LabError:
            return True
        outputs = self.reference.outputs.items()
        return not covers(budget, {label: moved[name] for label, name in outputs})

    def _waived(self, runs: MatchedRuns) -> dict[str, Array]:
        """The candidate's results of the nodes that `ignore=` names, by the reference's tensors."""
        if not self.check.waivers.patterns:
            return {}
        return {
            name: runs.received(name)
            for name in runs.computed()
            for node in runs.stretch(name, runs.pairs[name]).candidate.nodes
            if node.name in self.check.waivers
        }

    def _budget(
        self, graph: Graph, reference: ReferenceRun, arithmetic: Arithmetic, least_error: float = 0
    ) -> Reference:
        key, seed = (graph, arithmetic, least_error), self.check.seed
        if key not in self._budgets and reference.program:
            self._budgets[key] = Reference(reference.program, arithmetic, seed)
        elif key not in self._budgets:
            piece = Piece.whole(graph, reference.feeds, reference.outputs)
            self._budgets[key] = GraphReference(
                piece,
                arithmetic,
                seed,
                faces_float=graph is not self.graph,
                least_error=least_error,
            )
        return self._budgets[key]


def matched(run: Run, reference: ReferenceRun) -> MatchedRuns:
    """A candidate's run with its tensors paired with the reference's."""
    if run.graph is reference.run.graph:
        return MatchedRuns(run, reference.run, {name: name for name in run.values})
    return MatchedRuns(run, reference.run, match(run, reference.run, reference.ports))
