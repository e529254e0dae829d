"""Evidence other than tensors. Pages, reports and notebooks can draw any of it unaided."""

from typing import Annotated, Literal

from pydantic import Field

from lab.results.record import Array, Record
from lab.results.tensors import Verdict

Cell = str | int | float | bool | None
Scale = Literal["linear", "log"]


class _Exhibit(Record):
    name: str  # unique in its Result: `result.exhibit(name)`, `result.figure(name)`
    title: str
    help: str = ""  # how to read it, in a line or two
    section: str = ""  # exhibits of one section share a tab; by default, the title


class Table(_Exhibit):
    """Rows of plain values."""

    type: Literal["table"] = "table"
    columns: tuple[str, ...]
    rows: tuple[tuple[Cell, ...], ...]
    digits: int = 3  # significant ones, for reading; a CSV has all


class Series(Record):
    """One line of a chart. One that bears a candidate's label takes that candidate's colour."""

    label: str
    x: Array
    y: Array
    low: Array | None = None  # a band fills from here to `y`
    style: Literal["line", "dashed", "points", "bars", "band"] = "line"
    hover: tuple[str, ...] = ()  # a text for each point


class Mark(Record):
    """A labelled place on the x axis, or a stretch of it."""

    label: str
    x: float
    until: float | None = None


class Curves(_Exhibit):
    """Series over one pair of axes."""

    type: Literal["curves"] = "curves"
    x_label: str
    y_label: str
    x_scale: Scale = "linear"
    y_scale: Scale = "linear"
    series: tuple[Series, ...]
    marks: tuple[Mark, ...] = ()

    def __getitem__(self, label: str) -> Series:
        return {series.label: series for series in self.series}[label]


class Grid(_Exhibit):
    """Heatmaps over labelled rows and columns, side by side on one scale."""

    type: Literal["grid"] = "grid"
    x_label: str
    y_label: str
    value_label: str
    # "verdict": values index `list(Verdict)`. "budget": they are shares of a limit.
    scale: Scale | Literal["verdict", "budget"] = "linear"
    columns: tuple[str | int | float, ...]
    rows: tuple[str, ...]
    panels: dict[str, Array]  # by title; each is (rows, columns), with NaN for no value


class Node(Record):
    """One node of a network, with its place in the drawing."""

    name: str
    op: str
    module: str = ""
    x: float
    y: float
    value: float | None = None  # None where it was not measured
    verdict: Verdict | None = None


class Network(_Exhibit):
    """A graph coloured by a value."""

    type: Literal["network"] = "network"
    value_label: str
    nodes: tuple[Node, ...]
    edges: tuple[tuple[int, int], ...]  # positions in `nodes`


class Passage(Record):
    """Tokens in their order."""

    label: str = ""
    tokens: tuple[str, ...]
    shares: Array  # each token's error over its budget; NaN where it was not judged
    hover: tuple[str, ...] = ()  # a text for each token


class ColouredText(_Exhibit):
    """Text in which each token has the colour of its share of its budget."""

    type: Literal["text"] = "text"
    passages: tuple[Passage, ...]


Exhibit = Annotated[Table | Curves | Grid | Network | ColouredText, Field(discriminator="type")]
