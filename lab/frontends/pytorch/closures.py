"""A deep copy shares functions, so a lambda or a hook in it would still run the original."""

from collections.abc import Mapping
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from lab.frontends.pytorch.references import variables_of


class Rebinder:
    """Points functions at `copies`, which are keyed by the ids of the originals."""

    def __init__(self, copies: Mapping[int, Any]) -> None:
        self._copies = dict(copies)
        self._seen: list[Any] = []  # holds each function, and so its id

    def rebind(self, copied: nn.Module) -> None:
        """Those in the attributes of each submodule, and in its lists and dicts, such as hooks."""
        for attributes in map(vars, copied.modules()):
            for holder in (attributes, *attributes.values()):
                if isinstance(holder, dict | list):
                    items = holder.items() if isinstance(holder, dict) else enumerate(holder)
                    functions = {key: value for key, value in items if callable(value)}
                    for key, function in self._changed(functions).items():
                        holder[key] = function

    def _changed(self, values: Mapping[Any, Any]) -> dict[Any, Any]:
        """What stands for each of the values that leads to an original."""
        for value in values.values():
            if (
                isinstance(value, FunctionType | MethodType | partial)
                and id(value) not in self._copies
            ):
                self._seen.append(value)
                self._copies[id(value)] = value  # meanwhile, since a function may name itself
                self._copies[id(value)] = self._rebound(value)
        now = {key: self._copies.get(id(value), value) for key, value in values.items()}
        return {key: value for key, value in now.items() if value is not values[key]}

    def _rebound(self, function: Any) -> Any:
        if isinstance(function, FunctionType):
            return self._rebound_function(function)
        kind: Any
        if isinstance(function, MethodType):
            kind, parts, keywords = MethodType, (function.__func__, function.__self__), {}
        else:
            kind, parts, keywords = partial, (function.func, *function.args), function.keywords
        changed, named = self._changed(dict(enumerate(parts))), self._changed(keywords)
        if not changed and not named:
            return function
        return kind(*(changed.get(at, part) for at, part in enumerate(parts)), **keywords | named)

    def _rebound_function(self, function: FunctionType) -> FunctionType:
        defaults, keywords = dict(enumerate(function.__defaults__ or ())), function.__kwdefaults__
        variables = self._changed(variables_of(function))
        new_defaults, new_keywords = self._changed(defaults), self._changed(keywords or {})
        if not (variables or new_defaults or new_keywords):
            return function
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = [CellType(variables.pop(n)) if n in variables else cell for n, cell in cells]
        scope = function.__globals__ | variables if variables else function.__globals__
        positional = tuple((defaults | new_defaults).values())
        rebound = FunctionType(function.__code__, scope, function.__name__, positional, (*closure,))
        rebound.__kwdefaults__ = keywords and keywords | new_keywords
        vars(rebound).update(vars(function) | self._changed(vars(function)))
        return rebound
