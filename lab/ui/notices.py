"""Messages that hold users' text. Streamlit would read it as Markdown, and fetch its images."""

from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st

from lab.errors import LabError
from lab.report.text import markdown_literal


def show_error(text: str) -> None:
    """Say what is wrong."""
    st.error(markdown_literal(text), icon=":material/error:")


def show_help(text: str) -> None:
    """Small print."""
    if text:
        st.caption(markdown_literal(text))


@contextmanager
def plain_errors() -> Iterator[None]:
    """Show a `LabError` as its sentence, and go on after the block."""
    try:
        yield
    except LabError as error:
        show_error(str(error))
