"""The table of rules, and what rules share.

A rule takes the node's inputs by position and its attributes by name, so one parameter serves an
attribute that a later opset made an input. A node with an attribute that its rule lacks, or whose
rule raises `NotImplementedError`, is left to the fallbacks. A rule may also ask for:

- `compute_dtype`: the dtype that holds every floating-point tensor in this run;
- `output_count`: how many outputs the node has;
- `output_type`: the ONNX type of its first output, or 0 if that is unknown;
- `codes`: a `Codes`, through which it passes the quantised values that are no tensors of the graph.

An attribute that is a graph arrives as a `Body`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from lab.arithmetic.internals import without_dispatch
from lab.arithmetic.mode import active_mode
from lab.engine.budget.noise import Noise
from lab.formats import Format
from lab.frontends.onnx.loading.graph import Array

Rule = Callable[..., Any]
Ints = Tensor | Sequence[int]
_R = TypeVar("_R", bound=Rule)

RULES: dict[str, dict[int, Rule]] = defaultdict(dict)  # by op, then by the opset it holds from

_TORCH_INTEGERS = ("bool", "int8", "uint8", "int16", "int32", "int64")


class Codes(NamedTuple):
    """Lets a budget dither the codes inside a fused op. It may return them as floats."""

    made: Callable[[Tensor], Tensor] = lambda codes: codes  # from activations, as the op runs
    stored: Callable[[Tensor], Tensor] = lambda codes: codes  # weights, once they are unpacked


class Body(Protocol):
    """The graph of a branch or a loop, which knows the tensors around it."""

    def __call__(self, *inputs: Any) -> list[Any]: ...

    @property
    def can_stop(self) -> bool:
        """Whether a loop's condition depends on its trip or its state."""

    def no_results(self) -> list[Tensor]:
        """For each output, a stack of none of it."""


def rule(*ops: str, since: int = 1) -> Callable[[_R], _R]:
    def enter(function: _R) -> _R:
        for op in ops:
            RULES[op][since] = function
        return function

    return enter


def rule_for(op: str, opset: int) -> Rule | None:
    versions = [since for since in RULES.get(op, ()) if since <= opset]
    return RULES[op][max(versions)] if versions else None


def integers(values: Ints) -> list[int]:
    """An attribute, or the input that took its place, as a list."""
    listed = values.reshape(-1).tolist() if isinstance(values, Tensor) else values
    return [int(value) for value in listed]


def noisy_format() -> Format | None:
    """The format whose rounding a budget's noise now stands for, if this is one of its runs."""
    mode = active_mode()
    return mode.storage if isinstance(mode, Noise) else None


def counting(terms: Tensor) -> AbstractContextManager[object]:
    """Small whole numbers add up exactly. Noise on such a count would change sizes and masks."""
    if (storage := noisy_format()) is None or not terms.is_floating_point():
        return nullcontext()
    with without_dispatch():
        is_whole = torch.equal(terms, terms.round())
        is_exact = is_whole and float(terms.abs().sum()) * storage.unit_roundoff <= 1
    return without_dispatch() if is_exact else nullcontext()


def is_float(dtype: np.dtype[Any]) -> bool:
    """Unlike NumPy's own test, true of bfloat16 and the 8-bit formats too."""
    return "float" in dtype.name


def carried_type(dtype: np.dtype[Any], compute_dtype: torch.dtype) -> torch.dtype:
    """What holds a type here. Torch computes with few kinds of integer."""
    if is_float(dtype):
        return compute_dtype
    if "int" not in dtype.name and dtype.name != "bool":
        raise NotImplementedError(dtype.name)
    held: torch.dtype = getattr(torch, dtype.name if dtype.name in _TORCH_INTEGERS else "int64")
    return held


def to_tensor(array: Array, compute_dtype: torch.dtype) -> Tensor:
    """A copy, made where no arithmetic mode sees it."""
    name = str(carried_type(array.dtype, compute_dtype)).removeprefix("torch.")
    with np.errstate(over="ignore"):
        return torch.from_numpy(np.array(array, dtype=name, order="C"))
