"""`lab.check_onnx`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
import torch
from onnxruntime.capi._pybind_state import get_all_operator_schema
from torch import nn

from lab.errors import LabError
from lab.frontends.onnx.comparison import Check, Comparison
from lab.frontends.onnx.culprit import origin_of
from lab.frontends.onnx.examination import ExaminedRun, Refusal, examine_emulation
from lab.frontends.onnx.exhibits import exhibits
from lab.frontends.onnx.interpreting.draws import seeded
from lab.frontends.onnx.loading.graph import Graph
from lab.frontends.onnx.loading.inputs import checked_inputs, checked_samples
from lab.frontends.onnx.loading.invention import generated_run
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.nans import examine_with_nans
from lab.frontends.onnx.quantised.cost import cost_table
from lab.frontends.onnx.resizing import Resized, at_other_sizes
from lab.frontends.onnx.runtimes.base import OnnxRuntime, Runtime
from lab.frontends.onnx.runtimes.openvino import OpenVino
from lab.frontends.onnx.runtimes.session import CPU, Model, check_for_memory, providers
from lab.progress import SILENT, Progress
from lab.requests import Arithmetic, get_arithmetic
from lab.requests.base import suggestion
from lab.results import Result, Verdict
from lab.results.ledger import Waivers
from lab.results.outcome import overall_answer, overall_verdict

_OPENVINO = {"openvino": "", "openvino-fp32": "fp32"}  # and the precision that each asks for


def check_onnx(
    model: Model,
    inputs: Any = None,
    reference: Model | nn.Module | None = None,
    arithmetic: str | Arithmetic | Mapping[str, Any] | None = None,
    *,
    backend: str | Runtime = "onnxruntime",
    ignore: str | Collection[str] | None = None,
    seed: int = 0,
    progress: Progress = SILENT,
) -> Result:
    """Judge an ONNX model as a runtime deploys it, and find the node where a fault enters.

    Args:
        model: A path, a file's bytes or a `ModelProto`.
        inputs: Arrays or tensors by input name. By default they are made to suit the graph.
            Dynamic axes are also tried at other sizes, unless this is a list of such inputs.
        reference: Another ONNX model or a torch module. By default, the graph's own meaning.
        arithmetic: Also run the graph in this emulated arithmetic.
        backend: `"onnxruntime"`, an installed provider of it such as `"CUDAExecutionProvider"`,
            `"openvino"`, which chooses its own precision, or `"openvino-fp32"`.
        ignore: Names or patterns of outputs and nodes that need not be judged.
        seed: For generated inputs and the budget's samples.
    """
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise LabError(f"seed: give a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    emulated = None if arithmetic is None else get_arithmetic(arithmetic)
    runtime, waivers = runtime_for(backend), Waivers.of(ignore)
    if callable(reference) and not isinstance(reference, nn.Module):
        raise LabError("reference: give an ONNX model or a torch module. Wrap a function in one.")
    progress(0, "Reading the model")
    graph = _runnable(model, seed)
    other = reference if isinstance(reference, nn.Module | None) else _runnable(reference, seed)
    check, samples = Check(graph, other, seed, waivers), checked_samples(graph, inputs)
    try:
        with torch.inference_mode(False):
            if inputs is None:
                meaning = generated_run(graph, seed, other if isinstance(other, Graph) else None)
                comparison = Comparison(check, meaning, is_generated=True)
            else:
                feeds = samples[0] if samples else checked_inputs(graph, inputs)
                comparison = check.on(feeds, is_generated=False)
            comparison, runs = _first_runs(comparison, runtime, emulated, progress.part(0.05, 0.7))
            later, resized = progress.part(0.7, 0.9), Resized()
            for index, feeds in enumerate(samples[1:] if samples else (), 1):
                label = f"{runtime.name} on inputs[{index}]"
                sample = check.on(feeds, is_generated=False)
                runs.append(examine_with_nans(sample, runtime, label, later, has_run=True)[1])
            native = runs[-1].outcome
            if not samples and native.status == "ran" and native.verdict is not Verdict.MISMATCH:
                resized = at_other_sizes(comparison, runtime, later)
            progress(0.9, "Ranking the layers")
            origin = origin_of([*runs, *resized.runs], comparison)
            return _result(runs, resized, comparison).with_origin("onnx", runtime=runtime, **origin)
    except MemoryError as error:
        check_for_memory(error, "The check")
        raise


def runtime_for(backend: str | Runtime) -> Runtime:
    """A provider goes by its full name or by its first part, in either case."""
    if isinstance(backend, Runtime):
        return backend
    installed = {name.lower(): name for name in providers()}
    key = str(backend).lower()
    if key in _OPENVINO:
        return OpenVino(_OPENVINO[key])
    found = installed.get(key) or installed.get(f"{key}executionprovider")
    if found or key == "onnxruntime":
        return OnnxRuntime(found or CPU)
    known = ["onnxruntime", *_OPENVINO, *installed.values()]
    hint = suggestion(key, known[:3]) if "provider" not in key else ""
    raise LabError(
        f"backend: {backend!r} is no runtime that is installed here. ONNX Runtime has the "
        f"providers {', '.join(installed.values())}. {hint}".strip()
    )


def _runnable(model: Model, seed: int) -> Graph:
    graph = read_graph(model)
    foreign = [node for node in graph.nodes if not onnx.defs.has(node.op)]
    known = {(s.domain, s.name) for s in get_all_operator_schema()} if foreign else set()
    for node in foreign:
        if (node.proto.domain, node.proto.op_type) not in known:
            raise LabError(
                f"The node {node.name} has an unknown op, {node.op}. Export it as reference ONNX "
                "ops, or check the graph on either side of it (`onnx.utils.extract_model`)."
            )
    return seeded(graph, seed)


def _first_runs(
    comparison: Comparison, runtime: Runtime, emulated: Arithmetic | None, progress: Progress
) -> tuple[Comparison, list[ExaminedRun | Refusal]]:
    """The runtime's comes last. A graph that it has no kernels for may still be emulated."""
    split = 0.5 if emulated else 1
    comparison, native = examine_with_nans(
        comparison, runtime, runtime.name, progress.part(0, split)
    )
    if emulated is None or comparison.meaning.failure or native.outcome.status == "failed":
        return comparison, [native]
    return comparison, [examine_emulation(comparison, emulated, progress.part(split, 1)), native]


def _result(
    runs: Sequence[ExaminedRun | Refusal], resized: Resized, comparison: Comparison
) -> Result:
    every, gravity = [*runs, *resized.runs], list(Verdict).index
    shown = max(every, key=lambda run: (bool(run.layers.findings), gravity(run.outcome.verdict)))
    outcomes = [run.outcome for run in every]
    costs = {run.label: run.costs for run in runs if isinstance(run, ExaminedRun) and run.costs}
    verdict = overall_verdict(outcomes)
    # Inputs that the user gave and the runtime refused were not judged, whatever the others did.
    native = [run.outcome for run in runs if run.outcome.execution == "native"]
    skipped = [outcome for outcome in native if outcome.status == "unavailable"]
    if verdict is Verdict.ROUNDING and 0 < len(skipped) < len(native):
        verdict, answer = Verdict.INCONCLUSIVE, overall_answer(skipped[:1])
    elif verdict is Verdict.ROUNDING:
        answer = "; ".join([_passing(runs).removesuffix("."), *resized.clauses]) + "."
    else:
        answer = overall_answer(outcomes)
    drawn = exhibits(shown.layers.findings, shown.label, comparison.check.seed)
    generated = ["The inputs were generated to suit the graph."] if comparison.is_generated else []
    return Result(
        title="ONNX check",
        verdict=verdict,
        answer=answer,
        candidates=tuple(outcomes),
        exhibits=(*([cost_table(costs)] if costs else []), *drawn),
        notes=(*generated, *comparison.notes, *resized.notes),
        seed=comparison.check.seed,
    )


def _passing(runs: Sequence[ExaminedRun | Refusal]) -> str:
    """Of a quantised model's runs, the costliest speaks for all."""
    costed = [run for run in runs if isinstance(run, ExaminedRun) and run.costs]
    if len(runs) == 1 or len(costed) < len(runs):
        return overall_answer([run.outcome for run in runs])
    worst = max(costed, key=lambda run: next(iter(run.costs.values())).relative_error)
    return f"{overall_answer([worst.outcome])[:-1]}; that is {worst.label}, the costliest run."
