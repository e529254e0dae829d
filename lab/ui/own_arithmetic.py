"""The dialog in which users describe an arithmetic of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import streamlit as st

from lab.requests import ARITHMETICS, Arithmetic
from lab.ui.fields import Field, fields_of, is_switched_on, to_texts, to_values
from lab.ui.notices import plain_errors, show_help
from lab.ui.widgets import graded, widget


def describe_arithmetic(
    field: Field, key: str, text: str, on_change: Callable[[str], None]
) -> None:
    """A button that opens the dialog, and puts what is described there into the field."""

    def use(arithmetic: Arithmetic) -> None:
        value: Any = arithmetic.model_dump(mode="json")
        if field.several:
            others = field.to_value(text) or ()
            name = arithmetic.name
            value = [
                *(o for o in others if not isinstance(o, dict) or o.get("name") != name),
                value,
            ]
        on_change(field.to_text(value))

    label = "Describe your own arithmetic"
    if st.button(label, key=f"{key}:own", type="tertiary", icon=":material/add:"):
        _dialog(use)


@st.dialog("Your own arithmetic", width="medium")
def _dialog(use: Callable[[Arithmetic], None]) -> None:
    names = list(ARITHMETICS)
    base = ARITHMETICS[st.selectbox("Start from", names, names.index("bf16"), graded)]
    show_help(base.about)
    key = f"own {base.name}"
    texts = st.session_state.setdefault(key, to_texts(base.replace(name=f"my-{base.name}")))
    with st.grid(3):
        for path, field in fields_of(Arithmetic).items():
            if is_switched_on(path, texts):
                widget(field, f"{key}.{path}", texts[path], partial(texts.__setitem__, path))
    with plain_errors():
        described = Arithmetic(**to_values(Arithmetic, texts))
        show_help(described.about)
        if st.button("Use it", type="primary"):
            use(described)
            st.rerun()
