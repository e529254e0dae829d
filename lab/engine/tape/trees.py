"""The tensors in any value: containers, dataclasses, and objects such as a key-value cache."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_DEEPEST = 12  # objects within objects; what lies deeper is machinery, not a result
_FEW = 1024  # elements of an array that are positions or counts, rather than data
NUMBERS = int, float, set, np.generic, np.ndarray  # what may hold a count outside torch


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each part that holds no others, named as Python would reach it: `name[key].attribute`.

    Of an object's attributes only the arrays count, since the rest are its settings.
    """
    return _leaves(value, name, (), False, (Tensor, np.ndarray))


def numbers(value: Any, name: str = "") -> dict[str, float]:
    """Python's and NumPy's numbers in a value, by name, in an object's attributes too."""
    return as_numbers(_leaves(value, name, (), False, NUMBERS))


def as_numbers(parts: Iterable[tuple[str, Any]]) -> dict[str, float]:
    """Python's and NumPy's numbers among some named leaves. A set counts by its size."""
    found = dict[str, float]()
    for path, part in parts:
        if isinstance(part, set):
            found[f"len({path})"] = len(part)
        elif isinstance(part, int | float):
            found[path] = part
        elif (
            isinstance(part, np.ndarray | np.generic)
            and part.dtype.kind in "biuf"
            and part.size <= _FEW
        ):
            items = enumerate(part.ravel().tolist())
            found |= {f"{path}[{at}]" if part.ndim else path: item for at, item in items}
    return found


def contents(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of containers and dataclasses. Another object is a leaf itself."""
    if _is_container(value):
        for path, part in (_parts(value, name) or {}).values():
            yield from contents(part, path)
    else:
        yield name, value


def tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    """The tensors among the leaves."""
    return {path: leaf for path, leaf in leaves(value, name) if isinstance(leaf, Tensor)}


def rebuilt(value: Any, change: Callable[[str, Any], Any], name: str = "") -> Any:
    """A copy with `change(name, leaf)` for each leaf. Code may fill it and spare the original."""
    return _rebuilt(value, change, name, ())


def is_object(value: Any) -> bool:
    """Whether a value is an object that holds arrays, or containers that could be given some."""
    if callable(value) or isinstance(value, Tensor | Enum | ModuleType):
        return False
    return any(
        isinstance(part, Tensor | np.ndarray | list | dict | tuple | deque)
        or hasattr(part, "__dict__")
        for part in attributes_of(value).values()
    )


def _parts(value: Any, name: str) -> dict[Any, tuple[str, Any]] | None:
    """What a value holds, each part with its name, by its key or attribute."""
    if isinstance(value, Mapping):
        return {key: (f"{name}[{key}]", part) for key, part in value.items()}
    if isinstance(value, list | tuple | deque):
        return {key: (f"{name}[{key}]", part) for key, part in enumerate(value)}
    if _is_dataclass(value):
        keys = (field.name for field in dataclasses.fields(value) if hasattr(value, field.name))
        return {key: (f"{name}[{key}]", getattr(value, key)) for key in keys}
    if is_object(value) and not hasattr(value, "__array__"):
        return {key: (f"{name}.{key}", part) for key, part in attributes_of(value).items()}
    return None


def _leaves(
    value: Any, name: str, above: tuple[int, ...], in_object: bool, counted: tuple[type, ...]
) -> Iterator[tuple[str, Any]]:
    if id(value) in above or (len(above) > _DEEPEST and in_object):
        return
    if (parts := _parts(value, name)) is None:
        if not in_object or isinstance(value, counted):
            yield name, value
        return
    in_object |= not _is_container(value)
    for path, part in parts.values():
        yield from _leaves(part, path, (*above, id(value)), in_object, counted)


def _rebuilt(
    value: Any, change: Callable[[str, Any], Any], name: str, above: tuple[int, ...]
) -> Any:
    if id(value) in above or len(above) > _DEEPEST:
        return value
    if (parts := _parts(value, name)) is None:
        return change(name, value)
    above = (*above, id(value))
    new = {key: _rebuilt(part, change, path, above) for key, (path, part) in parts.items()}
    changed = {key: part for key, part in new.items() if part is not parts[key][1]}
    if isinstance(value, tuple):
        make = getattr(value, "_make", type(value))
        return make(list(new.values())) if changed else value
    if isinstance(value, Mapping) and not hasattr(value, "__setitem__"):
        return new if changed else value
    duplicate = copy(value)
    is_indexed = isinstance(value, Mapping | list | deque)
    put = type(duplicate).__setitem__ if is_indexed else object.__setattr__
    for key, part in changed.items():
        put(duplicate, key, part)
    return duplicate


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple | deque) or _is_dataclass(value)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's attributes by name, from its slots and its dict."""
    slots = (slot for cls in type(value).__mro__ for slot in getattr(cls, "__slots__", ()))
    held = {s: getattr(value, s) for s in slots if not s.startswith("__") and hasattr(value, s)}
    return held | getattr(value, "__dict__", {})
