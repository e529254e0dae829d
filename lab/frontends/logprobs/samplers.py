"""Fitting a temperature, top-k and top-p to log-probs."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import groupby, product
from typing import NamedTuple

import torch
from torch import Tensor

from lab.engine.thresholds import THRESHOLDS as T
from lab.frontends.logprobs.distributions import Distributions, Tempered

EVIDENT = T.significant**2
"""The misfit that a hypothesis, or one more setting of it, must remove."""

_MOST_TOKENS = 256  # more make a fit no better, and it is tested on all
_CLEARLY_BETTER = 6.0  # in misfit, by which a value must beat a rounder one
_ROUND_VALUES: dict[str, Sequence[float]] = {
    "temperature": [n / 20 for n in range(1, 25)] + [1.3, 1.4, 1.5, 1.75, 2, 2.5, 3, 5, 10],
    "top_k": [1, 2, 3, 5, 8, 10, 15, 20, 30, 40, 50, 64, 100, 128, 200, 256, 500, 1000, 5000],
    "top_p": [n / 20 for n in range(1, 20)] + [0.98, 0.99, 0.999],
}
_DECIMALS = {"temperature": 7, "top_k": 0, "top_p": 3}
_USUAL_K = (20, 40, 50)  # that are tried together with a top-p


class Sampler(NamedTuple):
    """What an engine may apply before it reports. The order is that of transformers and vLLM."""

    temperature: float = 1.0
    top_k: float = math.inf
    top_p: float = 1.0

    @property
    def settings(self) -> dict[str, float]:
        """Those that have an effect."""
        pairs = self._asdict().items()
        return {name: value for name, value in pairs if value != self._field_defaults[name]}


def misfit(errors: Tensor) -> Tensor:
    """Nearly each column's sum of squares, in standard deviations. A wild error counts for less."""
    return 5 * (errors.nan_to_num(0, 0, 0).square() / 4).log1p().sum(0)


def fitted_samplers(actual: Tensor, noise: Tensor, known: Distributions) -> list[Sampler]:
    """For each choice of settings the best round values, and those values refined.

    A cut raises the log-probs as a low temperature does, so round values are tried in every
    combination, and not one setting after the other.
    """
    some = torch.arange(0, len(actual), len(actual) // _MOST_TOKENS + 1)
    fit = _Fit(actual[some], noise[some], known[some])
    ks, ps = _ROUND_VALUES["top_k"], _ROUND_VALUES["top_p"]
    cuts = [*product([math.inf, *ks], [1.0]), *product([math.inf, *_USUAL_K], ps)]
    losses = fit.losses([Sampler(t, *cut) for t in _ROUND_VALUES["temperature"] for cut in cuts])
    # A sampler with more settings than a better one needs no look.
    best: dict[frozenset[str], Sampler] = {}
    for sampler in sorted(losses, key=losses.__getitem__):
        names = frozenset(sampler.settings)
        if names and not any(other <= names for other in best):
            best[names] = sampler
    # The nearest round temperature may be 1.
    starts = [(sampler, [*sampler.settings]) for sampler in best.values()]
    starts += [(s, ["temperature", *names]) for s, names in starts if s.temperature == 1]
    found = (fit.refined(*start) for start in [*starts, (Sampler(), ["temperature"])])
    return [sampler for sampler in dict.fromkeys(found) if sampler.settings]


class _Fit:
    def __init__(self, actual: Tensor, noise: Tensor, known: Distributions) -> None:
        self._actual, self._noise = actual[:, None], noise[:, None]
        self._tempered = lru_cache(maxsize=16)(partial(Tempered, known))

    def losses(self, samplers: Sequence[Sampler]) -> dict[Sampler, float]:
        """The misfit of each. Neighbours of one temperature are computed together."""
        found: list[float] = []
        for temperature, group in groupby(samplers, lambda sampler: sampler.temperature):
            _, top_k, top_p = torch.tensor(list(group), dtype=torch.float64).T.contiguous()
            values = self._tempered(temperature).values(top_k, top_p)
            found += misfit((self._actual - values) / self._noise).tolist()
        return dict(zip(samplers, found, strict=True))

    def refined(self, sampler: Sampler, names: Sequence[str]) -> Sampler:
        """Each setting in turn, twice over if there are several."""
        for name in [*names] * min(len(names), 2):
            sampler = self._zoomed(sampler, name)
        return sampler

    def _zoomed(self, start: Sampler, name: str) -> Sampler:
        """Search ever finer grids around one setting, until the misfit is flat across one."""
        grid, best = _ROUND_VALUES[name], getattr(start, name)
        chosen = start, self.losses([start])[start]
        while True:
            below, above = bisect_left(grid, best) - 1, bisect_right(grid, best)
            ends = grid[max(below, 0)], grid[min(above, len(grid) - 1)]
            steps = (end + (best - end) * n / 5 for end in ends for n in range(6))
            finer = sorted({round(value, _DECIMALS[name]) for value in steps})
            losses = self.losses([start._replace(**{name: value}) for value in finer])
            winner = min(losses, key=losses.__getitem__)
            if losses[winner] < chosen[1] - _CLEARLY_BETTER:
                chosen = winner, losses[winner]
            if set(finer) <= set(grid) or max(losses.values()) < losses[winner] + _CLEARLY_BETTER:
                return chosen[0]
            grid, best = finer, getattr(winner, name)
