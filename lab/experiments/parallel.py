"""`lab.recording`, and the request that judges a recorded step."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from os import PathLike
from tempfile import TemporaryDirectory

import torch
from torch import nn

from lab.check_files.source import Source, importing_beside
from lab.engine.budget.promotion import repeatable
from lab.engine.budget.reference import NATIVE
from lab.errors import LabError
from lab.experiments import example_step
from lab.experiments.check import check
from lab.files.local import local_path
from lab.files.paths import as_path
from lab.frontends.parallel.check import holds_a_step
from lab.frontends.parallel.recorder import StepRecorder, is_compiled, layers_of
from lab.frontends.parallel.step import Manifest, write_rank
from lab.progress import Progress
from lab.requests.parallel import Parallel
from lab.results import Result


@contextmanager
def recording(
    model: nn.Module,
    folder: str | PathLike[str],
    *,
    max_norm: float | None = None,
    rank: int | None = None,
    ranks: int | None = None,
) -> Iterator[None]:
    """Record one training step of this rank, for `lab.check(folder, reference, inputs)`.

    Put the forward and backward passes of all the step's micro-batches inside the block, and any
    reduction of your own. Each gradient is taken as it ends, or before its optimiser's step inside
    it. It communicates with no other rank and changes no result.

    Args:
        model: The module, with or without its wrappers.
        folder: Each rank writes one file there, in place of any that it wrote before.
        max_norm: The total 2-norm to which gradients are clipped inside the block, if they are.
        rank: By default that of `torch.distributed`, or 0 without it.
        ranks: How many there are, likewise.
    """
    if not isinstance(model, nn.Module):
        raise LabError(f"The model must be a torch module, not {type(model).__name__}.")
    if max_norm is not None and not (isinstance(max_norm, int | float) and 0 < max_norm < math.inf):
        raise LabError(f"max_norm: give a positive number, not {max_norm!r:.80}.")
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if rank is None:
        rank = torch.distributed.get_rank() if is_distributed else 0
    if ranks is None:
        ranks = torch.distributed.get_world_size() if is_distributed else 1
    if not (isinstance(rank, int) and isinstance(ranks, int) and 0 <= rank < ranks <= 2**16):
        raise LabError(f"rank: {rank!r:.40} is none of {ranks!r:.40} ranks, which count from 0.")
    path = as_path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LabError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    manifest = Manifest(rank=rank, ranks=ranks, max_norm=max_norm, is_compiled=is_compiled(model))
    recorder = StepRecorder(layers_of(model), manifest)
    with recorder.watching():
        yield
    write_rank(recorder.rank, path)


def run(request: Parallel, progress: Progress) -> Result:
    """The user's recording beside the reference in a file, or else the built-in example."""
    if request.folder and request.file:
        result = _own_step(request, request.folder, request.file, progress)
    elif request.folder or request.file:
        raise LabError("folder, file: give both the recording and the file with its reference.")
    else:
        result = _example(request, progress)
    return result.model_copy(update={"request": request.to_dict()})


def _own_step(request: Parallel, folder: str, file: str, progress: Progress) -> Result:
    if not holds_a_step(path := local_path(folder)):
        raise LabError(f"folder: {folder} holds nothing that lab.recording or SGLang wrote.")
    source = Source.read(local_path(file))
    try:
        with importing_beside(source):
            with repeatable(0):
                defined = source.run(source.tree())
            if missing := [name for name in ("reference", "inputs") if name not in defined]:
                raise LabError(f"file: {source.path.name} defines no {missing[0]}.")
            sides = path, defined["reference"], defined["inputs"]
            return check(*sides, ignore=request.ignore or (), progress=progress)
    except SystemExit as error:  # its status would pass for a verdict
        raise LabError(f"{source.path.name} ends the process, with status {error.code}.") from None


def _example(request: Parallel, progress: Progress) -> Result:
    with TemporaryDirectory() as parent:
        folder = as_path(parent) / "step"

        def recorded(model: nn.Module, rank: int) -> AbstractContextManager[None]:
            progress(0, f"Running rank {rank}")
            return recording(model, folder, rank=rank, ranks=request.ranks)

        example_step.run_step(request, NATIVE[request.dtype], recorded)
        sides = folder, *example_step.reference_and_inputs(request)
        result = check(*sides, ignore=request.ignore or (), progress=progress.part(0.1, 1))
    note = f"The {request.ranks} ranks were simulated in turn, in one process."
    title = "A data-parallel step of a small model"
    return result.model_copy(update={"title": title, "notes": (*result.notes, note)})
