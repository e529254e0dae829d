"""Any Result on a page: the answer, the candidates, and a tab for each kind of evidence."""

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go
import streamlit as st

from lab.report import charts, markup, reproduce, style
from lab.report.heatmaps import mapped_tensors
from lab.report.sections import Exhibits, Section, Tensors, opening, sections
from lab.report.tables import candidate_table, tensor_table
from lab.report.text import markdown_literal
from lab.results import Curves, Exhibit, Grid, Network, Result, Table, Verdict
from lab.ui.downloads import download
from lab.ui.frame import measure_width, width
from lab.ui.heatmaps import show_figure, show_heatmaps
from lab.ui.notices import show_help
from lab.ui.tables import show_table

_CAUSES, _REPRODUCE = "Causes and notes", "Reproduce"
_PAIRED = 750  # pixels that two charts need


def show_answer(result: Result) -> None:
    """The sentence, and a row for each candidate."""
    table = markup.table(candidate_table(result), result) if result.candidates else ""
    st.html(markup.stacked(markup.answer(result), table))


def preview(result: Result, key: str) -> None:
    """The first charts of a run that goes on, with no verdict's mark and nothing to click."""
    show_help(result.answer)
    part = next((part for part in sections(result) if isinstance(part, Exhibits)), None)
    if part:
        _exhibits(result, [e for e in part.exhibits if not isinstance(e, Table)], key)


@st.fragment
def show_tabs(result: Result, key: str) -> None:
    """A fragment, and only the open tab is drawn, so that a change of view costs one figure."""
    measure_width(key)
    parts = sections(result)
    labels = {_label(part): part for part in parts}
    names = list(labels)
    if result.candidates or result.notes:
        names.append(_CAUSES)
    if result.request:
        names.append(_REPRODUCE)
    if not names:
        return
    first = _label(opening(parts)) if parts else None
    for name, tab in zip(names, _tabs(names, first, f"{key} among {names}"), strict=True):
        if not tab.open:
            continue
        with tab:
            match labels.get(name):
                case Tensors() as part:
                    if part.mapped:
                        show_heatmaps(result, part.mapped, f"{key}.{part.role}")
                    show_table(tensor_table(result, part.role), result, key)
                case Exhibits(exhibits=exhibits):
                    _exhibits(result, exhibits, key)
                case None if name == _CAUSES:
                    st.html(markup.causes_and_notes(result))
                case None:
                    _reproduce(result, key)


def _tabs(names: list[str], first: str | None, key: str) -> Sequence[Any]:
    """Streamlit forgets the open one during a run, so it is kept for the next with these tabs."""
    state, chosen, default = st.session_state, f"{key} chosen", f"{key} default"
    if key not in state:
        state[default] = state.get(chosen, first)
    return st.tabs(
        names, default=state[default], key=key, on_change=lambda: state.update({chosen: state[key]})
    )


def _label(part: Section) -> str:
    title = markdown_literal(part.title)
    if isinstance(part, Tensors) and part.verdict is not Verdict.ROUNDING:
        return f"{title} {style.SYMBOLS[part.verdict]}"
    return title


def _exhibits(result: Result, exhibits: list[Exhibit], key: str) -> None:
    """Small charts that follow one another stand in pairs; all else takes the full width."""
    rows: list[list[Exhibit]] = []
    for exhibit in exhibits:
        if rows and len(rows[-1]) == 1 and _is_small(rows[-1][0]) and _is_small(exhibit):
            rows[-1].append(exhibit)
        else:
            rows.append([exhibit])
    for row in rows:
        for column, exhibit in zip(st.columns(len(row), gap="medium"), row, strict=True):
            with column, st.container(gap="xsmall"):
                _exhibit(result, exhibit, key, width() // len(row))


def _is_small(exhibit: Exhibit) -> bool:
    if width() < _PAIRED:
        return False
    if isinstance(exhibit, Grid):
        return len(exhibit.panels) == 1 and len(exhibit.columns) <= 8
    return isinstance(exhibit, Curves) and charts.legend_rows(exhibit, width() // 2) <= 3


def _exhibit(result: Result, exhibit: Exhibit, key: str, room: int) -> None:
    if isinstance(exhibit, Table):
        show_table(exhibit, result, key)
        return
    st.markdown(f"**{markdown_literal(exhibit.title)}**")
    figure, key = charts.figure(result, exhibit.name, room), f"{key}.{exhibit.name}"
    if isinstance(exhibit, Network):
        _network(result, exhibit, figure, key)
    else:
        show_figure(figure, key, exhibit.title)
        show_help(exhibit.help)


def _network(result: Result, network: Network, figure: go.Figure, key: str) -> None:
    chart = show_figure(figure, key, network.title, on_select="rerun", selection_mode="points")
    mapped = mapped_tensors(result)
    show_help(f"{network.help} Click a node to see its heatmap." if mapped else network.help)
    for point in chart["selection"]["points"][:1]:
        if (name := point.get("customdata")) in mapped:
            show_heatmaps(result, {name: mapped[name]}, f"{key}.node")
        else:
            st.info("No heatmap was kept for this node.")


def _reproduce(result: Result, key: str) -> None:
    if result.request is None:
        return
    text = reproduce.as_file(result.request)
    name = reproduce.file_name(text)
    file, python = st.columns(2, gap="medium")
    with file:
        with st.container(horizontal=True, vertical_alignment="center"):
            st.markdown(f"**As a file**, for `numerics-lab run {name}`")
            download(name, name, lambda: text, key, type="tertiary")
        st.code(text, name.partition(".")[2], wrap_lines=True)
    with python:
        st.markdown("**As Python**, with the same numbers")
        st.code(reproduce.as_python(result.request), wrap_lines=True)
        show_help("Put any files that the request names in the folder that you run it from.")
        show_help(" · ".join(f"{name} {value}" for name, value in result.environment.items()))
