"""A form made from a request's fields. The tab holds its state, and the address shows that."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from lab.errors import LabError
from lab.files.local import listing
from lab.jobs.uploads import Uploads
from lab.jobs.visitors import Place, Query
from lab.report.text import markdown_literal
from lab.requests import Arithmetic, Request
from lab.requests.base import suggestion
from lab.requests.fields import Field, changed, fields_of, shown_groups, to_texts, to_values
from lab.ui import session, uploads
from lab.ui.notices import show_help
from lab.ui.own_arithmetic import describe_arithmetic
from lab.ui.site import PAGES
from lab.ui.widgets import choice, widget

_R = TypeVar("_R", bound=Request)
_PRESET = "preset"

Offers = Mapping[str, Collection[str]]  # more options for some fields, known only to this server


def form(
    cls: type[_R],
    skip: Collection[str] = (),
    examples: DeltaGenerator | None = None,
    offers: Offers | None = None,
) -> _R:
    """Draw the form and give its request. If that is bad, a `LabError` follows the drawing.

    Fields in `skip` are not drawn. `examples` is another place for the choice of example.
    """
    with session.showing() as place:
        state = _Form(cls, skip, place.settings)
        for path, names in {**_in_app_folder(cls), **(offers or {})}.items():
            field = state.fields[path]
            state.fields[path] = replace(field, options={**{n: n for n in names}, **field.options})
        with examples or st.container():
            state.draw_presets()
        return state.draw()


def address_of(request: Request) -> dict[str, str]:
    """The query that opens a request on its page. The page asks for any files that it names."""
    return changed(type(request), to_texts(request))


def link_to(request: Request, label: str, held: Uploads | None = None) -> None:
    """A link to the request's own page, with its settings filled in."""
    uploads.refuse_code(request)
    # With no query at all, the page would open as it was left.
    query = Place(address_of(request), held).query or {_PRESET: ""}
    icon = ":material/play_arrow:"
    st.page_link(
        PAGES[request.kind].script, label=markdown_literal(label), icon=icon, query_params=query
    )


def current_texts(cls: type[Request]) -> dict[str, str]:
    """The text of every field as the page stands, which may be later than what it last drew."""
    settings, fields = session.place().settings, fields_of(cls)
    preset = cls.presets.get(settings.get(_PRESET, ""))
    known = {path: text for path, text in settings.items() if path in fields}
    outer = (fields.get(path.rpartition(".")[0]) for path in known)
    implied = {switch.path: "true" for switch in outer if switch}
    return to_texts(cls(**preset.fields) if preset else cls()) | implied | known


def settings_with(cls: type[Request], path: str, text: str) -> Query:
    """The page's settings, with one changed."""
    return changed(cls, current_texts(cls) | {path: text})


def change(cls: type[Request], path: str, text: str) -> None:
    """Change one of the page's settings."""
    session.go_to(settings_with(cls, path, text))


def _in_app_folder(cls: type[Request]) -> Offers:
    offers = {}
    for field in cls.model_fields:
        match cls.hint(field, "opens"):
            case "model":
                offers[field] = [path.parent.as_posix() for path in listing("config.json")]
            case "code":
                offers[field] = [path.as_posix() for path in listing("*.py")]
    return offers


class _Form(Generic[_R]):
    """Streamlit can bind widgets to the address, but it drops a bad value without a word."""

    def __init__(self, cls: type[_R], skip: Collection[str], settings: Query) -> None:
        self.cls, self.fields, self.texts = cls, fields_of(cls), current_texts(cls)
        # Mail and chat tools add utm_ parameters to links.
        self.given = {name: text for name, text in settings.items() if not name.startswith("utm_")}
        self.preset = self.given.pop(_PRESET, "")
        # A model's box takes its data file too, so the field for that has no box of its own.
        self.models = {f: model for f in cls.model_fields if (model := cls.hint(f, "data_of"))}
        self.skip = {*skip, *self.models}
        self.boxes = {
            path: self._box(field)
            for path, field in self.fields.items()
            if field.suffixes and path not in self.models
        }

    def draw_presets(self) -> None:
        titles = {"": "Default"} | {name: p.title for name, p in self.cls.presets.items()}
        is_untouched = not self.given and self.preset in titles
        choice(
            "Example",
            titles,
            self._key(_PRESET),
            self.preset if is_untouched else None,
            lambda preset: session.go_to({_PRESET: preset} if preset else {}, boxes={}),
            placeholder="Your own settings",
            help="Sets every field below. Choose the default to start again.",
        )
        if self.preset and is_untouched:
            show_help(self.cls.presets[self.preset].about)

    def draw(self) -> _R:
        last_valid = self._key("last valid")
        try:
            request = self._request()
        except LabError:
            session.tab().supersede()
            # The field to mend must be in view, and the others should stay where they were.
            self._draw(st.session_state.get(last_valid, self.cls()), also=self.given)
            raise
        st.session_state[last_valid] = request
        self._draw(request, also=[path for path, box in self.boxes.items() if box.wanted])
        return request

    def _request(self) -> _R:
        if self.preset and self.preset not in self.cls.presets:
            offer = suggestion(self.preset, self.cls.presets) if self.cls.presets else ""
            raise LabError(f"preset: this page has no {self.preset!r}. {offer}")
        for path in self.given:
            if path not in self.fields:
                offer = suggestion(path, self.fields)
                raise LabError(f"{path}: the address names no such setting. {offer}")
        files = {path: box.path() for path, box in self.boxes.items() if box.wanted}
        files |= {data: self.boxes[model].data_path() for data, model in self.models.items()}
        return self.cls(**to_values(self.cls, self.texts | files))

    def _draw(self, request: _R, also: Collection[str]) -> None:
        """What is hidden keeps an empty place, as a box that moves drops an upload under way."""
        offered = [f for f in self.fields.values() if f.path.partition(".")[0] not in self.skip]
        shown = shown_groups(request, offered, self.texts, also)
        for group, fields in shown_groups(request, offered, {}, also=self.fields).items():
            if group not in shown:
                st.empty()
                continue
            has_file = any(field.suffixes and self.given.get(field.path) for field in fields)
            key = self._key(f"[{group}]")
            with st.expander(group, has_file, key=key) if group else st.container():
                for field in fields:
                    if field in shown[group]:
                        self._draw_field(field)
                    else:
                        st.empty()

    def _draw_field(self, field: Field) -> None:
        key, text = self._key(field.path), self.texts[field.path]
        on_change = partial(change, self.cls, field.path)
        if field.suffixes:
            self.boxes[field.path].draw()
        elif Arithmetic in field.types:
            with st.container():
                widget(field, key, text, on_change)
                describe_arithmetic(field, key, text, on_change)
        else:
            widget(field, key, text, on_change)

    def _box(self, field: Field) -> uploads.Box:
        wanted, put = self.texts[field.path], partial(settings_with, self.cls, field.path)
        return uploads.Box(field.path, field.title, field.help, field.suffixes, wanted, put)

    def _key(self, name: str) -> str:
        return f"{self.cls.kind}.{name}"
