"""Results: plain, immutable data that imports neither torch nor a plotting library."""

from lab.results.exhibits import Curves, Exhibit, Grid, Mark, Network, Node, Series, Table
from lab.results.outcome import Cause, Outcome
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
    "Curves",
    "Element",
    "ErrorMap",
    "Exhibit",
    "Grid",
    "Mark",
    "Measure",
    "Metrics",
    "Network",
    "Node",
    "Outcome",
    "Result",
    "Role",
    "Series",
    "Table",
    "TensorDiff",
    "Tolerance",
    "Verdict",
    "gradient_name",
    "role_of",
    "state_name",
]
