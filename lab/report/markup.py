"""Pieces of HTML that reports, notebooks and the app share. All text in them is escaped."""

import math
from functools import cache
from typing import Any

import jinja2

from lab.report import style
from lab.report.sections import by_gravity, findings
from lab.report.tables import GLOSSARY, for_reading
from lab.report.text import number
from lab.results import Result, Table


@cache
def templates() -> jinja2.Environment:
    """The templates beside this file."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lab.report"),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["number"] = number
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        tones=style.VERDICT_COLOURS,
        symbols=style.SYMBOLS,
        glossary=GLOSSARY,
        palette_of=_palette,
        absent_of=_absent,
        findings_of=findings,
        by_gravity=by_gravity,
        for_reading=for_reading,
        numeric_columns=_numeric_columns,
        least_width=_least_width,
    )
    return environment


def answer(result: Result) -> str:
    """The sentence, marked with its verdict."""
    return _part("answer", result)


def table(data: Table, result: Result, most: int = 1000) -> str:
    """At most so many rows of a table, with the result's candidates in their colours."""
    return _part("table", data, result, most)


def causes_and_notes(result: Result) -> str:
    """Each candidate's reason, causes, supported tolerance and notes."""
    return _part("findings", result)


def help_line(text: str) -> str:
    """Small print."""
    return _part("help", text)


def stacked(*pieces: str) -> str:
    """Pieces one above the other, and the styles of all pieces on their page."""
    styles = templates().get_template("parts.css").render()
    # Jupyter would typeset a name between dollar signs.
    classes = "lab-stack tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{styles}</style>{"".join(pieces)}</div>'


def _palette(result: Result) -> dict[str, str]:
    return style.colours(outcome.label for outcome in result.candidates)


def _absent(result: Result) -> dict[str, str]:
    """A candidate that did not run has its reason in place of its numbers."""
    return {o.label: o.reason for o in result.candidates if o.status != "ran"}


def _part(name: str, *arguments: Any) -> str:
    return str(getattr(templates().get_template("parts.html").module, name)(*arguments))


def _numeric_columns(data: Table) -> list[bool]:
    positions = range(len(data.columns))
    return [not any(isinstance(row[i], str) for row in data.rows) for i in positions]


def _least_width(data: Table) -> int:
    """The ems that a table needs with its text wrapped. With fewer, each row becomes a card."""
    total = 0.0
    for position, column in enumerate(data.columns):
        texts = [number(row[position], data.digits) for row in data.rows]
        word = max((len(word) for text in (column, *texts) for word in text.split()), default=0)
        longest = max(map(len, texts), default=0)
        # A badge or a dot stands before the first words, and a long text is given several.
        letters = max(min(word, 32), min(longest, 24) if longest >= 32 else 0)
        total += 1.1 + 0.5 * letters + (2 if position == 0 or column.lower() == "verdict" else 0)
    return math.ceil(total)
