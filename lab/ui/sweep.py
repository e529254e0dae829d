"""The sweep page's own parts: what is swept, along which axes, and the way into one cell."""

from functools import partial
from typing import Any, NamedTuple

import streamlit as st

from lab.errors import LabError
from lab.jobs.sweep_cells import Store
from lab.jobs.sweep_result import describe_cell
from lab.jobs.visitors import Query
from lab.report.tables import gravest_first
from lab.requests import Request, Sweep
from lab.requests.fields import Field, changed, fields_of, to_texts, to_values
from lab.requests.sweep import NULL, tied, with_setting
from lab.results import Result, Table, saved
from lab.ui import session
from lab.ui.forms import address_of, current_texts, form
from lab.ui.layout import show
from lab.ui.notices import show_help
from lab.ui.running import run
from lab.ui.uploads import Box
from lab.ui.widgets import choice, controlled, picker, widget

_LAST_VALID = "sweep that was last valid"
_UNSWEPT = ("sweep", "check", "your_model", "plan")  # each runs many things by itself


class _Spot(NamedTuple):
    """Where a sweep names a file: in a field of its base, or at a position along an axis."""

    name: str
    position: int | None


def sweep_form() -> Sweep:
    """Draw the whole form and give its request. If that is bad, a `LabError` follows."""
    if not session.arrive().settings:
        session.go_to({"preset": next(iter(Sweep.presets))})
    top, middle = st.container(), st.container()
    with session.showing():
        try:
            sweep = st.session_state[_LAST_VALID] = form(Sweep, ("base", "axes"), examples=top)
        finally:
            shown = st.session_state.get(_LAST_VALID, Sweep())
            with middle:
                _draw_kind(shown)
                _draw_axes(shown)
            boxes = _boxes(shown).values()
            with st.expander("Files", any(box.wanted for box in boxes)) if boxes else st.empty():
                for box in boxes:
                    box.draw()
            _draw_base(shown)
    fields = dict(sweep)
    for spot, box in _boxes(sweep).items():
        if box.wanted:
            fields |= _with_file(fields, spot, box.path())
    # The base's own value of a file that an axis varies is never read, but must name an upload.
    files = set(sweep.base_type.file_fields())
    for axis, values in fields["axes"].items():
        named = next((value for value in values if value != NULL), None)
        fields["base"] = fields["base"] | dict.fromkeys(files.intersection(tied(axis)), named)
    return Sweep(**fields)


def show_cell(sweep: Sweep, result: Result) -> None:
    """Offer every cell, and show the full result of the one that is chosen."""
    table = result.exhibit("cells")
    assert isinstance(table, Table)
    each = (dict(zip(table.columns, row, strict=True)) for row in gravest_first(table).rows)
    rows = {int(row["Cell"] or 0): row for row in each}
    labels = {n: f"{n}: {describe_cell(sweep, n)} ({row['Verdict']})" for n, row in rows.items()}
    key = f"cell of {address_of(sweep)}"  # in another sweep, its number means another cell
    hint = "Choose one to see its heatmaps and causes"
    if (number := picker("Open a cell", labels, key, None, placeholder=hint)) is None:
        return
    if not (kept := rows[number]["Key"]):
        raise LabError(str(rows[number]["Answer"]))
    path = Store().path(str(kept))
    # The cache drops saved runs before it drops their rows.
    cell = saved.load(path) if path.is_file() else run(sweep.cell(number), key="cell")
    if cell is not None:
        show(cell, key="cell")


def _current(last_valid: Sweep) -> dict[str, Any]:
    """The base and axes as the page stands. They may be invalid for lack of a second file."""
    fields = to_values(Sweep, current_texts(Sweep))
    base, axes = fields["base"], fields["axes"]
    is_base = isinstance(base, dict) and base.get("kind") == last_valid.base_type.kind
    is_axes = isinstance(axes, dict) and all(isinstance(each, list) for each in axes.values())
    return fields if is_base and is_axes else last_valid.to_dict()


def _settings_with(**values: Any) -> Query:
    """Unchecked too, so that the form can say what is wrong with them."""
    fields = fields_of(Sweep)
    texts = {name: fields[name].to_text(value) for name, value in values.items()}
    return changed(Sweep, current_texts(Sweep) | texts)


def _boxes(sweep: Sweep) -> dict[_Spot, Box]:
    """One for each file of the base, or for each of its values if an axis varies it."""
    fields, current, boxes = fields_of(sweep.base_type), _current(sweep), {}

    def add(spot: _Spot, field: Field, title: str, value: Any) -> None:
        def settings_with(name: str) -> Query:
            return _settings_with(**_with_file(_current(sweep), spot, name))

        wanted = value if isinstance(value, str) and value != NULL else ""
        name = field.path if spot.position is None else f"{field.path}-{spot.position + 1}"
        boxes[spot] = Box(name, title, field.help, field.suffixes, wanted, settings_with)

    for path in sweep.base_type.file_fields():
        field = fields[path]
        if axis := next((axis for axis in current["axes"] if path in tied(axis)), None):
            for position, value in enumerate(current["axes"][axis]):
                add(_Spot(axis, position), field, f"{field.title}, {position + 1}", value)
        elif (value := current["base"].get(path)) or not sweep.base_type.hint(path, "data_of"):
            add(_Spot(path, None), field, field.title, value)
    return boxes


def _with_file(sweep: dict[str, Any], spot: _Spot, name: str) -> dict[str, Any]:
    """The one field of the sweep that changes if this spot names that file, or none."""
    if spot.position is None:
        return {"base": {**sweep["base"], spot.name: name or None}}
    values = list(sweep["axes"][spot.name])
    values[spot.position] = name or NULL
    return {"axes": {**sweep["axes"], spot.name: values}}


def _settings(sweep: Sweep) -> dict[str, Field]:
    """Those of the base that a page can set: no files, and none that the sweep sets itself."""
    taken = [field for name, field in sweep.dimensions.items() if getattr(sweep, name)]
    return {
        path: field
        for path, field in fields_of(sweep.base_type).items()
        if not (field.suffixes or field.switches or path in taken)
    }


def _draw_kind(sweep: Sweep) -> None:
    def start_again(kind: str) -> None:
        fresh = Sweep(base={"kind": kind})
        kept = {name: getattr(sweep, name) for name in sweep.dimensions if fresh.applies(name)}
        # Unchecked, so that the form can say what is wrong with it.
        session.go_to(address_of(fresh.model_copy(update={"goal": sweep.goal, **kept})), boxes={})

    chosen = sweep.base_type.kind
    titles = {k: cls.title for k, cls in Request.kinds.items() if k not in _UNSWEPT or k == chosen}
    about = "Every cell runs this page's request."
    choice("What to sweep", titles, "sweep.of", chosen, start_again, help=about)


def _draw_axes(sweep: Sweep) -> None:
    settings, base = _settings(sweep), Request.from_dict(sweep.base)
    texts = to_texts(base)

    def first_values(path: str) -> tuple[Any, ...]:
        field = settings[path]
        if bool in field.types:
            return False, True
        return tuple(field.options.values())[:4] or (field.to_value(texts[path]),)

    def choose(paths: list[str]) -> None:
        axes = {path: sweep.axes.get(path) or first_values(path) for path in paths}
        session.go_to(_settings_with(axes=axes))

    def set_values(axis: str, text: str) -> None:
        axes = {**_current(sweep)["axes"], axis: _axis_field(axis, settings).to_value(text)}
        session.go_to(_settings_with(axes={name: each for name, each in axes.items() if each}))

    varied = partial(
        st.multiselect,
        "Settings to vary",
        list(dict.fromkeys([*sweep.axes, *filter(base.applies, settings)])),
        default=list(sweep.axes),
        help="Each is an axis of the grid. The first runs across the verdict map.",
    )
    controlled(varied, "sweep.varied", list(sweep.axes), choose)
    for axis, values in sweep.axes.items():
        field = _axis_field(axis, settings)
        widget(field, f"sweep.axis.{axis}", field.to_text(list(values)), partial(set_values, axis))
    show_help(f"{sweep.size:,} {'cell' if sweep.size == 1 else 'cells'}")


def _axis_field(axis: str, settings: dict[str, Field]) -> Field:
    """A setting's field, made to take several values."""
    one = settings.get(axis)
    return Field(
        path=axis,
        title=f"Values of {axis}",
        help=f"{one.help if one else ''} Give several, such as 1,2,4.".strip(),
        group="",
        types=one.types if one else frozenset({float}),
        options=one.options if one else {},
        several=True,
    )


def _draw_base(sweep: Sweep) -> None:
    base = Request.from_dict(sweep.base)
    texts = to_texts(base)

    def change(field: Field, text: str) -> None:
        new = with_setting(_current(sweep)["base"], field.path, field.to_value(text))
        session.go_to(_settings_with(base=new))

    with st.expander("The other settings", key="sweep.others", on_change="rerun") as others:
        for path, field in _settings(sweep).items() if others.open else ():
            if path not in sweep.axes and base.applies(path.partition(".")[0]):
                widget(field, f"sweep.{base.kind}.{path}", texts[path], partial(change, field))
