"""The live objects behind a Result, which a reproducer is cut from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Origin:
    """What an entry point was given, and never what it computed.

    It is no part of a Result's value: all origins are equal, and a pickled one is empty.
    """

    entry_point: str = field(default="", compare=False)  # "check", "onnx", "op" or "dead device"
    given: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    is_lost: bool = field(default=False, compare=False)  # there was one, in another process

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), ("", {}, self.is_lost or bool(self.entry_point))

    def __deepcopy__(self, memo: object) -> Self:
        return self
