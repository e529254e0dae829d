"""The candidate's own run in float64, which tells logic from precision."""

from dataclasses import dataclass

from lab.engine.budget.reference import Tensors
from lab.engine.budget.residual import Residual, difference
from lab.engine.thresholds import THRESHOLDS as T


@dataclass(frozen=True)
class ExactRun:
    """Its results, and the tensor in which they are furthest from the reference's."""

    results: Tensors
    name: str
    size: float  # in what a right formula may differ by: rounded constants, and approximations
    error: float  # relative
    casts: bool  # whether its code asks for a 16-bit dtype anywhere, which this run overruled

    @property
    def is_other_formula(self) -> bool:
        return self.size > 1

    @property
    def is_same_formula(self) -> bool:
        return self.size < T.same_formula

    @property
    def remark(self) -> str:
        return (
            f"Run in float64 too, its {self.name} differs by {self.error:.1e} of its size, as a "
            "rounded constant or a fast approximation would."
        )

    def stands_for(self, residual: Residual) -> bool:
        """Not if it differs where the real run does not: then the code branches on the dtype."""
        if not self.is_other_formula or self.name not in residual.errors:
            return True
        own = difference(self.results[self.name], residual.reference.expected[self.name])
        return residual.explained_by({self.name: own}, [self.name]) > 0
