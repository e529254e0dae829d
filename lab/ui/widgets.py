"""The widget that suits a field. Each shows a text and reports a new one; it validates nothing."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import streamlit as st

from lab.report.text import markdown_literal
from lab.requests import EVIDENCE
from lab.requests.fields import UNSET, Field
from lab.ui import session

_T = TypeVar("_T")


class _Widget(NamedTuple):
    draw: Callable[..., Any]
    state: Any  # the text, in the widget's own type
    text_of: Callable[[Any], str]
    arguments: dict[str, Any]


@dataclass
class _Shown:
    value: Any
    generation: int = 0


def controlled(
    draw: Callable[..., Any], key: str, value: Any, on_change: Callable[[Any], None]
) -> None:
    """Draw a widget whose default is `value`, and report each change that the user makes, once.

    A browser sends all its widgets' values with every click and poll, and may not have heard of
    the latest yet. So a value that the user did not enter gets a new widget, under a new key.
    """
    widgets = session.tab().widgets
    shown = widgets.setdefault(key, _Shown(value))
    if shown.value != value:
        shown = widgets[key] = _Shown(value, shown.generation + 1)
    key = f"{key} {shown.generation}"

    def report(entered: Any) -> None:
        if entered != shown.value:
            shown.value = entered
            on_change(entered)

    # The value that it returns makes up for a callback that a quick second click cut off.
    report(draw(key=key, on_change=lambda: report(st.session_state.get(key, shown.value))))


def widget(field: Field, key: str, text: str, on_change: Callable[[str], None]) -> None:
    """Draw a field that holds `text`, even a bad one, so that the user can see it and mend it."""
    draw, state, text_of, arguments = _choose(field, text)
    key = f"{key}:{draw.__name__}"
    typed = session.tab().widgets.get(key)
    if typed and field.to_value(text_of(typed.value)) == field.to_value(text):
        state = typed.value  # the same, as the user spelt it
    labelled = partial(draw, markdown_literal(field.title), help=_help(field), **arguments)
    controlled(labelled, key, state, lambda entered: on_change(text_of(entered)))


def choice(
    title: str,
    labels: Mapping[Any, str],
    key: str,
    chosen: Any,
    on_change: Callable[[Any], None],
    **look: Any,
) -> None:
    """A `controlled` choice among labelled values. `chosen` may be None, for none of them."""
    index = None if chosen is None else list(labels).index(chosen)
    draw = partial(st.selectbox, title, labels, index, format_func=labels.__getitem__, **look)
    controlled(draw, key, chosen, on_change)


def picker(title: str, labels: Mapping[Any, str], key: str, default: _T, **look: Any) -> _T:
    """A choice among the parts of a result. It is kept for the next result that has that part.

    Streamlit's own box would go on showing the old label, so other labels make another box.
    """
    box, chosen = f"{key} {hash((*labels.items(), default))}", st.session_state.get(key)
    start = chosen if chosen in labels else default
    return st.selectbox(  # type: ignore[no-any-return]
        title,
        labels,
        index=list(labels).index(start) if start in labels else None,
        format_func=labels.__getitem__,
        key=box,
        on_change=lambda: st.session_state.update({key: st.session_state[box]}),
        **look,
    )


def _help(field: Field) -> str:
    lines = [markdown_literal(field.help)]
    if field.offers_arithmetics:
        lines.append("\nAfter an emulated arithmetic stands the grade of its evidence:")
        lines += [f"- **{grade}**: {meaning}" for grade, meaning in EVIDENCE.items()]
    return "\n".join(lines)


def _choose(field: Field, text: str) -> _Widget:
    if field.options:
        return _several_choices(field, text) if field.several else _one_choice(field, text)
    placeholder = {"placeholder": UNSET if field.optional else None}
    if field.types == {bool} and not field.optional and text in ("true", "false"):
        return _Widget(st.checkbox, text == "true", field.to_text, {"value": text == "true"})
    is_whole = re.fullmatch(r"-?\d{1,15}", text) or (field.optional and not text)
    if field.types == {int} and not field.several and is_whole:
        arguments = {"step": 1, "value": None if field.optional else int(text), **placeholder}
        return _Widget(st.number_input, int(text) if text else None, field.to_text, arguments)
    # Floats are typed as text, since a number input rounds what it shows and has no 1e-7.
    return _Widget(st.text_input, text, str.strip, {"value": text, **placeholder})


def _one_choice(field: Field, text: str) -> _Widget:
    arguments = _choices(field, [""] if field.optional else [], [text])
    arguments["index"] = arguments["options"].index(text)
    return _Widget(st.selectbox, text, field.to_text, arguments)


def _several_choices(field: Field, text: str) -> _Widget:
    chosen = field.items(text)
    arguments = {
        **_choices(field, [], chosen),
        "default": chosen,
        "select_all": False,
        "wrap": True,
    }
    return _Widget(
        st.multiselect, chosen, lambda items: field.to_text([*map(field.item, items)]), arguments
    )


def _choices(field: Field, first: list[str], chosen: list[str]) -> dict[str, Any]:
    return {
        "options": list(dict.fromkeys([*first, *field.options, *chosen])),
        "format_func": field.label,
        "accept_new_options": bool(field.types),
    }
