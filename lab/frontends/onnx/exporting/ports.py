"""How a module's arguments and results become the flat inputs and outputs of a graph."""

import re
from collections.abc import Mapping, Sequence
from inspect import Parameter, signature
from typing import Any

from torch import Tensor, nn

from lab.engine.tape.trees import tensors

FIRST_OUTPUT = "output"


def parameter_names(module: nn.Module) -> list[str]:
    """The arguments of `forward` that can be given by position."""
    kinds = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    try:
        return [p.name for p in signature(module.forward).parameters.values() if p.kind in kinds]
    except ValueError:  # a scripted module has no signature
        return []


def keywords_for(module: nn.Module, names: Sequence[str]) -> tuple[str, ...]:
    """The names by which to pass inputs: none unless `forward` knows all, in another order."""
    known = parameter_names(module)
    is_needed = set(names) <= set(known) and list(names) != known[: len(names)]
    return tuple(names) if is_needed else ()


def call(module: nn.Module, values: Sequence[Tensor], keywords: Sequence[str]) -> Any:
    """What the module returns for these inputs, given by position if there are no keywords."""
    return module(**dict(zip(keywords, values, strict=True))) if keywords else module(*values)


def is_flat(result: Any) -> bool:
    """Whether it is a tensor, or a tuple or list of tensors, and so has no names of its own."""
    parts = result if isinstance(result, tuple | list) else [result]
    return all(isinstance(part, Tensor) for part in parts)


def output_tensors(result: Any) -> dict[str, Tensor]:
    """The tensors of a result by path, such as `cache.layers.0.keys`.

    An object's private attributes are left out.
    """
    root = "" if isinstance(result, Mapping) else FIRST_OUTPUT
    return {
        re.sub(r"\[(.*?)\]", r".\1", path).removeprefix("."): tensor
        for path, tensor in tensors(result, root).items()
        if "._" not in path
    }


def flatten_ports(module: nn.Module, count: int, keywords: Sequence[str]) -> None:
    """Make a module take `count` tensors by position, and return a tuple of tensors.

    Hooks do it, since a wrapper would put its own name before that of every weight and node.
    """

    def before(_: nn.Module, args: Any, kwargs: Any) -> Any:
        given = args[:count]  # TorchScript's exporter appends the defaults of `forward`
        return ((), dict(zip(keywords, given, strict=True))) if keywords else (given, {})

    module.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
    module.register_forward_hook(lambda _, args, result: tuple(output_tensors(result).values()))
