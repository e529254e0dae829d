"""What a Result can be taken away as. Each file is made only when its button is clicked."""

import mimetypes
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


def download(label: str, name: str, data: Callable[[], str | bytes], key: str, **look: Any) -> None:
    """A button that gives the file with this name."""
    st.download_button(
        markdown_literal(label),
        data,
        name,
        mimetypes.guess_type(name)[0],
        key=f"{key}.{label}.{name}",
        on_click="ignore",
        icon=":material/download:",
        **look,
    )


def show_downloads(result: Result, key: str) -> None:
    """A button for the run's first file and for the report, and a menu of the rest."""
    stem = re.sub(r"\W+", "-", result.title.lower()).strip("-") or "result"
    files = [(name, name, partial(bytes, data)) for name, data in result.files.items()]
    for file in files[:1]:
        download(*file, key)
    about = "One HTML file that opens offline, with the answer, evidence and request."
    download("Report", f"{stem}.html", partial(render, result, ".html"), key, help=about)
    with st.popover("Save as"):
        run = partial(_saved_run, result)
        download("Saved run, to open again", stem + SUFFIX, run, key, type="tertiary")
        for suffix, label in _OTHER_REPORTS.items():
            download(label, stem + suffix, partial(render, result, suffix), key, type="tertiary")
        for file in files[1:]:
            download(*file, key, type="tertiary")


def _saved_run(result: Result) -> bytes:
    with TemporaryDirectory() as folder:
        result.save(path := Path(folder, f"run{SUFFIX}"))
        return path.read_bytes()
