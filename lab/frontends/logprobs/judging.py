"""One side's log-probs, through the driver."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lab.engine.budget.reference import NATIVE
from lab.engine.budget.residual import difference, rms
from lab.engine.judge.driver import Examination
from lab.engine.judge.judgement import Policy, assess
from lab.engine.judge.subject import Display, Remarks, Subject
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError
from lab.frontends.logprobs.causes import Inquiry
from lab.frontends.logprobs.model import LOGPROBS
from lab.frontends.logprobs.noise import Scoring, Storage, TokenReference
from lab.frontends.logprobs.sequences import Batch
from lab.requests import get_arithmetic
from lab.results import Cause, Outcome, Verdict

_ALIKE = 3.5  # Student's t for the correlation of two errors: about one chance in a thousand
_UNKNOWN = Cause(
    name="unknown",
    text="no known cause fits",
    fit=0,
    fix="Compare the weights and the configuration, or find the layer with lab.check.",
)


class Judged(NamedTuple):
    """An outcome, and its evidence for each token that was scored."""

    outcome: Outcome
    actual: Tensor
    expected: Tensor
    shares: Tensor  # of its limit; not finite where only one of the two log-probs is


def judge_side(side: str, batch: Batch, scoring: Scoring) -> Judged:
    """Each token against its own budget, all against theirs, and their lean against its limit."""
    scored = batch.scored[side]
    actual = batch.values(side)[scored]
    stored = Storage.of(actual)
    for pairs in T.pairs:
        reference = TokenReference(scoring, scored, stored, pairs)
        worst, together = _budget_used(actual, reference)
        # A few wild tokens may be flips, as of a router, that no run has met yet.
        if max(worst, together) <= 1 or together > T.near_limit:
            break
    display = Display(axes={LOGPROBS: ("scored token",)}, cells=len(actual))
    subject = Subject({LOGPROBS: actual}, reference, display=display)
    expected = reference.expected[LOGPROBS]
    errors = difference(actual, expected)
    lean = reference.lean(errors)
    whole = assess(subject, Policy(explain=False, samples=(pairs,)))
    remarks = Remarks(
        entries=list(batch.entries(side, "stored_logprobs" if stored.is_coarse else "")),
        caveats=scoring.model.caveats(int(batch.positions[scored].max())),
        notes=list(_notes(side, batch, stored)),
    )
    found = Examination(replace(whole, is_faint=lean.share > 1), remarks=remarks)

    use, cells, name = whole.tensors[0].budget, whole.tensors[0].map, whole.arithmetic.name
    assert use is not None
    assert cells is not None
    shares = torch.tensor(cells.measures["budgets"]).double()
    gap = f"the log-probs differ by {errors.abs().mean():.2g} on average"
    count = f"{len(actual):,} tokens" if len(actual) > 1 else "one token"
    figures = {"Tokens": len(actual), "Beyond budget": use.beyond, "Bias / limit": lean.share}
    figures |= {"Mean gap": float(errors.abs().mean()), "Max error": float(errors.abs().max())}
    changes: dict[str, object] = {"figures": figures}
    if found.verdict is Verdict.ROUNDING:
        opening = f"over {count}, {gap}, which is within {name} rounding, and a fault below "
        opening += f"{use.hidden * rms(expected):.2g} in a typical one could hide"
        found = found.with_remarks(opening=opening)
    elif found.verdict is Verdict.MISMATCH:
        causes = Inquiry(actual, reference, scoring, batch, scored).causes()
        causes = causes or _one_sided(errors)
        causes = causes or _coarser_arithmetic(actual, scoring, scored, stored) or [_UNKNOWN]
        found = found.with_remarks(causes=causes)
        if use.beyond:
            first = int((~(shares.abs() <= 1)).nonzero()[0])
            changes["culprit"] = batch.called(int(scored.nonzero()[first]))
            changes["reason"] = (
                f"{use.beyond:,} of {count} {'is' if use.beyond == 1 else 'are'} beyond {name} "
                f"rounding, and the first has the log-prob {actual[first]:.6g} where the model "
                f"gives {expected[first]:.6g}"
            )
        elif lean.share > 1:
            changes["reason"] = f"{gap}, and together are {lean.way} for {name} rounding"
        else:
            changes["reason"] = f"{gap}, which over {count} is beyond {name} rounding"
    outcome = found.outcome(side, "supplied").model_copy(update=changes)
    return Judged(outcome, actual, expected, shares)


def _notes(side: str, batch: Batch, stored: Storage) -> Iterator[str]:
    if stored.is_coarse:
        kept = f"steps of {stored.step:g}" if stored.step else stored.format.name
        yield f"The {side}'s log-probs are rounded to {kept}, which their budget allows for."
    if padding := sum(line.start for line in batch.lines):
        yield f"The model does not read the {padding:,} masked ids that pad sequences on the left."


def _budget_used(actual: Tensor, reference: TokenReference) -> tuple[float, float]:
    """By the worst token, and by all of them together."""
    errors = difference(actual, reference.expected[LOGPROBS])
    shares, whole = reference.token_budget.use(errors)
    return float(shares.abs().max()), max(whole, reference.lean(errors).share)


def _one_sided(errors: Tensor) -> list[Cause]:
    """Rounding errs both ways, so this rules out any arithmetic."""
    signs = errors[errors != 0].sign()
    higher = float((signs > 0).double().mean())
    if len(signs) <= T.patterns.few or max(higher, 1 - higher) < T.patterns.biased:
        return []
    text = f"no known cause fits, but nearly all are too {'high' if higher > 0.5 else 'low'}"
    fix = "Look for banned or biased tokens, min_tokens, min-p or a penalty on one side."
    return [Cause(name="unknown", text=text, fit=0, fix=fix)]


def _coarser_arithmetic(
    actual: Tensor, scoring: Scoring, scored: Tensor, stored: Storage
) -> list[Cause]:
    """A model is often loaded in float32, while the engine runs it in 16 bits."""
    if scoring.reference.arithmetic.storage_format.bits < 32 or not actual.isfinite().all():
        return []
    of_that_size = []
    for name in "fp16", "bf16":
        given = scoring.model, scoring.contexts, get_arithmetic(name), scoring.reference.seed
        try:
            narrow = Scoring(*given, scoring.progress.part(1, 1))
            reference = TokenReference(narrow, scored, stored, T.pairs[0])
        except LabError:  # its noise breaks the model, so the engine does not run in it
            continue
        if max(_budget_used(actual, reference)) > 1:
            continue
        errors = difference(actual, reference.expected[LOGPROBS])
        fix = f'If the engine computes in {name}, pass arithmetic="{name}".'
        runs = [run[LOGPROBS] for run in reference.own_runs.values() if run]
        with suppress(LabError):
            runs.append(scoring.model.under_autocast(scoring.contexts, NATIVE[name])[scored])
        if any(_err_alike(actual, run, reference) for run in runs):
            text = f"its errors follow those that the model itself makes in {name}"
            return [Cause(name="coarser_arithmetic", text=text, fix=fix)]
        is_as_large = reference.token_budget.rms_share(errors) > T.same_size
        sizes = (errors / reference.noise).nan_to_num(0).abs()
        is_everywhere = sizes.median() > T.same_size * rms(sizes)
        if is_as_large and is_everywhere:
            text = f"its errors have the size and the spread of {name} rounding"
            of_that_size.append(Cause(name="coarser_arithmetic", text=text, fix=fix))
    # Weights that had to be rounded would have shown, and many faults have the size of rounding.
    return of_that_size[:1] if scoring.model.has_16_bit_weights else []


def _err_alike(actual: Tensor, run: Tensor, reference: TokenReference) -> bool:
    """Any engine rounds the weights alike, which shows even far below a cautious budget."""
    if len(actual) < T.few:
        return False
    errors = [difference(values, reference.expected[LOGPROBS]) for values in (actual, run.double())]
    r = torch.corrcoef(torch.stack(errors) / reference.noise)[0, 1]
    return bool(r * (len(actual) - 2) ** 0.5 > _ALIKE * (1 - r * r).sqrt())
