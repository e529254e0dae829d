"""Whose error it is: the user's code is blamed only if it also fails with none of the lab about."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lab.engine.budget.promotion import repeatable
from lab.engine.tape import trees
from lab.errors import LabError, first_line
from lab.frontends.pytorch.arguments import Inputs, leaf_copy, writable_copy
from lab.frontends.pytorch.devices import accelerators_of, fault_of
from lab.frontends.pytorch.foreign import Foreign
from lab.frontends.pytorch.modules import Modules


def blamed(
    side: str, function: Callable[..., Any], inputs: Inputs, error: Exception, *, backward: bool
) -> LabError:
    """The error to raise, after a run of the "candidate" or the "reference" raised this one."""
    said = first_line(error).rstrip(".")
    held = [*inputs.tensors.values(), *Modules(function, inputs.others).parameters()]
    if fault := fault_of(accelerators_of(held)):
        return LabError(f"The {side} left its device unusable: {fault}. Start a new process.")
    if type(_plain_error(function, inputs, backward)) is type(error):
        is_torch = side == "reference" and not isinstance(function, Foreign)
        advice = " It must be plain torch code, or take NumPy or JAX arrays." if is_torch else ""
        return LabError(f"The {side} fails on these inputs: {said}.{advice}")
    doing = "record the candidate" if side == "candidate" else "run the reference in float64"
    return LabError(
        f"The lab cannot {doing}: {said}. "
        f"The {side} does not raise this by itself, so the limit is the lab's."
    )


def _plain_error(function: Callable[..., Any], inputs: Inputs, backward: bool) -> Exception | None:
    modules = Modules(function, inputs.others)
    with repeatable(0), modules.kept(), torch.set_grad_enabled(backward):
        leaves = {name: leaf_copy(t, t.dtype, t.device) for name, t in inputs.tensors.items()}
        given = {name: writable_copy(leaf) for name, leaf in leaves.items()}
        args, kwargs = inputs.arguments(given)
        trained = [t for t in (*leaves.values(), *modules.state().values()) if t.requires_grad]
        try:
            _backward(function(*args, **kwargs), trained)
        except Exception as error:
            return error
    return None


def _backward(returned: Any, trained: list[Tensor]) -> None:
    roots = [t for t in trees.tensors(returned).values() if t.grad_fn is not None]
    if roots and trained:
        upstream = [torch.ones_like(root) for root in roots]
        torch.autograd.grad(roots, trained, upstream, allow_unused=True)
