"""torch's private interfaces. Each is reached here and nowhere else, and has a test."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, overrides
from torch._compile import _disable_dynamo
from torch._decomp import decomposition_table
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

__all__ = ["OpOverload", "TorchDispatchMode", "TorchFunctionMode", "decomposition_table", "pytree"]

_OWN_OPS = ("aten::", "prims::", "profiler::")

WRAPPED = "_orig_mod"  # what `torch.compile` calls the module that it wraps

dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack
_function_modes: Callable[[], list[Any]] = overrides._get_current_function_mode_stack

# Contexts.
without_modes = _python_dispatch._disable_current_modes  # takes the dispatch modes off their stack
without_dispatch = torch._C._DisableTorchDispatch  # quicker, and leaves them there
without_function_modes = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast


def may_compile() -> bool:
    """Whether `torch.compile` has been used. Loading its tracer takes as long as loading torch."""
    return "torch._dynamo" in sys.modules


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """torch's own, which loads that tracer only to keep it out of `__torch_dispatch__`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]
        if plain := vars(cls).get("__torch_dispatch__"):
            untraced = _disable_dynamo(plain)

            def dispatch(*args: Any, **kwargs: Any) -> Any:
                return (untraced if "torch._dynamo" in sys.modules else plain)(*args, **kwargs)

            cls.__torch_dispatch__ = dispatch  # type: ignore[method-assign]

    def __exit__(self, *raised: Any) -> None:
        if _uncover(self, dispatch_modes()):
            super().__exit__(*raised)  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class TorchFunctionMode(overrides.TorchFunctionMode):
    """torch's own, which takes itself off the stack and no other mode in its place."""

    def __exit__(self, *raised: Any) -> None:
        if _uncover(self, _function_modes()):
            super().__exit__(*raised)  # type: ignore[no-untyped-call]


def _uncover(mode: Any, stack: list[Any]) -> bool:
    """Take off what an interrupt has left above a mode. False if the mode itself is gone."""
    if mode not in stack:
        return False
    while (top := stack.pop()) is not mode:
        top.__exit__(None, None, None)
    return True


@contextmanager
def modes_restored() -> Iterator[None]:
    """Leave no mode behind, as Ctrl-C does if it comes between a push and the block that pops."""
    dispatching, watching = dispatch_modes(), _function_modes()
    try:
        yield
    finally:
        for stack, before in ((dispatch_modes, dispatching), (_function_modes, watching)):
            for mode in reversed(stack()[len(before) :]):
                mode.__exit__(None, None, None)


def accelerator_module() -> Any:
    """Such as `torch.cuda`, or that of a registered back end. None if there is only the CPU."""
    if registered := getattr(torch, torch._C._get_privateuse1_backend_name(), None):
        return registered
    device = torch.accelerator.current_accelerator()
    return device and torch.get_device_module(device)


def schema_arguments(op: OpOverload) -> Any:
    """Each has a `name`, a `default_value` and, if the op writes to it, `alias_info.is_write`."""
    return op._schema.arguments


def schema_returns(op: OpOverload) -> list[str]:
    """The types of its results, such as "Tensor" and "List[Tensor]"."""
    return [str(result.type) for result in op._schema.returns]


def is_composite(op: OpOverload) -> bool:
    """Whether autograd would have broken the op up, as it does outside inference mode."""
    return bool(op.namespace == "aten" and op._can_decompose())


def is_custom_op(function: Any) -> bool:
    """Whether it is a registered op that is not torch's own, so that no mode sees inside it."""
    if isinstance(function, OpOverloadPacket):
        return not function._qualified_op_name.startswith(_OWN_OPS)
    return isinstance(function, OpOverload) and not function.name().startswith(_OWN_OPS)


def cpu_kernel(op: OpOverload) -> Callable[..., Any]:
    """The op's own kernel, whose calls of other ops the active modes then see."""
    return lambda *args, **kwargs: op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def custom_kernel(op: Any, arguments: Any) -> Callable[..., Any] | None:
    """The same for a custom op, on the device of its tensors. None for any other op."""
    tensors = [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]
    if not is_custom_op(op) or not tensors:
        return None
    keys = reduce(or_, map(torch._C._dispatch_keys, tensors))
    below_modes = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
    return partial(op.redispatch, keys & below_modes)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def autograd_node_count() -> int:
    """How many nodes autograd has made in this thread, which is the number of its next."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def current_autograd_node() -> int | None:
    """The number of the node whose backward pass is running."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def version_of(tensor: Tensor) -> int:
    """Counts the writes to a tensor, which inference mode does not."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor whose memory a view shares. None if it is no view."""
    return tensor._base


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def is_transformed(tensor: Tensor) -> bool:
    """Whether it lives inside `vmap` or `grad`, and has no values of its own."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def is_lazy_zero(tensor: Tensor) -> bool:
    """Whether it stands for zeros and has no memory, as the gradient of `sgn` does."""
    return tensor._is_zerotensor()


def find_cpp_compiler() -> str:
    """The one that `torch.compile` would use. Raises RuntimeError if there is none."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    return get_cpp_compiler()


@contextmanager
def without_graph_dumps() -> Iterator[None]:
    """When TorchScript's exporter fails, it prints its whole graph from C++, verbose or not."""
    core: Any = torch._C
    log, core._jit_onnx_log = core._jit_onnx_log, lambda *_: None
    try:
        yield
    finally:
        core._jit_onnx_log = log


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` was given."""
    return getattr(module, "_orig_mod", module)


def unwrapped(name: str) -> str:
    """A parameter's or submodule's name without the wrappers of `torch.compile`."""
    return ".".join(part for part in name.split(".") if part != WRAPPED)


def is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") or hasattr(function, "_orig_mod")
