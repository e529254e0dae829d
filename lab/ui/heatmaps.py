"""Error heatmaps, with the controls that choose tensor, measure and slice."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import plotly.graph_objects as go
import streamlit as st

from lab.report import heatmaps, style
from lab.report.planes import Plane, axis_names
from lab.report.text import markdown_literal
from lab.results import Element, Measure, Result, TensorDiff, Verdict
from lab.ui.frame import width
from lab.ui.notices import show_help
from lab.ui.widgets import picker

Candidates = Mapping[str, TensorDiff]


def show_figure(figure: go.Figure, key: str, alt: str, **selection: Any) -> Any:
    """Any figure, with its text in the colour of the page's theme."""
    figure.update_layout(font_color=None)
    return st.plotly_chart(figure, key=key, config=style.CONFIG, alt=alt, **selection)


def show_heatmaps(result: Result, mapped: Mapping[str, Candidates], key: str) -> None:
    """One of these tensors in every candidate. The Result is all that this reads."""
    with st.container(gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center"):
            name = _choose_tensor(result, mapped, key)
            tensors = mapped[name]
            measure = _choose_measure(tensors, key)
            worst = _worst(tensors, measure)
            first = next(iter(tensors.values()))
            plane = _choose_plane(first, worst, f"{key}.{first.shape}")
        about = heatmaps.caption(tensors, measure, plane)
        figure = heatmaps.heatmap(result, name, measure, plane.axes, plane.at, width=width())
        show_figure(figure, f"{key}.map", f"{name}. {about}")
        if worst:
            values = f"{worst.actual:.8g} where the reference has {worst.expected:.8g}"
            about += f" The worst element is {list(worst.index)}: {values}."
        show_help(about)


def _choose_tensor(result: Result, mapped: Mapping[str, Candidates], key: str) -> str:
    def label(name: str) -> str:
        verdict = heatmaps.gravest(mapped[name])
        sign = "" if verdict is Verdict.ROUNDING else f"{style.SYMBOLS[verdict]} "
        return f"{sign}{name} {list(next(iter(mapped[name].values())).shape)}"

    labels = {name: label(name) for name in mapped}
    default = heatmaps.most_telling(mapped, result.culprit)[0]
    return picker("Tensor", labels, f"{key}.tensor", default, label_visibility="collapsed")


def _choose_measure(tensors: Candidates, key: str) -> Measure:
    offered = heatmaps.measures_of(tensors)
    return st.segmented_control(
        "Measure",
        offered,
        default=offered[0],
        required=True,
        format_func=lambda measure: heatmaps.MEASURES[measure].name,
        key=f"{key}.measure.{len(offered)}",
        persist_state="page",
        label_visibility="collapsed",
    )


def _choose_plane(tensor: TensorDiff, worst: Element | None, key: str) -> Plane:
    shape, names = tensor.shape, axis_names(tensor)
    if len(shape) <= 2:
        return Plane.of(shape)
    pairs: list[tuple[int, ...]] = list(combinations(range(len(shape)), 2))
    with st.popover("Slice", icon=":material/layers:"):
        labels = {pair: " and ".join(names[axis] for axis in pair) for pair in pairs}
        axes = picker("Down and across", labels, f"{key}.axes", Plane.of(shape).axes)
        held = {axis: f"{key}.at.{axis}" for axis in range(len(shape)) if axis not in axes}
        at = {
            axis: st.number_input(
                markdown_literal(f"{names[axis]}, 0 to {shape[axis] - 1}"),
                0,
                shape[axis] - 1,
                value=None,
                placeholder="the worst of all",
                key=held[axis],
                persist_state="page",
            )
            for axis in held
        }
    chosen = {axis: index for axis, index in at.items() if index is not None}
    if worst and chosen != {axis: worst.index[axis] for axis in held}:
        target = {state: worst.index[axis] for axis, state in held.items()}
        about = "Show the slice that holds the worst element."
        st.button(
            "Jump to worst",
            key=f"{key}.jump",
            help=about,
            on_click=st.session_state.update,
            args=(target,),
        )
    elif chosen:
        st.button(
            "Show all slices",
            key=f"{key}.all",
            on_click=st.session_state.update,
            args=(dict.fromkeys(held.values()),),
        )
    return Plane.of(shape, axes, chosen)


def _worst(tensors: Candidates, measure: Measure) -> Element | None:
    """The worst element of the candidate that is furthest off in this measure."""

    def size(tensor: TensorDiff) -> float:
        cells = tensor.map.measures.get(measure) if tensor.map else None
        return -1.0 if cells is None else float(np.nan_to_num(np.abs(cells).max(), nan=np.inf))

    return heatmaps.worst_element(max(tensors.values(), key=size), measure)
