"""The containers and helper objects in which a module may keep state, and putting them back."""

import sys
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from enum import Enum
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from lab.engine.tape import trees
from lab.frontends.pytorch.source_lines import is_installed

Slot = tuple[dict[str, Any], str, str, Any]
"""An attribute: its dict, its key there, its name and its value."""


def slots(holder: dict[str, Any], keys: Iterable[str], name: str, seen: set[int]) -> Iterator[Slot]:
    """Those of some attributes that could hold state, and those of the helpers among them."""
    for key in keys:
        value, path = holder[key], f"{name}.{key}"
        parts = [(path, value)]
        if isinstance(value, Tensor | int | float | list | tuple | dict | deque):
            yield holder, key, path, value
            parts = list(trees.contents(value, path))
        for inner, part in parts:
            if id(part) not in seen and _is_helper(part):
                seen.add(id(part))
                yield from slots(vars(part), vars(part), inner, seen)


@contextmanager
def restored(values: Iterable[Any]) -> Iterator[None]:
    """Give every container and helper within some values the members that it had."""
    saved = [(each, copy(each) if each else ()) for each in _containers(values)]
    try:
        yield
    finally:
        for container, before in saved:
            if list(map(id, _members(container))) != list(map(id, _members(before))):
                container.clear()
                is_ordered = isinstance(container, list | deque)
                (container.extend if is_ordered else container.update)(before)


@contextmanager
def packing_kept(root: nn.Module) -> Iterator[None]:
    """Put back the parameters that carry their own scales, which a run or a save may repack.

    bitsandbytes does so for some CPUs. Its codes and their description must return together.
    """
    carried = {
        parameter: [vars(parameter), *(vars(part) for part in parts)]
        for parameter in root.parameters()
        if type(parameter) is not nn.Parameter
        if (parts := [part for part in vars(parameter).values() if _holds_tensors(part)])
    }
    codes = {parameter: parameter.data for parameter in carried}
    try:
        with restored(carried.values()):
            yield
    finally:
        for parameter, before in codes.items():
            parameter.data = before


def _holds_tensors(value: Any) -> bool:
    parts = () if isinstance(value, Tensor | nn.Module) else getattr(value, "__dict__", {}).values()
    return any(isinstance(part, Tensor) for part in parts)


def _containers(values: Iterable[Any]) -> list[Any]:
    found, pending = dict[int, Any](), list(values)
    while pending:
        value = pending.pop()
        if not isinstance(value, dict | list | set | deque | tuple):
            pending += [vars(value)] if _is_helper(value) else []
        elif id(value) not in found:
            found[id(value)] = value
            pending += _members(value)
    return [each for each in found.values() if not isinstance(each, tuple)]


def _members(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _is_helper(value: Any) -> bool:
    """An object that holds a module, as a trainer does, is not that module's state."""
    kind: type = type(value)
    if not _is_plain(kind) or not hasattr(value, "__dict__"):
        return False
    return not any(isinstance(part, nn.Module) for part in vars(value).values())


@lru_cache(1024)
def _is_plain(kind: type) -> bool:
    """Whether a class is the user's own, a bare holder or a cache. Others may be any machinery."""
    if issubclass(kind, Tensor | nn.Module | Enum | type) or kind.__module__.startswith("lab."):
        return False
    if issubclass(kind, SimpleNamespace | UserDict | UserList) or kind.__module__ == "__main__":
        return True
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    if any(
        "Cache" in base.__name__ for base in kind.__mro__
    ):  # of keys and values, or a layer of one
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not (file and is_installed(file))
