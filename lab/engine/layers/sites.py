"""The places at which a candidate and a torch reference are compared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from lab.engine.tape.choices import Choice
from lab.engine.tape.layouts import Layout
from lab.engine.tape.taps import Tap
from lab.results import Role


@dataclass(frozen=True, eq=False)
class Site:
    """A place where the two models are compared: a candidate's tensor and the reference's value."""

    name: str
    value: int
    actual: Callable[[], Tensor]
    layer: str | None  # None leaves a gradient's layer to be found from its sources
    role: Role = "output"
    is_pin: bool = True  # whether the reference goes on from it
    is_port: bool = False
    is_reported: bool = False
    is_activation: bool = True  # and not a weight's gradient or update
    usual: Layout | None = None  # of this tensor in most blocks, if it has another here
    is_named: bool = False  # the reference has a layer of the same name here
    expected: Tensor | None = None  # from the matching, which holds while every pin does
    is_repeat: bool = False  # the same tensor of the candidate is an earlier value too
    forward: Site | None = None  # of which it is the gradient
    choice: Choice | None = None
    held: tuple[Tensor, Layout] | None = None  # a pin as the candidate has it, and how to read it
    tap: Tap | None = None  # of an activation

    @property
    def columns(self) -> Tensor | None:
        """Of the candidate's tensor, if it is fused or permuted."""
        return self.held[1].columns if self.held else None
