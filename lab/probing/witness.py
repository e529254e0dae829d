"""The last input that a candidate was given on a device, in case the device does not survive it.

After an illegal access, a GPU runs nothing more in that process, not even a copy to the CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lab.errors import LabError
from lab.files.layout import listed
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.devices import accelerators_of, fault_of, moved_with_strides
from lab.frontends.pytorch.modules import Modules
from lab.probing.example import Example
from lab.results import Cause, Outcome, Verdict


@dataclass(frozen=True)
class Kept:
    inputs: Inputs  # on the CPU, with the strides that they had
    description: str


class Witness:
    def __init__(self, example: Example, candidate: Callable[..., object]) -> None:
        self._example = example
        weights = Modules(candidate, example.inputs.others).parameters()
        self.devices = accelerators_of([*example.inputs.tensors.values(), *weights])
        self.last: Kept | None = None

    @property
    def fault(self) -> str:
        """What the device says, if it is dead."""
        return fault_of(self.devices)

    def admit(self, inputs: Inputs, description: str = "") -> None:
        """Keep the inputs of the next run, or raise a LabError if that must not be made."""
        if not self.devices:
            return
        if fault := self.fault:
            raise LabError(f"The device is unusable: {fault}. Start a new process.")
        example = self._example
        values = dict(inputs.others) | {name: _kept(t) for name, t in inputs.tensors.items()}
        values = {n: v for n, v in values.items() if n in inputs.tensors or n in example.numbers}
        # A right kernel too may kill its device on an input that is not valid.
        if inputs is not example.inputs and example.results(values) is None:
            raise LabError("The reference refuses these inputs.")
        shapes = listed([f"{name} {list(t.shape)}" for name, t in inputs.tensors.items()], 4)
        self.last = Kept(example.given(values), description or shapes)


def fatal_outcome(label: str, last: Kept, fault: str) -> Outcome:
    """The mismatch of a candidate that has killed its device."""
    cause = Cause(
        name="device_fault",
        text=f'the device reports "{fault}", and runs nothing more',
        fix="Look for a read or a write out of bounds, as in the last tile.",
    )
    return Outcome(
        label=label,
        execution="supplied",
        verdict=Verdict.MISMATCH,
        reason=f"the candidate kills its device on {last.description}",
        causes=(cause,),
        notes=(
            "`result.inputs` holds that input on the CPU, and it could not be made smaller. "
            "Save it, since only a new process can use the device again.",
        ),
    )


def _kept(tensor: Tensor) -> Tensor:
    return moved_with_strides(tensor.detach(), torch.device("cpu"))
