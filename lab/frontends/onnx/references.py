"""What a model is held against: its own meaning, another file, or a torch module."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lab.engine.budget.reference import Program, in_float64
from lab.errors import LabError, first_line
from lab.frontends.onnx.exporting.export import evaluation_copy, export_bytes
from lab.frontends.onnx.exporting.ports import (
    FIRST_OUTPUT,
    call,
    is_flat,
    keywords_for,
    output_tensors,
)
from lab.frontends.onnx.interpreting.draws import is_random
from lab.frontends.onnx.interpreting.fallbacks import fallback_entries
from lab.frontends.onnx.interpreting.interpreter import NodeError, carried
from lab.frontends.onnx.interpreting.runs import Run, attempt
from lab.frontends.onnx.loading.graph import Array, Graph
from lab.frontends.onnx.loading.inputs import Feeds
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.measures import relative_error
from lab.frontends.onnx.nodes.matching import Pairs
from lab.results import Entry

_FAITHFUL = 1e-6  # an export holds the module's Python numbers in float32


@dataclass(frozen=True)
class ReferenceRun:
    """The reference on one set of inputs."""

    run: Run  # of a graph, in float64
    ports: Pairs  # its inputs and outputs, and the candidate's
    program: Program | None = None  # gives the outputs instead, where the graph cannot be trusted
    notes: tuple[str, ...] = ()
    results: Mapping[str, Array] | None = None  # the program's
    exceptions: tuple[Entry, ...] = ()  # outputs that do not pair, and constants that are clamped

    @property
    def expected(self) -> dict[str, Array]:
        """Its outputs, by the candidate's names for them."""
        return dict(self.results or {n: self.run.values[name] for n, name in self.outputs.items()})

    @property
    def feeds(self) -> dict[str, Array]:
        return {name: self.run.values[name] for name in self.run.graph.inputs}

    @property
    def entries(self) -> list[Entry]:
        """For the ledger: the exceptions, and the nodes that have no rule."""
        return [*self.exceptions, *([] if self.program else fallback_entries(self.run.fallbacks))]

    @property
    def outputs(self) -> dict[str, str]:
        """The reference's outputs that hold numbers, by the candidate's names for them."""
        names = self.run.graph.outputs
        return {self.ports[n]: n for n in names if n in self.ports and n in self.run.values}


def run_reference(
    meaning: Run, reference: Graph | nn.Module | None, with_nodes: bool = True
) -> ReferenceRun:
    """`meaning` is the candidate's meaning. A module has nodes only once it is exported."""
    if isinstance(reference, nn.Module):
        return _of_module(meaning, reference, with_nodes)
    return _of_graph(
        meaning, meaning.graph if reference is None else overridden(reference, meaning.feeds)
    )


def overridden(graph: Graph, feeds: Feeds) -> Graph:
    """The graph with the weights that the feeds give in place of its own."""
    given = {name: value for name, value in feeds.items() if name in graph.weights}
    return replace(graph, weights=graph.weights | given) if given else graph


def _of_graph(meaning: Run, reference: Graph) -> ReferenceRun:
    graph, feeds = meaning.graph, meaning.feeds
    inputs = _paired("inputs", reference.inputs, graph.inputs)
    outputs = _paired("outputs", reference.outputs, graph.outputs)
    given = {name: feeds[partner] for name, partner in inputs.items()}
    run = meaning if reference is graph else attempt(reference, given)
    if run.failure:
        who = (
            "The lab cannot interpret the model" if run is meaning else "The reference does not run"
        )
        raise NodeError(f"{who} on these inputs. {run.failure.error}")
    paired = ReferenceRun(run, inputs | outputs, exceptions=tuple(_unpaired(graph, run, outputs)))
    if not paired.outputs:
        raise LabError("No output of the model is a tensor of numbers, so nothing can be compared.")
    return paired


def _unpaired(candidate: Graph, reference: Run, outputs: Pairs) -> Iterator[Entry]:
    """A file may leave out what follows the reference's first output, such as its cache."""
    for name in candidate.outputs:
        if name not in outputs.values():
            yield Entry(name=name, status="open", reason="only the model has that output")
    for position, name in enumerate(reference.graph.outputs):
        if name in outputs and name not in reference.values:
            yield Entry(name=outputs[name], status="open", reason="it is no tensor of numbers")
        elif name not in outputs:
            entry = Entry(name=name, status="open", reason="only the reference has that output")
            optional = {"status": "exempt", "allowance": "optional_output"}
            yield entry.model_copy(update=optional) if position else entry


def _paired(what: str, reference: Sequence[str], candidate: Sequence[str]) -> Pairs:
    """By name if one side's names are all on the other, and else in order."""
    shared = {name: name for name in reference if name in candidate}
    if len(shared) == (len(reference) if what == "inputs" else min(len(reference), len(candidate))):
        return shared
    if len(reference) != len(candidate):
        raise LabError(
            f"The model has the {what} {', '.join(candidate)}, and the reference "
            f"{', '.join(reference)}. Give them the same names, or the same number in order."
        )
    return dict(zip(reference, candidate, strict=True))


def _of_module(meaning: Run, module: nn.Module, with_nodes: bool) -> ReferenceRun:
    """The module's nodes are those of the lab's export of it, once that is shown to be faithful."""
    graph, feeds, copied = meaning.graph, meaning.feeds, evaluation_copy(module).cpu().double()
    overrides = {
        name: carried(feeds[name], torch.float64) for name in feeds if name in graph.weights
    }
    copied.load_state_dict(overrides, strict=False)
    keywords = keywords_for(copied, graph.inputs)
    inputs = [feeds[name] for name in graph.inputs]
    every: list[str] = []  # the names of all that the module returns, which the graph may lack

    def program(dtype: torch.dtype) -> dict[str, Tensor]:
        with torch.no_grad():
            result = call(copied, [carried(value, dtype) for value in inputs], keywords)
        returned = _as_outputs(result, graph.outputs)
        every[:] = returned
        return {name: returned[name] for name in graph.outputs}

    try:
        expected = in_float64(program)
    except LabError:
        raise
    except Exception as error:
        raise NodeError(
            f"The reference does not run on these inputs: {first_line(error)}"
        ) from None
    results = {name: value.numpy() for name, value in expected.items()}
    if not with_nodes:
        return ReferenceRun(meaning, {}, program, results=results)
    is_training = any(part.training for part in module.modules())
    notes = ["The module was compared in evaluation mode."] if is_training else []
    for exported in _exports(copied, inputs, graph, every):
        try:
            paired = _of_graph(meaning, exported)
        except LabError:
            continue
        found = paired.expected
        if all(n in found and relative_error(found[n], y) <= _FAITHFUL for n, y in results.items()):
            return replace(paired, notes=tuple(notes))
    if drawing := next(filter(is_random, graph.nodes), None):
        raise LabError(
            f"The node {drawing.name} draws random numbers, and the module draws others. Give the "
            "module's export as the reference, or make the noise an input."
        )
    unfaithful = (
        "No export of the module reproduces it, so the outputs are judged against the module, "
        "but the nodes only against the file's own meaning."
    )
    alone = _of_graph(meaning, graph)
    return replace(alone, program=program, notes=(*notes, unfaithful), results=results)


def _as_outputs(result: Any, names: Sequence[str]) -> dict[str, Tensor]:
    """A module's tensors under a graph's names for them: matched by path, or else in order."""
    returned = output_tensors(result)
    paths = list(returned)
    if not is_flat(result):
        for known in (paths, [FIRST_OUTPUT, *paths[1:]] if paths else []):
            if set(names) <= set(known) and len(set(known)) == len(known):
                return dict(zip(known, returned.values(), strict=True))
    if len(returned) != len(names):
        raise LabError(
            f"The module returns {len(returned)} tensors, and the model has {len(names)} outputs. "
            "Wrap the module so that it returns the same ones, in the same order."
        )
    return dict(zip(names, returned.values(), strict=True))


def _exports(
    module: nn.Module, inputs: list[Array], graph: Graph, outputs: Sequence[str]
) -> Iterator[Graph]:
    """Unfolded, by the quick exporter and then by the one that knows more ops."""
    example = {n: carried(v, torch.float32) for n, v in zip(graph.inputs, inputs, strict=True)}
    is_in_order = tuple(outputs) == tuple(graph.outputs)
    names = {"output_names": tuple(f"{name}'" if is_in_order else name for name in outputs)}
    single = evaluation_copy(module).float()
    for exporter in ("torchscript", "dynamo"):
        try:
            yield read_graph(export_bytes(single, example, exporter=exporter, fold=False, **names))
        except LabError:
            continue
