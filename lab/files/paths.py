"""Paths as users give them."""

import os
from pathlib import Path

from lab.errors import LabError

AnyPath = str | os.PathLike[str]


def as_path(path: AnyPath) -> Path:
    """With `~` expanded. An empty path, as an unset shell variable leaves, is not this folder."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise LabError(f"{path!r:.80} is not a path. Give the name of a file.")
    # Path.expanduser raises at a name such as ~draft.npy.
    return Path(os.path.expanduser(path))  # noqa: PTH111
