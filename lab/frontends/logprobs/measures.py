"""What two sets of log-probs show with no model, and the fixed limits that trainers put on that."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lab.engine.budget.residual import special_mismatches
from lab.engine.judge.driver import Examination
from lab.engine.judge.judgement import Judgement, measured
from lab.engine.judge.subject import Remarks
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError
from lab.frontends.logprobs.causes import SHIFT_FIX, change_point, shifted
from lab.frontends.logprobs.model import LOGPROBS
from lab.frontends.logprobs.sequences import Batch
from lab.requests import get_arithmetic
from lab.results import Cause, Entry, Outcome, Table, Verdict

_ALIGNED = 0.1  # of the mean gap: a shift that leaves less is beyond doubt
_POSITIVE = 1e-3  # rounding can put a certain token's log-prob just above zero, but not this far


class Measure(NamedTuple):
    """A number that is taken from two sets of log-probs."""

    name: str
    of: Callable[[Tensor, Tensor], Tensor]
    trainer: str = ""  # which alarms above the limit
    limit: float | None = None


MEASURES = (
    Measure("Mean gap in probability", lambda a, b: (a.exp() - b.exp()).abs().mean(), "verl", 0.01),
    Measure("Mean gap in log-prob", lambda a, b: (a - b).abs().mean(), "slime", 0.1),
    Measure("Mean exp of that gap", lambda a, b: (a - b).abs().exp().mean(), "NeMo RL", 1.05),
    Measure("Largest gap in log-prob", lambda a, b: (a - b).abs().max()),
    Measure("KL estimate k1", lambda a, b: (a - b).mean()),
    Measure("KL estimate k3", lambda a, b: ((b - a).expm1() - (b - a)).mean()),
)


def measures_table(pairs: dict[str, tuple[Tensor, Tensor]]) -> Table:
    """A column for each pair, over the tokens that are finite on both of its sides."""
    finite = {
        title: (a[both], b[both])
        for title, (a, b) in pairs.items()
        if (both := a.isfinite() & b.isfinite()).any()
    }
    rows = (
        (m.name, *(float(m.of(*pair)) for pair in finite.values()), m.limit, m.trainer or None)
        for m in MEASURES
    )
    return Table(
        name="measures",
        title="The usual measures",
        help="Their limits are the same for every model and dtype, and decide nothing here.",
        columns=("Measure", *finite, "Usual limit", "Of"),
        rows=tuple(rows),
    )


def compare_arrays(batch: Batch) -> Outcome:
    """Without the model, a gap can be shown to be a fault, but never to be rounding."""
    both = batch.scored["engine"] & batch.scored["trainer"]
    if not both.any():
        raise LabError("The two sets of log-probs have no token in common that counts.")
    engine, trainer = (batch.values(side).where(both, torch.nan) for side in batch.sides)
    causes = list(_evident_faults(engine, trainer, both, batch))
    verdict = Verdict.MISMATCH if causes else Verdict.INCONCLUSIVE
    arithmetic = get_arithmetic("fp32")
    tensor = measured(LOGPROBS, engine[both], trainer[both], arithmetic, verdict=verdict)
    reason = "only the model can say how far rounding moves a token"
    budget = Entry(name="the gap", status="open", reason=reason, advice="model and input_ids")
    gaps = (engine - trainer)[both].nan_to_num(0, 0, 0)
    notes = list(_observations(gaps, batch.positions[both]))
    remarks = Remarks(entries=[budget], causes=causes, notes=notes)
    outcome = Examination(Judgement(arithmetic, (tensor,)), remarks=remarks).outcome(
        "engine", "supplied"
    )
    said = f"the two differ by {gaps.abs().mean():.2g} on average over {len(gaps):,} tokens"
    if not causes:
        said += f", and {reason}; pass the model and input_ids"
    return outcome.model_copy(update={"reason": said, "arithmetic": ""})


def _evident_faults(engine: Tensor, trainer: Tensor, both: Tensor, batch: Batch) -> Iterator[Cause]:
    for side, values in {"engine": engine, "trainer": trainer}.items():
        if (wrong := both & ~(values <= _POSITIVE)).any():
            place = int(wrong.nonzero()[0])
            text = (
                f"the {side} gives {batch.called(place)} {values[place]:.3g}, which is no log-prob"
            )
            yield Cause(name="invalid", text=text, fix="Take the log-softmax of finite logits.")
    if (cut := both & special_mismatches(engine, trainer) & (engine + trainer).isneginf()).any():
        text = f"one side rules out {batch.called(int(cut.nonzero()[0]))}, and the other does not"
        yield Cause(
            name="impossible_token", text=text, fix="Compare the two sides' top-k and top-p."
        )
    for step, word in (1, "next"), (-1, "previous"):
        left, gaps = engine - shifted(trainer, batch.rows, step), engine - trainer
        known = left.isfinite() & gaps.isfinite()
        if known.sum() >= T.few and left[known].abs().mean() < _ALIGNED * gaps[known].abs().mean():
            text = f"they are shifted: each of the engine's is the trainer's for the {word} token"
            yield Cause(name="shift", text=text, estimate=step, fix=SHIFT_FIX)


def _observations(gaps: Tensor, positions: Tensor) -> Iterator[str]:
    if len(gaps) < T.few or not gaps.any():
        return
    if gaps.mean().abs() > T.significant * gaps.std() / len(gaps) ** 0.5:
        yield (
            f"The engine's log-probs are {'higher' if gaps.mean() > 0 else 'lower'} by "
            f"{gaps.mean().abs():.2g} on average, which is no chance. A temperature, top-k or "
            "top-p on one side does that."
        )
    if onset := change_point(gaps / gaps[gaps != 0].abs().quantile(0.25), positions):
        yield f"The gaps are larger from position {onset} on."
