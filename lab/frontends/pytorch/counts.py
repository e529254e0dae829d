"""The Python numbers that a call changes in its modules or arguments, such as a position."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.modules import Modules


@dataclass(frozen=True)
class Counts:
    """Every such number, as one call found it and as it left it."""

    before: Mapping[str, float] = field(default_factory=dict)
    after: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def watched(cls, modules: Modules, inputs: Inputs, arguments: Any) -> Callable[[], Counts]:
        """A function to call once the modules have run on these arguments."""

        def numbers() -> dict[str, float]:
            return modules.numbers() | inputs.numbers(arguments)

        before = numbers()
        return lambda: cls(before, numbers())

    @property
    def changed(self) -> list[str]:
        return [
            name for name, now in self.after.items() if repr(self.before.get(name)) != repr(now)
        ]

    def step(self, name: str) -> float:
        """How far the call moved one."""
        return self.after[name] - self.before.get(name, 0)
