"""The epsilon with which an engine keeps a dynamic scale of activations away from zero."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

_SIZES = (1e-9, 1e-8, torch.finfo(torch.float32).eps, 1e-6, 1e-5)


@dataclass(frozen=True)
class Epsilon:
    """It acts on the range of the values, on the scale, or only where the scale divides."""

    size: float = 0.0
    is_floor: bool = False  # or else it is added
    place: Literal["range", "scale", "divisor"] = "scale"

    def steps(self, span: Tensor, levels: float) -> tuple[Tensor, Tensor]:
        """What the values are divided by, and what their codes are then multiplied by."""
        plain = span / levels
        guarded = self._on(span) / levels if self.place == "range" else self._on(plain)
        return guarded.float(), (plain if self.place == "divisor" else guarded).float()

    def _on(self, values: Tensor) -> Tensor:
        return values.clamp(min=self.size) if self.is_floor else values + self.size

    def __str__(self) -> str:
        return (
            f"{'a floor' if self.is_floor else 'an epsilon'} of {self.size:.2g} in the {self.place}"
        )


NO_EPSILON = Epsilon()

# A larger one costs small activations their precision. In the divisor alone it also shrinks them.
EPSILONS = (
    *(Epsilon(size, floor, "scale") for size in _SIZES for floor in (False, True)),
    *(Epsilon(size, floor, "range") for size in _SIZES[2:] for floor in (False, True)),
    *(Epsilon(size, False, "divisor") for size in _SIZES[:3]),
)
