"""Ways of calling a kernel that no single input stands for. Each wraps a function into another."""

from collections.abc import Callable
from typing import Any
from warnings import catch_warnings, filterwarnings

import torch
from torch import Tensor

from lab.arithmetic.internals import pytree


def after_another_call(
    function: Callable[..., Any], other: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Call it on `other` arguments first. Where the shapes agree, the memory is the same too."""
    earlier, (now, structure) = pytree.tree_leaves(other), pytree.tree_flatten((args, kwargs))
    refilled = [
        (t, t.detach().clone(), e) for t, e in zip(now, earlier, strict=True) if _fits(t, e)
    ]
    with torch.no_grad():
        for tensor, _, values in refilled:
            tensor.copy_(values)
    first = [t if _fits(t, e) else _copied(e) for t, e in zip(now, earlier, strict=True)]
    first_args, first_kwargs = pytree.tree_unflatten(first, structure)
    function(*first_args, **first_kwargs)
    with torch.no_grad():
        for tensor, values, _ in refilled:
            tensor.copy_(values)
    return function(*args, **kwargs)


def before_another_call(
    function: Callable[..., Any], other: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Keep its result while it is called on `other` arguments."""
    result = function(*args, **kwargs)
    later_args, later_kwargs = pytree.tree_map(_copied, other)
    function(*later_args, **later_kwargs)
    return result


def with_strided_gradient(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Its backward pass gets a gradient that is not contiguous, as after a transpose or a `cat`."""

    def strided(result: Any) -> Any:
        if not isinstance(result, Tensor) or not result.requires_grad or not result.ndim:
            return result
        result = result.clone()
        result.register_hook(lambda gradient: torch.stack([gradient, -gradient], -1)[..., 0])
        return result

    return pytree.tree_map(strided, function(*args, **kwargs))


def in_poisoned_memory(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a reproducer: what it leaves unwritten is NaN, and not whatever lay there."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(max(before, 1))
    try:
        with catch_warnings():
            filterwarnings("ignore", ".*[dD]eterministic")
            return function(*args, **kwargs)
    finally:
        torch.set_deterministic_debug_mode(before)


def _fits(tensor: Any, other: Any) -> bool:
    is_pair = isinstance(tensor, Tensor) and isinstance(other, Tensor)
    return is_pair and tensor.shape == other.shape and tensor.is_contiguous()


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
