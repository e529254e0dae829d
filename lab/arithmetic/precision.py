"""`lab.Precision`: an arithmetic for each submodule or node."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from pydantic import ConfigDict
from torch import Tensor

from lab.arithmetic.weights import WeightFormat, is_matrix
from lab.errors import LabError
from lab.files.paths import AnyPath
from lab.files.reading import reading
from lab.files.writing import atomic_write
from lab.formats import INTEGER_BITS, BlockFormat
from lab.formats.grouped import WeightSpec
from lab.requests import Arithmetic, get_arithmetic
from lab.requests.base import suggestion
from lab.requests.catalogue import split_weights

_T = TypeVar("_T")


class Precision(Arithmetic):
    """A default arithmetic, and others for some submodules or ONNX nodes.

    `Precision("fp16", {"head": "fp32", "*.norm": "fp32"})`. A name covers all that is inside it,
    the innermost name wins, and `*` stands for any text. `weights` gives submodules a format in
    which their matrices are stored, such as `{"": "int4", "head": "int8"}`; "" is the whole model,
    and None leaves a submodule's as they are.

    It goes wherever an `Arithmetic` does. The fields of one are here those of its coarsest member.
    """

    model_config = ConfigDict(revalidate_instances="never")

    default: Arithmetic
    overrides: dict[str, Arithmetic]
    weights: dict[str, str | None]

    def __init__(
        self,
        default: Any,
        overrides: Mapping[str, Any] | None = None,
        weights: Mapping[str, str | None] | None = None,
    ) -> None:
        usual = _plain(default)
        others = {name: _plain(each) for name, each in _by_name("overrides", overrides).items()}
        formats = _by_name("weights", weights)
        for format in filter(None, formats.values()):
            WeightFormat.of(format)
        members = dict.fromkeys(each.name for each in (usual, *others.values()))
        stored = "/".join(dict.fromkeys(filter(None, formats.values())))
        name = f"mixed {'/'.join(members)}"
        if stored:
            name = f"{name if others else usual.name}, weights {stored}"
        fields = {**dict(coarsest([usual, *others.values()])), "name": name[:80]}
        super().__init__(**fields, default=usual, overrides=others, weights=formats)

    def of(self, *names: str) -> Arithmetic:
        """The arithmetic of a submodule. For a node, give its name and then its module's."""
        return _look_up(self.overrides, names, self.default)

    def within(self, scopes: Iterable[str]) -> Arithmetic:
        """What some submodules use: one arithmetic, if they agree."""
        used = {scope: self.of(scope) for scope in scopes}
        if len(set(used.values())) > 1:
            return Precision(coarsest(used.values()), used)
        return next(iter(used.values()), self.default)

    def of_nodes(self, modules: Mapping[str, str]) -> Precision:
        """The same with an entry for each node of a graph, given the submodule of each."""
        if self.weights:
            raise LabError("weights: these are for modules. lab.plan quantises an ONNX file's.")
        self.require([*modules, *modules.values()])
        return Precision(self.default, {name: self.of(name, of) for name, of in modules.items()})

    def weight_spec(self, name: str) -> WeightSpec | None:
        format = _look_up(self.weights, [name], None)
        return WeightSpec.of(format) if format else self.of(name).weight_spec(name)

    def format_of(self, name: str, weight: Tensor) -> WeightFormat | None:
        """The format in which the parameter of this name is stored, if it has one."""
        format = _look_up(self.weights, [name], None)
        return WeightFormat.of(format) if format and is_matrix(weight) else None

    def stored(self, name: str, weight: Tensor) -> Tensor:
        """The values that the parameter of this name decodes to."""
        format = self.format_of(name, weight)
        return format.rounded(weight) if format else weight

    def require(self, names: Collection[str]) -> None:
        """Refuse an entry that is none of these names, since it would silently change nothing."""
        known = {parent for name in names for parent in _lineage(name)}
        for key in (*self.overrides, *self.weights):
            if key not in known and not any(_fits(name, key) for name in known):
                hint = suggestion(key, sorted(known - {""}))[:300] if known - {""} else ""
                raise LabError(f"Precision: the model has no part called {key!r}. {hint}".strip())

    def replace(self, **changes: Any) -> Precision:
        """A copy with another `default`, or other `overrides` or `weights`."""
        return Precision(**self.to_dict() | changes)

    def to_dict(self) -> dict[str, Any]:
        """The arguments that make it, as values that JSON can hold."""
        overrides = {name: _spelled(each) for name, each in self.overrides.items()}
        return {"default": _spelled(self.default), "overrides": overrides, "weights": self.weights}

    def save(self, path: AnyPath) -> None:
        """Write it as JSON."""
        atomic_write(path, json.dumps(self.to_dict(), indent=2).encode())

    @classmethod
    def load(cls, path: AnyPath) -> Precision:
        """The Precision that `save` wrote."""
        with reading(path) as source:
            try:
                return cls(**json.loads(source.read_bytes()))
            except (TypeError, json.JSONDecodeError, UnicodeError):
                raise LabError("It is no saved Precision. Give a file that `save` wrote.") from None

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return "Precision({default!r}, {overrides!r}, weights={weights!r})".format(**self.to_dict())


def declared_arithmetic(given: Any) -> Arithmetic:
    """`get_arithmetic` for a model, where `int4` or `bf16+nf4` also names its weights' format."""
    arithmetic, weights = split_weights(given)
    return Precision(arithmetic, weights={"": weights.name}) if weights else arithmetic


def coarsest(arithmetics: Iterable[Arithmetic]) -> Arithmetic:
    """The one that stores least precisely, and among those the one with the coarsest operands."""

    def bits(arithmetic: Arithmetic) -> tuple[float, ...]:
        format = arithmetic.operand_format
        element = format.element if isinstance(format, BlockFormat) else format
        operands = element.mantissa_bits if element else INTEGER_BITS[arithmetic.operands] - 1
        return arithmetic.storage_format.mantissa_bits, operands, -arithmetic.accumulator_roundoff

    return min(arithmetics, key=bits)


def _plain(given: Any) -> Arithmetic:
    if isinstance(given, Precision):
        raise LabError("A Precision cannot hold another. Name its submodules in the outer one.")
    return get_arithmetic(given)


def _by_name(field: str, given: Mapping[str, _T] | None) -> dict[str, _T]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise LabError(f"{field}: give a dict by submodules' or nodes' names, not {given!r:.80}.")
    return dict(given)


def _spelled(arithmetic: Arithmetic) -> Any:
    return arithmetic.model_dump(mode="json") if arithmetic.evidence == "user" else arithmetic.name


def _look_up(table: Mapping[str, _T], names: Iterable[str], default: _T) -> _T:
    patterns = [key for key in table if "*" in key]
    for name in (parent for each in names for parent in _lineage(each) if parent):
        for key in (name, *(pattern for pattern in patterns if _fits(name, pattern))):
            if key in table:
                return table[key]
    return table.get("", default)


def _fits(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def _lineage(name: str) -> Iterator[str]:
    """A name, and then those of its parents, up to the model's own empty one."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""
