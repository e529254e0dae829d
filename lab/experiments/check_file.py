"""The check that a Python file defines."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

import lab
from lab.check_files.problem import Files, Problem
from lab.check_files.source import Source, importing_beside
from lab.errors import LabError, LimitError
from lab.experiments.pretrained import Pretrained
from lab.files.local import local_path
from lab.progress import Progress
from lab.requests import Check
from lab.requests.base import suggestion
from lab.results import Result
from lab.results.ledger import Waivers

_DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
_POSITIONAL = ("candidate", "reference", "inputs", "progress")


def run(request: Check, progress: Progress) -> Result:
    if request.dumps:
        dumps = Problem(request.dumps, options={}, **_from_model(request))
        result = _judged(dumps, request, None, progress)
        return result.model_copy(update={"request": request.to_dict()})
    if request.file is None:
        raise LabError("file: name the Python file to check.")
    sources = [Source.read(local_path(path)) for path in (request.file, request.solution) if path]
    files = Files.of(sources[0], sources[1] if request.solution else None, request.seed)
    name = (files.solution or files.first).path.name
    progress(0, f"Running {name}")
    try:
        with importing_beside(*sources):
            sizes, note = files.scaled_to(request.scale_to) if request.scale_to else ({}, "")
            problem = files.build(sizes, **_from_model(request))
            result = _judged(problem, request, _device(request, files), progress)
    except LimitError as error:
        raise LimitError(f"{error} Or halve the file's sizes, with --scale-to 1e6.") from None
    except SystemExit as error:  # its status would pass for a verdict
        raise LabError(
            f"{name} ends the process, with status {error.code or 0}. "
            'Put what only a script should do under `if __name__ == "__main__"`.'
        ) from None
    return result.model_copy(
        update={
            "title": f"{name}: {result.title}",
            "notes": (note, *result.notes) if note else result.notes,
            "request": request.to_dict(),
        }
    )


def _from_model(request: Check) -> dict[str, Any]:
    """The `reference` and the `inputs`, where the request gives them in place of a file."""
    if not request.reference:
        return {}
    model, given = Pretrained(request.reference, "reference"), dict[str, Any]()
    if request.prompt or request.token_ids:
        ids, _ = model.tokens(request.prompt or "", request.token_ids)
        given["inputs"] = model.inputs(ids)
    return given | {"reference": model.on_disk()}


def _device(request: Check, files: Files) -> str | None:
    """KernelBench moves everything to the GPU, and its kernels count on that."""
    is_implied = files.solution is not None and torch.cuda.is_available()
    return request.device or ("cuda" if is_implied else None)


def _judged(problem: Problem, request: Check, device: str | None, progress: Progress) -> Result:
    problem = problem.cast(_DTYPES.get(request.dtype or ""), device)
    entry_point: Callable[..., Result] = lab.probe if request.probe else lab.check
    given = {"arithmetic": request.arithmetic, "gradients": request.gradients}
    options = {"seed": request.seed, **_options_for(entry_point, problem.options)}
    options |= {name: value for name, value in given.items() if value is not None}
    if request.ignore:
        ignore = (*Waivers.of(options.get("ignore")).patterns, *request.ignore)
        options |= _options_for(entry_point, {"ignore": ignore})
    sides = problem.candidate, problem.reference
    return entry_point(*sides, problem.inputs, progress=progress.part(0.05, 1), **options)


def _options_for(entry_point: Callable[..., Result], options: Mapping[str, Any]) -> dict[str, Any]:
    """A plain check leaves out those that only steer a probe."""
    taken = [name for name in inspect.signature(entry_point).parameters if name not in _POSITIONAL]
    for name in options.keys() - taken:
        if name in _POSITIONAL or name not in inspect.signature(lab.probe).parameters:
            offer = suggestion(str(name), taken)
            raise LabError(f"check_options: lab.{entry_point.__name__} takes no {name!r}. {offer}")
    return {name: value for name, value in options.items() if name in taken}
