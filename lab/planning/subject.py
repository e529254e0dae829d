"""What the search needs of a model: its layers, their choices, and a way to build any mix."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from lab.arithmetic.precision import Precision
    from lab.planning.sensitivity import Sensitivity

NARROW, WIDE = "narrow", "wide"
SMOOTHED, FINER, UNSIGNED = "smoothed", "finer scales", "unsigned weights"
BOTH, ALL_THREE = f"{SMOOTHED}, {FINER}", f"{SMOOTHED}, {FINER}, {UNSIGNED}"
WEIGHTS_ONLY, EIGHT_BITS = "weights only", "8-bit weights"
FALLBACKS = (SMOOTHED, FINER, UNSIGNED, WEIGHTS_ONLY, EIGHT_BITS)  # which a user may forbid

# Of the choices that leave the work itself narrow, then of the others: how much each gives up.
IN_PRECISION = {NARROW: 0.0, SMOOTHED: 0.02, FINER: 0.05, BOTH: 0.07, ALL_THREE: 0.2}
COSTS = IN_PRECISION | {WEIGHTS_ONLY: 0.8, WIDE: 1.0}

Choices = Mapping[str, str]  # by layer


@dataclass(frozen=True)
class Layer:
    """A submodule or node for which the plan makes a choice."""

    name: str
    kind: str
    weights: int
    work: float  # its multiply-adds, or its weights where only those are narrow
    costs: Mapping[str, float]  # of each choice, where being wide costs 1
    module: str = ""  # the torch submodule that a node came from, if its exporter says


@dataclass(frozen=True)
class Runner:
    """One way to run a model on a sample."""

    label: str
    run: Callable[[Any], Any]
    is_native: bool = True  # so that its speed means something


@dataclass(frozen=True)
class Built:
    """A model with its choices made. The search goes by the first runner, and all must pass."""

    runners: Sequence[Runner]
    size: float  # bytes
    file: bytes = field(default=b"", repr=False)
    precision: Precision | None = None


class Subject(Protocol):
    """A model to plan for."""

    original: Built
    share_of: str  # what its layers' `work` counts, as in "72% of its work"
    overhead: float  # what a wide layer costs whatever its size, against all layers' work

    def sample(self, given: Any) -> Any:
        """One of the user's samples, checked, as the runners take it."""

    def survey(self, samples: Sequence[Any], sensitivity: Sensitivity) -> list[Layer]:
        """Run the samples wide, and hand over the error that each choice would make there."""

    def build(self, choices: Choices) -> Built: ...

    def notes(self, choices: Choices) -> list[str]:
        """What a user should know of the model that these choices give."""


def share_narrow(layers: Sequence[Layer], choices: Choices) -> float:
    narrow = sum(layer.work for layer in layers if choices[layer.name] in IN_PRECISION)
    return narrow / (sum(layer.work for layer in layers) or 1)
