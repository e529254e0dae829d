"""The request that runs another over a grid of settings, arithmetics and seeds."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self, get_args

from pydantic import JsonValue, field_validator, model_validator
from pydantic_core import to_jsonable_python

from lab.errors import LabError
from lab.requests.arithmetic import Arithmetic
from lab.requests.base import Preset, Request, Settings, setting, suggestion
from lab.requests.catalogue import ARITHMETICS, get_arithmetic
from lab.requests.comparison import NATIVE_RUNNERS, OneOrMore

NULL = "null"  # on an axis it stands for None, for which TOML has no word

_CONV = {"kind": "conv_bn_fold", "variants": ["folded"], "height": 8, "width": 8, "steps": 0}
_PRESETS = {
    "range": Preset(
        title="Where does fp16 run out of range?",
        about="A summed smooth L1 of tiny and huge residuals. fp16 vanishes at one end and "
        "overflows at the other; bf16 is coarser, but holds.",
        fields={
            "base": {"kind": "smooth_l1", "reduction": "sum", "steps": 0},
            "axes": {"scale": [1e-5, 0.01, 1, 10, 10_000]},
            "arithmetics": ["fp32", "fp16", "bf16"],
        },
    ),
    "long_sums": Preset(
        title="How long a sum does each take?",
        about="A folded convolution with more and more channels. An fp32 accumulator does not "
        "mind; one that rounds every add to 16 bits does.",
        fields={
            "base": _CONV,
            "axes": {"in_channels": [4, 16, 64, 256]},
            "arithmetics": ["fp16", "bf16", "fp16-sequential", "bf16-sequential"],
        },
    ),
    "hidden_bug": Preset(
        title="Where does a wrong epsilon show?",
        about="The same bug is plain on data with little variance, and below rounding elsewhere.",
        fields={
            "base": {**_CONV, "mistake": "epsilon", "training": True},
            "axes": {"scale": [0.01, 1.0, 100.0]},
            "arithmetics": ["fp32", "fp16", "bf16"],
        },
    ),
}


class Cell(NamedTuple):
    """One run of a sweep, by its position along each dimension."""

    point: tuple[int, ...]  # along the axes
    arithmetic: int
    seed: int


class Sweep(Request):
    """One request over a grid of settings, arithmetics and seeds: where does it break?

    `axes` maps a setting to its values. A nested setting is named with a dot, and several that
    move together with commas: `"height,width"`.
    """

    kind = "sweep"
    title = "Sweep"
    presets: ClassVar[Mapping[str, Preset]] = _PRESETS

    base: dict[str, JsonValue] = setting(_CONV, "Base", "The request that every cell starts from.")
    axes: dict[str, tuple[JsonValue, ...]] = setting({}, "Axes", "Each setting and its values.")
    arithmetics: Annotated[tuple[str | Arithmetic, ...], OneOrMore] = setting(
        (),
        "Arithmetics",
        "Each is the one candidate of its cells. With none, the request keeps its own.",
        options=(*ARITHMETICS, *NATIVE_RUNNERS),
    )
    seeds: tuple[int, ...] = setting((), "Seeds", "Such as 0,1,2. The pictures show the worst.")
    goal: float = setting(
        0.01, "Error goal", "The RMS error of the outputs, as a share of their RMS.", gt=0
    )

    @field_validator("base", mode="before")
    @classmethod
    def _is_request(cls, base: Any) -> Any:
        if isinstance(base, Request):
            base = {"kind": base.kind, **base.model_dump(mode="json", exclude_defaults=True)}
        if not isinstance(base, Mapping):
            raise ValueError('give a request\'s settings, such as {"kind": "smooth_l1"}')
        request, fields = Request.from_dict(base), dict(base)
        if isinstance(request, Sweep):
            raise ValueError("a sweep cannot be swept. Add axes to it instead")
        if preset := fields.pop("preset", None):
            fields = {**request.presets[preset].fields, **fields}
        return to_jsonable_python(fields, fallback=str)

    @field_validator("axes", mode="before")
    @classmethod
    def _flat(cls, axes: Any) -> Any:
        return dict(_flatten(axes, "")) if isinstance(axes, Mapping) else axes

    @model_validator(mode="after")
    def _fits_base(self) -> Self:
        request = Request.from_dict(self.base)
        known = list(_paths(type(request), ""))
        varied = [path for axis in self.axes for path in tied(axis)]
        for path in varied:
            if path not in known:
                offer = suggestion(path, known)
                raise ValueError(f"axes: {request.kind} has no setting {path!r}. {offer}")
        for name, field in self.dimensions.items():
            if getattr(self, name):
                if field not in known:
                    raise ValueError(f"{name}: {request.kind} has no {field}. Leave them out.")
                varied.append(field)
        if twice := [path for path in varied if varied.count(path) > 1]:
            raise ValueError(f"axes: {twice[0]} is varied twice. Keep one.")
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of the axes, then of the arithmetics and the seeds."""
        return *map(len, self.axes.values()), len(self.arithmetics) or 1, len(self.seeds) or 1

    @property
    def size(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    def place(self, number: int) -> Cell:
        """Where a cell lies. They are numbered from 0, with the seed moving fastest."""
        if not 0 <= number < self.size:
            raise LabError(f"There is no cell {number}. Choose from 0 to {self.size - 1}.")
        index: list[int] = []
        for length in reversed(self.shape):
            number, position = divmod(number, length)
            index.insert(0, position)
        return Cell(tuple(index[:-2]), *index[-2:])

    def cell(self, number: int) -> Request:
        """The request of one cell. Settings that cannot go together raise a `LabError`."""
        place = self.place(number)
        fields: dict[str, Any] = dict(self.base)
        for (axis, values), position in zip(self.axes.items(), place.point, strict=True):
            for path in tied(axis):
                value = values[position]
                fields = with_setting(fields, path, None if value == NULL else value)
        if self.arithmetics:
            chosen, field = self.arithmetics[place.arithmetic], self.dimensions["arithmetics"]
            fields[field] = [chosen] if field == "candidates" else chosen
            if "formats" in self.base_type.model_fields and "formats" not in self.axes:
                # There the formats decide the verdict, and a candidate only measures sums.
                arithmetic = get_arithmetic(chosen)
                fields["formats"] = [(arithmetic.operand_format or arithmetic.storage_format).name]
        if self.seeds:
            fields["seed"] = self.seeds[place.seed]
        return Request.from_dict(fields)

    def with_files(self, change: Callable[[str], str]) -> Self:
        files = set(self.base_type.file_fields())

        def changed(names: list[str], value: Any) -> Any:
            is_path = isinstance(value, str) and value != NULL and files.intersection(names)
            return change(value) if is_path else value

        base = {name: changed([name], value) for name, value in self.base.items()}
        axes = {a: tuple(changed(tied(a), v) for v in values) for a, values in self.axes.items()}
        return self.model_copy(update={"base": base, "axes": axes})

    @property
    def base_type(self) -> type[Request]:
        """The kind of request that is swept."""
        return Request.kinds[str(self.base["kind"])]

    @property
    def runs_code(self) -> bool:
        return Request.from_dict(self.base).runs_code

    @property
    def effects(self) -> frozenset[str]:
        varied = [
            (path, value)
            for axis, values in self.axes.items()
            for path in tied(axis)
            for value in values
            if value != NULL
        ]
        return Request.from_dict(self.base).effects | self.base_type.effects_of(varied)

    @property
    def dimensions(self) -> dict[str, str]:
        """The settings of the base that `arithmetics` and `seeds` fill."""
        several = "candidates" in self.base_type.model_fields
        return {"arithmetics": "candidates" if several else "arithmetic", "seeds": "seed"}

    def applies(self, field: str) -> bool:
        return field not in self.dimensions or self.dimensions[field] in self.base_type.model_fields


def tied(axis: str) -> list[str]:
    """The settings that move together along an axis."""
    return [path.strip() for path in axis.split(",")]


def _flatten(axes: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """TOML reads a dotted name as a nested table."""
    for name, values in axes.items():
        if isinstance(values, Mapping):
            yield from _flatten(values, f"{prefix}{name}.")
            continue
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple | range) or not values:
            raise ValueError(f"{prefix}{name} needs a list of values, such as [1, 2, 4]")
        plain = to_jsonable_python(list(values[: 10**7]), fallback=str)
        yield f"{prefix}{name}", [NULL if value is None else value for value in plain]


def _paths(cls: type[Settings], prefix: str) -> Iterator[str]:
    for name, field in cls.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Settings) and kind is not Arithmetic:
                yield from _paths(kind, f"{prefix}{name}.")


def with_setting(fields: Mapping[str, Any], path: str, value: Any) -> dict[str, Any]:
    """A copy of a request's fields with one changed. A nested one has a dotted path."""
    name, _, rest = path.partition(".")
    return {**fields, name: with_setting(fields.get(name) or {}, rest, value) if rest else value}
