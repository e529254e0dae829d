"""Export a built-in net or take the user's file, convert or spoil it if asked, and check it."""

from functools import partial
from pathlib import Path

import numpy as np
import onnx
from torch import nn

from lab.errors import LabError
from lab.experiments import example_nets as nets
from lab.files import read_arguments
from lab.frontends.onnx.check import check_onnx
from lab.frontends.onnx.exporting.conversion import converted
from lab.frontends.onnx.exporting.export import export_bytes
from lab.frontends.onnx.exporting.planting import plant
from lab.frontends.onnx.loading.graph import Graph
from lab.frontends.onnx.loading.inputs import Feeds, checked_inputs
from lab.frontends.onnx.loading.invention import generated_inputs
from lab.frontends.onnx.loading.reading import read_graph, read_model
from lab.frontends.onnx.runtimes.session import Model
from lab.progress import Progress
from lab.requests import Export
from lab.results import Outcome, Result


def run(request: Export, progress: Progress) -> Result:
    progress(0, "Reading the model" if request.model else f"Exporting {request.net}")
    reference: Model | nn.Module | None
    if request.model:
        name, graph = Path(request.model).stem, read_graph(request.model, request.model_data)
        reference, feeds = _reference(request), None
    else:
        name, (graph, reference, feeds) = request.net, _exported(request)
    if request.inputs:
        feeds = _read_inputs(graph, request.inputs)
    model: Graph | onnx.ModelProto = graph
    notes = []
    if request.fault != "none":
        model, node = plant(graph, request.fault, request.fault_node)
        notes.append(f"The fault {request.fault} was planted in {node}.")
    if request.precision != "unchanged":
        progress(0.05, f"Converting to {request.precision}")
        samples = feeds or generated_inputs(graph, request.seed)
        model = converted(read_model(model), request.precision, samples)
    if model is not graph and reference is None:
        reference = graph
    has_ones = request.weights_as_inputs and not request.model and model is graph
    checking = progress.part(0.1, 0.6 if has_ones else 1)
    check = partial(check_onnx, backend=request.backend, seed=request.seed)
    given = [feeds, _read_inputs(graph, request.other_inputs)] if request.other_inputs else feeds
    result = check(model, given, reference, request.arithmetic, progress=checking)
    if has_ones and feeds and isinstance(reference, nn.Module):
        names = [name for name, _ in reference.named_parameters() if name in graph.ports]
        ones = {name: np.ones_like(graph.weights[name]) for name in names}
        second = check(graph, feeds | ones, reference, progress=progress.part(0.6, 1))
        result = _with_all_ones(result, second.candidates[0])
    is_new = model is not graph or not request.model
    written = model.model if isinstance(model, Graph) else model
    return result.model_copy(
        update={
            "title": f"{request.title}: {name}",
            "notes": (*notes, *result.notes),
            "files": {f"{name}.onnx": written.SerializeToString()} if is_new else {},
            "request": request.to_dict(),
        }
    )


def _reference(request: Export) -> Graph | None:
    """Two models in one folder that name the same data file would both read the one."""
    if request.reference is None:
        return None
    given = {"model": request.model_data, "reference": request.reference_data}
    for field, other in (("model", "reference"), ("reference", "model")):
        data, path = given[other], getattr(request, field)
        if data and not given[field] and Path(data).resolve() in read_graph(path).data_files:
            raise LabError(
                f"{field}_data: the {field} would read the {other}'s weights, as both name "
                f"{Path(data).name}. Give its own data file too."
            )
    return read_graph(request.reference, request.reference_data)


def _exported(request: Export) -> tuple[Graph, nn.Module, Feeds]:
    is_upstream = request.data == "upstream" and request.applies("data")
    module, inputs = nets.build(request.net, request.seed, upstream=is_upstream)
    outputs = ["output"]
    if isinstance(module, nets.PoolNet) and request.argmax != "dropped":
        module.argmax = request.argmax
        outputs.append("indices")
    batched = ["y"] if request.net == "deepfm" else list(inputs)  # its x is the table
    data = export_bytes(
        module,
        inputs,
        opset=request.opset,
        exporter=request.exporter,
        fold=request.fold,
        weights_as_inputs=request.weights_as_inputs,
        dynamic_axes={name: [0] for name in batched} if request.dynamic_batch else None,
        output_names=outputs,
    )
    return read_graph(data), module.eval(), {name: value.numpy() for name, value in inputs.items()}


def _read_inputs(graph: Graph, path: str) -> Feeds:
    return checked_inputs(graph, read_arguments(path))


def _with_all_ones(result: Result, outcome: Outcome) -> Result:
    """With upstream's second run, which overrides every trainable weight."""
    outcome = outcome.model_copy(update={"label": f"{outcome.label}, weights all ones"})
    kept = {"exhibits": result.exhibits, "notes": result.notes, "seed": result.seed}
    if (metrics := outcome.tensors[0].metrics if outcome.tensors else None) and metrics.worst:
        kept["notes"] = (
            *result.notes,
            f"With all weights one, an output is {metrics.worst.actual:.8g}.",
        )
    both = Result.of(result.title, [*result.candidates, outcome], **kept)
    return both.with_origin(result.origin.entry_point, **result.origin.given)
