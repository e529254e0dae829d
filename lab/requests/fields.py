"""A request's fields as a form and an address see them: flat, and each value a text."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from lab.requests.arithmetic import Arithmetic
from lab.requests.base import Request, Settings
from lab.requests.catalogue import ARITHMETICS

UNSET = "not set"


@dataclasses.dataclass(frozen=True, slots=True)
class Field:
    """One setting. That of a nested `Settings` has a dotted path."""

    path: str
    title: str
    help: str
    group: str
    types: frozenset[Any]  # what the value, or each of several, may be besides an option
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # by their text
    optional: bool = False
    several: bool = False
    suffixes: tuple[str, ...] = ()  # not empty for a file
    switches: type[Settings] | None = None  # for nested settings that may be None: on or off

    def to_text(self, value: Any) -> str:
        """A JSON value as an address holds it: `2`, `bf16,fp16`, and JSON where that is unclear."""
        if not isinstance(value, list):
            return _text(value)
        texts = [_text(item) for item in value]
        plain = all(text == text.strip() and text and not set(text) & set(",[{") for text in texts)
        return ",".join(texts) if plain and (value or not self.optional) else _json(value)

    def to_value(self, text: str) -> Any:
        """The inverse of `to_text`. What cannot be read stays text, for validation to refuse."""
        if not text.strip() and self.optional:
            return None
        if not self.several:
            return self.item(text)
        if isinstance(value := _parsed(text), list | dict):
            return value if isinstance(value, list) else [value]
        return [self.item(part.strip()) for part in text.strip("() ").split(",") if part.strip()]

    def item(self, text: str) -> Any:
        """A single value from its text."""
        if text in self.options:
            return self.options[text]
        return text if self.types <= {str} else _parsed(text)

    def items(self, text: str) -> list[str]:
        """The texts of several values."""
        return list(dict.fromkeys(_text(item) for item in self.to_value(text) or ()))

    def label(self, text: str) -> str:
        """An option as it is offered."""
        if isinstance(value := self.item(text), dict):
            return f"{value.get('name', 'custom')} · user"
        if text in ARITHMETICS and self.offers_arithmetics:
            return graded(text)
        return text or UNSET

    @property
    def offers_arithmetics(self) -> bool:
        """A list of formats has "fp16" too, but it lacks the arithmetics that are no format."""
        return Arithmetic in self.types or ARITHMETICS.keys() <= self.options.keys()


def graded(name: str) -> str:
    """An arithmetic's name with the grade of its evidence."""
    return f"{name} · {ARITHMETICS[name].evidence}"


def fields_of(cls: type[Settings]) -> dict[str, Field]:
    """Every field by its path, in the order of the class."""
    return {field.path: field for field in _walk(cls, "", "")}


def to_texts(settings: Settings) -> dict[str, str]:
    """The text of every field."""
    values = settings.model_dump(mode="json")
    texts = {}
    for path, field in fields_of(type(settings)).items():
        holder, name = _holder(values, path)
        texts[path] = field.to_text(holder[name] is not None if field.switches else holder[name])
        if field.switches:
            holder[name] = holder[name] or field.switches().model_dump(mode="json")
    return texts


def to_values(cls: type[Settings], texts: Mapping[str, str]) -> dict[str, Any]:
    """What to construct the class from, given the text of every field."""
    values: dict[str, Any] = {}
    for path, field in fields_of(cls).items():
        if is_switched_on(path, texts):
            holder, name = _holder(values, path)
            value = field.to_value(texts[path])
            if field.switches and isinstance(value, bool):
                value = {} if value else None
            holder[name] = value
    return values


def is_switched_on(path: str, texts: Mapping[str, str]) -> bool:
    """False for a field inside nested settings that are off."""
    return texts.get(path.rpartition(".")[0], "true") == "true"


def changed(cls: type[Settings], texts: Mapping[str, str]) -> dict[str, str]:
    """The texts that are not the default's, but for those that are switched off."""
    defaults = to_texts(cls())
    return {
        path: text
        for path, text in texts.items()
        if text != defaults[path] and is_switched_on(path, texts)
    }


def shown_groups(
    request: Request, fields: Iterable[Field], texts: Mapping[str, str], also: Collection[str] = ()
) -> dict[str, list[Field]]:
    """The fields that have an effect, and those in `also`, by their group.

    Common fields come first, then the request's own groups, then those that it inherits.
    """
    groups: dict[str, list[Field]] = {}
    for field in fields:
        applies = request.applies(field.path.partition(".")[0]) and request.applies(field.path)
        if (applies or field.path in also) and is_switched_on(field.path, texts):
            groups.setdefault(field.group, []).append(field)

    def generality(group: str) -> int:
        head = groups[group][0].path.partition(".")[0]
        bases = type(request).__mro__
        return sum(head in getattr(base, "model_fields", ()) for base in bases) if group else 0

    return {group: groups[group] for group in sorted(groups, key=generality)}


def _walk(cls: type[Settings], prefix: str, outer_group: str) -> Iterator[Field]:
    cls.model_rebuild()
    for name, info in cls.model_fields.items():
        hints: dict[str, Any] = info.json_schema_extra or {}  # type: ignore[assignment]
        title, group = info.title or name, outer_group or hints.get("group", "")
        path, about = prefix + name, info.description or ""
        members = list(_members(info.annotation))
        nested, *others = (member for member in members if member is not NoneType)
        if not others and isinstance(nested, type) and issubclass(nested, Settings):
            group = group or title
            if NoneType in members:
                yield Field(path, title, about, group, frozenset({bool}), switches=nested)
            yield from _walk(nested, f"{path}.", group)
            continue
        lists = [member for member in members if get_origin(member) in (tuple, list)]
        items = [item for each in lists for arg in get_args(each) for item in _members(arg)]
        kinds = [kind for kind in items or members if kind not in (NoneType, ...)]
        literals = [v for kind in kinds if get_origin(kind) is Literal for v in get_args(kind)]
        yield Field(
            path=path,
            title=title,
            help=about,
            group=group,
            types=frozenset(kind for kind in kinds if get_origin(kind) is not Literal),
            options={_text(value): value for value in (*literals, *hints.get("options", ()))},
            optional=NoneType in members,
            several=bool(lists),
            suffixes=tuple(hints.get("suffixes", ())),
        )


def _members(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _members(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    else:
        yield annotation


def _holder(values: dict[str, Any], path: str) -> tuple[dict[str, Any], str]:
    *outer, name = path.split(".")
    for step in outer:
        values = values.setdefault(step, {})
    return values, name


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
