"""How one tensor of a candidate differs from the reference's."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Literal

from lab.results.record import Array, Record

Role = Literal["output", "gradient", "state", "node", "weight"]
Measure = Literal["error", "relative", "ulps", "budgets"]


class Verdict(StrEnum):
    """Whether rounding explains a difference."""

    ROUNDING = "rounding"
    INCONCLUSIVE = "inconclusive"
    MISMATCH = "mismatch"

    @classmethod
    def worst(cls, verdicts: Iterable["Verdict"]) -> "Verdict":
        """The gravest of several verdicts. Having judged nothing is inconclusive."""
        return max(verdicts, key=list(cls).index, default=cls.INCONCLUSIVE)


def gradient_name(name: str) -> str:
    """What the gradient with respect to a tensor is called."""
    return f"grad({name})"


def state_name(name: str) -> str:
    """What a tensor that the call updates, such as a running mean, is called afterwards."""
    return f"new({name})"


def role_of(name: str) -> Role:
    """The role that `gradient_name` or `state_name` gave a name."""
    if name.startswith("grad("):
        return "gradient"
    return "state" if name.startswith("new(") else "output"


class Tolerance(Record):
    """The test |actual - expected| <= atol + rtol |expected|."""

    rtol: float = 0.0
    atol: float = 0.0


class Element(Record):
    """One position in a tensor, and the values on both sides."""

    index: tuple[int, ...]
    actual: float
    expected: float


class Metrics(Record):
    """Sizes of the error, over the elements that are finite on both sides."""

    max_error: float
    rms_error: float
    max_ulps: float  # in the spacing of the candidate's storage format at the expected value
    snr_db: float
    cosine: float
    rms_expected: float
    nans: int  # in the candidate
    infinities: int
    special_mismatches: int  # elements with a NaN or an infinity that the other side lacks
    worst: Element | None  # a special mismatch if there is one; None for an empty tensor


class ErrorMap(Record):
    """The error at each position, with as many axes as the tensor.

    A large tensor is cut into blocks, and each cell keeps its block's value of greatest
    magnitude, so the worst element survives. A cell is NaN or infinite in every measure where its
    block holds a special mismatch.
    """

    block: tuple[int, ...]  # elements per cell along each axis
    measures: dict[Measure, Array]  # signed float32
    flips: Array | None = None  # true where a kink, such as a ReLU, fell on its other side


class BudgetUse(Record):
    """A tensor's error against what rounding allows. In `worst` and `rms`, 1 is the limit."""

    worst: float
    rms: float
    element: Element | None  # the one furthest along its budget
    beyond: int  # elements over their budget
    flips: int
    hidden: float  # the largest fault that could pass, as a share of the tensor's RMS
    supported: Tolerance  # covers the whole budget, for use in other people's tests


class TensorDiff(Record):
    """One output, gradient, running statistic or node of a candidate, beside the reference's."""

    name: str
    role: Role = "output"
    shape: tuple[int, ...]
    axes: tuple[str, ...] = ()  # names such as "batch" and "channel", where they are known
    verdict: Verdict | None = None  # None where it was measured but not judged
    note: str = ""  # why there are no metrics, or anything else that the numbers do not say
    metrics: Metrics | None = None  # None where the shapes differ
    map: ErrorMap | None = None
    budget: BudgetUse | None = None
    outside_tolerance: int | None = None  # elements that fail the user's tolerance, if given
    quantisation: Metrics | None = None  # what the declared quantiser costs by itself
