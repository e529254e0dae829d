"""What a Result can be taken away as. Each file is made only when its button is clicked."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import streamlit as st

from lab.report import render
from lab.report.text import markdown_literal
from lab.results import Result
from lab.results.saved import SUFFIX

_OTHER_REPORTS = {".md": "Markdown summary", ".json": "JSON", ".csv": "CSV"}


def show_downloads(result: Result, key: str) -> None:
    """A button for the report and the run's first file, and a menu of the rest."""
    stem = re.sub(r"\W+", "-", result.title.lower()).strip("-") or "result"

    def button(label: str, name: str, data: Callable[[], str | bytes], **look: Any) -> None:
        look = {"icon": ":material/download:", "on_click": "ignore", **look}
        st.download_button(markdown_literal(label), data, name, key=f"{key}.{label}", **look)

    files = list(result.files)
    for name in files[:1]:
        button(name, name, partial(result.files.__getitem__, name))
    about = "One HTML file that opens offline, with the answer, evidence and request."
    button("Report", f"{stem}.html", partial(render, result, ".html"), mime="text/html", help=about)
    with st.popover("Save as"):
        run = partial(_saved_run, result)
        button("Saved run, to open again", stem + SUFFIX, run, type="tertiary")
        for suffix, label in _OTHER_REPORTS.items():
            button(label, stem + suffix, partial(render, result, suffix), type="tertiary")
        for name in files[1:]:
            button(name, name, partial(result.files.__getitem__, name), type="tertiary")


def _saved_run(result: Result) -> bytes:
    with TemporaryDirectory() as folder:
        result.save(path := Path(folder, f"run{SUFFIX}"))
        return path.read_bytes()
