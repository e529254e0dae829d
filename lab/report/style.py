"""Colours and the blank figure. All of it reads on light and dark, and for the colour-blind."""

import zlib
from collections.abc import Iterable

import plotly.graph_objects as go

from lab.results import Verdict

GREY = "#8a8f98"
_INK = "#767c86"  # as legible on white as on black
FAINT = "rgba(138,143,152,0.22)"
NOT_FINITE = "#ff9cf2"  # pale, since a strong magenta looks like the scales' blue to many
_PALETTE = ("#0f7fc4", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")  # Okabe and Ito's
_RESERVE = ("#8b6fd6", "#999933", "#b8455f")
# These often stand together, so each has the palette's colour in the same place to itself.
_USUAL = ("torch-fp32", "torch-bf16", "fp32", "torch-fp16", "fp16", "bf16")

SYMBOLS = {Verdict.ROUNDING: "✓", Verdict.INCONCLUSIVE: "?", Verdict.MISMATCH: "✗"}
VERDICT_COLOURS = {
    Verdict.ROUNDING: "#2f7fc1",
    Verdict.INCONCLUSIVE: "#d9a521",
    Verdict.MISMATCH: "#c8451b",
}
SIZE_SCALE = "Viridis"
WIDTH = 900  # pixels across a laptop's page, for which figures are laid out by default
TOOL_BAR = 28  # pixels that Plotly's buttons take at the top, where they would cover a title

AXIS = {
    "gridcolor": FAINT,
    "zerolinecolor": FAINT,
    "automargin": True,
    "exponentformat": "e",
    "minorloglabels": "complete",
    "ticks": "",
    "tickfont": {"size": 11},
    "title_standoff": 4,
    "title_font_size": 12,
}
CONFIG = {"displaylogo": False, "showSendToCloud": False, "responsive": True}


def verdict_label(verdict: Verdict) -> str:
    """A verdict in a sign and a word."""
    return f"{SYMBOLS[verdict]} {verdict}"


def budget_scale(limit: float) -> tuple[tuple[float, str], ...]:
    """Blue up to this point, then a jump to orange: the sides differ in lightness too."""
    return (0.0, "#12294b"), (limit, "#5aa2d8"), (limit, "#ffe9b0"), (1.0, "#e2500f")


def colours(labels: Iterable[str]) -> dict[str, str]:
    """A colour for each label, which follows from its text, so it holds from run to run.

    A label whose colour an earlier one has taken gets the next that is free.
    """
    chosen = {"reference": GREY}
    for label in labels:
        hashed = zlib.crc32(label.encode(errors="replace")) % len(_PALETTE)
        start = _USUAL.index(label) if label in _USUAL else hashed
        order = _PALETTE[start:] + _PALETTE[:start] + _RESERVE
        chosen.setdefault(label, next((c for c in order if c not in chosen.values()), order[0]))
    return chosen


def blank_figure(height: int) -> go.Figure:
    """A figure with a clear background, which takes on the page that it is shown in."""
    return go.Figure(
        layout={
            "template": "none",
            "xaxis": AXIS,
            "yaxis": AXIS,
            "height": height,
            "font_color": _INK,
            "margin": {"l": 8, "r": 8, "t": TOOL_BAR + 24, "b": 8, "pad": 0},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "font_size": 12},
            "modebar": {"bgcolor": "rgba(0,0,0,0)", "color": GREY, "activecolor": GREY},
            "hoverlabel": {"namelength": -1},
        }
    )
