"""Saved runs and request files that a user uploads."""

from pathlib import Path

import streamlit as st

from lab.errors import LabError
from lab.files.requests import parse_request
from lab.jobs.uploads import Uploads
from lab.requests import Request
from lab.results import Result, saved
from lab.ui import session
from lab.ui.uploads import Box

_FIELD = "run"


def ask_for_run() -> Result | Request | None:
    """Draw the box, and give what its file holds. Files that a request names are left unopened."""
    with session.showing() as place:
        box = Box(
            name=_FIELD,
            title="A saved run, or a request file",
            help="Every page offers its run under Save as, and its request under Reproduce.",
            suffixes=(saved.SUFFIX, ".toml", ".json"),
            wanted=place.settings.get(_FIELD, ""),
            settings_with=lambda name: {_FIELD: name} if name else {},
        )
        box.draw()
    if box.wanted and (name := box.path()) and place.uploads:
        return _opened(place.uploads.id, name, place.uploads)
    return None


@st.cache_resource(scope="session", max_entries=1, show_spinner="Opening")
def _opened(uploads_id: str, name: str, _uploads: Uploads) -> Result | Request:
    with _uploads.laid_out() as folder:
        path = Path(folder, name)
        try:
            if saved.is_saved_run(path):
                return saved.load(path)
            return parse_request(path.read_bytes())
        except LabError as error:
            raise LabError(str(error).replace(str(path), name)) from None
