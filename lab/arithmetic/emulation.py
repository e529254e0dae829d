"""Running torch code in an arithmetic that this machine does not have."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import count
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from lab.arithmetic import kinds
from lab.arithmetic.calls import Call
from lab.arithmetic.internals import modes_restored
from lab.arithmetic.mode import ArithmeticMode, eagerly
from lab.arithmetic.precision import declared_arithmetic
from lab.arithmetic.products import Matmul, Product, contract
from lab.arithmetic.rounding import round_tensor
from lab.errors import LabError
from lab.formats import Format, format_of
from lab.requests import Arithmetic


class Emulation(ArithmeticMode):
    """Rounds for real. `unmodelled` lists the ops that had no rule."""

    def __init__(self, arithmetic: Arithmetic, seed: int = 0) -> None:
        super().__init__(arithmetic)
        self._seeds = count(seed * 2**32)

    def rounded(self, tensor: Tensor) -> Tensor:
        # To nearest in every mode, so that a weight reads the same forward and backward.
        if _fits(tensor, self.storage):
            return tensor
        return round_tensor(_wide(tensor), self.storage).to(tensor.dtype)

    def decoded(self, tensor: Tensor) -> Tensor:
        return self.mixed.stored(tensor) if self.mixed else tensor

    def round_result(self, tensor: Tensor, to: Format, call: Call | None) -> None:
        if _fits(tensor, to):
            return
        wide = _wide(tensor)
        round_tensor(wide, to, self.arithmetic.rounding, next(self._seeds), out=wide)
        if wide is not tensor:
            tensor.copy_(wide)

    def multiply(self, product: Product, a: Tensor, b: Tensor) -> Tensor:
        left, right = _wide(a), _wide(b)
        if self.is_fused and self.arithmetic.operands == self.arithmetic.storage:
            left, right = round_tensor(left, self.storage), round_tensor(right, self.storage)
        return contract(product, left, right, self.arithmetic).to(a.dtype)

    def add_up(self, call: Call) -> Tensor:
        total: Tensor = call.run()
        x = call.args[0]
        if not self.arithmetic.sums_stepwise or call.name not in ("sum", "mean") or not x.numel():
            return total
        axes = list(call["dim"] or range(x.ndim))
        terms = x.movedim(axes, list(range(-len(axes), 0))).reshape(total.numel(), -1)
        ones = terms.new_ones(terms.shape[1], 1)
        unquantised = self.arithmetic.replace(operands=self.arithmetic.storage)
        sums = contract(Matmul(), _wide(terms), _wide(ones), unquantised)
        return total.copy_(sums.view(total.shape) / (len(ones) if call.name in kinds.MEANS else 1))


@contextmanager
def emulate(
    arithmetic: str | Arithmetic | Mapping[str, Any], seed: int = 0, module: nn.Module | None = None
) -> Iterator[Emulation]:
    """Run the enclosed torch code, forward and backward, in an arithmetic or a `Precision`.

    Tensors keep their dtype and carry the rounded values. Those made before, such as weights, are
    rounded as they are read, and change only if the code writes to them. Call `backward` inside the
    block. The mode belongs to this thread, and `seed` fixes its stochastic rounding. A Precision's
    names start at `module`, which by default is the outermost one that is called.
    """
    mode = Emulation(declared_arithmetic(arithmetic), checked_seed(seed))
    if mode.mixed and module is not None:
        mode.mixed.calls.adopt(module)
    with modes_restored(), eagerly(), mode:
        yield mode
    if mode.mixed:
        mode.mixed.precision.require(mode.mixed.calls.known)


def checked_seed(seed: object) -> int:
    """A seed as a plain integer that every generator takes."""
    if not isinstance(seed, Integral) or abs(int(seed)) >= 2**63:
        raise LabError(f"seed: {seed!r} is not a whole number of at most 63 bits. Try 0.")
    return int(seed)


def _fits(tensor: Tensor, to: Format) -> bool:
    """Whether the tensor's dtype already guarantees the format."""
    if not tensor.is_cpu:
        raise LabError(f"Emulation runs on the CPU, but a tensor is on {tensor.device}. Move it.")
    return _is_within(tensor.dtype, to)


@cache
def _is_within(dtype: torch.dtype, to: Format) -> bool:
    own = format_of(dtype)
    return (
        own.mantissa_bits <= to.mantissa_bits
        and own.min_exponent >= to.min_exponent
        and own.max_value <= to.max_value
    )


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.element_size() >= 4 else tensor.float()
