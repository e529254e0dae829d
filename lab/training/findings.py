"""The verdict over time on one candidate."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lab.results import Cause, Outcome, Verdict
from lab.training.band import MARGIN, WINDOW, excursions
from lab.training.curves import gap
from lab.training.learner import Divergence
from lab.training.runs import Candidate, Run

_NOTABLE = 0.05  # the least share of gradients, updates or steps whose loss is named as a cause
_NEARLY_ALL = 0.9
_UNSTABLE = Cause(
    name="unstable",
    text="the float64 reference blows up too, so lower the learning rate or check the data",
    fix="Lower the learning rate, or clip the gradients.",
)
_DIVERGENCE = {
    "output": "the output of {} is not finite",
    "loss": "the loss is not finite",
    "gradient": "the gradient of {} is not finite",
    "weights": "the update of {} is not finite",
}


class _Finding(NamedTuple):
    verdict: Verdict
    reason: str
    causes: tuple[Cause, ...] = ()
    culprit: str | None = None


def outcome_of(candidate: Candidate, reference: Run) -> Outcome:
    """What became of a candidate so far. Its tensors are those of its last checked step."""
    is_native = not candidate.learner.setup.execution.is_emulated
    finding = _find(candidate, reference)
    return Outcome(
        label=candidate.label,
        execution="native" if is_native else "emulated",
        arithmetic=candidate.arithmetic.name,
        evidence="" if is_native else candidate.arithmetic.evidence,
        status="failed" if candidate.failure else "ran",
        tensors=candidate.last_check.tensors if candidate.last_check else (),
        notes=tuple(_notes(candidate, finding)),
        figures=_figures(candidate, reference),
        **finding._asdict(),
    )


def wrong_step(candidate: Candidate) -> int | None:
    """The first step found wrong when taken from the reference's own state."""
    steps = [candidate.checked[-1]] if candidate.has_wrong_pass else []
    return min(
        steps + ([candidate.wrong_update.step] if candidate.wrong_update else []), default=None
    )


def final_loss(run: Run) -> float:
    """The mean over the last few steps, since batches differ."""
    return float(run.losses[-WINDOW:].mean()) if run.steps else float("nan")


def describe(divergence: Divergence) -> str:
    """A clause on where a run diverged."""
    where = _DIVERGENCE[divergence.what].format(divergence.layer)
    return f"diverges at step {divergence.step}, where {where}"


def _figures(candidate: Candidate, reference: Run) -> dict[str, int | float | None]:
    """The numbers that the verdict rests on, which those of a single step are not."""
    used = excursions(gap(candidate.losses, reference.losses), candidate.band(reference))
    divergence, lost = candidate.learner.divergence, _losses(candidate)
    return {
        "Band used": float(used.max()) if used.size else None,
        "Final loss": final_loss(candidate) if candidate.steps else None,
        "Reference's loss": final_loss(reference) if reference.steps else None,
        "Lost (%)": 100 * (lost[0].estimate or lost[0].fit) if lost else None,
        "Wrong step": wrong_step(candidate),
        "Diverges at": divergence.step if divergence else None,
    }


def _find(candidate: Candidate, reference: Run) -> _Finding:
    if candidate.failure:
        return _Finding(Verdict.INCONCLUSIVE, candidate.failure)
    wrong, blown_up = wrong_step(candidate), reference.blows_up_at
    if blown_up and not (wrong and wrong < blown_up):
        return _unstable(candidate, reference)
    if wrong:
        return _wrong(candidate, reference)
    if divergence := candidate.learner.divergence:
        return _diverged(candidate, divergence)
    if step := candidate.departure(reference):
        return _drifted(candidate, reference, step)
    return _stayed(candidate, reference)


def _wrong(candidate: Candidate, reference: Run) -> _Finding:
    if divergence := candidate.learner.divergence:
        effect = f"and the run {describe(divergence)}"
    elif step := candidate.departure(reference):
        effect = f"and the loss leaves the rounding band at step {step}"
    else:
        effect = "though the loss stays inside the rounding band"
    update, last_check, step = candidate.wrong_update, candidate.last_check, wrong_step(candidate)
    if update and update.step == step:
        what = f"update is off by {100 * update.size:.3g}%"
    else:
        what = "pass is beyond its rounding budget"
    causes = [update.cause] if update else []
    culprit = None
    if last_check and candidate.has_wrong_pass:
        causes, culprit = [*causes, *last_check.causes], last_check.culprit
    reason = f"step {step} is wrong even from the reference's own state (the {what}), {effect}"
    return _Finding(Verdict.MISMATCH, reason, (*causes, *_losses(candidate)), culprit)


def _unstable(candidate: Candidate, reference: Run) -> _Finding:
    """Nothing that a candidate does after the reference has blown up is its own fault."""
    if divergence := candidate.learner.divergence:
        reason = f"the run {describe(divergence)}"
    elif divergence := reference.learner.divergence:
        reason = f"the reference {describe(divergence)}"
    else:
        reason = f"the loss {_ends(candidate, reference)}"
    return _Finding(Verdict.INCONCLUSIVE, reason, (_UNSTABLE,))


def _diverged(candidate: Candidate, divergence: Divergence) -> _Finding:
    reason = f"the run {describe(divergence)}"
    culprit = None if divergence.what == "loss" else divergence.layer
    learner = candidate.learner
    storage, scale = learner.setup.execution.storage, learner.scale.value
    if divergence.what == "gradient" and scale > 1:
        text = f"a loss scale of {scale:g} overflows {storage}, so lower it or make it dynamic"
        cause = Cause(name="loss_scale", text=text, estimate=scale)
    else:
        narrowest = min(storage, learner.weights.working_format, key=lambda f: f.max_value)
        text = f"values overflow {narrowest} or become undefined where the reference's are finite"
        cause = Cause(name="overflow", text=text)
    return _Finding(Verdict.MISMATCH, reason, (cause, *_losses(candidate)), culprit)


def _drifted(candidate: Candidate, reference: Run, step: int) -> _Finding:
    reason = (
        f"the loss drifts out of the rounding band at step {step} and {_ends(candidate, reference)}"
    )
    if candidate.last_check and candidate.last_check.verdict is Verdict.ROUNDING:
        reason += ", though single steps round correctly"
    if causes := tuple(_losses(candidate)):
        return _Finding(Verdict.MISMATCH, reason, causes)
    text = "no loss of gradients or updates explains it, so try other seeds"
    return _Finding(Verdict.INCONCLUSIVE, reason, (Cause(name="unknown", text=text, fit=0),))


def _stayed(candidate: Candidate, reference: Run) -> _Finding:
    ends, losses, lost = _ends(candidate, reference), reference.losses, tuple(_losses(candidate))
    cost, signal = abs(final_loss(candidate) - final_loss(reference)), float(np.ptp(losses))
    # 5% of the loss, unless that is a trifle of how far it moved, or much of it.
    notable = np.clip(0.05 * abs(final_loss(reference)), 0.01 * signal, 0.1 * signal or np.inf)
    matters = cost > notable
    if lost and (matters or lost[0].fit > _NEARLY_ALL):
        reason = f"the loss {ends}, still inside the rounding band, so train for longer"
        return _Finding(Verdict.INCONCLUSIVE, reason, lost)
    noise = np.maximum(np.median(candidate.band(reference)) / MARGIN, cost)
    if len(losses) > 1 and not noise <= signal / 2:
        reason = f"rounding alone moves the loss about as far as training does: it {ends}"
        return _Finding(Verdict.INCONCLUSIVE, reason, lost)
    effect = "but rounding this coarse matters" if matters else "so it does not matter here"
    steps = f"{len(losses)} steps" if len(losses) > 1 else "its one step"
    stays = f"the loss stays inside the rounding band for {steps}"
    return _Finding(Verdict.ROUNDING, f"{stays} and {ends}, {effect}")


def _ends(candidate: Candidate, reference: Run) -> str:
    return f"ends at {final_loss(candidate):.3g} against {final_loss(reference):.3g}"


def _losses(candidate: Candidate) -> list[Cause]:
    """What the policy has lost of gradients, updates, state and steps, gravest first."""
    causes = _measured_losses(candidate) if candidate.steps else ()
    return sorted((cause for cause in causes if cause.fit > _NOTABLE), key=lambda cause: -cause.fit)


def _measured_losses(candidate: Candidate) -> Iterator[Cause]:
    weights, storage = candidate.learner.weights, candidate.learner.setup.execution.storage
    if candidate.snapshots:
        share = max(snapshot.underflow for snapshot in candidate.snapshots.values())
        energy = max(snapshot.underflow_loss for snapshot in candidate.snapshots.values())
        text = f"up to {share:.0%} of its gradients underflow {storage}"
        text += ", which a larger loss scale cures"
        yield Cause(name="underflow", text=text, fit=energy, estimate=share)
    if not weights.is_stochastic:
        share = float(np.nan_to_num(candidate.history("rounded_away")).mean())
        cure = (
            "master weights or stochastic updates cure"
            if weights.stored_format.bits < 32
            else "a larger rate cures"
        )
        text = f"{share:.0%} of its updates round away in {weights.stored_format}, which {cure}"
        yield Cause(name="stall", text=text, fit=share)
    share = float(np.nan_to_num(candidate.history("state_lost")).mean())
    text = f"{share:.0%} of its optimiser's state underflows or stalls in {weights.state_format}"
    yield Cause(name="optimiser_state", text=f"{text}, so keep it in fp32", fit=share)
    share = float(candidate.history("skipped").mean())
    yield Cause(name="skipped_steps", text=f"it skips {share:.0%} of its steps", fit=share)


def _notes(candidate: Candidate, finding: _Finding) -> Iterator[str]:
    yield from candidate.notes
    if finding.verdict is Verdict.ROUNDING:
        yield from (f"It has not shown in the loss, but {cause}." for cause in _losses(candidate))
    if ended := next((control for control in candidate.controls if not control.is_alive), None):
        how = describe(ended.learner.divergence) if ended.learner.divergence else ended.failure
        yield f"The band ends early, since a run that measures it stopped: {how}."
    if candidate.last_check:
        steps = ", ".join(map(str, candidate.checked))
        yield (
            f"Steps judged by themselves, from the reference's state: {steps}. The tensors are "
            f"those of the last, in which {candidate.last_check.reason}."
        )
    if unmodelled := candidate.learner.unmodelled:
        names = ", ".join(sorted(unmodelled))
        yield f"These ops have no rule, and are only rounded on output: {names}."
