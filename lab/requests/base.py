"""What every request shares: validation in plain words, and hints for its form."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lab.errors import LabError

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)

_OPENING = {
    "model": "load the model {}, and download it if it is not on this machine",
    "code": "run the Python in {}",
}
_PRETRAINED = {"resnet18": "download ResNet-18 (47 MB), if it is not on this machine"}


def setting(default: Any, title: str, help: str, *, group: str = "", **limits: Any) -> Any:
    """A field with a name and a line of help. On a page, each `group` folds away.

    `limits` are pydantic's, such as `ge=1`. These guide the form:

    - `options`: the names to offer for a free text, or for a tuple of them.
    - `suffixes` makes the field a file. A page fills it only from an upload, never from an address.
    - `data_of`: the file holds the weights of that field's model, and a page takes both in one box.
    - `opens`: the text names a `"model"` on the hub or in the app's folder, or `"code"` in that
      folder. A page offers those that it finds, and opens one only after a click.
    """
    extra: dict[str, Any] = {"group": group}
    extra.update((key, limits.pop(key)) for key in ("data_of", "opens") if key in limits)
    extra.update((key, list(limits.pop(key))) for key in ("options", "suffixes") if key in limits)
    return Field(default, title=title, description=help, json_schema_extra=extra, **limits)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = list(known)
    close = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."


class _PlainErrors(ModelMetaclass):
    # Here and not in __init__, which pydantic would also call for nested settings.
    def __call__(cls, *args: Any, **fields: Any) -> Any:
        try:
            return super().__call__(*args, **fields)
        except ValidationError as error:
            raise LabError(_explain(error, cls)) from None


class Settings(BaseModel, metaclass=_PlainErrors):
    """Immutable, validated values. A bad one raises a `LabError` that names its field."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})


class Request(Settings):
    """What to run. A subclass that sets `kind` can be read from a file, a dict or an address."""

    kinds: ClassVar[dict[str, type[Request]]] = {}
    kind: ClassVar[str]
    title: ClassVar[str]
    presets: ClassVar[Mapping[str, Preset]] = {}

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "kind" in vars(cls):
            Request.kinds[cls.kind] = cls

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> Request:
        """The request that `to_dict` wrote. A `preset` key supplies the fields not given."""
        values = {str(key): value for key, value in fields.items()}
        kind = str(values.pop("kind", ""))
        if kind not in Request.kinds:
            problem = f"{kind!r} is no kind of request" if kind else "the request names none"
            raise LabError(f"kind: {problem}. {suggestion(kind, Request.kinds)}")
        cls = Request.kinds[kind]
        if name := str(values.pop("preset", "")):
            if name not in cls.presets:
                raise LabError(f"preset: {kind} has no {name!r}. {suggestion(name, cls.presets)}")
            values = {**cls.presets[name].fields, **values}
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Every field, as values that JSON can hold."""
        return {"kind": self.kind, **self.model_dump(mode="json")}

    @model_validator(mode="after")
    def _has_no_empty_path(self) -> Self:
        """An unset shell variable must not turn a check into one of the built-in example."""
        for name in self.file_fields():
            if getattr(self, name) == "":
                raise ValueError(f"{name}: the path is empty. Give the name of a file.")
        return self

    def with_files(self, change: Callable[[str], str]) -> Self:
        """A copy in which `change` has been applied to every path that the request names."""
        paths = {name: getattr(self, name) for name in self.file_fields()}
        return self.model_copy(update={name: change(path) for name, path in paths.items() if path})

    @classmethod
    def file_fields(cls) -> list[str]:
        """The fields that hold a path."""
        return [name for name in cls.model_fields if cls.hint(name, "suffixes")]

    @classmethod
    def hint(cls, field: str, name: str) -> Any:
        """What `setting` was told about a field's form, or None."""
        hints = cls.model_fields[field].json_schema_extra
        return hints.get(name) if isinstance(hints, dict) else None

    @classmethod
    def effects_of(cls, settings: Iterable[tuple[str, Any]]) -> frozenset[str]:
        """The `effects` of these values of its fields."""
        found = set()
        for field, value in settings:
            if value and field in cls.model_fields and (opens := cls.hint(field, "opens")):
                found.add(_OPENING[opens].format(value))
            elif isinstance(value, str) and value in _PRETRAINED:
                found.add(_PRETRAINED[value])
        return frozenset(found)

    @property
    def effects(self) -> frozenset[str]:
        """What it does besides computing, such as a download. A page asks before it does so."""
        return self.effects_of(self)

    def applies(self, field: str) -> bool:
        """Whether a field has any effect, given the others. A page hides one that has none."""
        return True

    @property
    def runs_code(self) -> bool:
        """Whether it executes a file that it names, which no upload or address may ask for."""
        return False

    @property
    def is_self_contained(self) -> bool:
        """Whether its settings and file fields are all it reads, so that a result can be reused."""
        opened = (value for field, value in self if self.hint(field, "opens"))
        return not (self.runs_code or any(opened))


class Preset(Settings):
    """A request worth looking at, and what it shows."""

    title: str
    about: str
    fields: dict[str, Any]
    upstream: bool = False  # reproduces a test of MindSpore or PaddlePaddle


def _fields_at(annotation: Any, path: list[str]) -> list[str]:
    """The fields of the settings that a path leads to, through unions and tuples."""
    fields = getattr(annotation, "model_fields", None)
    if fields is None:
        return [name for member in get_args(annotation) for name in _fields_at(member, path)]
    return (
        _fields_at(fields[path[0]].annotation, path[1:])
        if path and path[0] in fields
        else [*fields]
    )


def _explain(error: ValidationError, settings: Any) -> str:
    problems: dict[str, str] = {}
    # Of a union's complaints, that the value is no text says least.
    details = sorted(error.errors(), key=lambda detail: detail["type"] == "string_type")
    for detail in details:
        # A union adds its members' type names to the location.
        path = [p for p in detail["loc"] if isinstance(p, str) and p.isidentifier() and p.islower()]
        field = ".".join(p for p in path if p not in ("int", "float", "str", "bool"))
        if detail["type"] == "extra_forbidden":
            stranger = str(detail["loc"][-1])
            outer = path[:-1] if path[-1:] == [stranger] else path
            field = ".".join([*outer, stranger])
            text = f"there is no such setting. {suggestion(stranger, _fields_at(settings, outer))}"
        elif detail["type"] == "value_error":
            text = str(detail["ctx"]["error"])
        elif detail["type"] == "missing":
            text = "this setting is required"
        else:
            text = f"{detail['msg'].removeprefix('Input ')}, but is {detail['input']!r:.80}"
        if detail["type"] == "string_type" and any(key.startswith(field) for key in problems):
            continue
        problems.setdefault(field, text if text.endswith((".", "?")) else f"{text}.")
    return " ".join(f"{field}: {text}" if field else text for field, text in problems.items())
