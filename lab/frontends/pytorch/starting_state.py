"""State that each side's own earlier calls left, and that so differs by their rounding."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from lab.engine.judge.driver import Examination
from lab.engine.judge.measures import relative_error
from lab.engine.tape.weights import are_equal
from lab.engine.thresholds import THRESHOLDS as T
from lab.files.layout import listed
from lab.files.pairing import pair_names
from lab.frontends.pytorch.devices import on_cpu
from lab.frontends.pytorch.examination import examine_trial
from lab.frontends.pytorch.trial import NewTrial, Trial
from lab.results import Entry, Verdict


def with_one_start(trial: Trial, found: Examination, new_trial: NewTrial) -> Examination:
    """A step is judged on the cache that it really received, if only rounding parts the two."""
    if found.verdict is Verdict.ROUNDING or not (starts := dict(_nearly_equal(trial))):
        return found
    with trial.modules.kept():
        trial.modules.set_state(starts)
        again = examine_trial(new_trial())
    if again.verdict is not Verdict.ROUNDING:
        return found
    caveat = f"the reference started from the candidate's {listed([*starts], 2)}"
    entries = [Entry(name=name, allowance="rounded_start") for name in starts]
    remarks = again.remarks
    return again.with_remarks(
        entries=[*remarks.entries, *entries], caveats=[*remarks.caveats, caveat]
    )


def _nearly_equal(trial: Trial) -> Iterator[tuple[str, Tensor]]:
    """The candidate's values for state that both sides write, as the reference would hold them."""
    held = {**trial.candidate.state, **trial.candidate.modules.attributes()}
    wanted = {**trial.state, **trial.modules.attributes()}
    written = {*trial.reference_writes, *trial.counterparts}
    limit = T.tight * trial.arithmetic.storage_format.unit_roundoff
    for own, name in pair_names(held, wanted, lone=False).pairs:
        actual, expected = held[own].detach(), wanted[name].detach()
        if (
            name not in written
            or actual.shape != expected.shape
            or not expected.is_floating_point()
        ):
            continue
        error = relative_error(on_cpu(actual).double(), on_cpu(expected).double())
        if error <= limit and not are_equal(actual, expected):
            yield name, actual.to(expected, copy=True)
