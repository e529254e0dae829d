"""The facts that a front end hands to the driver. None of them decides a verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from lab.engine.budget.reference import Reference, Tensors
from lab.engine.budget.residual import Residual
from lab.engine.causes.exact import ExactRun
from lab.engine.causes.hypotheses import Suspect
from lab.results import Cause, Entry, TensorDiff, Tolerance
from lab.results.maps import CELLS


@dataclass(frozen=True)
class Display:
    """What to show beside each tensor's verdict."""

    unquantised: Tensors | None = None  # results without the quantiser, to show errors against
    tolerance: Tolerance | None = None  # the user's own, which is counted and decides nothing
    tolerance_against: Tensors | None = None  # by default, the reference
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # their names, by tensor
    cells: int = CELLS  # of a heatmap, at most


@dataclass(frozen=True)
class Subject:
    """A candidate's results, the reference that has the same names, and what may explain a gap."""

    results: Tensors
    reference: Reference
    suspects: Sequence[Suspect] = ()  # mistakes that are looked for even within the budget
    explanations: Iterable[Suspect] = ()  # mistakes that are tried only after a mismatch
    rerun: Callable[[], object] | None = None  # runs the candidate, to find an op that overflows
    exact: Callable[[Residual], ExactRun | None] = lambda _: None  # the candidate in float64
    unpaired: Sequence[TensorDiff] = ()  # results that only one side has
    display: Display = field(default_factory=Display)


@dataclass(frozen=True)
class Remarks:
    """Ledger entries, notes and causes that the front end adds."""

    entries: Sequence[Entry] = ()  # all that had to be judged and is neither a result nor a layer
    causes: Sequence[Cause] = ()  # they rank ahead of the driver's own
    further: Sequence[Cause] = ()  # findings apart from the culprit's, which rank last
    places: Mapping[str, str] = field(default_factory=dict)  # a layer to blame, by a cause's name
    opening: str = ""  # a clause that begins the sentence, and in a pass replaces the driver's own
    caveats: Sequence[str] = ()  # clauses that the sentence of a pass must carry
    notes: Sequence[str] = ()
    devices: Sequence[str] = ()  # other than the CPU, on which the candidate ran
    seconds: float | None = None


NO_REMARKS = Remarks()
