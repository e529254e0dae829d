"""How far rounding moves each token's log-prob, and how far it makes them all lean one way.

The engine's noisy runs give one number for each token, so no logit ever has a budget. Noise in the
logits hardly moves a token that is all but certain, and moves a rare one by its full size. Each
error is therefore pooled with the others in units of its token's sensitivity.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lab.engine.budget.limits import Budget, Spread, luck_of
from lab.engine.budget.reference import Reference, Tensors
from lab.engine.budget.units import Units
from lab.engine.thresholds import THRESHOLDS as T
from lab.formats import Format, format_of
from lab.frontends.logprobs.distributions import Distributions, Tempered
from lab.frontends.logprobs.model import LOGPROBS, Contexts, LanguageModel
from lab.progress import SILENT, Progress
from lab.requests import Arithmetic


class Scoring:
    """The model's log-probs for some sequences, and its noisy runs, which candidates can share."""

    def __init__(
        self,
        model: LanguageModel,
        contexts: Contexts,
        arithmetic: Arithmetic,
        seed: int = 0,
        progress: Progress = SILENT,
    ) -> None:
        self.model, self.contexts, self.progress = model, contexts, progress
        progress(0, "Running the model in float64")
        found: list[Distributions] = []
        self.reference = Reference(model.program(contexts, found), arithmetic, seed)
        # Through a whole model and a softmax, larger noise bends, and that would count as flips.
        self.reference.gain = T.coarse_gain
        self.distributions = Distributions.joined(found)
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._others: dict[tuple[tuple[int, ...], ...], Distributions] = {}

    def of_other(self, contexts: Contexts) -> Distributions:
        """The float64 distributions of other sequences."""
        if (key := tuple(map(tuple, contexts))) not in self._others:
            self._others[key] = self.model.distributions(contexts)
        return self._others[key]

    def pairs(self, count: int) -> list[tuple[Tensor, Tensor]]:
        """The log-probs of so many pairs of runs with opposite noise."""
        for index in range(len(self._pairs), count):
            self.progress(1 - 0.9 * 0.75**index, "Drawing the tokens' budget")
            plus, minus = next(self.reference.pairs(range(index, index + 1)))
            self._pairs.append((plus[LOGPROBS], minus[LOGPROBS]))
        return self._pairs[:count]


class Storage(NamedTuple):
    """How some log-probs were kept."""

    format: Format
    step: float = 0.0  # of the last decimal, if they were rounded to a few

    @classmethod
    def of(cls, values: Tensor) -> Storage:
        """The coarsest that holds every value. A few values, or zeros, may fit one by chance."""
        values = values[values.isfinite() & (values != 0)]
        single = format_of(torch.float32)
        if len(values) < T.fitted_values:
            return cls(single)
        for dtype in torch.bfloat16, torch.float16:
            if torch.equal(values.to(dtype).double(), values):
                return cls(format_of(dtype))
        for decimals in range(2, 7):
            if torch.equal(values.round(decimals=decimals).float(), values.float()):
                return cls(single, 10.0**-decimals)
        return cls(single)

    @property
    def is_coarse(self) -> bool:
        return bool(self.step) or self.format.bits < 32


class Lean(NamedTuple):
    """How far the errors together point one way."""

    way: str
    share: float  # of what rounding allows


class TokenReference(Reference):
    """The tokens that one side scored, with a budget from a fixed number of pairs."""

    def __init__(self, scoring: Scoring, scored: Tensor, stored: Storage, pairs: int) -> None:
        self._whole, self._scored = scoring.reference, scored
        whole = self._whole
        super().__init__(
            lambda dtype: self._cut(whole.program(dtype)),
            whole.arithmetic,
            whole.seed,
            expected=self._cut(whole.expected),
        )
        self.distributions = scoring.distributions[scored]
        runs = torch.stack([torch.stack(pair) for pair in scoring.pairs(pairs)])[..., scored]
        self.gain, self.overflow, self.unmodelled = whole.gain, whole.overflow, whole.unmodelled
        samples = ((runs[:, 0] - runs[:, 1]) / (2 * self.gain)).nan_to_num(0, 0, 0)

        roundoff = format_of(torch.float32).unit_roundoff
        softmax = self.distributions.softmax_error(roundoff) + stored.step / math.sqrt(12)
        # A log-softmax in 16 bits may store its sum, which is near 1 for a token that is certain.
        softmax += T.rounding_error * stored.format.unit_roundoff
        sensitivity = Tempered(self.distributions).sensitivity().nan_to_num(1)
        typical = float((samples.square().mean(0).sum() / sensitivity.square().sum()).sqrt())
        self.logit_noise = max(typical if math.isfinite(typical) else 0.0, roundoff)
        self._floor = softmax.nan_to_num(0) / self.logit_noise
        self._units = torch.hypot(sensitivity, self._floor)
        self._samples = samples + softmax

        spread = Spread(self.expected[LOGPROBS], self.gain)
        spread.units = Units(self._units)
        for plus, minus in runs:
            spread.add(plus + self.gain * softmax, minus - self.gain * softmax)
        # A factor on all log-probs is one of the leans, which have limits of their own.
        self.token_budget = replace(spread.budget(stored.format), scale=math.inf)
        self.noise = self._units / self.token_budget.weights.sqrt()
        """The standard deviation of each token's error."""

    def budgets(self, pairs: int = T.pairs[0]) -> dict[str, Budget]:
        """Always from the pairs that it was made with."""
        return {LOGPROBS: self.token_budget}

    @cached_property
    def own_runs(self) -> dict[bool, Tensors]:
        """The model's own results in the arithmetic."""
        return {native: self._cut(run) for native, run in self._whole.own_runs.items()}

    def ports(self) -> Iterator[Tensors]:
        """None: a rounded constant is lost in the noise of a whole model."""
        return iter(())

    def growth(self, sensitivity: Tensor) -> Tensor:
        """How much more noise each token has under a hypothesis that gives it this sensitivity."""
        return (torch.hypot(sensitivity, self._floor) / self._units).nan_to_num(1).clamp(min=1)

    def lean(self, error: Tensor) -> Lean:
        """The furthest lean: up or down, as another temperature would, or in the last tokens."""
        slope = self.distributions.temperature_slope() / self.noise
        directions = {
            ("too low", "too high"): torch.ones_like(error),
            ("too flat", "too sharp"): slope.nan_to_num(0, 0, 0),
        }
        shares = {ways: self._along(error, direction) for ways, direction in directions.items()}
        ways = max(shares, key=lambda ways: abs(shares[ways]))
        leaning = Lean(ways[shares[ways] > 0], abs(shares[ways]))
        return max(leaning, *self._tails(error), key=lambda lean: lean.share)

    def _tails(self, error: Tensor) -> Iterator[Lean]:
        """The last tokens by themselves, since right ones before a fault would dilute its RMS."""
        for part, name in (2, "half"), (4, "quarter"):
            count = len(error) // part
            tail = error.where(torch.arange(len(error)) >= len(error) - count, 0)
            room = luck_of(max(count, 1)) / luck_of(len(error))
            share = self.token_budget.rms_share(tail) * math.sqrt(part) / room
            yield Lean(f"too far off in the last {name}", share if count >= 2 * T.few else 0.0)

    def _along(self, error: Tensor, direction: Tensor) -> float:
        weights = (direction / self.noise).nan_to_num(0, 0, 0)
        chance = max(
            float(direction.norm()), float((self._samples @ weights).square().mean().sqrt())
        )
        # An engine samples the tokens that its noise favours, which adds about a variance to each.
        shared = float(direction.abs() @ (T.lean_coherent + self.noise.clamp(max=1)))
        limit = T.significant * chance + shared
        return float(error @ weights) / limit if limit else 0.0

    def _cut(self, tensors: Tensors) -> dict[str, Tensor]:
        return {name: tensor[self._scored] for name, tensor in tensors.items()}
