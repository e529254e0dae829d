"""A graph coloured by error. A long one is folded like lines of text, so its nodes stay apart."""

import math
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray

from lab.report import panels, style
from lab.report.text import number, plotly_literal
from lab.results import Network, Node, Verdict

_STEP_PIXELS = 16  # across, for a step of depth
_ROW_PIXELS = 14
_MARGINS = 4  # empty rows above and below, together
_NAMED = 37  # with this many pixels for a step, every node's op is written
_FLAGS_NAMED = 5
_SHAPES = {
    None: "circle",
    Verdict.ROUNDING: "circle",
    Verdict.INCONCLUSIVE: "diamond",
    Verdict.MISMATCH: "x",
}


def network_figure(network: Network, width: int = style.WIDTH) -> go.Figure:
    """Data flows left to right, line after line. A node's shape gives its verdict."""
    nodes = network.nodes
    if not nodes:
        return style.blank_figure(height=80)
    depth = np.unique([node.x for node in nodes], return_inverse=True)[1]
    lines = math.ceil((depth.max() + 1) / (width // _STEP_PIXELS))
    across = math.ceil((depth.max() + 1) / lines)
    line, x = np.divmod(depth, across)
    y = _rows(np.array([node.y for node in nodes]), line)
    height = max(260, 60 + _ROW_PIXELS * int(y.max() + _MARGINS))
    figure = style.blank_figure(height=style.TOOL_BAR + height)
    figure.add_scatter(
        **_edges(network, x, y, line, across),
        mode="lines",
        line={"color": style.GREY, "width": 0.7},
        hoverinfo="skip",
        showlegend=False,
    )
    values = np.array([np.nan if node.value is None else node.value for node in nodes])
    size = 14 if width >= _NAMED * across else 10
    for name, (members, marker) in _groups(nodes, values, size).items():
        figure.add_scatter(
            x=x[members],
            y=y[members],
            mode="markers+text" if lines == 1 and width >= _NAMED * across else "markers",
            name=name,
            marker=marker,
            unselected_marker_opacity=0.7,
            text=[plotly_literal(nodes[i].op) for i in members],
            textposition="bottom center",
            textfont_size=10,
            hovertext=[_describe(nodes[i], network.value_label) for i in members],
            hoverinfo="text",
            customdata=[nodes[i].name for i in members],
        )
    flagged = [i for i in np.argsort(depth) if nodes[i].verdict is Verdict.MISMATCH]
    for i in flagged[:_FLAGS_NAMED]:
        arrow = {"arrowcolor": style.GREY, "ax": 20 if x[i] < across / 2 else -20, "ay": -24}
        label = {"bgcolor": style.VERDICT_COLOURS[Verdict.MISMATCH], "font_color": "white"}
        figure.add_annotation(x=x[i], y=y[i], text=plotly_literal(nodes[i].name), **arrow, **label)
    hidden = {"showticklabels": False, "showgrid": False, "zeroline": False}
    order = "order of execution, left to right" + (", line after line" if lines > 1 else "")
    return figure.update_layout(
        coloraxis=panels.log_scale([values], plotly_literal(network.value_label)),
        xaxis={"title": {"text": order}, "range": (-1, across), **hidden},
        yaxis={"range": (y.max() + _MARGINS / 2, -_MARGINS / 2), **hidden},
    )


def _rows(lanes: NDArray[Any], line: NDArray[Any]) -> NDArray[np.float64]:
    """Each line takes as many rows as it has lanes in use, and some room below."""
    rows, top = np.zeros(lanes.size), 0.0
    for here in (line == each for each in np.unique(line)):
        rows[here] = top + np.unique(lanes[here], return_inverse=True)[1]
        top = rows[here].max() + 2.5
    return rows


def _edges(
    network: Network, x: NDArray[Any], y: NDArray[Any], line: NDArray[Any], across: int
) -> dict[str, NDArray[np.float32]]:
    """An edge to a later line leaves on the right and comes back on the left."""
    gap = (np.nan, np.nan)
    path = [gap]
    for start, end in network.edges:
        if line[start] == line[end]:
            # An edge that skips nodes bows, or it would hide behind them.
            bow = 0.8 if abs(x[end] - x[start]) > 1 and y[start] == y[end] else 0
            middle = [((x[start] + x[end]) / 2, (y[start] + y[end]) / 2 - bow)]
        else:
            middle = [(x[start] + 0.7, y[start] + 0.5), gap, (x[end] - 0.7, y[end] - 0.5)]
        path += [(x[start], y[start]), *middle, (x[end], y[end]), gap]
    return dict(zip("xy", np.array(path, np.float32).T.copy(), strict=True))


def _groups(
    nodes: tuple[Node, ...], values: NDArray[Any], size: int
) -> dict[str, tuple[list[int], dict[str, Any]]]:
    """The nodes that share a legend entry, and their marker."""
    groups: dict[str, tuple[list[int], dict[str, Any]]] = {}
    for index, node in enumerate(nodes):
        flagged = node.verdict not in (None, Verdict.ROUNDING)
        name = style.verdict_label(node.verdict) if node.verdict else "not judged"
        marker: dict[str, Any] = {
            "symbol": _SHAPES[node.verdict],
            "size": size + 6 * flagged,
            "line": {"color": style.GREY, "width": 1},
        }
        if node.value is None:
            name = name if flagged else "not measured"
            marker |= {"color": style.FAINT, "size": size + 6 if flagged else size / 2}
        elif not math.isfinite(node.value):
            name, marker["color"] = f"{name}, NaN or infinite", style.NOT_FINITE
        groups.setdefault(name, ([], marker))[0].append(index)
    for members, marker in groups.values():
        if "color" not in marker:
            marker |= {"color": panels.log_size(values[members]), "coloraxis": "coloraxis"}
    return groups


def _describe(node: Node, value_label: str) -> str:
    lines = (f"{node.name} ({node.op})", node.module, f"{value_label}: {number(node.value)}")
    return "<br>".join(plotly_literal(line) for line in lines if line)
