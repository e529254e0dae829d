"""State that cannot be compared as it lies, and so is judged by what the next call gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.calls import tensors_in
from lab.arithmetic.internals import pytree
from lab.engine.judge.driver import Examination
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError
from lab.files.pairing import pair_names
from lab.frontends.pytorch.examination import examine_trial
from lab.frontends.pytorch.references import WithModules, referred
from lab.frontends.pytorch.trial import NewTrial, Trial
from lab.results import Entry, Verdict, state_name

_NO_SECOND_CALL = (LabError, IndexError, RuntimeError)  # as when the first call fills a cache


def with_other_state_tested(trial: Trial, found: Examination, new_trial: NewTrial) -> Examination:
    """A candidate may keep other things than the reference, if they serve its next call as well."""
    if not trial.run.attributes or found.verdict is Verdict.ROUNDING:
        return found
    unlike = [name for name, each in trial.counterparts.items() if each.layout is None]
    names = [n for n in (*unlike, *trial.unpaired_attributes) if state_name(n) not in trial.waivers]
    try:
        if not (read := [name for name in names if trial.attributes.is_read(name)]):
            return found
        again = _examine_second_call(trial)
    except _NO_SECOND_CALL:
        return found
    if again.layers.faults or again.whole.verdict is not Verdict.ROUNDING:
        return found
    if set(read) & set(unlike):
        found = examine_trial(new_trial(unpaired=read))
    reason = "the candidate keeps other state, with which a second call agrees"
    exempt = {
        key: Entry(name=key, status="exempt", reason=reason, allowance="other_state")
        for key in map(state_name, read)
    }
    entries = [exempt.get(entry.name, entry) for entry in found.remarks.entries]
    is_open = any(entry.status == "open" for entry in entries)
    further = [each for each in found.remarks.further if is_open or each.name != "missing_write"]
    return found.with_remarks(entries=entries, further=further)


def with_counts_tested(trial: Trial, found: Examination) -> Examination:
    """A position that is never advanced leaves the first call right, and all later ones wrong."""
    if found.verdict is not Verdict.ROUNDING:
        return found
    entries = {entry.name: entry for entry in _counts_by_name(trial)}
    changed = [*trial.unpaired_counters, *trial.reference_counts.changed]
    keys = map(state_name, changed or trial.run.counts.changed)
    if unsettled := [key for key in keys if key not in entries and key not in trial.waivers]:
        doubt = _doubt_after_second_call(trial, is_needed=bool(changed))
        entries |= {
            key: Entry(name=key, status="open" if doubt else "judged", reason=doubt)
            for key in unsettled
        }
    others = [entry for entry in found.remarks.entries if entry.name not in entries]
    return found.with_remarks(entries=[*others, *entries.values()]) if entries else found


def _counts_by_name(trial: Trial) -> Iterator[Entry]:
    """The reference's numbers that the candidate has too, where their values settle the matter."""
    expected, actual = trial.reference_counts, trial.run.counts
    if not (changed := set(expected.changed)):
        return
    for own, name in pair_names(actual.after, expected.after, lone=False).pairs:
        if name not in changed or expected.before.get(name) != actual.before.get(own):
            continue
        steps = expected.step(name), actual.step(own)
        may_be_rounded = isinstance(steps[0], float) and math.isclose(*steps, rel_tol=T.tight_most)
        if steps[0] == steps[1]:
            yield Entry(name=state_name(name))
        elif not may_be_rounded and _goes_on(trial, name):
            reason = (
                f"the candidate leaves {actual.after[own]:g} in it, and the reference "
                f"{expected.after[name]:g}"
            )
            yield Entry(name=state_name(name), status="open", reason=reason)


def _goes_on(trial: Trial, name: str) -> bool:
    """A number that a second call leaves alone, such as the length of a table, is no count."""
    return trial.attributes.numbers_after_two_calls.get(name) != trial.reference_counts.after[name]


def _doubt_after_second_call(trial: Trial, *, is_needed: bool) -> str:
    """A clause on why the state may be wrong, or nothing."""
    try:
        differs = _examine_second_call(trial).whole.verdict is Verdict.MISMATCH
    except _NO_SECOND_CALL:
        return (
            "only a second call could judge it, and none runs on these inputs" if is_needed else ""
        )
    return "the call changes it, and the two sides then differ in a second call" if differs else ""


def _examine_second_call(trial: Trial) -> Examination:
    second = Trial(
        _after_another_call(trial.candidate.function),
        _after_another_call(trial.definition.function),
        trial.inputs,
        trial.declared,
        trial.seed,
        gradients=False,
        mask=trial.mask,
        waivers=trial.waivers,
        unpaired=trial.attributes.written,
    )
    return examine_trial(second, explain=False)


def _after_another_call(function: Callable[..., Any]) -> Any:
    """A function that is first called on other data, which a cache that never advances forgets."""

    def second_call(*args: Any, **kwargs: Any) -> Any:
        data = next(tensors_in((*args, *kwargs.values())), None)

        def changed(tensor: Tensor) -> Tensor:
            if tensor is not data or not tensor.ndim or tensor.dtype is torch.bool:
                return tensor
            return tensor.roll(1, -1) if tensor.is_floating_point() else tensor // 2

        other_args, other_kwargs = pytree.tree_map_only(Tensor, changed, (args, kwargs))
        function(*other_args, **other_kwargs)
        return function(*args, **kwargs)

    return WithModules(second_call, dict(referred(function)))
