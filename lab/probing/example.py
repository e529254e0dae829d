"""The user's inputs, as a pattern for others, and the reference as the judge of what is valid."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lab.arithmetic.calls import tensors_in
from lab.arithmetic.internals import OpOverload, TorchDispatchMode
from lab.engine.budget.noise import Noise
from lab.engine.budget.promotion import dry_run, promoted
from lab.engine.budget.reference import Tensors, in_float64
from lab.errors import LimitError
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.definition import Definition
from lab.frontends.pytorch.devices import require_usable
from lab.frontends.pytorch.modules import Modules
from lab.probing.thresholds import LIMITS
from lab.requests import get_arithmetic

Values = Mapping[str, Any]
"""Tensors and whole numbers, by the name of the argument that each replaces."""


class Example:
    def __init__(self, inputs: Any, reference: Callable[..., Any]) -> None:
        self.inputs, self.reference = Inputs.of(inputs, reference), reference
        self._modules = Modules(reference, self.inputs.others)
        require_usable([*self._modules.floats(), *self.inputs.tensors.values()])
        self.tensors = {
            name: tensor.detach().cpu()
            for name, tensor in self.inputs.tensors.items()
            if tensor.layout == torch.strided and tensor.ndim and tensor.numel()
        }
        self.numbers = {name: value for name, value in self.inputs.others if type(value) is int}

    def given(self, values: Values) -> Inputs:
        return Inputs.of(self.inputs.replaced(values), self.reference)

    def results(self, values: Values) -> Tensors | None:
        """The reference's outputs in float64, or None if it refuses these values."""
        try:
            # The fused kernel takes keys and values of two lengths, and reads past the shorter.
            with sdpa_kernel(SDPBackend.MATH):
                return in_float64(self.program(values))
        except LimitError:
            raise
        except Exception:
            return None

    def is_valid(self, values: Values) -> bool:
        """Whether the reference takes these values, and is defined on them."""
        results = self.results(values)
        return results is not None and not any(t.isnan().any() for t in results.values())

    def work(self, values: Values) -> Work | None:
        """What one noisy run of the reference costs, with its compound ops taken apart."""
        program, noise = self.program(values), Noise(get_arithmetic("fp32"), 0, 0.0, {})
        try:
            with _Counter() as counter, noise, dry_run(0), promoted(torch.float64):
                program(torch.float64)
        except Exception:
            return None
        return Work(counter.elements, counter.ops)

    def program(self, values: Values) -> Definition:
        inputs, modules = self.given(values), self._modules
        return Definition(self.reference, modules, inputs, modules.state(), lambda o: o.tensors)


@dataclass(frozen=True)
class Work:
    """It is counted and not timed, so that one seed always gives one search."""

    elements: float
    ops: float

    @property
    def total(self) -> float:
        return self.elements + LIMITS.op_work * self.ops

    def after(self, before: Work) -> Work:
        """The next in a geometric series."""
        return Work(self.elements**2 / max(before.elements, 1), self.ops**2 / max(before.ops, 1))


class _Counter(TorchDispatchMode):
    elements = ops = 0

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        results = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.ops += 1
            self.elements += sum(map(Tensor.numel, tensors_in(results)))
        return results
