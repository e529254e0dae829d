"""Steps that see no data, such as a table of rotary angles, stay in float32 in any arithmetic."""

from typing import Any
from weakref import WeakSet

from torch import Tensor, UntypedStorage, nn, strided

from lab.arithmetic.calls import Call, complexes, floats
from lab.arithmetic.emulation import Emulation
from lab.arithmetic.mode import ArithmeticMode, active_mode
from lab.arithmetic.products import Product
from lab.engine.thresholds import THRESHOLDS as T
from lab.formats import Format, get_format, round_to
from lab.requests import Arithmetic


class WideTables(ArithmeticMode):
    """A table is rounded to the storage format once, where it meets data."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__(arithmetic)
        self.tables: WeakSet[UntypedStorage] = WeakSet()
        self.is_in_table = False

    @property
    def working_format(self) -> Format:
        usual = super().working_format
        return get_format("fp32") if self.is_in_table and usual.bits < 32 else usual

    def read(self, call: Call) -> Call:
        given = *call.tensors(), *complexes(call.args)
        self.is_in_table = all(t.untyped_storage() in self.tables for t in given)
        return call if self.is_in_table else super().read(call)

    def store(self, results: Any, call: Call | None = None) -> None:
        super().store(results, call)
        self.hold(complexes(results))

    def hold(self, results: Any) -> None:
        for tensor in (*floats(results), *complexes(results)):
            if self.is_in_table:
                self.tables.add(tensor.untyped_storage())
            else:
                self.tables.discard(tensor.untyped_storage())
                super().hold(tensor)


class ReferenceEmulation(Emulation, WideTables):
    """The reference itself, run in an arithmetic."""

    def multiply(self, product: Product, a: Tensor, b: Tensor) -> Tensor:
        if self.is_in_table or (is_on_grid(a, self.arithmetic) and is_on_grid(b, self.arithmetic)):
            return product.native(a, b)
        return super().multiply(product, a, b)


def is_on_grid(operand: Tensor, arithmetic: Arithmetic) -> bool:
    """Whether an operand was given in the quantiser's own format, which then leaves it exact."""
    format = arithmetic.operand_format
    if not arithmetic.scales_operands or not isinstance(format, Format):
        return False
    is_data = len(operand.flatten()[:1024].unique()) > T.few
    return is_data and bool((round_to(operand, format.name) == operand).all())


def is_table(tensor: Tensor) -> bool:
    """Whether a stored tensor is a fixed float32 vector, as rotary frequencies are in any model."""
    is_fixed = not (isinstance(tensor, nn.Parameter) or tensor.requires_grad)
    is_vector = tensor.layout == strided and max(tensor.shape, default=1) == tensor.numel()
    return is_fixed and is_vector and tensor.element_size() >= 4


def keep_wide(tensor: Tensor) -> Tensor:
    """Tell the active budget that a stored tensor, such as rotary frequencies, is a table."""
    if isinstance(mode := active_mode(), WideTables):
        mode.tables.add(tensor.untyped_storage())
    return tensor
