"""The verdict's budget, reduced to what a short script can apply."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lab.engine.budget.reference import Reference
from lab.engine.budget.residual import difference, rms, special_mismatches
from lab.engine.thresholds import THRESHOLDS as T
from lab.reproducers.standalone import excesses

_ROOM = 2.0  # budgets that mended code may use, where the fault is far enough beyond them


@dataclass(frozen=True)
class Tolerance:
    expected: Tensor
    elements: Tensor
    limits: dict[str, float]  # of `excesses`

    @classmethod
    def of(cls, reference: Reference, got: Tensor) -> Tolerance:
        """For the one result of a reference. It covers the reference's own native run."""
        ((name, expected),) = reference.expected.items()
        budget = reference.budgets(T.pairs[0])[name]
        for run in reference.own_runs.values():
            own = run.get(name, expected)
            if own.shape == expected.shape and not special_mismatches(own, expected).any():
                error = difference(own, expected).double()
                if not budget.covers(error) and rms(error) <= T.excusable * rms(expected):
                    budget = budget.widened(error)
        at_limit = budget.rms_share(budget.limit.nan_to_num(0, 0, 0))
        tight = cls(expected, budget.limit, _limits(1 / (at_limit or 1), budget.scale))
        room = min(max(tight.excess(got), 1) ** 0.5, _ROOM)
        return cls(expected, room * budget.limit, _limits(tight.limits["RMS"], room * budget.scale))

    def excess(self, got: Tensor) -> float:
        """How many times the limit the error is."""
        if got.shape != self.expected.shape:
            return math.inf
        flat = (tensor.reshape(-1) for tensor in (got, self.expected, self.elements))
        return max(excesses(*flat, self.limits).values())  # type: ignore[call-arg]

    @property
    def data(self) -> dict[str, Tensor]:
        """To store, in 32 bits where the values' range allows."""
        narrow = self.elements.float()
        fits = torch.allclose(narrow.double(), self.elements, rtol=1e-3, atol=0)
        return {"expected": self.expected.clone(), "tolerance": narrow if fits else self.elements}


def _limits(root_mean_square: float, scale: float) -> dict[str, float]:
    return {"RMS": float(f"{root_mean_square:.3g}"), "overall scale": float(f"{scale:.3g}")}
