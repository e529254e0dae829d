"""The containers and helper objects in which a module may keep state, and putting them back."""

import sys
from collections import UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from copy import copy
from enum import Enum
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from lab.engine.tape import trees
from lab.errors import LabError
from lab.frontends.pytorch.source_lines import is_installed

Slot = tuple[MutableMapping[str, Any], str, str, Any]
"""An attribute: its dict, its key there, its name and its value."""


class _Slotted(MutableMapping[str, Any]):
    """What `vars` would give for an object with `__slots__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, key: str) -> Any:
        return trees.attributes_of(self._owner)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        object.__setattr__(self._owner, key, value)

    def __delitem__(self, key: str) -> None:
        object.__delattr__(self._owner, key)

    def __iter__(self) -> Iterator[str]:
        return iter(trees.attributes_of(self._owner))

    def __len__(self) -> int:
        return len(trees.attributes_of(self._owner))

    def __copy__(self) -> dict[str, Any]:
        return dict(self)


def _held_by(helper: Any) -> MutableMapping[str, Any]:
    return _Slotted(helper) if hasattr(helper, "__slots__") else vars(helper)


def slots(
    holder: MutableMapping[str, Any], keys: Iterable[str], name: str, seen: set[int]
) -> Iterator[Slot]:
    """Those of some attributes that could hold state, and those of the helpers among them."""
    for key in keys:
        value, path = holder[key], f"{name}.{key}"
        parts = [(path, value)]
        if isinstance(value, (Tensor, list, tuple, dict, deque, *trees.NUMBERS)):
            yield holder, key, path, value
            parts = list(trees.contents(value, path))
        for inner, part in parts:
            if id(part) not in seen and is_helper(part):
                seen.add(id(part))
                yield from slots(held := _held_by(part), held, inner, seen)


def own_state(reached: Iterable[tuple[str, Any]]) -> dict[str, MutableMapping[str, Any]]:
    """The attributes of the engine or the caches that a function refers to, by their names.

    Its other objects and its bare containers are left to change, since they may be a log of calls.
    """

    def is_state(name: str, value: Any) -> bool:
        kind: type = type(value)
        if name == "self" and _is_plain(kind) and hasattr(value, "__dict__"):
            parts = (part for _, part in trees.contents(vars(value)))
            held = nn.Module, Tensor, np.ndarray
            return any(isinstance(part, held) or is_state("", part) for part in parts)
        return is_helper(value) and (_is_cache(kind) or bool(trees.tensors(value)))

    found, taken = dict[str, MutableMapping[str, Any]](), set[int]()
    for name, value in reached:
        if id(value) not in taken and is_state(name, value):
            found[name] = _held_by(value)
            taken |= {id(value), *map(id, found[name].values())}
    return found


@contextmanager
def restored(values: Iterable[Any]) -> Iterator[None]:
    """Give every container and helper within some values the members that it had."""
    saved = [
        (each, copy(each) if isinstance(each, np.ndarray) or each else ())
        for each in _containers(values)
    ]
    try:
        yield
    finally:
        for container, before in saved:
            if isinstance(container, np.ndarray):
                np.copyto(container, before)
            elif list(map(id, _members(container))) != list(map(id, _members(before))):
                container.clear()
                is_ordered = isinstance(container, list | deque)
                (container.extend if is_ordered else container.update)(before)


@contextmanager
def without_steps(reached: Iterable[tuple[str, Any]]) -> Iterator[None]:
    """Refuse a step of any optimiser that a function holds, before it is taken."""

    def refuse(name: str, *_: Any) -> None:
        raise LabError(
            f"The function takes a step of {name}, which lab.check can neither judge nor undo. "
            "Check the forward and backward passes alone, or use lab.recording or lab.train."
        )

    with ExitStack() as stack:
        for name, value in reached:
            if isinstance(value, Optimizer):
                stack.enter_context(value.register_step_pre_hook(partial(refuse, name)))
        yield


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
        if id(value) in found:
            continue
        if isinstance(value, dict | list | set | deque | tuple | _Slotted):
            found[id(value)] = value
        elif type(value) is np.ndarray and value.flags.writeable:
            found[id(value)] = value
            continue
        elif is_helper(value):
            found[id(value)] = _held_by(value)
        else:
            continue
        pending += _members(found[id(value)])
    return [each for each in found.values() if not isinstance(each, tuple)]


def _members(container: Any) -> Any:
    return container.values() if isinstance(container, Mapping) else container


def is_helper(value: Any) -> bool:
    """An object that holds a module, as a trainer does, is not that module's state."""
    kind: type = type(value)
    if not _is_plain(kind) or not (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
        return False
    return not any(isinstance(part, nn.Module) for part in trees.attributes_of(value).values())


@lru_cache(1024)
def _is_plain(kind: type) -> bool:
    """Whether a class is the user's own, a bare holder or a cache. Others may be any machinery."""
    if issubclass(kind, Tensor | nn.Module | Enum | type) or kind.__module__.startswith("lab."):
        return False
    if issubclass(kind, SimpleNamespace | UserDict | UserList) or kind.__module__ == "__main__":
        return True
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _is_cache(kind) or not (file and is_installed(file))


def _is_cache(kind: type) -> bool:
    """Whether a class is a key-value cache or a layer of one. If empty, only its name tells."""
    return any("Cache" in base.__name__ for base in kind.__mro__)
