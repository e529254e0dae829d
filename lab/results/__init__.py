"""Results: plain, immutable data that imports neither torch nor a plotting library."""

from lab.results.exhibits import (
    ColouredText,
    Curves,
    Exhibit,
    Grid,
    Mark,
    Network,
    Node,
    Passage,
    Series,
    Table,
)
from lab.results.ledger import Entry
from lab.results.outcome import Cause, Outcome, SourceLine
from lab.results.result import Result
from lab.results.tensors import (
    BudgetUse,
    Element,
    ErrorMap,
    Measure,
    Metrics,
    Role,
    TensorDiff,
    Tolerance,
    Verdict,
    gradient_name,
    role_of,
    state_name,
)

__all__ = [
    "BudgetUse",
    "Cause",
    "ColouredText",
    "Curves",
    "Element",
    "Entry",
    "ErrorMap",
    "Exhibit",
    "Grid",
    "Mark",
    "Measure",
    "Metrics",
    "Network",
    "Node",
    "Outcome",
    "Passage",
    "Result",
    "Role",
    "Series",
    "SourceLine",
    "Table",
    "TensorDiff",
    "Tolerance",
    "Verdict",
    "gradient_name",
    "role_of",
    "state_name",
]
