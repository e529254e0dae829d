"""Heatmaps side by side on one colour scale: what tensors' maps and grids have in common."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray

from lab.report.style import (
    AXIS,
    FAINT,
    NOT_FINITE,
    SIZE_SCALE,
    TOOL_BAR,
    blank_figure,
    budget_scale,
)
from lab.report.text import number, plotly_literal

BUDGET_SHARES = 0.01, 10.0  # the ends of the colours for errors in budgets
_ACROSS = 4
_MARGINS, _LETTER = 110, 6.5  # pixels for the axis and colour bar; for one letter of a title
_DECADES = 9  # more would leave no contrast among the errors that matter


@dataclass(frozen=True, slots=True)
class Arrangement:
    """How panels stand in the room that there is."""

    down: int
    across: int
    letters: int  # that fit in a title

    @classmethod
    def of(cls, labels: Collection[str], width: int) -> "Arrangement":
        """As many abreast as leave each of these its title, but for a very long one."""
        room, longest = width - _MARGINS, max(map(len, labels), default=0)
        needed = _LETTER * min(max(longest + 2, 26), 44)
        down = math.ceil(max(len(labels), 1) / min(max(int(room / needed), 1), _ACROSS))
        across = math.ceil(max(len(labels), 1) / down)
        return cls(down, across, int(room / across / _LETTER) - 2)

    def title(self, text: str) -> str:
        """Plain text in bold, without its middle if it would run into the next panel."""
        if len(text) > self.letters:
            text = f"{text[: self.letters // 3]}…{text[1 - 2 * self.letters // 3 :]}"
        return f"<b>{plotly_literal(text)}</b>"


def panel_figure(
    titles: Sequence[str], arrangement: Arrangement, x_label: str, y_label: str, height: int
) -> go.Figure:
    """Empty panels, each `height` pixels tall, that zoom together. Texts are Plotly markup."""
    down, across = arrangement.down, arrangement.across
    gap = 36 / (down * height)
    figure = blank_figure(down * height + 76 + TOOL_BAR)
    layout: dict[str, Any] = {"annotations": [], "plot_bgcolor": FAINT}
    for position, title in enumerate(titles):
        row, column = divmod(position, across)
        left, right = column / across + 0.008, (column + 1) / across - 0.008
        top, bottom = 1 - row / down, 1 - (row + 1) / down + (gap if row < down - 1 else 0)
        lowest = position + across >= len(titles)
        names = panel_axes(position)
        for letter, other, domain, label, labelled in (
            ("x", "y", (left, right), x_label, lowest),
            ("y", "x", (max(bottom, 0), top), y_label, column == 0),
        ):
            layout[f"{letter}axis{position + 1}"] = {
                **AXIS,
                "domain": domain,
                "anchor": names[f"{other}axis"],
                "matches": letter if position else None,
                "title_text": label if labelled else None,
                "showticklabels": labelled,
                "showgrid": False,
                "zeroline": False,
            }
        place = {"x": left, "y": top, "xanchor": "left", "yanchor": "bottom"}
        paper = {
            "xref": "paper",
            "yref": "paper",
            "showarrow": False,
            "align": "left",
            "font_size": 12,
        }
        layout["annotations"].append({"text": title, **place, **paper})
    layout["legend"] = {"yref": "container", "y": 0, "tracegroupgap": 0}
    layout["coloraxis"] = {"colorbar": {"len": min(1, 2 / down), "y": 1, "yanchor": "top"}}
    return figure.update_layout(layout)


def panel_axes(position: int) -> dict[str, str]:
    """The arguments that put a trace in a panel."""
    suffix = position + 1 if position else ""
    return {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}


def log_size(values: NDArray[Any]) -> NDArray[np.float32]:
    """What a logarithmic scale colours. Zero is below every size; NaN is left undrawn."""
    size = np.log10(np.maximum(np.abs(values, dtype=np.float64), 1e-99))
    return np.where(np.isfinite(size), size, np.nan).astype(np.float32)


def log_scale(arrays: Iterable[NDArray[Any]], title: str) -> dict[str, Any]:
    """A colour axis for `log_size` that spans the arrays, in whole decades."""
    sizes = np.concatenate([np.abs(a[np.isfinite(a) & (a != 0)]) for a in arrays])
    if not sizes.size:
        return colour_axis(title, SIZE_SCALE, 0, 1, {0: "0"})
    high = math.ceil(math.log10(sizes.max()))
    # Well below nearly all sizes, so that the least of them does not look like zero.
    low = max(math.floor(math.log10(np.quantile(sizes, 0.02)) - 0.3), high - _DECADES)
    step = 1 + (high - low) // 7
    ticks = {power: number(10.0**power) for power in range(high, low - 1, -step)}
    return colour_axis(title, SIZE_SCALE, low, high, {**ticks, low: f"≤ {number(10.0**low)}"})


def budget_axis(title: str) -> dict[str, Any]:
    """For the logarithms of shares of a budget: blue within it, and orange beyond."""
    low, high = np.log10(BUDGET_SHARES).tolist()
    ticks = {-2: "≤ 0.01", -1: "0.1", 0: "1: limit", 1: "≥ 10"}
    return colour_axis(title, budget_scale(low / (low - high)), low, high, ticks)


def colour_axis(
    title: str,
    scale: object,
    low: float | None = None,
    high: float | None = None,
    ticks: dict[Any, str] | None = None,
) -> dict[str, Any]:
    """The one scale that all panels share, and its bar."""
    bar: dict[str, Any] = {
        "thickness": 12,
        "outlinewidth": 0,
        "xpad": 0,
        "ypad": 0,
        "tickfont_size": 11,
    }
    bar |= {"title": {"text": title, "side": "right", "font_size": 12}}
    if ticks:
        bar |= {"tickvals": list(ticks), "ticktext": list(ticks.values())}
    return {"colorscale": scale, "cmin": low, "cmax": high, "colorbar": bar}


def add_not_finite(figure: go.Figure, cells: NDArray[np.bool_], **place: Any) -> None:
    """Paint the cells that Plotly would leave clear, and name their colour in the legend."""
    if not cells.any():
        return
    name = "NaN or infinite"
    figure.add_heatmap(
        z=np.where(cells, np.float32(1), np.float32("nan")),
        colorscale=((0, NOT_FINITE), (1, NOT_FINITE)),
        showscale=False,
        showlegend=not any(trace.name == name for trace in figure.data),
        name=name,
        legendgroup=name,
        hoverongaps=False,
        hovertemplate=f"{name}<extra></extra>",
        **place,
    )
