"""The dialog in which users describe an arithmetic of their own."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain, count
from typing import Any

import streamlit as st

from lab.errors import LabError
from lab.jobs.visitors import Dialog
from lab.requests import ARITHMETICS, Arithmetic
from lab.requests.fields import Field, fields_of, is_switched_on, to_texts, to_values
from lab.ui import session
from lab.ui.notices import plain_errors, show_help
from lab.ui.widgets import widget

_START = "start from"  # in the draft, beside the arithmetic's own fields


def describe_arithmetic(
    field: Field, key: str, text: str, on_change: Callable[[str], None]
) -> None:
    """A button that opens the dialog, and puts what is described there into the field.

    It opens on the last of the user's own that the field holds, so that one can be changed.
    """
    tab, value = session.tab(), field.to_value(text)
    chosen = list(value or ()) if field.several else [value]
    own = _own_among(chosen)

    def start_from(start: str) -> None:
        tab.dialog = Dialog(key, {_START: start, **to_texts(own.get(start) or _copy(start, own))})

    def use(arithmetic: Arithmetic) -> None:
        new, name = arithmetic.model_dump(mode="json"), arithmetic.name
        others = [each for each in chosen if not isinstance(each, dict) or each.get("name") != name]
        tab.dialog = None
        on_change(field.to_text([*others, new] if field.several else new))

    st.button(
        "Describe your own arithmetic",
        key=f"{key}:own",
        type="tertiary",
        icon=":material/add:",
        on_click=start_from,
        args=(next(reversed(own), "bf16"),),
    )
    if tab.dialog and tab.dialog.key == key:
        _dialog(own, start_from, use)


def _own_among(values: list[Any]) -> dict[str, Arithmetic]:
    """By the labels under which the dialog offers them."""
    own = {}
    for fields in (value for value in values if isinstance(value, dict)):
        with suppress(LabError):  # the page has said what is wrong with it
            arithmetic = Arithmetic(**fields)
            own[f"{arithmetic.name} · yours"] = arithmetic
    return own


def _copy(known: str, own: dict[str, Arithmetic]) -> Arithmetic:
    """Under a name that none of the user's has, since `use` would replace that one."""
    taken = {arithmetic.name for arithmetic in own.values()}
    names = chain([f"my-{known}"], (f"my-{known}-{number}" for number in count(2)))
    return ARITHMETICS[known].replace(name=next(name for name in names if name not in taken))


def _close() -> None:
    session.tab().dialog = None


@st.dialog("Your own arithmetic", width="medium", on_dismiss=_close)
def _dialog(
    own: dict[str, Arithmetic],
    start_from: Callable[[str], None],
    use: Callable[[Arithmetic], None],
) -> None:
    if (dialog := session.tab().dialog) is None:
        st.rerun()
    draft, names = dialog.draft, {name: name for name in (*own, *ARITHMETICS)}
    about = "One of yours is changed in place, unless you give it another name."
    starts = Field(_START, "Start from", about, "", frozenset(), options=names)
    widget(starts, "own start", draft[_START], start_from)
    with st.grid(3):
        for path, field in fields_of(Arithmetic).items():
            if is_switched_on(path, draft):
                widget(field, f"own.{path}", draft[path], partial(draft.__setitem__, path))
    with plain_errors():
        described = Arithmetic(**to_values(Arithmetic, draft))
        show_help(described.about)
        if st.button("Use it", type="primary"):
            use(described)
            st.rerun()
