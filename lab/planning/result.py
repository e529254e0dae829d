"""What `lab.plan` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr
from torch import nn

from lab.arithmetic.precision import Precision
from lab.errors import LabError
from lab.planning.native import applied
from lab.planning.subject import NARROW
from lab.results import Result


@dataclass(frozen=True)
class Decision:
    choices: Mapping[str, str]
    achieved: float
    share: float
    size: int
    precision: Precision | None
    path: Path | None
    is_module: bool


class Plan(Result):
    """A Result that is true if the goal is met. Saved and opened again, it is a plain Result."""

    _decision: Decision = PrivateAttr()

    @classmethod
    def decided(cls, decision: Decision, **fields: Any) -> "Plan":
        plan = cls(**fields)
        plan._decision = decision
        return plan

    @property
    def met(self) -> bool:
        """Whether the model meets the goal on the samples held back, with some work narrow."""
        return bool(self)

    @property
    def achieved(self) -> float:
        """The goal's figure on the samples held back, from the worst way in which it was run."""
        return self._decision.achieved

    @property
    def share(self) -> float:
        """How much of the work is narrow, from 0 to 1. For weight formats, of the weights."""
        return self._decision.share

    @property
    def size(self) -> int:
        """The bytes of the file, or of a module's parameters in their formats."""
        return self._decision.size

    @property
    def choices(self) -> dict[str, str]:
        """Each layer's choice, by the name of its submodule or node."""
        return dict(self._decision.choices)

    @property
    def exclude(self) -> list[str]:
        """The layers that another quantiser should leave alone: all that are not plainly narrow.

        A submodule is left out if a narrow one is inside it, since quantisers match by prefix.
        """
        narrow = [name for name, choice in self.choices.items() if choice == NARROW]
        return [
            name
            for name, choice in self.choices.items()
            if name and choice != NARROW
            if not (self._decision.is_module and any(n.startswith(f"{name}.") for n in narrow))
        ]

    @property
    def precision(self) -> Precision | None:
        """For `emulate`, `check` and `train`. None for an ONNX file that is not in fp16."""
        return self._decision.precision

    @property
    def path(self) -> Path | None:
        """Where it was written."""
        return self._decision.path

    def apply(self, module: nn.Module) -> nn.Module:
        """A copy of the module that computes natively as an fp16 or bf16 plan says."""
        if self.precision is None or not self._decision.is_module:
            raise LabError("This plan is of an ONNX model, and its file already has it applied.")
        if not isinstance(module, nn.Module):
            raise LabError(f"Give the module that was planned, not a {type(module).__name__}.")
        return applied(self.precision, module)
