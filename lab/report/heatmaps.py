"""One tensor's error in every candidate, side by side."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray

from lab.errors import LabError
from lab.report import panels
from lab.report.planes import Plane, axis_names
from lab.report.style import TOOL_BAR, WIDTH, budget_scale, colours, verdict_label
from lab.report.text import number, plotly_literal
from lab.requests.base import suggestion
from lab.results import Element, ErrorMap, Measure, Result, TensorDiff, Verdict


class Wording(NamedTuple):
    """What a measure is called on a button and on a colour bar, and what it means."""

    name: str
    unit: str
    help: str


MEASURES: dict[Measure, Wording] = {
    "budgets": Wording(
        "Budgets",
        "error, in budgets",
        "The error over what rounding allows that element: blue is within it, orange beyond.",
    ),
    "error": Wording("Error", "absolute error", "The candidate's value minus the reference's."),
    "relative": Wording("Relative", "relative error", "The error over the reference's size."),
    "ulps": Wording(
        "ULPs", "error, in ULPs", "The error in steps between neighbouring stored numbers."
    ),
}
_OUTLINED = {"color": "white", "line": {"color": "black", "width": 1}}


def mapped_tensors(result: Result) -> dict[str, dict[str, TensorDiff]]:
    """The tensors that have a heatmap, by name and then by candidate."""
    found: dict[str, dict[str, TensorDiff]] = {}
    for outcome in result.candidates:
        for tensor in outcome.tensors:
            if tensor.map and all(tensor.shape):
                others = found.setdefault(tensor.name, {})
                if all(other.shape == tensor.shape for other in others.values()):
                    others[outcome.label] = tensor
    return found


def gravest(tensors: Mapping[str, TensorDiff]) -> Verdict:
    """The worst verdict on one tensor. A candidate in which it was not judged has no say."""
    return Verdict.worst(tensor.verdict or Verdict.ROUNDING for tensor in tensors.values())


def most_telling(tensors: Mapping[str, Mapping[str, TensorDiff]], culprit: str | None) -> list[str]:
    """Names in order: the culprit, then by verdict, and pictures before single rows."""

    def rank(name: str) -> tuple[bool, int, bool]:
        has_area = any(len(tensor.shape) > 1 for tensor in tensors[name].values())
        return name == culprit, list(Verdict).index(gravest(tensors[name])), has_area

    return sorted(tensors, key=rank, reverse=True)


def measures_of(tensors: Mapping[str, TensorDiff]) -> list[Measure]:
    """The measures that some candidate has. Those that all have come first."""
    maps = [tensor.map.measures for tensor in tensors.values() if tensor.map]
    known = [measure for measure in MEASURES if any(measure in each for each in maps)]
    return sorted(known, key=lambda measure: not all(measure in each for each in maps))


def worst_element(tensor: TensorDiff, measure: Measure) -> Element | None:
    """The element furthest along its budget if budgets are shown, else that of largest error."""
    if measure == "budgets" and tensor.budget:
        return tensor.budget.element
    return tensor.metrics.worst if tensor.metrics else None


def heatmap(
    result: Result,
    tensor: str | None = None,
    measure: Measure | None = None,
    axes: tuple[int, ...] | None = None,
    at: Mapping[int, int] | None = None,
    side: int = 256,
    width: int = WIDTH,
) -> go.Figure:
    """See `Result.heatmap`. A panel has at most `side` cells each way, and all fit `width`."""
    known = mapped_tensors(result)
    if not known:
        raise LabError("This result holds no tensor with a heatmap. Try `result.figure()`.")
    name = most_telling(known, result.culprit)[0] if tensor is None else tensor
    if name not in known:
        raise LabError(f"This result has no heatmap of {name!r}. {suggestion(name, known)}")
    offered = measures_of(known[name])
    measure = measure or offered[0]
    if measure not in offered:
        raise LabError(f"measure: {name!r} has no {measure!r}. {suggestion(measure, offered)}")
    shown = {
        label: (diff, diff.map)
        for label, diff in known[name].items()
        if diff.map and measure in diff.map.measures
    }
    first = next(iter(known[name].values()))
    plane = Plane.of(first.shape, axes, at)
    palette = colours(outcome.label for outcome in result.candidates)
    room = panels.Arrangement.of(shown, width)
    titles = [_title(room.title(label), d, palette[label]) for label, (d, _) in shown.items()]
    figure = _frame(titles, room, first, plane)
    for position, (diff, cells) in enumerate(shown.values()):
        place = panels.panel_axes(position)
        _add_errors(figure, *plane.cut(cells.measures[measure], cells.block, side), place)
        _add_flips(figure, cells, plane, side, place)
        _add_worst(figure, worst_element(diff, measure), plane, place)
    return figure.update_layout(
        coloraxis=_scale([cells.measures[measure] for _, cells in shown.values()], measure)
    )


def caption(
    tensors: Mapping[str, TensorDiff], measure: Measure | None = None, plane: Plane | None = None
) -> str:
    """How to read the heatmap of one tensor in several candidates."""
    tensor = next(iter(tensors.values()))
    plane = plane or Plane.of(tensor.shape)
    names = axis_names(tensor)
    folded = [
        name
        for axis, name in enumerate(names)
        if axis not in plane.axes and axis not in plane.at and tensor.shape[axis] > 1
    ]
    parts = [MEASURES[measure or measures_of(tensors)[0]].help]
    if plane.at:
        parts.append(f"At {', '.join(f'{names[axis]} {i}' for axis, i in plane.at.items())}.")
    if folded:
        parts.append(f"Each cell shows the worst over {' and '.join(folded)}.")
    if tensor.map and max(tensor.map.block, default=1) > 1:
        block = " \N{MULTIPLICATION SIGN} ".join(map(str, tensor.map.block))
        parts.append(f"The tensor is large, so each block of {block} keeps its worst element.")
    return " ".join(parts)


def _title(name: str, tensor: TensorDiff, colour: str) -> str:
    verdict = verdict_label(tensor.verdict) if tensor.verdict else "not judged"
    return f'<span style="color:{colour}">●</span> {name}<br>{verdict}'


def _frame(
    titles: list[str], room: panels.Arrangement, tensor: TensorDiff, plane: Plane
) -> go.Figure:
    names = axis_names(tensor)
    down, across = plane.pair([f"{plotly_literal(names[a])} (index)" for a in plane.axes], "")
    rows, columns = plane.pair([tensor.shape[axis] for axis in plane.axes], 1)
    height = 260 if room.down == 1 and room.across <= 2 else 205
    figure = panels.panel_figure(titles, room, across, down, height=height if rows > 1 else 110)
    figure.update_xaxes(range=(-0.5, columns - 0.5), **_index_ticks(columns))
    figure.update_yaxes(range=(rows - 0.5, -0.5), **_index_ticks(rows))
    return figure.update_layout(margin_t=TOOL_BAR + 37)


def _index_ticks(size: int) -> dict[str, Any]:
    if size == 1:
        return {"showticklabels": False}
    return {"tickformat": "d", "dtick": 1 if size <= 6 else None}


def _add_errors(
    figure: go.Figure, values: NDArray[Any], steps: tuple[int, ...], place: dict[str, str]
) -> None:
    down, across = steps
    grid = {"x0": (across - 1) / 2, "dx": across, "y0": (down - 1) / 2, "dy": down, **place}
    figure.add_heatmap(
        z=panels.log_size(values),
        customdata=values,
        coloraxis="coloraxis",
        hoverongaps=False,
        hovertemplate="%{customdata:.3~g} at row %{y}, column %{x}<extra></extra>",
        **grid,
    )
    panels.add_not_finite(figure, ~np.isfinite(values), **grid)


def _add_flips(
    figure: go.Figure, cells: ErrorMap, plane: Plane, side: int, place: dict[str, str]
) -> None:
    if cells.flips is None:
        return
    flips, (down, across) = plane.cut(cells.flips, cells.block, side)
    rows, columns = (index.astype(np.float32) + 0.5 for index in np.nonzero(flips))
    if rows.size:
        name = "flip of a kink, such as a ReLU"
        marker = {"symbol": "x", "size": 7 if rows.size < 100 else 4, **_OUTLINED}
        points = {"x": columns * across - 0.5, "y": rows * down - 0.5}
        _add_markers(figure, name, marker=marker, hovertext="flip", **points, **place)


def _add_worst(
    figure: go.Figure, worst: Element | None, plane: Plane, place: dict[str, str]
) -> None:
    if worst and plane.axes and (position := plane.position(worst.index)):
        text = f"{worst.actual:.8g} for {worst.expected:.8g} at {list(worst.index)}"
        marker = {"symbol": "diamond", "size": 9, **_OUTLINED}
        points = {"x": position[1:], "y": position[:1]}
        _add_markers(figure, "worst element", marker=marker, hovertext=text, **points, **place)


def _add_markers(figure: go.Figure, name: str, **trace: Any) -> None:
    first = not any(other.name == name for other in figure.data)
    figure.add_scatter(
        mode="markers",
        name=name,
        legendgroup=name,
        showlegend=first,
        hoverinfo="text",
        cliponaxis=False,
        **trace,
    )


def _scale(maps: list[NDArray[Any]], measure: Measure) -> dict[str, Any]:
    unit = MEASURES[measure].unit
    if measure != "budgets":
        return panels.log_scale(maps, unit)
    largest = max(np.abs(cells[np.isfinite(cells)]).max(initial=10) for cells in maps)
    low, high = -2, min(math.ceil(math.log10(largest)), 7)
    ticks = {power: number(10.0**power) for power in range(low, high + 1)}
    ticks |= {low: f"≤ {ticks[low]}", 0: "1: limit"}
    return panels.colour_axis(unit, budget_scale(low / (low - high)), low, high, ticks)
