"""A candidate's errors beside their budgets: what the verdict and every cause are read from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lab.engine.budget.limits import Budget
from lab.engine.budget.reference import Reference, Tensors
from lab.engine.budget.units import rms, subtract
from lab.engine.thresholds import THRESHOLDS as T

__all__ = ["Residual", "difference", "rms", "special_mismatches"]


def difference(actual: Tensor, expected: Tensor) -> Tensor:
    """The error, with zero wherever either side is not finite."""
    error = subtract(actual, expected)
    if error.sum().isfinite():
        return error
    # The difference of two finite values may itself overflow.
    return error.nan_to_num_().masked_fill_(~(actual.isfinite() & expected.isfinite()), 0)


def special_mismatches(actual: Tensor, expected: Tensor) -> Tensor:
    """Where one side has a NaN or an infinity that the other lacks."""
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    return ~agree & ~(actual.isfinite() & expected.isfinite())


@dataclass(slots=True)
class Residual:
    """Holds the tensors that can be compared: those with elements, and of the right shape."""

    reference: Reference
    actual: Tensors
    errors: dict[str, Tensor]
    budgets: dict[str, Budget]
    broken: list[str]  # tensors with special mismatches
    unstable: dict[bool, list[str]]  # those that need the reference's own run, native or not
    beyond: list[str]  # those that their budget does not cover
    widened: list[str] = field(default_factory=list)  # those that only a wider budget covers

    @classmethod
    def of(
        cls,
        actual: Tensors,
        reference: Reference,
        samples: Sequence[int],
        *,
        is_vouched: bool = False,
        is_faulty: bool = False,
    ) -> Residual:
        """Sample until the verdict is stable, then widen by the reference's error in this dtype.

        `samples` lists the counts of pairs to try. A single pair settles only a clear pass,
        unless the layers have vouched for the result, or have shown that it `is_faulty`.
        """
        expected = reference.expected
        actual = {n: t for n, t in actual.items() if t.shape == expected[n].shape and t.numel()}
        errors = {name: difference(t, expected[name]) for name, t in actual.items()}
        broken = [name for name, t in actual.items() if _is_broken(t, expected[name])]
        for pairs in samples:
            budgets = dict(reference.budgets(pairs))
            beyond = [name for name, error in errors.items() if not budgets[name].covers(error)]
            residual = cls(reference, actual, errors, budgets, broken, {}, [*beyond])
            if is_faulty and (pairs > 1 or all(map(residual._is_far_outside, beyond))):
                break
            is_final = pairs == samples[-1] or (pairs > 1 and residual._is_hopeless())
            if beyond and not reference.overflow and not is_faulty:
                residual._widen(by_ports=is_final)
            if is_final or (
                not residual.beyond and (pairs > 1 or is_vouched or residual._is_far_inside(beyond))
            ):
                break
        return residual

    def of_run(self, run: Tensors) -> dict[str, Tensor]:
        """Another run's errors, for the tensors that it shares with the candidate."""
        return {
            name: difference(run[name], self.reference.expected[name])
            for name, error in self.errors.items()
            if name in run and run[name].shape == error.shape
        }

    def dot(self, first: Tensors, second: Tensors) -> float:
        """The inner product of two sets of errors, in units of each element's noise."""
        shared = [name for name in first if name in second]
        return sum(self.budgets[name].dot(first[name], second[name]) for name in shared)

    def explained_by(self, errors: Tensors, names: list[str]) -> float:
        """The mean share of each tensor's squared error that goes if `errors` is taken off."""
        shares = []
        for name in names:
            before = {name: self.errors[name]}
            after = {name: self.errors[name] - errors.get(name, 0)}
            if not self.reference.expected[name].is_floating_point():  # no noise to weigh by
                wrong, left = (int(e[name].count_nonzero()) for e in (before, after))
                shares.append(1 - left / max(wrong, 1))
            elif total := self.dot(before, before):
                shares.append(1 - self.dot(after, after) / total)
        return sum(shares) / max(len(shares), 1)

    def _is_hopeless(self) -> bool:
        expected = self.reference.expected
        return all(_is_hopeless(self.errors[n], expected[n], self.budgets[n]) for n in self.beyond)

    def _is_far_outside(self, name: str) -> bool:
        return self.budgets[name].rms_share(self.errors[name]) > 1 / T.first_look_small

    def _is_far_inside(self, widened: list[str]) -> bool:
        """A budget that the reference's own error has set owes nothing to the one sample."""

        def is_so(error: Tensor, budget: Budget) -> bool:
            shares, whole = budget.use(error)
            is_large = error.numel() >= T.first_look_elements
            limits = (
                (T.first_look_worst, T.first_look_whole) if is_large else (T.first_look_small,) * 2
            )
            return budget.is_known and float(shares.abs().max()) <= limits[0] and whole <= limits[1]

        return all(n in widened or is_so(e, self.budgets[n]) for n, e in self.errors.items())

    def _widen(self, *, by_ports: bool) -> None:
        """Excuse what the plain definition itself does in this arithmetic, within reason."""
        for native, run in self.reference.own_runs.items():
            if names := self._excuse(run):
                self.unstable[native] = names
        ports = self.reference.ports() if by_ports else iter(())
        while self.beyond and (port := next(ports, None)):
            self._excuse(port)

    def _excuse(self, run: Tensors) -> list[str]:
        """Widen budgets to a run's errors. Gives the tensors where it errs like the candidate."""
        roundoff = self.reference.arithmetic.storage_format.unit_roundoff
        excusable = min(2 * roundoff**0.5, T.excusable)
        alike = []
        for name, own in self.of_run(run).items():
            budget, expected = self.budgets[name], self.reference.expected[name]
            if name not in self.beyond or _is_broken(run[name], expected):
                continue
            wider = budget.widened(own)
            if not wider.covers(self.errors[name]):
                continue
            if not budget.covers(own):
                alike.append(name)
            if rms(own) <= max(excusable * rms(expected), T.excusable_noise * budget.noise):
                self.budgets[name] = wider
                self.beyond.remove(name)
                self.widened.append(name)
        return alike


def _is_broken(actual: Tensor, expected: Tensor) -> bool:
    is_finite = torch.isfinite(actual.sum() + expected.sum())
    return not is_finite and bool(special_mismatches(actual, expected).any())


def _is_hopeless(error: Tensor, expected: Tensor, budget: Budget) -> bool:
    """Far beyond the budget in most elements, which a flip not yet sampled cannot be."""
    if error.numel() < 1024 or rms(error) < T.hopeless * rms(expected):
        return False
    return float((error.abs() > 2 * budget.limit).double().mean()) > 0.25
