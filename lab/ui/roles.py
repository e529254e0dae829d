"""Which tensor of an upload took which role in the op, and the way to change that."""

from functools import partial

import streamlit as st

from lab.report.text import markdown_literal
from lab.requests import Comparison
from lab.requests.comparison import FILE_ROLES, OP_ROLES, UNUSED
from lab.requests.fields import to_texts
from lab.results import Result, Table
from lab.ui import session
from lab.ui.forms import change
from lab.ui.notices import show_help
from lab.ui.widgets import choice

_OFFERED = 48  # tensors; a whole model's state would take long to draw


def choose_roles(request: Comparison, result: Result) -> None:
    """A choice for each tensor. It lies open until the file has been judged."""
    tables = {e.name: e for e in result.exhibits if isinstance(e, Table)}
    if FILE_ROLES not in tables:
        return
    kinds = {str(role): kind for role, kind, _ in tables[OP_ROLES].rows}
    labels = {role: f"{role} ({kind})" for role, kind in kinds.items()} | {UNUSED: UNUSED}
    rows = sorted(tables[FILE_ROLES].rows, key=lambda row: row[2] == UNUSED)
    unplaced = [str(name) for name, _, role, _ in rows if role is None]

    chosen = request.chosen_roles  # it grows, since a second choice may come before a new drawing

    def assign(names: list[str], role: str | None) -> None:
        chosen.update(dict.fromkeys(names, role or UNUSED))
        change(type(request), "roles", to_texts(request.replace(roles=chosen))["roles"])

    title = f"Roles of your {len(rows)} tensors"
    taken = [f"{name} as {role}" for name, _, role, _ in rows if role not in (None, name, UNUSED)]
    if taken:
        title += f": {', '.join(taken[:6])}{', …' if len(taken) > 6 else ''}"
    with st.expander(markdown_literal(title), not result.candidates):
        with st.grid("auto", min_column_width=190, gap="xsmall"), session.showing():
            for name, shape, role, _ in rows[:_OFFERED]:
                choice(
                    markdown_literal(f"{name} {shape}"),
                    labels,
                    f"role of {name}",
                    role,
                    partial(assign, [str(name)]),
                    placeholder="Choose its role",
                )
        show_help(tables[OP_ROLES].help)
        if len(rows) > _OFFERED:
            show_help(f"Set the other {len(rows) - _OFFERED} in the side bar, under Roles.")
        if unplaced:
            st.button("Leave those without a role unused", on_click=assign, args=(unplaced, UNUSED))
