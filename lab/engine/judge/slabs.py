"""Judging tensors whose budgets would not fit in memory, by some of their rows at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from lab.engine.budget.reference import Rows, cut_rows
from lab.engine.causes.hypotheses import Suspect
from lab.engine.judge.judgement import Judgement, Policy, assess, measured
from lab.engine.judge.subject import Display, Subject
from lab.engine.thresholds import THRESHOLDS as T
from lab.results import TensorDiff, Verdict


def assess_slabs(subject: Subject, slabs: Sequence[slice | None], policy: Policy) -> Judgement:
    """Judge the subject's one tensor slab by slab, up to the first that fails."""
    (name,) = subject.results
    judgements = []
    for rows in slabs:
        judgements.append(_assess_rows(subject, {} if rows is None else {name: rows}, policy))
        if judgements[-1].verdict is Verdict.MISMATCH:
            break
    gravest = max(judgements, key=lambda each: list(Verdict).index(each.verdict))
    return gravest if slabs[0] is None else _with_full_sizes(gravest, subject, [name])


def assess_sample(subject: Subject, policy: Policy) -> Judgement:
    """Judge each large tensor by evenly spaced rows that include its last."""
    rows = {}
    for name, tensor in subject.results.items():
        is_comparable = tensor.shape == subject.reference.expected[name].shape
        count = tensor.shape[:-1].numel()
        step = min(math.ceil(tensor.numel() / T.sample), count // T.few)
        if is_comparable and step > 1:
            rows[name] = slice((count - 1) % step, None, step)
    return _with_full_sizes(_assess_rows(subject, rows, policy), subject, list(rows))


def _assess_rows(subject: Subject, rows: Rows, policy: Policy) -> Judgement:
    if not rows:
        return assess(subject, policy)

    def on_rows(suspect: Suspect) -> Suspect:
        return replace(suspect, run=lambda *parameter: cut_rows(rows, suspect.run(*parameter)))

    part = Subject(
        cut_rows(rows, subject.results),
        subject.reference.on_rows(rows),
        [on_rows(suspect) for suspect in subject.suspects],
        map(on_rows, subject.explanations),
        subject.rerun,
        unpaired=subject.unpaired,
        display=Display(cells=subject.display.cells),
    )
    return assess(part, policy)


def _with_full_sizes(judgement: Judgement, subject: Subject, cut: Sequence[str]) -> Judgement:
    """The same verdicts, with the errors and heatmaps of the tensors that were cut in full."""

    def in_full(part: TensorDiff) -> TensorDiff:
        actual, expected = subject.results[part.name], subject.reference.expected[part.name]
        facts = {"cells": subject.display.cells, "budget": part.budget, "verdict": part.verdict}
        return measured(part.name, actual, expected, judgement.arithmetic, **facts)

    tensors = (in_full(tensor) if tensor.name in cut else tensor for tensor in judgement.tensors)
    return replace(judgement, tensors=tuple(tensors))
