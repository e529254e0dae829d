"""Paths as users give them."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from lab.errors import LabError

AnyPath = str | os.PathLike[str]


def as_path(path: AnyPath) -> Path:
    """With `~` expanded. An empty path, as an unset shell variable leaves, is not this folder."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise LabError(f"{path!r:.80} is not a path. Give the name of a file.")
    # Path.expanduser raises at a name such as ~draft.npy.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def paths_among(settings: object) -> Iterator[Path]:
    """Whatever could be a path, at any depth of dicts and lists."""
    if isinstance(settings, Mapping | list | tuple):
        for value in settings.values() if isinstance(settings, Mapping) else settings:
            yield from paths_among(value)
    elif isinstance(settings, str | os.PathLike) and settings and "\0" not in str(settings):
        yield as_path(settings)


def portable(paths: Collection[Path], start: Path | None = None) -> dict[Path, str]:
    """For each absolute path, a name that does not spell out the way from the root or the home.

    It leads there from the folder `start`, by default the working one, or else from `~`. Failing
    both, it is the shortest end of the path that none of the others has.
    """
    start, home = _normal(start or Path()), as_path("~")
    whole = {path: _normal(path) for path in paths}

    def name(path: Path) -> str:
        shared = next((f for f in (start, *start.parents) if path.is_relative_to(f)), None)
        is_at_home = home != home.parent and path.is_relative_to(home)
        if is_at_home and not (shared and shared.is_relative_to(home)):
            return ("~" / path.relative_to(home)).as_posix()
        if shared and shared != shared.parent:
            return Path(os.path.relpath(path, start)).as_posix()
        others = [other.parts for other in whole.values() if other != path]
        ends = (path.parts[-count:] for count in range(1, len(path.parts)))
        own = (end for end in ends if all(other[-len(end) :] != end for other in others))
        return "/".join(next(own, path.parts[1:]))

    return {path: name(whole[path]) for path in paths if path.is_absolute()}


def _normal(path: Path) -> Path:
    """Absolute and without `..`, but with its links, whose names are the user's own."""
    return Path(os.path.normpath(path.absolute()))
