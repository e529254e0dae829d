"""The dialog in which users describe an arithmetic of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import streamlit as st

from lab.requests import ARITHMETICS, Arithmetic, MatrixUnit, Settings
from lab.ui.fields import Field, fields_of, to_texts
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
    fields = _edit(base.replace(name=f"my-{base.name}"), base.name)
    about = fields_of(Arithmetic)["unit"].help
    has_unit = st.checkbox("Matrix unit", base.unit is not None, f"own unit {base.name}", about)
    fields["unit"] = _edit(base.unit or MatrixUnit(), f"{base.name} unit") if has_unit else None
    with plain_errors():
        described = Arithmetic(**fields)
        show_help(described.about)
        if st.button("Use it", type="primary"):
            use(described)
            st.rerun()


def _edit(start: Settings, key: str) -> dict[str, Any]:
    texts = st.session_state.setdefault(f"own {key}", to_texts(start))
    fields = {path: field for path, field in fields_of(type(start)).items() if path != "unit"}
    with st.grid(3):
        for path, field in fields.items():
            widget(field, f"own {key}.{path}", texts[path], partial(texts.__setitem__, path))
    return {path: field.to_value(texts[path]) for path, field in fields.items()}
