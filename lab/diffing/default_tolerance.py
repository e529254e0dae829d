"""What rounding may do to a tensor whose computation is unknown: a rule, not a derived budget."""

from dataclasses import dataclass

from lab.diffing.thresholds import LIMITS
from lab.engine.budget.steps import step_roundoff
from lab.engine.thresholds import THRESHOLDS as T
from lab.formats import FORMATS, Format
from lab.requests import Arithmetic
from lab.results import Tolerance


@dataclass(frozen=True, slots=True)
class Allowance:
    """The size of one step's rounding in an arithmetic."""

    name: str
    storage: Format
    unit: float  # relative
    floor: float  # absolute: the gap between subnormals

    @classmethod
    def of_formats(cls, *formats: Format) -> "Allowance":
        """For tensors stored in these formats, summed in fp32 unless all are fp64."""
        coarsest = max(formats, key=lambda format: format.unit_roundoff)
        unit = coarsest.unit_roundoff + _summed(coarsest)
        return cls(coarsest.name, coarsest, unit, max(f.min_subnormal for f in formats))

    @classmethod
    def of_arithmetic(cls, arithmetic: Arithmetic) -> "Allowance":
        storage = arithmetic.storage_format
        return cls(arithmetic.name, storage, step_roundoff(arithmetic), storage.min_subnormal)

    @property
    def depth(self) -> float:
        """The largest relative RMS error that many layers of right code are taken to leave."""
        return min(LIMITS.depth_units * self.unit, LIMITS.depth_most)

    @property
    def cancelled(self) -> float:
        """What a sum that should be zero leaves, as a share of the sums that do not cancel."""
        return LIMITS.element_units * _summed(self.storage)

    @property
    def local_limit(self) -> float:
        """`tolerance`, as a share of the mean of |expected| and the scale."""
        return 2 * LIMITS.element_units * self.unit

    def tolerance(self, scale: float) -> Tolerance:
        """What each element of a tensor of this scale must pass."""
        rtol = LIMITS.element_units * self.unit
        return Tolerance(rtol=rtol, atol=rtol * scale + self.floor)

    def rms_limit(self, rms_expected: float) -> float:
        """The largest RMS error that is rounding."""
        return LIMITS.rms_units * self.unit * rms_expected + self.floor


def _summed(storage: Format) -> float:
    accumulator = FORMATS["fp32"] if storage.bits <= 32 else storage
    return T.sum_roundings * accumulator.unit_roundoff
