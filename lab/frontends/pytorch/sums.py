"""The switches by which cuBLAS may keep the sums of a 16-bit product in 16 bits."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from lab.requests import Arithmetic


class Switch(NamedTuple):
    name: str  # in torch.backends.cuda.matmul
    storage: str  # of the products that it applies to
    accumulator: str  # one that errs as much if it is rounded after every term

    @property
    def is_on(self) -> bool:
        return bool(getattr(torch.backends.cuda.matmul, self.name))

    @property
    def arithmetic(self) -> Arithmetic:
        name = f"{self.storage} with reduced-precision sums"
        return Arithmetic(name=name, storage=self.storage, accumulator=self.accumulator)


# A sum that is rounded once in 4**n terms errs as one with n more bits does. A tensor core rounds
# after 8 or 16 terms, and the parts of a split sum are taken to have at least 64.
_SWITCHES = (
    Switch("allow_fp16_accumulation", "fp16", "e5m11"),
    Switch("allow_fp16_reduced_precision_reduction", "fp16", "e5m13"),
    Switch("allow_bf16_reduced_precision_reduction", "bf16", "e8m10"),
)


def reducing_switch(devices: Collection[torch.device], arithmetic: Arithmetic) -> Switch | None:
    """The coarsest that is on in this arithmetic. Other devices than CUDA's may read them too."""
    if not devices:
        return None
    return next((s for s in _SWITCHES if s.storage == arithmetic.name and s.is_on), None)


@contextmanager
def sums_in_fp32() -> Iterator[None]:
    """With all of them off. One that is off is not written, which would reset its split-K."""
    matmul: Any = torch.backends.cuda.matmul
    with ExitStack() as undo:
        for switch in (each for each in _SWITCHES if each.is_on):
            undo.callback(setattr, matmul, switch.name, True)
            setattr(matmul, switch.name, False)
        yield
