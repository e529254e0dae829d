"""Which suspected mistakes explain a candidate's error: all of it, or they are not stated."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import torch

from lab.engine.budget.limits import Budget
from lab.engine.budget.reference import Reference, Tensors
from lab.engine.budget.residual import Residual, difference, rms, special_mismatches
from lab.engine.causes.fitting import (
    Fit,
    Rank,
    Suspect,
    best_fit,
    results_of,
    short,
    try_suspect,
    with_round_parameter,
)
from lab.engine.thresholds import THRESHOLDS as T
from lab.results import Cause

__all__ = ["Rank", "Suspect", "complete_causes", "faint_mistakes", "leaves_rounding", "short"]

_NULL_PAIRS = range(100, 112)  # fresh samples, to see how far noise alone leans the same way
_Leftover = dict[str, float]  # the squared error that a fit leaves in each tensor


def complete_causes(residual: Residual, suspects: Iterable[Suspect]) -> list[Cause]:
    """The suspects that fit a mismatch best and leave only rounding of it, the simplest first."""
    every: list[Suspect] = []
    with suppress(Exception):  # a source of suspects that fails costs only those yet to come
        every.extend(suspects)
    simple = [suspect for suspect in every if suspect.rank < Rank.SEARCHED]
    searched = [suspect for suspect in every if suspect.rank == Rank.SEARCHED]
    fits = _complete(residual, simple) or _complete(residual, searched)
    fits.sort(key=lambda fit: (fit.rank, fit.value is not None, -round(_share(residual, fit), 4)))
    causes: dict[str, Cause] = {}
    for fit in fits:
        causes.setdefault(fit.suspect.name, fit.cause(_share(residual, fit)))
    return list(causes.values())


def _share(residual: Residual, fit: Fit) -> float:
    if residual.broken:
        return 1.0
    return residual.explained_by(fit.errors, [n for n in residual.beyond if n in fit.errors])


def _complete(residual: Residual, suspects: Sequence[Suspect]) -> list[Fit]:
    leaders: list[tuple[Fit, _Leftover]] = []
    for fit in _plausible(residual, suspects):
        left = _leftover(residual, fit)
        if not any(_is_clearly_less(other, left) for _, other in leaders):
            leaders = [each for each in leaders if not _is_clearly_less(left, each[1])]
            leaders.append((fit, left))
    best = [fit for fit, _ in leaders]
    complete = [fit for fit in best if leaves_rounding(residual, fit.results)]
    if best and not complete:
        budgets = _own_budgets(residual, min(best, key=lambda fit: fit.misfit / fit.count))
        complete = [fit for fit in best if leaves_rounding(residual, fit.results, budgets)]
    return [with_round_parameter(residual, fit) for fit in complete]


def _plausible(residual: Residual, suspects: Sequence[Suspect]) -> Iterator[Fit]:
    """The fits that lessen the error of the first wrong tensor, and have NaNs where it has."""
    worst = (residual.broken or residual.beyond)[0]
    error = residual.errors[worst]
    for suspect in suspects:
        fit = best_fit(residual, suspect)
        if fit is None or worst not in fit.errors or not _breaks_alike(residual, fit):
            continue
        if not residual.broken and residual.explained_by(fit.errors, [worst]) <= 0:
            continue
        # A few numbers come within budget of some hypothesis by chance.
        if fit.count >= T.fitted_values or rms(error - fit.errors[worst]) <= T.exact_fit * rms(
            error
        ):
            yield fit


def _breaks_alike(residual: Residual, fit: Fit) -> bool:
    expected = residual.reference.expected
    return all(
        torch.equal(
            special_mismatches(fit.results[name], expected[name]),
            special_mismatches(residual.actual[name], expected[name]),
        )
        for name in fit.errors
    )


def _leftover(residual: Residual, fit: Fit) -> _Leftover:
    """Without a scale within budget, such as the rounding of one constant gives a tensor.

    A fitted factor would absorb that, and so seem better than the true cause.
    """
    energies = {}
    for name, error in fit.errors.items():
        budget, left = residual.budgets[name], residual.errors[name] - error
        signal = fit.results[name].double().nan_to_num(0, 0, 0)
        scale = budget.dot(left, signal) / (budget.dot(signal, signal) or math.inf)
        if abs(scale) <= budget.scale < math.inf:
            left = left - scale * signal
        # Misfits far below the rounding noise are all alike.
        energies[name] = budget.dot(left, left) + T.exact_fit * left.numel()
    return energies


def _is_clearly_less(first: _Leftover, second: _Leftover) -> bool:
    shared = first.keys() & second.keys()
    return T.as_good * sum(first[name] for name in shared) < sum(second[name] for name in shared)


def _own_budgets(residual: Residual, fit: Fit) -> Mapping[str, Budget]:
    """The budgets of the changed reference, whose kinks and cancellations lie elsewhere."""
    reference = residual.reference
    changed = Reference(
        lambda dtype: results_of(fit.suspect, fit.value),
        reference.arithmetic,
        reference.seed,
        expected=fit.results,
    )
    try:
        return changed.budgets()
    except Exception:  # it does not run under noise, so the reference's own budgets decide
        return {}


def leaves_rounding(
    residual: Residual, results: Tensors, own_budgets: Mapping[str, Budget] | None = None
) -> bool:
    """Whether the candidate is within budget of a changed reference that gave these results."""

    def is_within(name: str) -> bool:
        expected, changed = residual.reference.expected[name], results[name]
        left = difference(residual.actual[name], changed)
        if not expected.is_floating_point():
            return bool((left.abs() <= residual.budgets[name].limit).all())
        # Rounding grows with the values: in the whole tensor, and in each element of a product.
        overall = max(rms(changed) / (rms(expected) or 1), 1)
        growth = (changed / expected).abs().nan_to_num(0, 0).clamp(min=overall)
        uses = [residual.budgets[name].use(left / growth)]
        if own_budgets and name in own_budgets:
            uses.append(own_budgets[name].use(left))
        most = T.left_over if name in residual.beyond else 1.0
        return any(max(float(shares.abs().max()), whole) <= most for shares, whole in uses)

    return all(map(is_within, residual.of_run(results)))


def faint_mistakes(residual: Residual, suspects: Iterable[Suspect]) -> list[Cause]:
    """The suspect that shows in an error within the budget, if one does.

    A mistake too small for any one element still stands out when all of them lean its way.
    """
    leaning = [
        fit
        for suspect in suspects
        for value in suspect.guesses or (None,)
        if (fit := try_suspect(residual, suspect, value)) and _leans(residual, fit)
    ]
    for fit in sorted(leaning, key=lambda fit: fit.misfit):
        if _exceeds_chance(residual, fit):
            best = with_round_parameter(residual, best_fit(residual, fit.suspect) or fit)
            whole = residual.dot(residual.errors, residual.errors)
            return [best.cause(max(1 - best.misfit / whole, 0))]
    return []


def _leans(residual: Residual, fit: Fit) -> bool:
    """Whether the error holds about one dose of the mistake, if errors were independent."""
    size = residual.dot(fit.errors, fit.errors)
    along = residual.dot(residual.errors, fit.errors)
    most = math.inf if fit.suspect.guesses else 1.4  # a parameter may be further out
    return 0.7 * size < along < most * size and along > T.significant * math.sqrt(size)


def _exceeds_chance(residual: Residual, fit: Fit) -> bool:
    """Errors are not independent: one rounded scale moves a whole channel, as a mistake might."""
    reference = residual.reference
    along = residual.dot(residual.errors, fit.errors)

    def lean(run: Tensors) -> float:
        return residual.dot(residual.of_run(run), fit.errors)

    if any(abs(lean(run)) > along / 3 for run in reference.own_runs.values()):
        return False
    variance = 0.0
    for plus, minus in reference.pairs(_NULL_PAIRS):
        up, down = lean(plus), lean(minus)
        variance += ((up - down) / (2 * reference.gain)) ** 2 + (up + down) ** 2 / reference.gain**2
    return along > T.significant * math.sqrt(variance / len(_NULL_PAIRS))
