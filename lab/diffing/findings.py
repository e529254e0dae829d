"""What `diff` is given for one tensor, and the facts that it finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from lab.diffing.baseline import Budget, LineUse
from lab.diffing.default_tolerance import Allowance
from lab.engine.causes.samples import Array
from lab.files.numerals import Digits
from lab.formats import Format
from lab.results import BudgetUse, Cause, Element, Tolerance, Verdict


@dataclass(frozen=True, slots=True)
class Pair:
    """Two arrays, and the floating-point formats that they were stored in. Integers have none."""

    name: str
    actual: Array
    expected: Array
    formats: tuple[Format, ...]
    baseline: Array | None = None  # in the shape of the expected
    baseline_formats: tuple[Format, ...] = ()
    digits: tuple[Digits | None, ...] = (None, None)  # of a side that came as text
    titles: Sequence[str] = ()  # one for each column of a table in text, though it may be empty
    is_text: bool = False  # one side is, or both
    is_plain: bool = False  # both sides are Python's numbers, under a name
    is_column: bool = False  # one that a table's header names
    row_labels: Sequence[Sequence[object]] = ()  # each column of words beside the expected
    table: str = ""  # the tensor that these are some columns of


@dataclass(frozen=True, slots=True)
class ElementsBeyond:
    """Single elements fail."""

    count: int
    worst: Element


@dataclass(frozen=True, slots=True)
class RmsBeyond:
    """The error as a whole fails."""

    times: float


Excess = ElementsBeyond | RmsBeyond | LineUse


class Doubt(Enum):
    """Why a tensor is inconclusive."""

    ONLY_NAN = auto()
    WIDE_RULE = auto()
    DEPTH = auto()
    NOISY_BASELINE = auto()
    FEW_VALUES = auto()
    FEW_DIGITS = auto()
    SMALL_COLUMNS = auto()
    SMALL_VALUES = auto()
    WHOLE_COLUMN = auto()
    TYPED = auto()
    WIDE_VALUES = auto()
    BASELINE_DIFFERS = auto()  # of integers


class Unused(Enum):
    """Why a tensor was judged without a baseline, though one was given."""

    MISSING = auto()
    EQUAL = auto()
    NOT_FINITE = auto()
    TOO_PRECISE = auto()


@dataclass(frozen=True, slots=True)
class Finding:
    """The facts about one pair. The verdict follows from them."""

    pair: Pair
    rule: Tolerance | Budget | Allowance | None  # None where integers must be equal
    limit: Tolerance  # for an ordinary element
    excess: Excess | None = None
    doubt: Doubt | None = None
    patterns: tuple[Cause, ...] = ()
    error: float | None = None  # relative, where it was measured
    use: BudgetUse | None = None
    unused: Unused | None = None
    narrow: Format | None = None  # holds all of actual's values
    narrow_expected: Format | None = None
    narrow_explains: bool = False  # only actual is narrow, and it passes that format's rule
    differs_from_row: int | None = None  # the rows before it are equal
    digits: str = ""  # such as "4 decimals", if what text cut off was excused

    @property
    def same_shape(self) -> bool:
        return self.pair.actual.shape == self.pair.expected.shape

    @property
    def verdict(self) -> Verdict:
        if self.doubt:
            return Verdict.INCONCLUSIVE
        return Verdict.ROUNDING if self.same_shape and not self.excess else Verdict.MISMATCH
