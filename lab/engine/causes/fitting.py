"""A suspected mistake, and how near the reference comes to the candidate once it is made there."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from lab.engine.budget.reference import Tensors, widen
from lab.engine.budget.residual import Residual
from lab.engine.thresholds import THRESHOLDS as T
from lab.results import Cause
from lab.results.fixes import fix_for

_STEPS = 8  # of Gauss-Newton; a true hypothesis converges in two or three
_STALL = 0.02  # a step that removes less than this share of the misfit ends the fit


class Rank(IntEnum):
    """How much a suspect assumes. Among those that fit equally well, the lowest leads."""

    SEEN = -1  # it shows in the candidate's own weights or attributes
    KNOWN = 0  # a mistake that people are known to make
    GENERAL = 1  # any one step, weight or constant
    PATTERN = 2  # a factor or an offset on the whole result
    FITTED = 3  # any of those, with a parameter that is no round number
    SEARCHED = 4  # one of very many, which are tried only if nothing simpler fits


@dataclass(frozen=True, slots=True)
class Suspect:
    """A mistake that a candidate may have made.

    `run()` gives the float64 results with the mistake in. One with a parameter takes it as an
    argument, lists its likely values in `guesses`, and has `{}` in `text` for the estimate.
    """

    name: str
    text: str
    run: Callable[..., Tensors]
    guesses: tuple[float, ...] = ()
    fix: str = ""
    rank: int = Rank.KNOWN
    estimate: float | None = None  # of a parameter that needed no runs to fit


@dataclass(frozen=True, slots=True)
class Fit:
    """One run of a suspect, with one value of its parameter."""

    suspect: Suspect
    value: float | None
    results: Tensors
    errors: dict[str, Tensor]  # against the unchanged reference
    misfit: float  # what is left of the candidate's squared error, in units of noise

    @property
    def count(self) -> int:
        """How many numbers it was compared on."""
        return sum(error.numel() for error in self.errors.values())

    @property
    def rank(self) -> int:
        is_round = self.value in (None, *self.suspect.guesses, _rounded(self.value or 0, 1))
        return self.suspect.rank if is_round else max(self.suspect.rank, Rank.FITTED)

    def cause(self, share: float) -> Cause:
        """`share` is how much of the squared error it explains."""
        suspect, text, estimate = self.suspect, self.suspect.text, self.suspect.estimate
        if self.value is not None:
            text, estimate = text.replace("{}", short(self.value)), self.value
        fix = suspect.fix or fix_for(suspect.name)
        return Cause(name=suspect.name, text=text, fit=share, estimate=estimate, fix=fix)


def results_of(suspect: Suspect, value: float | None) -> Tensors:
    return suspect.run() if value is None else suspect.run(value)


def try_suspect(residual: Residual, suspect: Suspect, value: float | None = None) -> Fit | None:
    """None if the mistake cannot be made here, which means that it was not made."""
    try:
        results = widen(results_of(suspect, value))
    except Exception:
        return None
    errors = residual.of_run(results)
    left = {name: residual.errors[name] - error for name, error in errors.items()}
    misfit = residual.dot(left, left)
    return None if math.isnan(misfit) else Fit(suspect, value, results, errors, misfit)


def best_fit(residual: Residual, suspect: Suspect) -> Fit | None:
    """The suspect's run, with any parameter fitted by least squares from its best guess."""
    fits = (try_suspect(residual, suspect, value) for value in suspect.guesses or (None,))
    guess = min(filter(None, fits), key=lambda fit: fit.misfit, default=None)
    if guess is None or guess.value is None or residual.broken or guess.count < T.fitted_values:
        return guess
    best = guess
    for _ in range(_STEPS):
        better = _gauss_newton_step(residual, best)
        if better is None or better.misfit > (1 - _STALL) * best.misfit:
            break
        best = better
    return guess if _is_as_good(guess, best) else best


def with_round_parameter(residual: Residual, fit: Fit) -> Fit:
    """People choose round numbers, so one is taken unless it fits clearly worse."""
    if fit.value is None or fit.value in fit.suspect.guesses:
        return fit
    rounder = (try_suspect(residual, fit.suspect, _rounded(fit.value, n)) for n in (1, 2, 3))
    return next((each for each in rounder if each and _is_as_good(each, fit)), fit)


def _is_as_good(fit: Fit, best: Fit) -> bool:
    assert fit.value is not None
    assert best.value is not None
    # Adding an epsilon rounds it, so the best fit may be a hair away from the written value.
    is_near = math.isclose(fit.value, best.value, rel_tol=1e-4)
    return is_near or fit.misfit <= T.parameter_cost * best.misfit


def _gauss_newton_step(residual: Residual, fit: Fit) -> Fit | None:
    assert fit.value is not None
    nudge = 1e-3 * abs(fit.value) or 1e-9
    if (near := try_suspect(residual, fit.suspect, fit.value + nudge)) is None:
        return None
    slope = {n: (near.errors[n] - e) / nudge for n, e in fit.errors.items() if n in near.errors}
    left = {name: residual.errors[name] - fit.errors[name] for name in slope}
    if not (curvature := residual.dot(slope, slope)):
        return None
    along = residual.dot(left, slope)
    step = along / curvature
    if not step * along >= _STALL * fit.misfit:  # no value of the parameter would help
        return None
    for share in (1, 0.5, 0.1):
        moved = try_suspect(residual, fit.suspect, fit.value + share * step)
        if moved and moved.misfit < fit.misfit:
            return moved
    return None


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def short(value: float) -> str:
    """As people write it: 1e-3, 0.9, 2."""
    if value and abs(value) < 0.01:
        digits, exponent = f"{value:.2e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    if 1e3 <= abs(value) < 1e9:
        return f"{_rounded(value, 4):,.0f}"
    return f"{value:.4g}"
