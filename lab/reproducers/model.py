"""The reproducer of a `lab.check`. The check is made again, since a Result holds no tensors."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from typing import Any

from torch import nn

from lab.engine.budget.promotion import exclusively
from lab.engine.judge.driver import Examination
from lab.engine.judge.localise import Finding
from lab.engine.layers.alignment import TapeRegion
from lab.engine.tape.masks import Mask
from lab.engine.tape.weights import pair_state
from lab.errors import LabError
from lab.frontends.pytorch.arguments import Inputs, coarsest
from lab.frontends.pytorch.copies import copy_module
from lab.frontends.pytorch.examination import examine_trial
from lab.frontends.pytorch.frameworks import on_tensors
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.trial import Trial
from lab.progress import Progress
from lab.reproducers import layer
from lab.reproducers.folder import Draft, UncapturedError
from lab.reproducers.function import Whole
from lab.reproducers.pairs import drafts_of
from lab.reproducers.programs import Data
from lab.reproducers.shrinking import cut_from, smallest
from lab.requests import Arithmetic, get_arithmetic
from lab.results import Verdict
from lab.results.ledger import NO_WAIVERS, Waivers

_TRIED = 3  # of the tensors that differ
_UNSEEN = (
    "it no longer fails: its code, weights or inputs have changed, or its fault comes and goes"
)
_IN_FLOAT32 = "Rounding would hide a fault this small, so here the candidate runs in float32."


def drafts(
    answer: str,
    progress: Progress,
    *,
    candidate: Any,
    reference: Callable[..., Any],
    inputs: Inputs,
    arithmetic: Arithmetic | None = None,
    gradients: bool = True,
    mask: Mask = Mask(),  # noqa: B008 (it is frozen)
    waivers: Waivers = NO_WAIVERS,
    seed: int = 0,
    unseen: str = _UNSEEN,
) -> Iterator[Draft]:
    if not callable(candidate):
        raise LabError(
            "Dumps hold no code to run, so they have no reproducer. To show the fault, give the "
            "engine the culprit's dumped input and compare its output with lab.diff."
        )
    sides = on_tensors(candidate, inputs), on_tensors(reference, inputs, is_reference=True)
    with exclusively():
        trial = Trial(
            *sides, inputs, arithmetic, seed, gradients=gradients, mask=mask, waivers=waivers
        )
        found = examine_trial(trial, progress.part(0, 0.5), explain=False)
        yield from _drafts([answer], trial, found, progress.part(0.5, 1))
        if trial.arithmetic.storage_format.bits < 32:
            with suppress(LabError):
                wide = _in_float32(trial)
                seen = examine_trial(wide, progress.part(1, 1), explain=False)
                if _culprit(found) in (None, _culprit(seen)):
                    yield from _drafts([answer, _IN_FLOAT32], wide, seen, progress.part(1, 1))
        if found.verdict is not Verdict.MISMATCH:
            raise UncapturedError(unseen)


def _culprit(found: Examination) -> str | None:
    return next((fault.name for fault in found.layers.faults), None)


def _drafts(
    about: list[str], trial: Trial, found: Examination, progress: Progress
) -> Iterator[Draft]:
    for fault in found.layers.faults[:1]:
        with suppress(UncapturedError):
            yield from _of_layer(about, trial, fault, progress)
    differing = [t.name for t in found.whole.tensors if t.verdict is Verdict.MISMATCH]
    outputs = [t.name for t in found.whole.tensors if t.role == "output" and found.layers.faults]
    for name in (differing or outputs)[:_TRIED]:
        yield from _of_whole(about, trial, name, progress)


def _of_layer(
    about: list[str], trial: Trial, fault: Finding, progress: Progress
) -> Iterator[Draft]:
    region = fault.region
    assert isinstance(region, TapeRegion)
    try:
        pair = layer.recorded(trial, region)
    except UncapturedError as why:
        pair = layer.imported(trial, region, fault.layer or "", str(why))
    if small := smallest(pair, progress):
        scope = f"This is the stretch of {fault.name} that holds the fault, on what it received"
        said = [*about, scope + cut_from(pair, small)]
        yield from drafts_of(said, small.candidate, small.reference, small.tensors, small.tolerance)


def _of_whole(about: list[str], trial: Trial, name: str, progress: Progress) -> Iterator[Draft]:
    try:
        full = Whole(trial, name)
    except KeyError:
        raise UncapturedError(
            f"only one side has {name}, so there are no values to compare"
        ) from None
    if (whole := smallest(full, progress)) is None:
        return
    try:
        candidate, is_recorded = whole.recorded(data := Data()), True
    except UncapturedError as why:
        candidate, is_recorded = whole.imported(data := Data(), str(why)), False
    pair, scope = whole.paired(candidate, data), f"This is the candidate's {name}, on its inputs"
    # Only recorded ops can have their weights cut too.
    if pair and is_recorded and trial.state and (small := smallest(pair, progress)):
        said = [*about, scope + cut_from(full, small)]
        yield from drafts_of(said, small.candidate, small.reference, small.tensors, small.tolerance)
    said, reference = [*about, scope + cut_from(full, whole)], pair.reference if pair else None
    yield from drafts_of(said, candidate, reference, data.tensors, whole.tolerance)


def _in_float32(trial: Trial) -> Trial:
    inputs, candidate = copy(trial.inputs), trial.candidate.function
    inputs.tensors = {
        name: t.detach().float().requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for name, t in inputs.tensors.items()
    }
    if isinstance(candidate, nn.Module):
        candidate = copy_module(candidate).float()
    gradients, mask = trial.gradients, trial.mask
    reference, fp32 = _with_rounded_weights(trial), get_arithmetic("fp32")
    return Trial(
        candidate,
        reference,
        inputs,
        fp32,
        trial.seed,
        gradients=gradients,
        mask=mask,
        waivers=trial.waivers,
    )


def _with_rounded_weights(trial: Trial) -> Callable[..., Any]:
    """The reference, since in float32 the rounding of the candidate's weights would be a fault."""
    reference, held = trial.definition.function, trial.candidate.state
    narrow = coarsest(held)
    if narrow is None or narrow.itemsize >= 4:
        return reference
    if not isinstance(reference, nn.Module):
        if any(t.is_floating_point() and t.dtype != narrow for t in trial.state.values()):
            raise LabError("The weights that a function refers to cannot be rounded.")
        return reference
    duplicate, sources = copy_module(reference), pair_state(held, trial.state, rearranged=True)
    for name, weight in Modules(duplicate, ()).state().items():
        if name in sources:
            weight.data = sources[name](held).detach().to(weight)
        elif isinstance(weight, nn.Parameter) and weight.is_floating_point():
            weight.data = weight.data.to(narrow).to(weight)
    return duplicate
