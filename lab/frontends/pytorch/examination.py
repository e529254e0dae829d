"""A torch candidate's facts, gathered for the driver: from a tape for a model, else directly."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lab.engine.budget.reference import Reference, Tensors, in_float64
from lab.engine.budget.residual import difference, rms
from lab.engine.causes.hypotheses import Suspect
from lab.engine.judge.driver import Examination, examine
from lab.engine.judge.subject import Remarks, Subject
from lab.engine.layers.alignment import Setting
from lab.engine.layers.end_to_end import EndToEnd
from lab.engine.layers.layering import Layering, Observed
from lab.engine.layers.position_tables import PositionTable, position_tables
from lab.engine.tape.lineage import lineage_since
from lab.engine.tape.tape import Piece, ReplayError
from lab.engine.tape.trace import Trace, UntraceableError, trace
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError, first_line
from lab.frontends.pytorch.blame import blamed
from lab.frontends.pytorch.coverage import remarks_on
from lab.frontends.pytorch.exact_run import exact_run, unrounded_taps
from lab.frontends.pytorch.explanations import Explainer
from lab.frontends.pytorch.memory import END_TO_END_WEIGHTS, check_results, check_tape
from lab.frontends.pytorch.trial import Trial
from lab.progress import SILENT, Progress
from lab.results import Entry, Verdict, role_of

_LAYERS = 4  # that make a function a model, whose errors depth could dilute


def examine_trial(
    trial: Trial,
    progress: Progress = SILENT,
    *,
    explain: bool = True,
) -> Examination:
    """A model is judged on its tape, and a kernel by running it again and again."""
    unseen = []
    try:
        has_regions = _is_model(trial) or _has_finer_results(trial)
        if has_regions or _has_choices(trial) or trial.rounded_tables:
            progress(0, "Tracing the reference")
            found = _traced(trial)
            tables = position_tables(found, trial.rounded_tables)
            needs_tape = has_regions or tables or any(c.tap for c in found.choices)
            if needs_tape and trial.corresponds(_shapes(found)):
                return _on_tape(trial, found, tables, progress, explain)
    except (UntraceableError, ReplayError) as error:
        why = error if isinstance(error, UntraceableError) else "its ops cannot be replayed"
        if _is_model(trial):
            entry = Entry(
                name="its layers", status="exempt", reason=str(why), allowance="judged_together"
            )
            unseen.append(entry)
    progress(0.1, "Drawing the budget")
    return _directly(trial, unseen, explain)


def _is_model(trial: Trial) -> bool:
    taps, outputs = trial.run.taps, trial.run.output_taps.values()
    results = [t for t in taps if t.is_result and t.value.is_floating_point() and t not in outputs]
    has_submodules = any(tap.is_layer for tap in taps) or (
        len(trial.modules.by_name()) > 1 and results
    )
    return bool(has_submodules) or len(results) >= _LAYERS or _is_large(trial)


def _has_finer_results(trial: Trial) -> bool:
    """Whether a result never met the coarsest dtype, so that one budget for all is too wide."""
    if trial.declared or trial.run.is_opaque:
        return False
    taps = (*trial.run.output_taps.values(), *trial.run.write_taps.values())
    lineages = (lineage_since([tap], ()) for tap in taps)
    return any(each.dtypes and trial.inferred.of(each) != trial.arithmetic for each in lineages)


def _is_large(trial: Trial) -> bool:
    """Whether noisy copies of all its weights at once would cost too much."""
    return sum(tensor.numel() for tensor in trial.state.values()) > END_TO_END_WEIGHTS


def _has_choices(trial: Trial) -> bool:
    return any(tap.value.dtype in (torch.int64, torch.int32) for tap in trial.run.taps)


def _traced(trial: Trial) -> Trace:
    dtype = torch.float64 if trial.arithmetic.storage == "fp64" else torch.float32
    reference, run = trial.definition.traceable(trial.mask), trial.run
    try:
        return trace(reference, trial.seed, dtype, run.taps, run.output_taps)
    except (LabError, UntraceableError):
        raise
    except Exception as error:
        raise UntraceableError(f"the reference cannot be traced ({first_line(error)})") from error


def _on_tape(
    trial: Trial,
    found: Trace,
    tables: Sequence[PositionTable],
    progress: Progress,
    explain: bool,
) -> Examination:
    actual = trial.comparable(_shapes(found), lambda name: found.whole([name])()[name])
    _require_something(actual or trial.spare_outputs)
    check_tape(found.tape)
    explainer, is_large = Explainer(found, trial), _is_large(trial)
    setting = Setting(
        found,
        trial.arithmetic,
        trial.seed,
        trial.mask,
        explainer.of_region,
        rerun=None if is_large else trial.rerun,
        names_by_reference=not any(tap.is_layer for tap in trial.run.taps),
        arithmetic_in=None if trial.declared or trial.run.is_opaque else trial.inferred.of,
        unrounded_taps=partial(unrounded_taps, trial),
    )
    outputs = {name: tap for name, tap in trial.run.output_taps.items() if name in actual}
    seen = Observed(trial.run.taps, actual, outputs, trial.owners, writes=trial.run.write_taps)
    layering = Layering(setting, seen, progress.part(0.1, 0.4))
    results = _end_to_end(actual, trial.owners)

    def explanations(piece: Piece) -> Iterator[Suspect]:
        if not is_large:  # each would cost a pass of the whole model
            yield from explainer.of_whole(piece, trial.finish)

    values = {name: found.results[name] for name in results}
    whole = EndToEnd(
        layering,
        results,
        values,
        trial.finish,
        trial.waivers,
        tables,
        explanations,
        trial.stored_in,
    )
    examination = whole.examined(remarks_on(trial, actual), progress.part(0.4, 1), explain=explain)
    if examination.layers.faults:
        _require_repeatable(trial, found)
    return examination


def _end_to_end(results: Tensors, owners: Mapping[str, str]) -> dict[str, Tensor]:
    """All results but those of the largest weights, whose budgets would not fit in memory."""
    kept, room = {name for name in results if name not in owners}, END_TO_END_WEIGHTS
    for name in sorted(results.keys() & owners.keys(), key=lambda n: (results[n].numel(), n)):
        if (room := room - results[name].numel()) >= 0:
            kept.add(name)
    return {name: tensor for name, tensor in results.items() if name in kept}


def _directly(trial: Trial, entries: list[Entry], explain: bool) -> Examination:
    check_results(trial.run.results)

    def program(dtype: torch.dtype) -> Tensors:
        return trial.masked(trial.definition(dtype))

    try:
        reference = Reference(program, trial.arithmetic, trial.seed)
    except Exception as error:
        function, trains = trial.definition.function, trial.gradients
        raise blamed("reference", function, trial.inputs, error, backward=trains) from error
    reference.stored_in = trial.stored_in
    shapes = {name: tensor.shape for name, tensor in reference.expected.items()}
    actual = trial.comparable(shapes, reference.expected.__getitem__)
    unpaired = trial.unpaired(shapes)
    _require_something(actual or unpaired or trial.spare_outputs)
    subject = Subject(
        trial.masked(actual),
        reference,
        explanations=_explanations(trial),
        rerun=trial.rerun,
        exact=partial(exact_run, trial),
        unpaired=unpaired,
    )
    remarks = remarks_on(trial, actual)
    if not trial.corresponds(shapes):
        reason = "the outputs do not correspond"
        remarks = Remarks([Entry(name="all other results", status="open", reason=reason)])
    remarks = replace(remarks, entries=[*entries, *remarks.entries])
    found = examine(subject, remarks=remarks, waivers=trial.waivers, explain=explain)
    hidden = [t.budget.hidden for t in found.whole.tensors if t.budget and t.role == "output"]
    is_wide = max(hidden, default=0) > 32 * trial.arithmetic.storage_format.unit_roundoff
    if found.whole.verdict is not Verdict.ROUNDING or is_wide:
        _require_same(reference.expected, in_float64(program, trial.seed))
    return found


def _explanations(trial: Trial) -> Iterator[Suspect]:
    """Nothing is traced until a cause is sought."""
    try:
        found = _traced(trial)
    except UntraceableError:
        return
    piece = found.whole([name for name in found.results if name in trial.run.results])
    yield from Explainer(found, trial).of_whole(piece, trial.finish)


def _shapes(found: Trace) -> dict[str, torch.Size]:
    return {name: found.tape.shapes[value] for name, value in found.results.items()}


def _require_something(judged: object) -> None:
    if not judged:
        raise LabError("There is nothing to compare: neither side returns or changes a tensor.")


def _require_repeatable(trial: Trial, first: Trace) -> None:
    def outputs(found: Trace) -> dict[str, Tensor]:
        values = found.results.items()
        return {n: torch.from_numpy(found.sketches[v]) for n, v in values if v in found.sketches}

    _require_same(outputs(first), outputs(_traced(trial)), 2.0**-20)


def _require_same(first: Tensors, again: Tensors, within: float = T.repeatable) -> None:
    """What differs from run to run would pass for rounding noise, and excuse anything."""
    for name, tensor in first.items():
        is_comparable = name in again and again[name].shape == tensor.shape
        if role_of(name) == "output" and (
            not is_comparable or rms(difference(again[name], tensor)) > within * rms(tensor)
        ):
            raise LabError(
                f"The reference gives another {name} each time that it runs. Make it depend "
                "only on its arguments, its modules and torch's default random generator, and on "
                "no state that a call changes, such as a scheduler's step."
            )
