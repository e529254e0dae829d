"""A recorded step, from its folder to its Result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from lab.engine.judge.driver import Examination
from lab.engine.judge.exhibits import layer_exhibits
from lab.frontends.parallel.assembly import Assembly
from lab.frontends.parallel.causes import Diagnoser, Diagnosis, ranks_named
from lab.frontends.parallel.errors import Errors
from lab.frontends.parallel.examination import LOSS, Terms, assembled, examine_step
from lab.frontends.parallel.sglang import dump_files, read_sglang
from lab.frontends.parallel.step import Rank, Step, rank_files, read_step
from lab.frontends.pytorch.modules import Modules
from lab.progress import Progress
from lab.results import Grid, Outcome, Result, Table, Verdict, gradient_name
from lab.results.ledger import waived

_SECTION = "By rank"


def holds_a_step(candidate: Any) -> bool:
    """Whether it is a folder that `lab.recording` or SGLang's dumper wrote."""
    is_folder = isinstance(candidate, str | PathLike) and Path(candidate).is_dir()
    return is_folder and bool(rank_files(candidate) or dump_files(candidate))


def check_step(
    folder: Any, title: str, terms: Terms, progress: Progress, *, gradients: bool
) -> Result:
    """Put the ranks' tensors together, judge them, and say on which ranks a fault lies."""
    progress(0, "Reading the ranks")
    step = read_step(folder) if rank_files(folder) else read_sglang(folder)
    assembly = assembled(step if gradients else _forward_only(step), terms)
    found = examine_step(assembly, terms, progress.part(0.05, 0.7), explain=False)
    errors = _errors(assembly, found)
    # A replica that is as near to the reference as its peers may still be wrong for its inputs.
    expected = {name: each.expected for name, each in errors.items()}
    if found.verdict is not Verdict.MISMATCH and assembly.keep_worst_replicas(expected):
        found = examine_step(assembly, terms, progress.part(0.7, 0.8), explain=False)
        errors = _errors(assembly, found)
    state = Modules(terms.reference, terms.inputs.others).state()
    biases = {name: tensor.detach().cpu() for name, tensor in state.items() if tensor.ndim == 1}
    diagnosis = None
    if found.verdict is Verdict.MISMATCH:
        diagnosis = Diagnoser(assembly, found, errors, biases).diagnosis()
        if diagnosis is None and assembly.step.trains:
            found = examine_step(assembly, terms, progress.part(0.8, 1), explain=True)
    if step.trains and not gradients:
        left_out = [waived(name, "gradients=False") for name in (LOSS, "gradients")]
        found = found.with_remarks(entries=[*found.remarks.entries, *left_out])
    outcome = _outcome(Path(folder).absolute().name, assembly, found, errors, diagnosis)
    exhibits = (
        *_heatmap(assembly, errors),
        *_splits(assembly),
        *layer_exhibits(found.layers, outcome.label),
    )
    return Result.of(title, [outcome], exhibits=exhibits, seed=terms.seed)


def _forward_only(step: Step) -> Step:
    def stripped(rank: Rank) -> Rank:
        kept = {n: t for n, t in rank.tensors.items() if n.startswith(("input/", "activation/"))}
        return Rank(rank.manifest.model_copy(update={"losses": [], "trained": []}), kept)

    return replace(step, ranks=[stripped(rank) for rank in step.ranks])


def _errors(assembly: Assembly, found: Examination) -> dict[str, Errors]:
    splits = assembly.splits
    each = (Errors.of(f, splits.get(f.region.name)) for f in found.layers.findings)
    return {errors.finding.region.name: errors for errors in each if errors}


def _outcome(
    label: str,
    assembly: Assembly,
    found: Examination,
    errors: Mapping[str, Errors],
    diagnosis: Diagnosis | None,
) -> Outcome:
    outcome, step, fault = found.outcome(label, "supplied"), assembly.step, found.first_fault
    changes: dict[str, Any] = {}
    if fault is None:
        ranks = f"{step.size} ranks" if step.size > 1 else "one rank"
        passes = f" and {step.micro_batches} passes" if step.micro_batches > 1 else ""
        changes["reason"] = f"over {ranks}{passes}, {outcome.reason}"
    elif fault.region.name == LOSS:
        changes["culprit"] = LOSS
    elif fault.region.name in errors:
        changes["reason"] = _whereabouts(errors[fault.region.name], step) + outcome.reason
    if diagnosis:
        changes["causes"] = (diagnosis.cause,)
        changes["culprit"] = diagnosis.culprit or changes.get("culprit") or outcome.culprit
    return outcome.model_copy(update=changes)


def _whereabouts(errors: Errors, step: Step) -> str:
    """The opening of the sentence, as in "on rank 1, "."""
    wrong = errors.wrong
    words = ""
    if wrong and step.size > 1:
        words = f"on {ranks_named([part.rank for part in wrong], step.size)}, "
    passes = {part.micro_batch for part in wrong}
    if len(passes) == 1 and len({part.micro_batch for part in errors.split.parts}) > 1:
        words += f"in pass {passes.pop()}, "
    return words


def _heatmap(assembly: Assembly, errors: Mapping[str, Errors]) -> Iterator[Grid]:
    layer_of = {name: place.layer for name, place in assembly.places.items()}
    layer_of |= {gradient_name(name): layer for name, layer in layer_of.items()}
    for name, own in assembly.parameters.items():
        layer_of[gradient_name(name)] = own.rpartition(".")[0]
    columns: dict[str, Any] = {}
    for name, each in errors.items():
        layer = layer_of[name] if name not in assembly.places else each.finding.layer
        if each.finding.region.role == "gradient" and not each.finding.region.is_port:
            layer = each.finding.layer
        column = columns.setdefault(layer or "model", np.full(assembly.step.size, np.nan))
        for part, size in zip(each.split.parts, each.sizes, strict=True):
            if size:
                column[part.rank] = np.fmax(column[part.rank], size / each.allowed)
    if columns:
        yield Grid(
            name="ranks",
            title="Each layer's own error on each rank",
            section=_SECTION,
            help="Blue is rounding, orange is beyond it, and blank is exact. A cell has the worst "
            "of the layer's result and its gradients.",
            x_label="",
            y_label="",
            value_label="error / budget",
            scale="budget",
            columns=tuple(columns),
            rows=tuple(f"rank {rank}" for rank in range(assembly.step.size)),
            panels={"": np.stack(list(columns.values()), 1)},
        )


def _splits(assembly: Assembly) -> Iterator[Table]:
    if assembly.step.size * assembly.step.micro_batches > 1:
        yield Table(
            name="splits",
            title="How each tensor was split",
            section="Splits",
            help="As inferred from its values: first among the ranks that share a batch, and then "
            "across the batch.",
            columns=("tensor", "parts", "split"),
            rows=tuple((name, len(s.parts), str(s)) for name, s in assembly.splits.items()),
        )
