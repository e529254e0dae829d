"""A figure for each kind of exhibit."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from lab.errors import LabError
from lab.report import panels, style
from lab.report.network import network_figure
from lab.report.passages import text_figure
from lab.report.text import plotly_literal
from lab.requests.base import suggestion
from lab.results import ColouredText, Curves, Grid, Mark, Network, Result, Series, Table, Verdict

_POINTS = 4000  # per line; more cannot be seen, and only make a report large
_TICK = 36  # pixels


def figure(result: Result, name: str | None = None, width: int = style.WIDTH) -> go.Figure:
    """See `Result.figure`. It is laid out for so many pixels across."""
    drawable = {e.name: e for e in result.exhibits if not isinstance(e, Table)}
    if not drawable:
        raise LabError("This result holds no chart. Try `result.heatmap()`.")
    name = next(iter(drawable)) if name is None else name
    if name not in drawable:
        raise LabError(f"This result has no figure {name!r}. {suggestion(name, drawable)}")
    match exhibit := drawable[name]:
        case Curves():
            return _curves(exhibit, _series_colours(result), width)
        case Grid():
            return _grid(exhibit, width)
        case Network():
            return network_figure(exhibit, width)
        case ColouredText():
            return text_figure(exhibit, width)


def legend_rows(curves: Curves, width: int) -> int:
    """The lines that a chart's legend takes. Plotly gives each entry the room of the longest."""
    labels = {series.label for series in curves.series}
    entry = 45 + 6 * max(map(len, labels), default=0)
    return math.ceil(len(labels) / max((width - 60) // entry, 1))


def _series_colours(result: Result) -> dict[str, str]:
    charts = [exhibit for exhibit in result.exhibits if isinstance(exhibit, Curves)]
    labels = [s.label for chart in charts for s in chart.series if not _is_backdrop(s, chart)]
    return style.colours([*(outcome.label for outcome in result.candidates), *labels])


def _is_backdrop(series: Series, chart: Curves) -> bool:
    """A band, or the one histogram behind a chart's lines, needs no colour of its own."""
    styles = [each.style for each in chart.series]
    return series.style == "band" or (
        series.style == "bars" and styles.count("bars") == 1 < len(styles)
    )


def _curves(curves: Curves, palette: dict[str, str], width: int) -> go.Figure:
    legend = style.TOOL_BAR + 4 + 20 * min(legend_rows(curves, width), 12)  # pixels
    figure = style.blank_figure(height=282 + legend)
    named: set[str] = set()
    # Bands lie behind, and one that bears a line's label goes by that line's entry in the legend.
    lines = {series.label for series in curves.series if series.style != "band"}
    for series in sorted(curves.series, key=lambda series: series.style != "band"):
        name = plotly_literal(series.label)
        listed = name not in named and (series.style != "band" or series.label not in lines)
        for trace in _traces(_thinned(series), palette.get(series.label, style.GREY)):
            figure.add_trace({"name": name, "legendgroup": name, "showlegend": listed, **trace})
        named |= {name} if listed else set()
    for level, mark in enumerate(curves.marks):
        _add_mark(figure, mark, level, logarithmic=curves.x_scale == "log")
    if names := _names_along_x(curves):
        step = math.ceil(len(names) * _TICK / max(width - 60, _TICK))
        labels = [plotly_literal(name) for name in names[::step]]
        figure.update_xaxes(tickvals=list(range(0, len(names), step)), ticktext=labels)
    return figure.update_layout(
        xaxis={"title": {"text": plotly_literal(curves.x_label)}, "type": curves.x_scale},
        yaxis={"title": {"text": plotly_literal(curves.y_label)}, "type": curves.y_scale},
        yaxis_range=_log_range(curves) if curves.y_scale == "log" else None,
        showlegend=True,
        legend={"traceorder": "normal", "tracegroupgap": 0},
        margin_t=legend,
        barmode="overlay",
        bargap=0.05,
    )


def _names_along_x(curves: Curves) -> list[str]:
    """Where x only counts named parts, their names: `blocks.3` at 4 would be read as block 4.

    There are none if the parts are too deep in a model for a short name to tell them apart.
    """
    names = curves.series[0].hover if curves.series else ()
    counts = np.arange(len(names))
    if not all(s.hover == names and np.array_equal(s.x, counts) for s in curves.series):
        return []
    short = [".".join(name.split(".")[-2:]) for name in names]
    is_clear = len(set(short)) == len(short) and all(len(name) <= 24 for name in short)
    return short if is_clear else []


def _log_range(curves: Curves) -> tuple[float, float] | None:
    """Cuts off a few points that lie so far below the rest that they would flatten the chart."""
    sizes = [np.log10(s.y[np.isfinite(s.y) & (s.y > 0)]) for s in curves.series]
    if not (sizes := [each for each in sizes if each.size]):
        return None
    floor = min(np.quantile(each, 0.05) for each in sizes) - 2
    if min(each.min() for each in sizes) > floor - 2:
        return None
    return floor, max(each.max() for each in sizes) + 0.3


def _thinned(series: Series) -> Series:
    """Keeps the least and the greatest point of each stretch, so that no spike is lost."""
    if series.y.size <= _POINTS:
        return series
    stretches = np.array_split(np.arange(series.y.size), _POINTS // 2)
    keep = np.unique([s[pick(series.y[s])] for s in stretches for pick in (np.argmin, np.argmax)])
    low = None if series.low is None else series.low[keep]
    hover = tuple(series.hover[i] for i in keep) if series.hover else ()
    return series.model_copy(
        update={"x": series.x[keep], "y": series.y[keep], "low": low, "hover": hover}
    )


def _traces(series: Series, colour: str) -> list[dict[str, Any]]:
    text = "%{text}<br>" if series.hover else ""
    points = {
        "x": series.x,
        "y": series.y,
        "text": [plotly_literal(line) for line in series.hover] or None,
        "hovertemplate": text + "%{y:.5~g} at %{x:.5~g}",
    }
    if series.style == "bars":
        bars = {"type": "bar", "marker": {"color": colour}, "opacity": 0.6, "textposition": "none"}
        return [points | bars]
    if series.style == "band":
        low = np.zeros_like(series.y) if series.low is None else series.low
        edge = {"mode": "lines", "line": {"width": 0}}
        red, green, blue = bytes.fromhex(colour[1:])
        fill = {"fill": "tonexty", "fillcolor": f"rgba({red},{green},{blue},0.15)"}
        floor = {"x": series.x, "y": low, "showlegend": False, "hoverinfo": "skip"}
        return [floor | edge, points | edge | fill]
    mode = "markers" if series.style == "points" or series.y.size == 1 else "lines"
    line = {"color": colour, "width": 1.8, "dash": "dash" if series.style == "dashed" else "solid"}
    return [points | {"mode": mode, "line": line, "marker": {"color": colour}}]


def _add_mark(figure: go.Figure, mark: Mark, level: int, logarithmic: bool) -> None:
    if not math.isfinite(mark.x) or (logarithmic and mark.x <= 0):
        return
    span = {"x0": mark.x, "y0": 0, "y1": 1, "yref": "paper", "layer": "below"}
    if mark.until is None:
        line = {"color": style.GREY, "width": 1, "dash": "dot"}
        figure.add_shape(type="line", x1=mark.x, line=line, **span)
    else:
        figure.add_shape(x1=mark.until, fillcolor=style.FAINT, opacity=0.5, line_width=0, **span)
    figure.add_annotation(
        text=plotly_literal(mark.label),
        x=math.log10(mark.x) if logarithmic else mark.x,
        y=1 - 0.08 * (level % 8),
        yref="paper",
        xanchor="left",
        yanchor="top",
        showarrow=False,
        font_size=11,
    )


def _grid(grid: Grid, width: int) -> go.Figure:
    room = panels.Arrangement.of(grid.panels, width)
    figure = panels.panel_figure(
        [room.title(title) for title in grid.panels] or [""],
        room,
        plotly_literal(grid.x_label),
        plotly_literal(grid.y_label),
        height=min(max(18 * len(grid.rows), 230), 430),
    )
    rows, columns = _labels(grid.rows), _labels(grid.columns)
    for position, values in enumerate(grid.panels.values()):
        place = {"x": columns, "y": rows, **panels.panel_axes(position)}
        figure.add_heatmap(
            coloraxis="coloraxis", hoverongaps=False, **_cells(grid, values), **place
        )
        panels.add_not_finite(figure, np.isinf(values), **place)
    figure.update_xaxes(type="category", nticks=width // _TICK // room.across)
    figure.update_yaxes(type="category", autorange="reversed")
    return figure.update_layout(coloraxis=_grid_scale(grid))


def _labels(values: Sequence[str | int | float]) -> list[str]:
    """Plotly merges equal categories, so a repeated label gains an invisible ending."""
    labels: dict[str, None] = {}
    for value in values:
        label = plotly_literal(f"{value:.6g}" if isinstance(value, float) else value)
        while label in labels:
            label += "\N{ZERO WIDTH SPACE}"
        labels[label] = None
    return list(labels)


def _cells(grid: Grid, values: Any) -> dict[str, Any]:
    where = " at %{y}, %{x}<extra></extra>"
    values = np.asarray(values, np.float32)
    if grid.scale == "verdict":
        signs = dict(enumerate(style.SYMBOLS[verdict] for verdict in Verdict))
        text = [[signs.get(value, "") for value in row] for row in values.tolist()]
        written = {"text": text, "texttemplate": "%{text}" if values.size <= 2500 else None}
        return {"z": values, "xgap": 1, "ygap": 1, "hovertemplate": "%{text}" + where, **written}
    if grid.scale in ("log", "budget"):
        hover = "%{customdata:.3~g}" + where
        return {"z": panels.log_size(values), "customdata": values, "hovertemplate": hover}
    return {"z": values, "hovertemplate": "%{z:.4~g}" + where}


def _grid_scale(grid: Grid) -> dict[str, Any]:
    title = plotly_literal(grid.value_label)
    if grid.scale == "verdict":
        steps = [
            ((index + edge) / len(Verdict), style.VERDICT_COLOURS[verdict])
            for index, verdict in enumerate(Verdict)
            for edge in (0, 1)
        ]
        ticks = dict(enumerate(map(style.verdict_label, Verdict)))
        return panels.colour_axis("", steps, -0.5, len(Verdict) - 0.5, ticks)
    if grid.scale == "budget":
        return panels.budget_axis(title)
    if grid.scale == "log" and grid.panels:
        return panels.log_scale(grid.panels.values(), title)
    return panels.colour_axis(title, style.SIZE_SCALE)
