"""State that cannot be compared as it lies, and so is judged by what the next call gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.calls import tensors_in
from lab.arithmetic.internals import pytree
from lab.engine.judge.driver import Examination
from lab.errors import LabError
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
    keys = [key for key in map(state_name, trial.unpaired_counts) if key not in trial.waivers]
    if not keys or found.verdict is not Verdict.ROUNDING:
        return found
    try:
        if _examine_second_call(trial).whole.verdict is not Verdict.MISMATCH:
            return found
    except _NO_SECOND_CALL:
        return found
    reason = "the call changes it, and the two sides then differ in a second call"
    entries = [entry for entry in found.remarks.entries if entry.name not in keys]
    entries += [Entry(name=key, status="open", reason=reason) for key in keys]
    return found.with_remarks(entries=entries)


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
