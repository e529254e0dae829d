"""Why log-probs are wrong. A cause is stated only if what it leaves is within the budget."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lab.engine.budget.residual import difference, special_mismatches
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError
from lab.frontends.logprobs.distributions import Prediction, Tempered
from lab.frontends.logprobs.model import LOGPROBS
from lab.frontends.logprobs.noise import Scoring, TokenReference
from lab.frontends.logprobs.samplers import EVIDENT, Sampler, fitted_samplers, misfit
from lab.frontends.logprobs.sequences import Batch
from lab.results import Cause

_LEFT = 0.3  # of the squared error beyond the noise, which a cause may leave within the budget
_REACH = 6.0  # standard deviations of one logit, by which two may move against each other
_WILD = 3.0  # standard deviations, beyond which an error is no more evidence of a lasting fault
_ANY_TOKEN = math.sqrt(2)  # the greatest sensitivity that a log-prob can have

_RAW = "Ask the engine for raw log-probs, or apply the same on the other side."
SHIFT_FIX = "The logits at t - 1 score token t, and their log-prob belongs at [b, t]."
_SAME_IDS = "Send the engine token ids and not text, or have only one side add special tokens."


class _Hypothesis(NamedTuple):
    cause: Cause
    prediction: Prediction
    settings: float = 0  # that were fitted


@dataclass(frozen=True)
class Inquiry:
    """One side's log-probs, which do not pass, and all that is known of their tokens."""

    actual: Tensor
    reference: TokenReference
    scoring: Scoring
    batch: Batch
    scored: Tensor

    def causes(self) -> list[Cause]:
        """The best cause of the first kind that has one. Kinds that run the model come later."""
        for kind in self._shifts, self._transformations, self._late_samplers, self._other_contexts:
            ranked = [
                (left + EVIDENT * hypothesis.settings, hypothesis.cause)
                for hypothesis in kind()
                if (left := self._misfit_left(hypothesis.prediction)) is not None
            ]
            if ranked:
                return [min(ranked, key=lambda pair: pair[0])[1]]
        if self.onset is None:
            return []
        text = f"the errors grow at about position {self.onset}, and all before is rounding"
        fix = "Look at what changes there: a window, a chunk, a cache block, or the prompt's end."
        return [Cause(name="from_position", text=text, estimate=self.onset, fix=fix)]

    @cached_property
    def onset(self) -> int | None:
        """The position before which the tokens are sound, and from which they are widely wrong."""
        errors = (self._error / self.reference.noise).nan_to_num(0)
        broken = special_mismatches(self.actual, self._expected)
        onset = change_point(errors.masked_fill(broken, T.worst**2), self._positions)
        if onset is None:
            return None
        before = self._positions < onset
        is_sound = not broken[before].any() and self._is_within(self._error, among=before)
        # One wild token is no fault that lasts, so each counts for a limited amount.
        later = errors.masked_fill(broken, math.inf)[~before].clamp(-_WILD, _WILD)
        is_lasting = later.square().mean() > 1 + T.significant * math.sqrt(2 / len(later))
        return onset if is_sound and is_lasting and errors[before].square().mean() < T.rms else None

    @cached_property
    def _expected(self) -> Tensor:
        return self.reference.expected[LOGPROBS]

    @cached_property
    def _error(self) -> Tensor:
        return difference(self.actual, self._expected)

    @cached_property
    def _positions(self) -> Tensor:
        return self.batch.positions[self.scored]

    def _is_within(self, error: Tensor, among: Tensor) -> bool:
        """Whether some tokens' errors pass. Their energy is scaled up to that of all the tokens."""
        error, budget = error * among, self.reference.token_budget
        shares, rms_share = budget.use(error)
        rms_share /= math.sqrt(float(among.double().mean()))
        return max(float(shares.abs().max()), rms_share, self.reference.lean(error).share) <= 1

    def _misfit_left(self, prediction: Prediction) -> float | None:
        """None unless the prediction leaves only rounding, and removes most of what is more."""
        actual, noise = self.actual, self.reference.noise
        known = ~prediction.values.isnan()
        values = nearest = prediction.values
        if prediction.low is not None:
            nearest = actual.clamp(prediction.low, prediction.high).where(actual.isfinite(), values)
        if prediction.may_be_cut is not None:
            is_cut = prediction.may_be_cut & actual.isneginf()
            values, nearest = values.where(~is_cut, actual), nearest.where(~is_cut, actual)
        if known.sum() < T.fitted_values or special_mismatches(actual, nearest)[known].any():
            return None
        left = difference(actual, nearest) / self.reference.growth(prediction.sensitivity)
        if not self._is_within(left, among=known):
            return None
        before, after = (float(misfit((e / noise)[known])) for e in (self._error, actual - values))
        if special_mismatches(actual, self._expected).any():
            return after
        count = int(known.sum())
        excess = [float((e / noise)[known].square().sum()) - count for e in (self._error, left)]
        explains = before - after > EVIDENT and excess[1] <= _LEFT * max(excess[0], 0)
        return after if explains else None

    def _shifts(self) -> Iterator[_Hypothesis]:
        whole, rows = self.scoring.distributions, self.batch.rows
        shifts = (
            (1, whole.chosen, "each log-prob is the next token's"),
            (-1, whole.chosen, "each log-prob is the previous token's"),
            (1, whole.earlier, "each token is scored by the logits that predict the next one"),
            (-1, whole.later, "each token is scored by the logits that predict the previous one"),
        )
        for step, values, text in shifts:
            moved = shifted(values, rows, step)[self.scored]
            cause = Cause(name="shift", text=f"it is shifted: {text}", estimate=step, fix=SHIFT_FIX)
            yield _Hypothesis(cause, Prediction(moved, torch.full_like(moved, _ANY_TOKEN)))

    def _transformations(self) -> Iterator[_Hypothesis]:
        yield from self._samplers()
        expected = self._expected
        sensitivity = Tempered(self.reference.distributions).sensitivity()
        text, fix = "they are probabilities", "Take their logarithm."
        cause = Cause(name="probabilities", text=text, fix=fix)
        yield _Hypothesis(cause, Prediction(expected.exp(), sensitivity))
        slope = (expected / self.reference.noise).nan_to_num(0, 0, 0)
        factor = 1 + float((self._error / self.reference.noise) @ slope / (slope @ slope))
        if factor > 0:
            text = (
                f"the log-probs are divided by a temperature of {1 / factor:.3g}, after the softmax"
            )
            fix = "Divide the logits, and take the log-softmax afterwards."
            cause = Cause(name="temperature", text=text, estimate=1 / factor, fix=fix)
            prediction = Prediction(factor * expected, factor * sensitivity)
            # A sampler's temperature can look much the same, and wins a tie.
            yield _Hypothesis(cause, prediction, settings=1.5)

    def _samplers(self, start: int = 0) -> Iterator[_Hypothesis]:
        reference, applies = self.reference, self._positions >= start
        known, plain = reference.distributions, self._expected
        self.scoring.progress(1, "Fitting a sampler")
        fitted = fitted_samplers(self.actual[applies], reference.noise[applies], known[applies])
        for sampler in fitted:
            tempered = Tempered(known, sampler.temperature)
            made = tempered.predicted(sampler.top_k, sampler.top_p, _REACH * reference.logit_noise)
            made = made._replace(
                values=made.values.where(applies, plain),
                low=None if made.low is None else made.low.where(applies, plain),
                high=None if made.high is None else made.high.where(applies, plain),
            )
            yield _Hypothesis(_sampler_cause(sampler, start), made, len(sampler.settings))

    def _late_samplers(self) -> Iterator[_Hypothesis]:
        """SGLang gives a prompt's log-probs raw, and the response's after the temperature."""
        return self._samplers(self.onset) if self.onset else iter(())

    def _other_contexts(self) -> Iterator[_Hypothesis]:
        for name, text, fix, changed in self._beginnings():
            if changed != self.batch.contexts and (prediction := self._in_contexts(changed)):
                cause = Cause(name=name, text=f"it behaves as if {text}", fix=fix)
                yield _Hypothesis(cause, prediction)

    def _beginnings(self) -> Iterator[tuple[str, str, str, list[list[int]]]]:
        """Other ways to begin the sequences: a cause's name, text and fix, and the tokens."""
        contexts, start = self.batch.contexts, self.scoring.model.setting("bos_token_id")
        changed = [context[1:] for context in contexts]
        yield "missing_first_token", "the first token were missing", _SAME_IDS, changed
        changed = [context[:1] + context for context in contexts]
        yield "doubled_first_token", "the first token came twice", _SAME_IDS, changed
        if start is not None and any(context[0] != start for context in contexts):
            changed = [[start, *context] for context in contexts]
            yield "extra_first_token", f"the start token, {start}, came first", _SAME_IDS, changed
        lines = [(self.batch.lines[row], end) for row, end in self.batch.ends.items()]
        fix = "Mask it in the engine. If it is text, say so with an attention_mask in input_ids."
        changed = [line.tokens[:end] for line, end in lines]
        yield "padding", "the padding on the left were read as text", fix, changed
        fix = "If they are padding, say so with an attention_mask in input_ids."
        changed = [line.tokens[line.first_counted : end] for line, end in lines]
        yield "padding", "the masked tokens on the left were not read", fix, changed

    def _in_contexts(self, changed: list[list[int]]) -> Prediction | None:
        """The same tokens' log-probs after other beginnings, if the model can read those."""
        self.scoring.progress(1, "Trying another first token")
        try:
            found = self.scoring.of_other([each for each in changed if len(each) > 1])
        except (LabError, ValueError):  # one more token than its positions, or none left to score
            return None
        lengths = [len(each) - 1 for each in changed]

        def lined_up(values: Tensor) -> Tensor:
            pairs = zip(values.split(lengths), self.batch.contexts, strict=True)
            blank = values.new_full((len(self.scored),), math.nan)
            rows = [torch.cat([blank, row])[1 - len(context) :] for row, context in pairs]
            return torch.cat(rows)[self.scored]

        return Prediction(lined_up(found.chosen), lined_up(Tempered(found).sensitivity()))


def _sampler_cause(sampler: Sampler, start: int) -> Cause:
    words = {
        "temperature": "a temperature of {:.3g}",
        "top_k": "renormalising over the top-k, with k = {:g}",
        "top_p": "renormalising over the top-p, with p = {:g}",
    }
    steps = " and then ".join(words[name].format(v) for name, v in sampler.settings.items())
    where = f"from position {start} on, " if start else ""
    name, estimate = next(iter(sampler.settings.items()))
    return Cause(
        name=name, text=f"{where}the log-probs come after {steps}", estimate=estimate, fix=_RAW
    )


def shifted(values: Tensor, rows: Tensor, step: int) -> Tensor:
    """At each place the value `step` places on, or NaN where that is in another sequence."""
    places = torch.arange(len(values)) + step
    inside = places.clamp(0, len(values) - 1)
    return values[inside].masked_fill((inside != places) | (rows[inside] != rows), math.nan)


def change_point(errors: Tensor, positions: Tensor) -> int | None:
    """The position from which the errors are evidently larger, by maximum likelihood.

    They are taken as Laplace's, on which a few wild ones have less hold. An error below one
    standard deviation counts as one, so that exact zeros do not decide.
    """
    sizes = errors.abs().clamp(min=1)
    totals = torch.bincount(positions, sizes).cumsum(0)
    counts = torch.bincount(positions).cumsum(0)

    def cost(total: Tensor, count: Tensor) -> Tensor:
        return 2 * count * (total / count).log()

    later = totals[-1] - totals, counts[-1] - counts
    gains = cost(totals[-1], counts[-1]) - cost(totals, counts) - cost(*later)
    is_rise = later[0] / later[1] > totals / counts
    gains = gains.where(is_rise & (counts >= T.fitted_values), 0)
    # Too few wrong ones give no position, since sound ones would have to make up their number.
    if gains.max() <= EVIDENT or later[1][gains.argmax()] < T.fitted_values:
        return None
    return int(positions[positions > gains.argmax()].min())
