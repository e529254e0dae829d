"""Widgets that choose which of a Result's heatmaps and exhibits a notebook shows."""

from collections.abc import Mapping
from threading import RLock
from typing import Any

import ipywidgets
from IPython.display import display

from lab.report import heatmaps, markup, notebook, style
from lab.report.notebook import NOTHING, Bundle, Slot
from lab.report.sections import Exhibits, sections
from lab.report.tables import tensor_table
from lab.results import Result, Table, Verdict

_ALL = "all"


class ReloadNotice(ipywidgets.Label):
    """A reloaded page gets its widgets back, but forgets which outputs they may replace."""

    def displayed(self) -> None:
        """Record that the page which is asking has been given the outputs."""
        self.value, self._client = "", _client()

    def check(self) -> None:
        """Say so if the page which is asking is another one."""
        if getattr(self, "_client", None) not in (None, _client()):
            self.value = "The page was reloaded, so the outputs below stay. Run this cell again."


def _client() -> str | None:
    """The front end whose message the kernel is handling."""
    kernel = notebook.kernel()
    return kernel.get_parent().get("header", {}).get("session") if kernel else None


class _Picker:
    """Menus above a caption and a figure. A choice is kept for each later result that offers it."""

    titles: tuple[str, ...]

    def __init__(self, result: Result | None = None) -> None:
        look = {"layout": {"width": "auto"}, "style": {"description_width": "initial"}}
        self.menus = {t: ipywidgets.Dropdown(description=t, **look) for t in self.titles}
        self.caption, self.figure = Slot(), Slot()
        self._notice = ReloadNotice()
        self._row = ipywidgets.HBox([*self.menus.values(), self._notice])
        self._row.layout.flex_flow = "row wrap"
        self._chosen: dict[str, Any] = {}
        self._lock, self._is_drawing = RLock(), False
        for menu in self.menus.values():
            menu.observe(self._choose, "value")
        self.show(result)

    def show(self, result: Result | None) -> None:
        """Offer and draw the parts of another result, or of none."""
        with self._lock:
            self._result, self._is_drawing = result, True
            try:
                outputs = None if result is None else self._draw(result)
            finally:
                self._is_drawing = False
            self._row.layout.display = None if outputs else "none"
            caption, figure = outputs or (NOTHING, NOTHING)
            self.caption.set(caption)
            self.figure.set(figure)

    def display(self) -> None:
        """Add the menus, the caption and the figure to the cell's outputs."""
        self._notice.displayed()
        display({**self._row._repr_mimebundle_(), **NOTHING}, raw=True)
        display(self.caption, self.figure)

    def _draw(self, result: Result) -> tuple[Bundle, Bundle] | None:
        raise NotImplementedError

    def _offer(self, title: str, labels: Mapping[Any, str], default: Any) -> Any:
        """Fill a menu, and give its value."""
        menu, chosen = self.menus[title], self._chosen.get(title, default)
        with menu.hold_sync():
            menu.options = tuple((label, value) for value, label in labels.items())
            menu.value = chosen if chosen in labels else default
        return menu.value

    def _choose(self, change: Any) -> None:
        with self._lock:
            if not self._is_drawing:
                self._chosen[change.owner.description] = change.new
                self._notice.check()
                self.show(self._result)


class HeatmapPicker(_Picker):
    """One tensor's error, in one candidate or all, with the numbers of its kind of tensor."""

    titles = ("Tensor", "Candidate", "Measure")

    def _draw(self, result: Result) -> tuple[Bundle, Bundle] | None:
        if not (mapped := heatmaps.mapped_tensors(result)):
            return None
        labels = {name: _marked(name, heatmaps.gravest(each)) for name, each in mapped.items()}
        name = self._offer("Tensor", labels, heatmaps.most_telling(mapped, result.culprit)[0])
        candidates = {label: _marked(label, diff.verdict) for label, diff in mapped[name].items()}
        # An empty label, since a candidate may be called "all".
        label = self._offer("Candidate", {"": _ALL, **candidates}, "")
        tensors = {label: mapped[name][label]} if label else mapped[name]
        offered = heatmaps.measures_of(tensors)
        measures = {measure: heatmaps.MEASURES[measure].name for measure in offered}
        measure = self._offer("Measure", measures, offered[0])

        shown = result.model_copy(update={"candidates": tuple(map(result.candidate, tensors))})
        role = next(iter(tensors.values())).role
        numbers = markup.table(tensor_table(shown, role), result, 4 * notebook.ROWS)
        about = f"{name}. {heatmaps.caption(tensors, measure)}"
        return (
            notebook.caption(about, notebook.folded(f"Every {role}'s differences", numbers)),
            notebook.drawn(heatmaps.heatmap(shown, name, measure)),
        )


class ExhibitPicker(_Picker):
    """One chart or table. At first it is the first chart, such as the loss."""

    titles = ("Chart or table",)

    def _draw(self, result: Result) -> tuple[Bundle, Bundle] | None:
        parts = [part for part in sections(result) if isinstance(part, Exhibits)]
        exhibits = {exhibit.name: exhibit for part in parts for exhibit in part.exhibits}
        if not exhibits:
            return None
        first = min(exhibits, key=lambda name: isinstance(exhibits[name], Table))
        titles = {name: exhibit.title for name, exhibit in exhibits.items()}
        return notebook.exhibited(result, exhibits[self._offer(self.titles[0], titles, first)])


def _marked(name: str, verdict: Verdict | None) -> str:
    if verdict is None or verdict is Verdict.ROUNDING:
        return name
    return f"{style.SYMBOLS[verdict]} {name}"
