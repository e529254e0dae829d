"""A request's fields as widgets. Each holds a text, even a bad one, for the request to judge."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import ipywidgets

from lab.errors import LabError
from lab.requests import Request
from lab.requests.fields import UNSET, Field, changed, fields_of, shown_groups, to_texts, to_values

_DEFAULT, _OWN = "Default", "Your own settings"
_COLUMNS = {"grid_template_columns": "repeat(auto-fill, minmax(21em, 1fr))", "width": "100%"}


class _Control(NamedTuple):
    """The widget that holds a field's value, and how that value and the field's text convert."""

    widget: Any
    from_text: Callable[[str], Any] = str
    to_text: Callable[[Any], str] = str.strip


class Form(ipywidgets.VBox):
    """A menu of examples, and a tab for each group of fields."""

    def __init__(self, request: Request, on_change: Callable[[], None]) -> None:
        self._class, self._on_change, self._is_filling = type(request), on_change, False
        self._fields, self._texts = fields_of(self._class), to_texts(request)
        self._controls = {path: _control(field) for path, field in self._fields.items()}
        self._rows = {path: _row(self._fields[path], c) for path, c in self._controls.items()}
        groups = shown_groups(request, self._fields.values(), {}, also=self._fields)
        self._sections = {
            title: ipywidgets.GridBox([self._rows[field.path] for field in fields], layout=_COLUMNS)
            for title, fields in groups.items()
        }
        titles = {preset.title: name for name, preset in self._class.presets.items()}
        self.examples = ipywidgets.Dropdown(
            description="Example",
            options=[(_OWN, _OWN), (_DEFAULT, _DEFAULT), *titles.items()],
            value=_DEFAULT if self._texts == to_texts(self._class()) else _OWN,
            layout={"width": "auto"},
        )
        self._tabs = ipywidgets.Tab()
        super().__init__([self.examples, self._tabs])
        self._fill(request)
        self.examples.observe(self._start_from, "value")
        for path, control in self._controls.items():
            control.widget.observe(partial(self._receive, path), "value")

    def __getitem__(self, path: str) -> Any:
        """The widget of a field, such as `stride` or `quantiser.bits`."""
        return self._controls[path].widget

    def is_shown(self, path: str) -> bool:
        """Whether a field is on offer. One that has no effect, given the others, is not."""
        return bool(self._rows[path].layout.display != "none")

    def read(self) -> Request:
        """The request that the fields describe, or a LabError that names the bad one."""
        try:
            self._last_valid = self._class(**to_values(self._class, self._texts))
        except LabError:
            # The field to mend may be one that the last valid request had no use for.
            self._show_what_applies(also=changed(self._class, self._texts))
            raise
        self._show_what_applies()
        return self._last_valid

    def _fill(self, request: Request) -> None:
        self._last_valid, self._texts, self._is_filling = request, to_texts(request), True
        for path, control in self._controls.items():
            control.widget.value = control.from_text(self._texts[path])
        self._is_filling = False
        self._show_what_applies()

    def _show_what_applies(self, also: Collection[str] = ()) -> None:
        groups = shown_groups(self._last_valid, self._fields.values(), self._texts, also)
        shown = {field.path for fields in groups.values() for field in fields}
        for path, row in self._rows.items():
            row.layout.display = None if path in shown else "none"
        tabs = self._tabs
        sections = tuple(section for title, section in self._sections.items() if title in groups)
        if sections != tabs.children:
            opened = tabs.children[tabs.selected_index or 0] if tabs.children else None
            tabs.children = sections
            tabs.titles = [title or "Main" for title in self._sections if title in groups]
            tabs.selected_index = sections.index(opened) if opened in sections else 0

    def _receive(self, path: str, change: Any) -> None:
        if not self._is_filling:
            self._texts[path] = self._controls[path].to_text(change.new)
            self.examples.value = _OWN
            self._on_change()

    def _start_from(self, change: Any) -> None:
        if change.new != _OWN:
            fields = {} if change.new == _DEFAULT else self._class.presets[change.new].fields
            self._fill(self._class(**fields))
            self._on_change()


def _control(field: Field) -> _Control:
    look = {"tooltip": field.help, "layout": {"width": "auto", "flex": "1", "min_width": "0"}}
    if field.options and field.several:
        tags = ipywidgets.TagsInput(allow_duplicates=False, **look)
        return _Control(tags, field.items, lambda items: field.to_text([*map(field.item, items)]))
    look |= {"description": field.title, "style": {"description_width": "9em"}}
    if field.options and not field.types:
        options = ["", *field.options] if field.optional else [*field.options]
        return _Control(ipywidgets.Dropdown(options=_labelled(field, options), **look))
    if field.types == {bool} and not field.optional:
        return _Control(
            ipywidgets.Checkbox(indent=False, **look), lambda text: text == "true", field.to_text
        )
    # Numbers are typed as text too, since a number box drops what it cannot read without a word.
    hint = "the path of a file" if field.suffixes else UNSET if field.optional else ""
    return _Control(ipywidgets.Text(placeholder=hint, continuous_update=False, **look))


def _row(field: Field, control: _Control) -> Any:
    """A field's widget. One that takes names besides its options gets a menu of those."""
    widget = control.widget
    if not field.options or isinstance(widget, ipywidgets.Dropdown):
        return ipywidgets.HBox([widget])
    options = [("add" if field.several else "choose", ""), *_labelled(field, [*field.options])]
    menu = ipywidgets.Dropdown(options=options, tooltip=field.title, layout={"width": "6em"})

    def pick(change: Any) -> None:
        if change.new:
            menu.value = ""
            widget.value = (
                [*dict.fromkeys([*widget.value, change.new])] if field.several else change.new
            )

    menu.observe(pick, "value")
    if not field.several:
        return ipywidgets.HBox([widget, menu])
    layout = {"width": "9em", "justify_content": "flex-end", "display": "flex"}
    label = ipywidgets.Label(field.title, tooltip=field.help, layout=layout)
    return ipywidgets.HBox([label, widget, menu], layout={"grid_area": "auto / 1 / auto / -1"})


def _labelled(field: Field, options: list[str]) -> list[tuple[str, str]]:
    return [(field.label(option), option) for option in options]
