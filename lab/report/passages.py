"""Text in which each token has the colour of its share of its budget."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go

from lab.report import panels, style
from lab.report.text import plotly_literal
from lab.results import ColouredText

_FONT, _LETTER, _LINE = 13, 8.2, 22  # pixels
_BESIDE = 110  # pixels of the colour bar and the margins
_LONGEST = 24  # letters of one token


class _Box(NamedTuple):
    line: int
    column: float
    width: float
    text: str
    share: float
    hover: str


def text_figure(exhibit: ColouredText, width: int) -> go.Figure:
    """Each token is a bar, and the bars are wrapped as words are."""
    columns = max((width - _BESIDE) / _LETTER, _LONGEST + 1)
    boxes, headings = list[_Box](), dict[int, str]()
    for passage in exhibit.passages:
        line = boxes[-1].line + 1 if boxes else 0
        if passage.label:
            headings[line], line = passage.label, line + 1
        hovers = passage.hover or ("",) * len(passage.tokens)
        tokens = zip(passage.tokens, passage.shares.tolist(), hovers, strict=True)
        boxes += _wrapped(tokens, line, columns)
    lines = max(boxes[-1].line + 1 if boxes else 0, 6)
    figure = style.blank_figure(height=_LINE * lines + 16)
    judged = [box for box in boxes if not np.isnan(box.share)]
    sizes = np.log10(np.clip([abs(box.share) for box in judged], *panels.BUDGET_SHARES))
    _add_boxes(figure, judged, marker={"color": sizes, "coloraxis": "coloraxis"})
    others = [box for box in boxes if np.isnan(box.share)]
    _add_boxes(figure, others, marker={"color": style.FAINT}, textfont_color=style.GREY)
    for line, heading in headings.items():
        figure.add_annotation(
            text=plotly_literal(heading), x=0, y=line, xanchor="left", showarrow=False
        )
    return figure.update_layout(
        xaxis={"visible": False, "range": (0, columns)},
        yaxis={"visible": False, "range": (lines - 0.5, -0.5)},
        coloraxis=panels.budget_axis("error, in budgets"),
        coloraxis_colorbar={
            "lenmode": "pixels",
            "len": min(_LINE * lines, 220),
            "y": 1,
            "yanchor": "top",
        },
        barmode="overlay",
        showlegend=False,
        margin_t=8,
    )


def _wrapped(tokens: Iterator[tuple[str, float, str]], line: int, columns: float) -> Iterator[_Box]:
    column = 0.0
    for token, share, hover in tokens:
        text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in token.strip(" ")) or "·"
        text = text if len(text) <= _LONGEST else f"{text[: _LONGEST - 1]}…"
        width = len(text) + 0.3
        column += 0.6 if token.startswith(" ") else 0.0
        if column + width > columns:
            line, column = line + 1, 0.0
        yield _Box(line, column, width, text, share, hover)
        column += width + 0.1


def _add_boxes(figure: go.Figure, boxes: list[_Box], **look: object) -> None:
    figure.add_bar(
        orientation="h",
        y=[box.line for box in boxes],
        base=[box.column for box in boxes],
        x=[box.width for box in boxes],
        width=0.86,
        text=[plotly_literal(box.text) for box in boxes],
        hovertext=[plotly_literal(box.hover or box.text) for box in boxes],
        hoverinfo="text",
        textposition="inside",
        insidetextanchor="middle",
        constraintext="none",
        textangle=0,
        textfont={"family": "monospace", "size": _FONT},
        **look,
    )
