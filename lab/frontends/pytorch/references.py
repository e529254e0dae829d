"""What a callable refers to: by name, and further off in containers, objects and other files."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial, update_wrapper
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from lab.frontends.pytorch.source_lines import is_installed

_FURTHEST = 6  # steps from a function, such as a helper, an attribute or an index
_LONGEST = 1024  # items of a container; a longer one holds data, as a vocabulary does


class WithModules:
    """A function, and the modules that it was seen to use though it does not name them."""

    def __init__(self, function: Callable[..., Any], modules: Mapping[str, nn.Module]) -> None:
        update_wrapper(self, function)
        self.function, self.modules = function, modules

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def referred(function: Any) -> list[tuple[str, Any]]:
    """What a callable can reach directly, by name."""
    if isinstance(function, nn.Module):
        return [("self", function)]
    if isinstance(function, WithModules):
        return [*referred(function.function), *function.modules.items()]
    if isinstance(function, partial):
        given = [(f"argument{i}", value) for i, value in enumerate(function.args)]
        handed = (
            each for each in function.args if callable(each) and not isinstance(each, nn.Module)
        )
        given += [item for each in handed for item in referred(each)]
        return [*referred(function.func), *given, *function.keywords.items()]
    if inspect.ismethod(function):
        return referred(function.__self__)
    if wrapped := getattr(function, "__dict__", {}).get("__wrapped__"):
        return referred(wrapped)
    if not inspect.isfunction(function):
        attributes = getattr(function, "__dict__", {})
        return [("self", function), *attributes.items()] if attributes else []
    return list(_variables(function, {function}).items())


def distant_modules(function: Any) -> dict[str, nn.Module]:
    """The modules that a callable could reach, but only through what it refers to."""
    named = referred(function)
    seen = {id(m) for _, value in named if isinstance(value, nn.Module) for m in value.modules()}
    found, pending = dict[str, nn.Module](), deque((name, value, 1) for name, value in named)
    while pending:
        name, value, steps = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Module):
            found[name.replace(".", "_")] = value
            seen.update(map(id, value.modules()))
        elif steps < _FURTHEST:
            pending += ((path, part, steps + 1) for path, part in _parts(name, value))
    return found


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What a value holds or refers to. The globals of an installed package are its own affair."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from ((f"{name}[{key}]", part) for key, part in items if len(value) <= _LONGEST)
    elif inspect.isfunction(value) and is_installed(value.__code__.co_filename):
        yield from _closure(value).items()
    elif isinstance(value, ModuleType):
        if (file := vars(value).get("__file__")) and not is_installed(file):
            yield from (item for item in vars(value).items() if not item[0].startswith("__"))
    elif inspect.isfunction(value):
        yield from referred(value)
    elif not isinstance(value, type | Tensor):
        yield from ((f"{name}.{attribute}", part) for attribute, part in referred(value))


def variables_of(function: FunctionType) -> dict[str, Any]:
    """The values in a function's closure, and the globals that it names."""
    found, scope = _closure(function), function.__globals__
    named = _names(function.__code__) & scope.keys() - found.keys()
    return found | {name: scope[name] for name in sorted(named)}


def names_in(kind: type) -> set[str]:
    """The attributes and globals that a class's own methods name."""
    methods = (inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each))
    return {name for each in methods if inspect.isfunction(each) for name in _names(each.__code__)}


def _variables(function: FunctionType, seen: set[FunctionType]) -> dict[str, Any]:
    """Those that a function names, or that its helpers in the same file do."""
    found, scope = variables_of(function), function.__globals__
    for helper in list(found.values()):
        if inspect.isfunction(helper) and helper.__globals__ is scope and helper not in seen:
            seen.add(helper)
            found |= {n: v for n, v in _variables(helper, seen).items() if n not in found}
    return found


def _closure(function: FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions, and the default arguments, as in `lambda x, m=m:`."""
    code, defaults = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
    found = dict(zip(names, defaults, strict=False)) | (function.__kwdefaults__ or {})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            found[name] = cell.cell_contents
    return found


def _names(code: CodeType) -> set[str]:
    """With those in its comprehensions and lambdas, which have code of their own."""
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
