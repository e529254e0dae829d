"""`lab.plan`, and the request that plans an ONNX file."""

import json
from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Any, get_args

from torch import nn

from lab.arithmetic.emulation import checked_seed
from lab.arithmetic.mode import eagerly
from lab.backends import isolated
from lab.engine.budget.promotion import repeatable
from lab.errors import LabError
from lab.files import atomic_write, read_arguments
from lab.files.outputs import check_output
from lab.files.paths import as_path
from lab.frontends.onnx.loading.graph import Graph
from lab.frontends.onnx.loading.invention import generated_inputs
from lab.frontends.onnx.loading.reading import read_graph
from lab.frontends.onnx.runtimes.session import Model
from lab.planning import presentation
from lab.planning.example import ABOUT, example
from lab.planning.goals import Goal, Metric
from lab.planning.half_graph import HalfGraph
from lab.planning.module import ModuleSubject
from lab.planning.planner import make_plan
from lab.planning.quantised_graph import QuantisedGraph
from lab.planning.result import Decision, Plan
from lab.planning.samples import Split, listed
from lab.planning.subject import FALLBACKS, Subject
from lab.progress import Listener, Progress
from lab.progress_bar import progress_bar
from lab.requests.base import suggestion
from lab.requests.plan import OnnxPrecision, Planning
from lab.results import Result, Verdict

_GENERATED = 12
_SPELLINGS = {"int4-weights": "int4", "float16": "fp16", "bfloat16": "bf16"}


def plan(
    model: nn.Module | Model,
    samples: Any,
    precision: Any = "int8",
    snr: float | None = None,
    output: str | PathLike[str] | None = None,
    *,
    top1: float | None = None,
    kl: float | None = None,
    metric: Metric | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    on: str | None = None,
    held_back: Any = None,
    allow: Collection[str] = FALLBACKS,
    seed: int = 0,
    progress: Progress | Listener | None = None,
) -> Plan:
    """Keep as much of a model narrow as one goal allows, and verify it on samples held back.

    Args:
        model: An ONNX file or a torch module. It is left as it was.
        samples: A list of real inputs, or one batch of them.
        precision: int8, int4, fp16, bf16 or int8-weights. A module also takes any arithmetic, or
            any format for its weights alone, such as "mxfp4-weights".
        snr: The least SNR of the outputs in dB. With no other goal it is 30.
        output: Where to write the ONNX file, or a module's `Precision` as JSON.
        top1, kl: For logits: the least share of rows that agree, or the greatest KL in nats.
        metric: A function of (actual, expected) outputs, whose mean is `at_least` or `at_most`.
        on: The output that counts. By default all do, or for top1 and kl the logits.
        held_back: The samples to verify on. By default, every third.
        allow: The choices between narrow and wide that a layer may take.
    """
    goal = Goal.of(on, metric, snr=snr, top1=top1, kl=kl, at_least=at_least, at_most=at_most)
    allowed, seed = _allowed(allow), checked_seed(seed)
    path = None if output is None else _checked_output(output, model)
    with isolated(), repeatable(seed), eagerly(), progress_bar(progress) as report:
        subject, label, batch = _subject(model, precision, seed)
        searched = [*map(subject.sample, listed(samples, batch, 1 + (held_back is None)))]
        kept = None if held_back is None else [*map(subject.sample, listed(held_back, batch))]
        found = make_plan(subject, Split.of(searched, kept), goal, allowed, seed, report)
    built, is_module = found.built, isinstance(model, nn.Module)
    name = type(model).__name__ if is_module else "model"
    name = Path(model).stem if isinstance(model, str | PathLike) else name
    file = built.file
    if is_module and built.precision:
        file = json.dumps(built.precision.to_dict(), indent=2).encode()
    if path:
        atomic_write(path, file)
    figures = goal.figure(found.loss), found.share, round(built.size)
    return Plan.decided(
        Decision(found.choices, *figures, built.precision, path, is_module),
        title=f"{Planning.title}: {name}",
        verdict=found.verdict,
        answer=presentation.answer(found, label, subject.share_of),
        exhibits=presentation.exhibits(found, label, subject.share_of),
        notes=tuple(presentation.notes(found)),
        files={f"{name}.{label}.{'json' if is_module else 'onnx'}": file},
        seed=seed,
    )


def run(request: Planning, progress: Progress) -> Result:
    """A plain Result, which a page can hold without loading torch."""
    progress(0, "Reading the model" if request.model else "Training the example")
    samples: Any
    model, samples = (request.model, None) if request.model else example()
    graph, changes = read_graph(model), dict[str, Any]()
    if request.samples:
        samples = _read_samples(Path(request.samples), graph)
    is_generated = samples is None
    if is_generated:
        samples = [generated_inputs(graph, request.seed + index) for index in range(_GENERATED)]
    goal = {request.goal: getattr(request, request.goal), "on": request.on or None}
    found = plan(graph, samples, request.precision, seed=request.seed, progress=progress, **goal)
    name = Path(request.model).stem if request.model else "digits"
    if is_generated:
        warning = "The samples were random numbers, and real ones may fare quite differently."
        changes["answer"] = f"{found.answer} {warning}"
        changes["verdict"] = Verdict.INCONCLUSIVE
    changes |= {
        "title": f"{request.title}: {name}",
        "notes": found.notes if request.model else (*found.notes, ABOUT),
        "files": {f"{name}.{request.precision}.onnx": next(iter(found.files.values()))},
        "request": request.to_dict(),
    }
    return Result(**dict(found) | changes)


def _subject(model: Any, precision: Any, seed: int) -> tuple[Subject, str, int | None]:
    """With the precision's name, and the model's batch size if that is fixed."""
    if isinstance(model, nn.Module):
        subject = ModuleSubject(model, precision, seed)
        return subject, subject.ladder.name, None
    if callable(model):
        raise LabError("model: a function has no layers to plan. Give a module or an ONNX file.")
    name = str(precision).removeprefix("torch.")
    if (name := _SPELLINGS.get(name, name)) not in get_args(OnnxPrecision):
        raise LabError(
            f"precision: an ONNX file cannot be written in {name:.80}. Choose from "
            f"{', '.join(get_args(OnnxPrecision))}, or plan the torch module."
        )
    graph = read_graph(model)
    shape = graph.ports[graph.inputs[0]].shape if graph.inputs else None
    batch = shape[0] if shape and isinstance(shape[0], int) else None
    return HalfGraph(graph) if name == "fp16" else QuantisedGraph(graph, name), name, batch


def _allowed(allow: Collection[str]) -> list[str]:
    names = [allow] if isinstance(allow, str) else list(allow or ())
    for name in names:
        if name not in FALLBACKS:
            raise LabError(
                f"allow: there is no choice {name!r}. {suggestion(str(name), FALLBACKS)}"
            )
    return names


def _checked_output(output: Any, model: Any) -> Path:
    """It is checked before the work, so that none is lost."""
    check_output(output, model if isinstance(model, str | PathLike) else ())
    if isinstance(model, nn.Module) and Path(output).suffix == ".onnx":
        raise LabError(
            "output: a module's plan is a Precision, which is written as JSON. For an ONNX file, "
            "write the module with lab.export and plan that."
        )
    return as_path(output)


def _read_samples(path: Path, graph: Graph) -> Any:
    """A folder holds a file for each sample. One file holds them stacked along the first axis."""
    if path.is_dir():
        return [read_arguments(file) for file in sorted(path.glob("[!.]*")) if file.is_file()]
    stacked = read_arguments(path)
    named = stacked if isinstance(stacked, dict) else dict(zip(graph.inputs, stacked, strict=False))
    ranks = {name: len(port.shape) for name, port in graph.ports.items() if port.shape is not None}
    if all(array.ndim == ranks.get(name, -2) + 1 for name, array in named.items()):
        if len({len(array) for array in named.values()}) > 1:
            raise LabError(
                f"samples: the tensors of {path.name} differ in length. Make them equal."
            )
        return [dict(zip(named, row, strict=True)) for row in zip(*named.values(), strict=True)]
    return stacked
