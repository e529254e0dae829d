"""A call of the user's own code, as one step of a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lab.engine.budget.promotion import repeatable
from lab.engine.tape import trees
from lab.frontends.pytorch.arguments import writable_copy
from lab.frontends.pytorch.modules import Modules
from lab.reproducers.user_code import literal


@dataclass(frozen=True, eq=False)
class ImportedCall:
    """Its source defines `call`, which finds the `objects` in the module `culprit`."""

    source: str
    objects: Mapping[str, Any]
    why: str  # a clause on why its ops were not recorded

    def __call__(self, *tensors: Tensor) -> Tensor:
        copies = trees.rebuilt(dict(self.objects), lambda _, leaf: _copied(leaf))
        scope: dict[str, Any] = {"torch": torch, "math": math, "culprit": SimpleNamespace(**copies)}
        exec(self.source, scope)
        with repeatable(0), Modules(self.objects["CANDIDATE"]).kept():
            result: Tensor = scope["call"](*map(_copied, tensors))
        return result.detach()


@dataclass
class CallWriter:
    """Spells a call. Its tensors become parameters, and what has no literal becomes an object."""

    function: Callable[..., Any]
    names: Mapping[int, str]  # of the tensors among the data, by their ids
    objects: dict[str, Any] = field(default_factory=dict)

    def written(self, seed: int, gradients: bool, lines: Sequence[str], why: str) -> ImportedCall:
        body = [f"torch.manual_seed({seed})", f"with torch.set_grad_enabled({gradients}):"]
        body += [f"    {line}" for line in lines]
        source = "\n    ".join([f"def call({', '.join(self.parameters)}):", *body]) + "\n"
        return ImportedCall(source, {"CANDIDATE": self.function, **self.objects}, why)

    @property
    def parameters(self) -> list[str]:
        return list(dict.fromkeys(self.names.values()))

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        given = [self._argument(each) for each in args]
        given += [f"{name}={self._argument(each)}" for name, each in kwargs.items()]
        return f"output = culprit.CANDIDATE({', '.join(given)})"

    def _argument(self, value: Any) -> str:
        try:
            return literal(value, self.names)
        except TypeError:
            self.objects[name := f"ARGUMENT_{len(self.objects) + 1}"] = value
            return f"culprit.{name}"


def places(value: Any, code: str = "output", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The arrays and numbers in what a function returned, each with the code that reaches it."""
    if hasattr(value, "__array__") or isinstance(value, int | float):
        yield code, value
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from places(part, f"{code}[{key!r}]", depth)
    elif trees.is_object(value) and depth < 4:
        for name, part in getattr(value, "__dict__", {}).items():
            yield from places(part, f"{code}.{name}", depth + 1)


def _copied(value: Any) -> Any:
    return writable_copy(value.detach()) if isinstance(value, Tensor) else value
