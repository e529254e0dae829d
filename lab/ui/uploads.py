"""Uploaded files, put on disk where only their own session's jobs look."""

import re
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import streamlit as st
from streamlit.typing import UploadedFile

_STATE = "uploads"


class Staged(NamedTuple):
    """A folder that is deleted when its session and its jobs are gone, and the files in it."""

    folder: TemporaryDirectory[str]
    names: dict[str, str]  # by the field that each fills
    ids: dict[str, str]


def stage(files: Mapping[str, UploadedFile]) -> dict[str, str]:
    """Make these the session's files, and give the name that each has in their folder."""
    ids = {field: file.file_id for field, file in files.items()}
    staged = st.session_state.get(_STATE)
    if not files:
        st.session_state.pop(_STATE, None)
        return {}
    if staged is None or staged.ids != ids:
        staged = Staged(TemporaryDirectory(prefix="numerics-lab-"), {}, ids)
        for field, file in files.items():
            name = re.sub(r"[/\\\0]|^[.~]", "_", file.name)[-60:]
            if name.casefold() in map(str.casefold, staged.names.values()):
                name = f"{field}-{name}"
            Path(staged.folder.name, name).write_bytes(file.getbuffer())
            staged.names[field] = name
        st.session_state[_STATE] = staged
    return dict(staged.names)


def folder() -> TemporaryDirectory[str] | None:
    """Where the session's files are, if it has any."""
    staged: Staged | None = st.session_state.get(_STATE)
    return staged.folder if staged else None
