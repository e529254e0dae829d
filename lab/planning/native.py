"""A copy of a module that really computes in fp16, bf16 and float32, as a Precision says."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lab.arithmetic.calls import floats, map_floats
from lab.arithmetic.precision import Precision
from lab.arithmetic.scopes import Calls
from lab.engine.budget.reference import NATIVE
from lab.errors import LabError
from lab.frontends.pytorch.copies import copy_module
from lab.requests import get_arithmetic

_WRITING = tuple(f"__i{op}__" for op in ("add", "sub", "mul", "truediv", "div", "pow"))
# Beside aten's views, these compute nothing, so a wide tensor passes through them as it is.
_PASSING = (
    *("__get__", "__getitem__", "__len__", "__repr__", "dim", "size", "numel", "stride"),
    *("double", "float", "half", "bfloat16", "type", "type_as", "is_floating_point", "dropout"),
    *("backward", "register_hook", "requires_grad_", "retain_grad", "untyped_storage", "data_ptr"),
)


def is_native(precision: Precision) -> bool:
    members = {precision.default, *precision.overrides.values()}
    return not precision.weights and members <= set(map(get_arithmetic, NATIVE))


def applied(precision: Precision, module: nn.Module) -> nn.Module:
    """Each submodule holds its parameters in its dtype, and casts what it computes with to it."""
    if not is_native(precision):
        raise LabError(
            f"torch has no kernels for {precision}, so it cannot be applied. Run the module under "
            "lab.emulate(plan.precision), or give plan.exclude to a quantiser."
        )
    precision.require(dict(module.named_modules()))
    copy, dtypes = copy_module(module), dict[Tensor, set[torch.dtype]]()
    for name, part in copy.named_modules():
        for weight in part.parameters(recurse=False):
            dtypes.setdefault(weight, set()).add(NATIVE[precision.of(name).name])
    for weight, wanted in dtypes.items():
        if weight.is_floating_point():  # a tied weight whose holders differ stays wide
            weight.data = weight.data.to(wanted.pop() if len(wanted) == 1 else torch.float32)
    casting = _Casting(precision)
    copy.register_forward_pre_hook(casting.enter, prepend=True)
    copy.register_forward_hook(casting.leave, always_call=True)
    return copy


def writes_in_place(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a torch function changes its first argument."""
    name = getattr(func, "__name__", "")
    is_marked = name.endswith("_") and not name.endswith("__")
    return is_marked or name in ("__setitem__", *_WRITING) or bool(kwargs.get("inplace"))


class _Casting:
    """Hooks that keep a `_Casts` mode open while the model runs, as autocast would be."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self._open: list[ExitStack] = []

    def enter(self, module: nn.Module, _: Any) -> None:
        self._open.append(stack := ExitStack())
        calls = Calls()
        calls.adopt(module)
        stack.enter_context(calls.following())
        stack.enter_context(_Casts(self.precision, calls))

    def leave(self, *_: Any) -> None:
        self._open.pop().close()


class _Casts(TorchFunctionMode):
    def __init__(self, precision: Precision, calls: Calls) -> None:
        super().__init__()
        self.precision, self.calls = precision, calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = floats((*args, *kwargs.values()))
        dtype = NATIVE[self.precision.of(self.calls.current).name]
        if all(tensor.dtype == dtype for tensor in given) or _is_passing(func):
            return func(*args, **kwargs)
        # What is written to cannot change its dtype. Nor can a norm's running statistics.
        written = floats(args[:1] if writes_in_place(func, kwargs) else kwargs.get("out"))
        dtype = written[0].dtype if written else dtype
        if func is nn.functional.batch_norm and kwargs.get("training"):
            dtype = given[1].dtype if len(given) > 1 else dtype

        def cast(value: Any) -> Any:
            return map_floats(lambda tensor: tensor.to(dtype), value)

        return func(*cast(args), **{name: cast(value) for name, value in kwargs.items()})


def _is_passing(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name in _PASSING:
        return True
    op: Any = None if name.startswith("_") else getattr(torch.ops.aten, name, None)
    return op is not None and any(getattr(op, overload).is_view for overload in op.overloads())
