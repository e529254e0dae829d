"""Memory whose contents are known before anything is written to it.

torch fills `empty` tensors itself in its deterministic mode, but then it picks other kernels too.
"""

from math import nan
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic.internals import TorchDispatchMode, custom_kernel

_FACTORIES = {"empty", "empty_like", "empty_permuted", "empty_strided"}
_FACTORIES |= {"new_empty", "new_empty_strided"}


class FilledMemory(TorchDispatchMode):
    """`torch.empty` gives zeros or, if `poisoned`, NaN or the greatest integer.

    That holds inside custom ops and extensions too, and not in compiled code.
    """

    supports_higher_order_operators = True

    def __init__(self, *, poisoned: bool) -> None:
        super().__init__()
        self.is_poisoned = poisoned

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else compiled code would run eagerly in its own place."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not types and (kernel := custom_kernel(func, (args, kwargs))):
            with self:
                return kernel(*args, **kwargs)
        result = func(*args, **kwargs)
        if func.namespace == "aten" and func.overloadpacket.__name__ in _FACTORIES:
            self._fill(result)
        return result

    def _fill(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            return
        if not self.is_poisoned:
            tensor.zero_()
        elif tensor.is_floating_point() or tensor.is_complex():
            tensor.fill_(nan)
        else:
            tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)
