"""State that each side's own earlier calls left, or that was never initialised."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from lab.engine.judge.driver import Examination
from lab.engine.judge.measures import relative_error
from lab.engine.tape.weights import are_equal
from lab.engine.thresholds import THRESHOLDS as T
from lab.files.layout import listed
from lab.files.pairing import pair_names
from lab.frontends.pytorch.arguments import is_same
from lab.frontends.pytorch.devices import on_cpu
from lab.frontends.pytorch.examination import examine_trial
from lab.frontends.pytorch.trial import NewTrial, Trial
from lab.results import Entry, Verdict


def with_one_start(trial: Trial, found: Examination, new_trial: NewTrial) -> Examination:
    """The examination with the reference started from the candidate's cache, if that passes.

    The cache may differ from the reference's by rounding, or in memory that the step does not read.
    """
    if found.verdict is Verdict.ROUNDING or not (pairs := dict(_unequal_starts(trial))):
        return found
    starts = {name: actual.to(expected, copy=True) for name, (actual, expected) in pairs.items()}
    far = {name: pair for name, pair in pairs.items() if not _are_near(trial, *pair)}
    if not far.keys() <= trial.counterparts.keys():  # a buffer is loaded, and never left as garbage
        return found
    outputs = trial.attributes.first_outputs if far else {}
    with trial.modules.kept():
        trial.modules.set_state(starts)
        second = new_trial()
        if not all(is_same(t, second.attributes.first_outputs[n]) for n, t in outputs.items()):
            return found
        if not all(_is_unread(name, pair, (second, trial)) for name, pair in far.items()):
            return found
        again = examine_trial(second)
    if again.verdict is not Verdict.ROUNDING:
        return found
    caveat = f"the reference started from the candidate's {listed([*starts], 2)}"
    entries = [Entry(name=name, allowance="rounded_start") for name in starts]
    remarks = again.remarks
    return again.with_remarks(
        entries=[*remarks.entries, *entries], caveats=[*remarks.caveats, caveat]
    )


def _are_near(trial: Trial, actual: Tensor, expected: Tensor) -> bool:
    limit = T.tight * trial.arithmetic.storage_format.unit_roundoff
    return relative_error(on_cpu(actual).double(), on_cpu(expected).double()) <= limit


def _is_unread(name: str, starts: Sequence[Tensor], trials: Sequence[Trial]) -> bool:
    """Whether the reference leaves each element alone, or writes the same from either start."""
    ends = [left[name] for trial in trials if name in (left := trial.attributes.written)]
    if [end.shape for end in ends] != [start.shape for start in starts]:
        return False
    equal = partial(torch.isclose, rtol=0, atol=0, equal_nan=True)
    is_left = [
        equal(on_cpu(start).to(ends[0]), end) for start, end in zip(starts, ends, strict=True)
    ]
    return bool((equal(ends[0], ends[1]) | (is_left[0] & is_left[1])).all())


def _unequal_starts(trial: Trial) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
    """The candidate's and the reference's values, for state that both sides write."""
    held = {**trial.candidate.state, **trial.candidate.modules.attributes()}
    wanted = {**trial.state, **trial.modules.attributes()}
    written = {*trial.reference_writes, *trial.counterparts}
    for own, name in pair_names(held, wanted, lone=False).pairs:
        actual, expected = held[own].detach(), wanted[name].detach()
        is_alike = actual.shape == expected.shape and expected.is_floating_point()
        if name in written and is_alike and not are_equal(actual, expected):
            yield name, (actual, expected)
