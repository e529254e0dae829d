"""The model's distribution at each position, kept small, and what a sampler would make of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

_SINGLES = 256  # the likeliest tokens are kept one by one
_GROWTH = 1.02  # the others in groups, each of which ends this much further down the ranks


@dataclass(frozen=True)
class Distributions:
    """A row for each position. It holds some 500 numbers in place of the vocabulary's."""

    ranked: Tensor  # the log of the mean probability in each group of ranks, likeliest first
    chosen: Tensor  # the log-prob of the token that came
    earlier: Tensor  # of the token before it, in this same distribution
    later: Tensor  # of the token after it; NaN at the end of a sequence
    size: Tensor  # of the likeliest token's logit
    vocabulary: int

    @classmethod
    def of(cls, logits: Tensor, earlier: Tensor, chosen: Tensor, later: Tensor) -> Distributions:
        """From float64 logits and three tokens for each row. A token of -1 does not exist."""
        logprobs = logits.log_softmax(-1)
        ordered = logprobs.sort(descending=True).values
        sizes = group_sizes(logits.shape[-1])
        groups = ordered[:, _SINGLES:].split(sizes[_SINGLES:].long().tolist() or 1, dim=1)
        means = [g.logsumexp(1, keepdim=True) - math.log(g.shape[1]) for g in groups if g.shape[1]]

        def of_token(tokens: Tensor) -> Tensor:
            values = logprobs.gather(1, tokens.clamp(min=0)[:, None])[:, 0]
            return values.masked_fill(tokens < 0, math.nan)

        ranked = torch.cat([ordered[:, :_SINGLES], *means], dim=1)
        picked = of_token(chosen), of_token(earlier), of_token(later)
        return cls(ranked, *picked, logits.amax(-1).abs(), logits.shape[-1])

    @classmethod
    def joined(cls, parts: Sequence[Distributions]) -> Distributions:
        """The rows of each part in turn."""
        columns = zip(*(part._tensors() for part in parts), strict=True)
        ranked, chosen, earlier, later, size = map(torch.cat, columns)
        return cls(ranked, chosen, earlier, later, size, parts[0].vocabulary)

    def __getitem__(self, rows: Tensor) -> Distributions:
        ranked, chosen, earlier, later, size = (tensor[rows] for tensor in self._tensors())
        return Distributions(ranked, chosen, earlier, later, size, self.vocabulary)

    def _tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)[:-1]]

    def softmax_error(self, roundoff: float) -> Tensor:
        """The error of a log-softmax that sums term by term, and so loses the smallest terms."""
        probabilities = self.ranked.exp()
        lost = (probabilities * (probabilities < roundoff)) @ group_sizes(self.vocabulary)
        return roundoff * (self.size + math.sqrt(self.vocabulary) / 2) + lost / 2

    def temperature_slope(self) -> Tensor:
        """How each chosen log-prob moves as one over the temperature rises from 1."""
        terms = (self.ranked.exp() * self.ranked).nan_to_num(0)
        return self.chosen - terms @ group_sizes(self.vocabulary)


@cache
def group_sizes(vocabulary: int) -> Tensor:
    """How many tokens each column of `Distributions.ranked` stands for."""
    ends = list(range(min(vocabulary, _SINGLES) + 1))
    while ends[-1] < vocabulary:
        ends.append(min(math.ceil(ends[-1] * _GROWTH), vocabulary))
    return torch.tensor(ends, dtype=torch.float64).diff()


class Prediction(NamedTuple):
    """The log-probs under some hypothesis. NaN is where it predicts nothing."""

    values: Tensor
    sensitivity: Tensor  # how far each moves, per unit of noise in the logits
    low: Tensor | None = None  # where noise may move a cut-off, anything from here
    high: Tensor | None = None  # to here is as good as `values`
    may_be_cut: Tensor | None = None  # where the token itself may be cut off, and score -inf


class Tempered:
    """Distributions at one temperature, which can then be cut by top-k and top-p in that order."""

    def __init__(self, distributions: Distributions, temperature: float = 1.0) -> None:
        self._sizes = group_sizes(distributions.vocabulary)
        self._ends = self._sizes.cumsum(0)
        scaled = distributions.ranked / temperature
        total = (scaled + self._sizes.log()).logsumexp(1)
        self._ranked = scaled - total[:, None]
        self._each = self._ranked.exp()
        self._cumulative = (self._each * self._sizes).cumsum(1)
        self.chosen = distributions.chosen / temperature - total
        self.temperature = temperature

    def sensitivity(self) -> Tensor:
        """The length of the chosen log-prob's gradient with respect to the logits."""
        own = self.chosen.exp()
        others = (self._each.square() @ self._sizes - own.square()).clamp(min=0)
        return (self.chosen.expm1().square() + others).sqrt() / self.temperature

    def values(self, top_k: Tensor, top_p: Tensor) -> Tensor:
        """The chosen log-probs, renormalised over what is kept, in a column for each k and p.

        A k of infinity and a p of 1 cut nothing. The chosen token is always kept.
        """
        return self._renormalised(*self._kept(top_k, top_p))

    def predicted(self, top_k: float, top_p: float, reach: float) -> Prediction:
        """`reach` is how far noise may move one logit against another."""
        if (top_k, top_p) == (math.inf, 1):
            return Prediction(self.chosen, self.sensitivity())
        cut = torch.tensor([[top_k], [top_p]], dtype=torch.float64).unbind()
        reach /= self.temperature
        narrow, least = self._kept(cut[0], cut[1], -reach)
        return Prediction(
            self.values(*cut)[:, 0],
            self.sensitivity(),
            low=self._renormalised(*self._kept(cut[0], cut[1], reach))[:, 0],
            high=self.chosen - narrow[:, 0].log(),
            may_be_cut=self.chosen < least[:, 0] + reach,
        )

    def _renormalised(self, mass: Tensor, least: Tensor) -> Tensor:
        chosen = self.chosen[:, None]
        return chosen - (mass + chosen.exp() * (chosen < least)).log()

    def _kept(self, top_k: Tensor, top_p: Tensor, reach: float = 0.0) -> tuple[Tensor, Tensor]:
        """The probability that is kept, and the least log-prob, with cut-offs moved by `reach`."""
        top_k = top_k.minimum(self._ends[-1])
        group = torch.searchsorted(self._ends, top_k)
        last = group.expand(len(self.chosen), -1)
        mass = self._cumulative[:, group] - (self._ends[group] - top_k) * self._each[:, group]
        if reach > 0:  # ties with the last token are kept too
            last = torch.searchsorted(-self._ranked, reach - self._ranked[:, group], right=True) - 1
            mass = self._cumulative.gather(1, last)

        wanted = (top_p + reach * top_p * (1 - top_p)) * mass
        last = torch.searchsorted(self._cumulative, wanted.contiguous()).minimum(last)
        total, each = self._cumulative.gather(1, last), self._each.gather(1, last)
        spare = ((total - wanted) / each).nan_to_num(0, 0, 0).floor().clamp(min=0)
        # Within a group the tokens differ a little, so the cut is known only to one of them.
        doubt = math.copysign(bool(reach), reach) * (self._sizes[last] > 1)
        return (total - (spare - doubt) * each).minimum(mass), self._ranked.gather(1, last)
