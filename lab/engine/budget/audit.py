"""Finding the op at which a run goes wrong, by redoing each op in float64 on the same inputs."""

from collections import defaultdict
from math import hypot, isfinite
from typing import Any

import torch
from torch import Tensor

from lab.arithmetic import kinds
from lab.arithmetic.calls import Call, floats, tensors_in
from lab.arithmetic.internals import OpOverload, TorchDispatchMode, pytree, without_modes
from lab.formats import Format, format_of

_SLICE = 1 << 22  # elements; a float64 copy of all the logits can take gigabytes


def describe(call: Call) -> str:
    """An op's name as its user would know it."""
    name = call.name.removeprefix("_").removeprefix("native_").removesuffix("_data")
    first, second = (*call.args, None, None)[:2]
    is_square = (name == "mul" and first is second) or (
        name == "pow" and not isinstance(second, Tensor) and second == 2
    )
    return f"the square ({name})" if is_square else name


class Audit(TorchDispatchMode):
    """Watches a native or emulated run without changing it."""

    def __init__(self) -> None:
        super().__init__()
        self.overflow: str | None = None  # the first op that is finite only in float64
        self.overflowed: Format | None = None  # the dtype of its result
        self.largest = 0.0  # among the finite values that ops have read
        self.undefined: str | None = None  # the first that is not finite even there, such as 0 / 0
        self._errors: dict[str, float] = defaultdict(float)

    @property
    def least_accurate(self) -> str | None:
        """The op whose calls add the most relative error between them."""
        return max(self._errors, key=self._errors.__getitem__, default=None)

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in call.name
        is_view = func.is_view or call.name == "set"  # as Triton's interpreter wraps its arguments
        if is_view or is_random or call.name in kinds.PASSIVE or not call.tensors():
            return call.run()
        with without_modes():
            sizes = [float(t.detach().abs().max()) for t in call.tensors() if t.numel()]
            was_finite = all(map(isfinite, sizes))
            if was_finite and call.name not in kinds.EXACT:
                self.largest = max([self.largest, *sizes])
            exact = _in_float64(call)
        results = call.run()
        with without_modes():
            for actual, expected in zip(floats(results), exact, strict=False):
                self._compare(call, actual.detach().cpu(), expected, was_finite)
        return results

    def _compare(self, call: Call, actual: Tensor, expected: Tensor, was_finite: bool) -> None:
        if actual.shape != expected.shape:
            return
        broken = ~actual.isfinite()
        if (broken & expected.isfinite()).any():
            self.overflow = self.overflow or describe(call)
            self.overflowed = self.overflowed or format_of(actual.dtype)
        elif broken.any():
            if was_finite and call.name not in kinds.EXACT:
                self.undefined = self.undefined or describe(call)
        elif size := float(expected.norm()):
            parts = zip(*(side.flatten().split(_SLICE) for side in (actual, expected)), strict=True)
            error = hypot(*(float(torch.dist(found.double(), exact)) for found, exact in parts))
            self._errors[describe(call)] += error / size


def _in_float64(call: Call) -> list[Tensor]:
    if not all(tensor.is_cpu for tensor in tensors_in((*call.args, *call.kwargs.values()))):
        call = Call(call.op, *pytree.tree_map_only(Tensor, Tensor.cpu, (call.args, call.kwargs)))
        call.kwargs.pop("device", None)
    wide = call.map(lambda t: t.detach().to(torch.float64, copy=True))
    if any(not t.is_floating_point() for t in wide.written()):
        return []  # it would be written twice
    if getattr(wide.kwargs.get("dtype"), "is_floating_point", False):
        wide.kwargs["dtype"] = torch.float64
    try:
        return floats(wide.run())
    except RuntimeError:  # the op has no float64 kernel
        return []
