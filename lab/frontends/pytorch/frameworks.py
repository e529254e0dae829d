"""Which framework a function is written in: told by what it refers to, or else by a dry run."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from warnings import catch_warnings

import torch
from torch import Tensor

from lab.arithmetic.calls import tensors_in
from lab.arithmetic.internals import TorchFunctionMode
from lab.engine.budget.promotion import dry_run, repeatable
from lab.engine.tape import trees
from lab.errors import LabError, UnavailableError
from lab.frontends.pytorch.arguments import Inputs, is_jax, leaf_copy
from lab.frontends.pytorch.foreign import Foreign, Jax, NumPy
from lab.frontends.pytorch.modules import Modules
from lab.frontends.pytorch.outputs import Outputs
from lab.frontends.pytorch.references import WithModules, distant_modules, referred

_Function = Callable[..., Any]


def on_tensors(function: _Function, inputs: Inputs, *, is_reference: bool = False) -> _Function:
    """The function itself if it is torch code, and else an adapter that takes tensors."""
    if isinstance(function, Foreign):
        return function
    if _package(type(function)) == "triton":
        raise LabError(
            "A Triton kernel cannot be called by itself. Give the function that allocates its "
            "output and launches it."
        )
    if _package(type(function)) in ("jax", "jaxlib"):
        return Jax(function, is_reference=is_reference)
    function = _with_distant_modules(function, inputs)
    packages = {_package(value) for _, value in (("", function), *referred(function))}
    is_torch = "torch" in packages and (is_reference or not inputs.has_arrays)
    if is_torch or any(Modules(function, inputs.others).children()):
        return function
    adapter = _adapter(function, inputs, packages, is_reference)
    return adapter(function, is_reference=is_reference) if adapter else function


def require_sound_interpreter(candidate: _Function, inputs: Inputs) -> None:
    """For a candidate that has left torch: Triton's interpreter has no bfloat16 arithmetic."""
    is_on = os.environ.get("TRITON_INTERPRET") == "1" and "triton" in sys.modules
    has_bf16 = any(tensor.dtype == torch.bfloat16 for tensor in inputs.tensors.values())
    if is_on and has_bf16 and not isinstance(candidate, Foreign):
        raise UnavailableError(
            "Triton's interpreter computes wrongly in bfloat16, so a verdict would not be about "
            "the kernel. Use float16 or float32, or unset TRITON_INTERPRET and run on a GPU."
        )


def _with_distant_modules(function: _Function, inputs: Inputs) -> _Function:
    """A dict may hold both the candidate and the reference, so a run shows which one is used."""
    if not (distant := distant_modules(function)):
        return function
    modules = Modules(WithModules(function, distant), inputs.others)
    with modules.kept(), dry_run(0), _Reads() as reads:
        _dry_run(function, inputs)
    used = {
        name: module
        for name, module in distant.items()
        if not reads.seen.isdisjoint(map(id, (*module.parameters(), *module.buffers())))
    }
    return WithModules(function, used) if used else function


def _adapter(
    function: _Function, inputs: Inputs, packages: set[str], is_reference: bool
) -> type[Foreign] | None:
    """Much code runs on tensors and arrays alike, though `var`, for one, means something else."""
    given: type[Foreign] | None = (Jax if inputs.has_jax else NumPy) if inputs.has_arrays else None
    modules = Modules(function, inputs.others)
    with modules.kept(), _Exits() as exits:
        in_torch = None if given and not is_reference else _dry_run(function, inputs)
    is_torch = in_torch is not None and not exits.seen
    if is_torch and not given:
        return None
    others = (NumPy, Jax) if "jax" in sys.modules else (NumPy,)
    for adapter in dict.fromkeys((given or NumPy, *others)):
        returned: list[Any] = []
        with modules.kept():
            found = _dry_run(adapter(_kept(function, returned), is_reference=is_reference), inputs)
        arrays = [leaf for _, leaf in trees.leaves(returned)]
        wants_tensors = any(isinstance(array, Tensor) for array in arrays)
        if found is None or (wants_tensors and (is_reference or not given)):
            continue
        if is_torch and in_torch is not None and _agree(in_torch, found):
            return None  # a reference in torch gets the better budget
        return Jax if any(map(is_jax, arrays)) else adapter
    holds_torch = "torch" in packages or any(isinstance(v, Tensor) for _, v in referred(function))
    with modules.kept():
        if holds_torch or in_torch is not None or (given and _dry_run(function, inputs)):
            return None
    # It fails either way, and its own framework gives the error that its author would know.
    return Jax if "jax" in packages else given or (NumPy if "numpy" in packages else None)


def _dry_run(function: _Function, inputs: Inputs) -> Outputs | None:
    copies = {n: leaf_copy(t.detach(), t.dtype, t.device) for n, t in inputs.tensors.items()}
    args, kwargs = inputs.arguments(copies)
    try:
        with repeatable(0), catch_warnings(action="ignore"):
            return Outputs.of(function(*args, **kwargs))
    except Exception:
        return None


def _kept(function: _Function, returned: list[Any]) -> _Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        returned.append(function(*args, **kwargs))
        return returned[-1]

    return call


def _agree(first: Outputs, second: Outputs) -> bool:
    """Within a few roundings, which is enough to tell two meanings of one spelling."""

    def is_close(a: Tensor, b: Tensor) -> bool:
        eps = torch.finfo(a.dtype).eps if a.is_floating_point() else 0
        a, b = a.cpu().double().nan_to_num(), b.cpu().double().nan_to_num()
        return a.shape == b.shape and bool((a - b).norm() <= 4 * eps * b.norm())

    pairs = zip(first.tensors.values(), second.tensors.values(), strict=False)
    return first.tensors.keys() == second.tensors.keys() and all(is_close(*p) for p in pairs)


def _package(value: Any) -> str:
    """That of a module, or of what can be called."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    return str(getattr(value, "__module__", "")).partition(".")[0] if callable(value) else ""


class _Exits(TorchFunctionMode):
    """Notices a tensor that is handed to another framework as if it were an array."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func in (Tensor.__array__, Tensor.__dlpack__)
        return func(*args, **(kwargs or {}))


class _Reads(TorchFunctionMode):
    """Notes the id of each tensor that a torch function is given."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, tensors_in((args, list((kwargs or {}).values())))))
        return func(*args, **(kwargs or {}))
