"""The lines of users' code that are running, as opposed to torch's, the lab's and Python's own."""

import linecache
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from lab.results import SourceLine

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[2]
_LONGEST = 200  # characters of a line that are kept


class Line(NamedTuple):
    file: str
    number: int


Stack = tuple[Line, ...]
"""The outermost call comes first."""


def user_stack(caller: FrameType) -> Stack:
    """The user's lines between the lab's frame that called them and the present one."""
    lines, frame = [], sys._getframe().f_back
    while frame is not None and frame is not caller:
        if _is_users(frame.f_code.co_filename):
            lines.append(Line(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(reversed(lines))


def source_line(line: Line) -> SourceLine:
    """As a Result holds it, with no absolute path."""
    text = linecache.getline(line.file, line.number).strip()
    return SourceLine(file=_relative(Path(line.file)), line=line.number, text=text[:_LONGEST])


@cache
def is_installed(file: str) -> bool:
    """Whether a file is Python's own, the lab's or an installed package's."""
    return not _is_users(file) or _package_path(Path(file)) is not None


@cache
def _is_users(file: str) -> bool:
    """An installed package such as transformers counts, since it may be what is being checked."""
    path = Path(file)
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) and not _package_path(path)
    is_frozen = file.startswith("<frozen")
    return not (is_pythons or is_frozen or any(map(path.is_relative_to, _LIBRARIES)))


def _package_path(path: Path) -> Path | None:
    """Within the folder of installed packages, if it lies in one."""
    roots = (folder for folder in path.parents if folder.name in ("site-packages", "dist-packages"))
    return next((path.relative_to(root) for root in roots), None)


def _relative(path: Path) -> str:
    """From the installed packages or the working folder. Anywhere else, the name must do."""
    if installed := _package_path(path):
        return installed.as_posix()
    folder = Path.cwd()
    is_inside = path.is_relative_to(folder) and folder != folder.parent
    return path.relative_to(folder).as_posix() if is_inside else path.name
