"""torch on an NVIDIA GPU, held to the arithmetic that the candidate's name declares."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from lab.backends.base import Backend, Function
from lab.engine.budget.reference import NATIVE
from lab.errors import UnavailableError
from lab.frontends.pytorch.sums import sums_in_fp32
from lab.requests import get_arithmetic

NAMES = ("cuda-fp32", "cuda-tf32", "cuda-fp16", "cuda-bf16")

_AMPERE = 8  # the first compute capability with TF32 and bf16
_SWITCHES: Any = torch.backends  # whose attributes are made at run time


def load(name: str) -> Backend:
    precision = name.removeprefix("cuda-")
    dtype = torch.float32 if precision == "tf32" else NATIVE[precision]
    return Cuda(name, get_arithmetic(precision), dtype, "cuda")


class Cuda(Backend):
    """Sets torch's process-wide switches for one pass, and leaves them as they were."""

    def prepare(self, function: Function) -> Function:
        precision = self.arithmetic.name
        if not torch.cuda.is_available():
            raise UnavailableError("torch finds no CUDA device on this machine")
        if precision in ("tf32", "bf16") and torch.cuda.get_device_capability()[0] < _AMPERE:
            raise UnavailableError(f"this GPU has no {precision} arithmetic")
        return function

    def mode(self, seed: int) -> AbstractContextManager[Any]:
        return _Mode("tf32" if self.arithmetic.name == "tf32" else "ieee", seed)


class _Mode(ExitStack):
    """Unlike a generator's context, it can be entered again for the backward pass."""

    def __init__(self, precision: str, seed: int) -> None:
        super().__init__()
        self.precision, self.seed = precision, seed

    def __enter__(self) -> Any:
        return self.enter_context(_pass(self.precision, self.seed))


@contextmanager
def _pass(precision: str, seed: int) -> Iterator[None]:
    with ExitStack() as undo:
        _set_fp32_precision(precision, undo)
        undo.enter_context(sums_in_fp32())
        undo.enter_context(torch.autocast("cuda", enabled=False))
        undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
        torch.cuda.manual_seed(seed)  # CUDA has a generator of its own
        yield


def _set_fp32_precision(precision: str, undo: ExitStack) -> None:
    """Choose between TF32, which is cuDNN's default, and IEEE.

    The switches form a tree, and one that is unset reads as its parent does. To write that reading
    back would pin it, so only CUDA's root is written, and those below that do not follow it.
    """
    root = _SWITCHES.cudnn  # of cuBLAS too, despite its name
    with ExitStack() as reading:
        _set(_SWITCHES, "fp32_precision", "none", reading)  # or the root would read as this one
        _set(root, "fp32_precision", precision, undo)
    for switch in (_SWITCHES.cuda.matmul, root.conv, root.rnn):
        if switch.fp32_precision != precision:
            _set(switch, "fp32_precision", precision, undo)


def _set(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
