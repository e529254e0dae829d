"""The protocol of a backend. Its defaults are those of eager torch."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor, nn

from lab.arithmetic.internals import without_modes
from lab.engine.budget.promotion import promoted
from lab.engine.tape.trees import rebuilt
from lab.formats import Format
from lab.frontends.pytorch.copies import copy_module
from lab.frontends.pytorch.devices import device_name
from lab.requests import Arithmetic

Tree = TypeVar("Tree")
Tensors = dict[str, Tensor]
Function = Callable[[Tensors], Tensors]
Program = Callable[[torch.dtype, str], Tensors]
"""A whole pass, forward and backward, on inputs that it makes in a dtype and on a device."""

_TIMING_SECONDS = 0.02  # a quicker run is repeated, and the best time kept


@dataclass(frozen=True)
class Run:
    """What a backend computed."""

    results: Tensors
    seconds: float | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Backend:
    """One way to run torch code. A subclass overrides `prepare`, `mode`, or both."""

    name: str
    arithmetic: Arithmetic  # the one whose budget judges it
    dtype: torch.dtype = torch.float32  # of the tensors that the code is given
    device: str = "cpu"
    promotes: bool = False  # overrule casts such as `.float()`, which users' code may hold

    is_emulated: ClassVar[bool] = False
    trains: ClassVar[bool] = True  # it gives gradients
    notes: ClassVar[tuple[str, ...]] = ()  # shown with each of its outcomes

    @property
    def execution(self) -> Literal["native", "emulated"]:
        return "emulated" if self.is_emulated else "native"

    @property
    def storage(self) -> Format:
        """The format of activations and gradients."""
        return self.arithmetic.storage_format

    @property
    def devices(self) -> list[str]:
        """The name of its device, unless that is the CPU."""
        return [] if self.device == "cpu" else [device_name(torch.device(self.device))]

    def prepare(self, function: Function) -> Function:
        """The function, ready to run here. Raises UnavailableError if this machine cannot."""
        return function

    def mode(self, seed: int) -> AbstractContextManager[Any]:
        """The context of one pass. It may be entered once for each half, forward and backward."""
        return nullcontext()

    def promotion(self) -> AbstractContextManager[None]:
        """The context in which all of a module and its loss compute in `dtype`."""
        return promoted(self.dtype) if self.promotes else nullcontext()

    def run(self, program: Program, seed: int) -> Run:
        """A program's results on the CPU, and its best time."""

        def once() -> Tensors:
            # Copying back also waits for a GPU to finish.
            return {name: t.cpu() for name, t in program(self.dtype, self.device).items()}

        with self.mode(seed):
            return Run(once(), _best_time(once), self.notes)

    def cast(self, tree: Tree, dtype: torch.dtype | None = None) -> Tree:
        """A copy with every tensor on this device. Those of floats take the backend's dtype."""

        def one(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            wanted = (dtype or self.dtype) if leaf.is_floating_point() else leaf.dtype
            # Always cast on the CPU: MPS has no float64, not even while a tensor leaves it.
            return leaf.detach().cpu().to(wanted, copy=True).to(self.device)

        cast: Tree = rebuilt(tree, one)
        return cast

    def adopt(self, module: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        """A copy of the module that runs here."""
        copy = copy_module(module, to_cpu=self.device == "cpu")
        copy.zero_grad()
        return copy.to(dtype or self.dtype).to(self.device)


@contextmanager
def isolated() -> Iterator[None]:
    """Without the caller's emulation or autocast, which would round the reference too."""
    with without_modes(), torch.autocast("cpu", enabled=False):
        yield


def _best_time(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 and sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
