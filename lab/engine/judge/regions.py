"""What the localiser needs to know of a model, whether of torch, of dumps or of ONNX."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lab.engine.budget.reference import Reference
from lab.engine.causes.hypotheses import Suspect
from lab.engine.judge.judgement import Judgement
from lab.engine.judge.measures import RowErrors, roundoff_level
from lab.requests import Arithmetic
from lab.results import Cause, Role


@dataclass(frozen=True)
class Inspection:
    """What shows in how the two sides are written, rather than in their numbers."""

    causes: tuple[Cause, ...] = ()
    layer: str | None = None  # where the fault is, if that is narrower than the region
    is_fault: bool = False  # however small its error
    excuse: str = ""  # why an error beyond the budget is not held against this region
    note: str = ""
    claim: str = ""  # a clause on what is wrong, where the size of its error would mislead


class Region(ABC):
    """The stretch of the reference that makes one tap, from the taps before it.

    It starts from the values that the candidate really had, so its error is its own.
    """

    role: Role = "output"
    is_reported = False  # whether the Result keeps its tensor even if it passes
    is_choice = False  # its tap holds indices, so both of its values are the reference's scores

    @property
    @abstractmethod
    def name(self) -> str:
        """Of the tensor that it makes."""

    @property
    @abstractmethod
    def layer(self) -> str | None:
        """The candidate's innermost submodule or node that holds all of it."""

    @property
    @abstractmethod
    def sources(self) -> Collection[Hashable]:
        """The keys of the taps that it starts from."""

    @property
    @abstractmethod
    def is_port(self) -> bool:
        """Whether its tap is certain to be the reference's tensor, as a model's output is."""

    @property
    @abstractmethod
    def arithmetic(self) -> Arithmetic: ...

    @property
    @abstractmethod
    def longest_sum(self) -> int:
        """How many terms its contractions add up, at most."""

    @property
    def roundoff(self) -> float:
        """A relative error up to this size is plainly rounding."""
        return roundoff_level(self.arithmetic, self.longest_sum)

    @abstractmethod
    def values(self) -> tuple[Tensor, Tensor] | None:
        """The tap, and what the region gives in float64. None if it cannot run on its sources."""

    @abstractmethod
    def inherited(self, expected: Tensor) -> RowErrors | None:
        """How far what it gives is from the reference's run from the model's inputs, if known."""

    @abstractmethod
    def reference(self, expected: Tensor) -> Reference:
        """Its budget. The result goes by the region's name."""

    def suspects(self) -> Sequence[Suspect] | None:
        """Mistakes to look for even within the budget. None lets a small error pass unexamined."""
        return None

    def explanations(self) -> Iterable[Suspect]:
        """Mistakes to try once it is beyond its budget."""
        return ()

    def rerun(self) -> None:
        """Run the candidate again, if that can be watched for the op that overflows."""
        return

    def unrounded(self) -> Region | None:
        """The same region in a float64 run of the candidate, if it can have one."""
        return None

    def inspect(self, judgement: Judgement, error: float) -> Inspection:
        """Called for a region whose error was not plainly rounding."""
        return Inspection()


class Alignment(ABC):
    """A candidate's taps, matched with tensors of the reference."""

    noun = "layer"  # what a sentence calls one region
    together: tuple[tuple[str, str], ...] = ()  # taps with no match, and what each is judged with
    is_whole = False  # whether every result of the candidate ends one of the regions

    @property
    @abstractmethod
    def keys(self) -> Sequence[Any]:
        """One for each matched tap, in an order in which they can be computed."""

    @abstractmethod
    def region(self, key: Any, unpinned: frozenset[Any]) -> Region:
        """The region that ends at a tap. It reaches back through the `unpinned` ones."""

    def tied(self, keys: Collection[Any]) -> set[Any]:
        """The taps that mean nothing once these are unpinned, as their gradients do."""
        return set()

    def release(self) -> None:
        """Let go of what was kept only to judge the regions."""
        return
