"""How a Result displays itself in Jupyter.

Evidence goes out as ordinary outputs, and only controls are widgets. So a saved notebook holds what
was last on the screen, and shows it with no kernel.
"""

import json
from importlib.util import find_spec
from typing import Any
from uuid import uuid4

import plotly.graph_objects as go

from lab.progress_bar import kernel as kernel
from lab.report import charts, heatmaps, markup, style
from lab.report.sections import Exhibits, opening, sections
from lab.report.tables import summary_table
from lab.results import Exhibit, Result, Table

Bundle = dict[str, Any]  # one output, by media type

NOTHING: Bundle = {"text/plain": ""}
ROWS = 12


class Slot:
    """An output whose content can be replaced, wherever it has been displayed."""

    def __init__(self) -> None:
        self.content = NOTHING
        self._id: str | None = None

    def set(self, content: Bundle) -> None:
        """Replace the content."""
        from IPython.display import update_display

        self.content = content
        if self._id:
            update_display(content, raw=True, display_id=self._id)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        self._id = self._id or uuid4().hex
        display(self.content, raw=True, display_id=self._id)


def has_widgets() -> bool:
    """Whether ipywidgets is installed."""
    return find_spec("ipywidgets") is not None


def summary_html(result: Result) -> str:
    """The sentence and the main table, with causes folded away. It needs no script."""
    pieces = [markup.answer(result)]
    if table := summary_table(result):
        pieces.append(markup.table(table, result, ROWS))
    if result.candidates or result.notes:
        pieces.append(folded("Causes and notes", markup.causes_and_notes(result)))
    return markup.stacked(*pieces)


def folded(title: str, html: str) -> str:
    """HTML that a click on its title unfolds."""
    return f"<details><summary>{title}</summary>{html}</details>"


def caption(text: str, *pieces: str) -> Bundle:
    """A line of small print, above any further pieces of HTML."""
    return {"text/html": markup.stacked(markup.help_line(text), *pieces), "text/plain": text}


def drawn(figure: go.Figure) -> Bundle:
    """A figure as data, which the renderer installed with Plotly draws.

    So a notebook needs no network, and does not hold a copy of Plotly for each result.
    """
    spec = {**json.loads(figure.to_json()), "config": style.CONFIG}
    return {"application/vnd.plotly.v1+json": spec, "text/plain": "<figure>"}


def exhibited(result: Result, exhibit: Exhibit) -> tuple[Bundle, Bundle]:
    """An exhibit's caption and its figure. A table has no figure, and stands in the caption."""
    about = f"{exhibit.title}. {exhibit.help}"
    if isinstance(exhibit, Table):
        return caption(about, markup.table(exhibit, result)), NOTHING
    return caption(about), drawn(charts.figure(result, exhibit.name))


def display(result: Result) -> None:
    """Show the summary, the first charts and a heatmap, with a picker where widgets work."""
    from IPython.display import publish_display_data as publish

    publish({"text/html": summary_html(result), "text/plain": result.answer})
    for exhibit in _first_charts(result):
        for bundle in exhibited(result, exhibit):
            publish(bundle)
    if mapped := heatmaps.mapped_tensors(result):
        if kernel() and has_widgets():
            from lab.report.pickers import HeatmapPicker

            HeatmapPicker(result).display()
        else:
            name = heatmaps.most_telling(mapped, result.culprit)[0]
            publish(caption(f"{name}. {heatmaps.caption(mapped[name])}"))
            publish(drawn(heatmaps.heatmap(result, name)))
    if calls := _calls(result):
        publish(caption(calls))


def _first_charts(result: Result) -> list[Exhibit]:
    parts = sections(result)
    if parts and isinstance(part := opening(parts), Exhibits):
        return [exhibit for exhibit in part.exhibits if not isinstance(exhibit, Table)]
    return []


def _calls(result: Result) -> str:
    names = {
        "figure": [e.name for e in result.exhibits if not isinstance(e, Table)],
        "heatmap": list(heatmaps.mapped_tensors(result)),
    }
    return " ".join(f".{call}(name) draws {_listed(each)}." for call, each in names.items() if each)


def _listed(names: list[str]) -> str:
    first = ", ".join(names[:ROWS])
    return f"{first} and more" if len(names) > ROWS else first
