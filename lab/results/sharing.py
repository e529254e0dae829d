"""A Result as it may leave this machine: with no absolute path, which tells of a user's folders."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lab.errors import LabError
from lab.files.paths import paths_among, portable
from lab.requests import Request
from lab.results.record import Record
from lab.results.result import Result

_ABSOLUTE = r"(?<![\w.~/:)\]])(?:/[\w.@+=-]*[\w@+=-]){2,}"


def shareable(result: Result, start: Path | None = None) -> Result:
    """With each absolute path in its request and its sentences as seen from the folder `start`.

    By default that is the working folder.
    """
    named = portable_names(result.request or {}, start)
    known = [re.escape(path) for path in sorted(named, key=len, reverse=True)]
    paths = re.compile("|".join([*known, _ABSOLUTE]))

    def shortened(found: re.Match[str]) -> str:
        if found[0] not in named and _is_on_this_machine(path := Path(found[0])):
            return portable([path], start)[path]
        return named.get(found[0], found[0])

    shared: Result = _with_text(result, lambda text: paths.sub(shortened, text))
    request = result.request and shareable_request(result.request, start)
    return shared.model_copy(update={"request": request})


def shareable_request(request: Mapping[str, Any], start: Path | None = None) -> dict[str, Any]:
    """The same, for a request alone. Text that only mentions a path, as a prompt may, stays."""
    return with_names(request, portable_names(request, start))


def with_names(request: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    """The request with other values in place of these settings' texts, at any depth."""
    return dict(_with_text(dict(request), lambda text: names.get(text, text)))


def portable_names(request: Mapping[str, Any], start: Path | None = None) -> dict[str, str]:
    """What to write in place of each absolute path among a request's settings."""
    files: list[str] = []
    with suppress(LabError):  # a saved run may hold a request that this version cannot read
        Request.from_dict(request).with_files(lambda name: _kept(name, files))
    texts: list[str] = []
    _with_text(dict(request), lambda text: _kept(text, texts))
    paths = {
        text: Path(text)
        for text in texts
        if os.path.isabs(text) and (text in files or _is_on_this_machine(Path(text)))  # noqa: PTH117
    }
    names = portable([*paths.values(), *paths_among(files)], start)
    return {text: names[path] for text, path in paths.items()}


def _kept(text: str, texts: list[str]) -> str:
    texts.append(text)
    return text


def _is_on_this_machine(path: Path) -> bool:
    """ONNX nodes have names such as /encoder/Conv, which only look like paths."""
    return len(path.parts) > 1 and os.path.exists(Path(*path.parts[:3]))  # noqa: PTH110 (never raises)


def _with_text(value: Any, change: Callable[[str], Any]) -> Any:
    if type(value) is str:
        return change(value)
    if isinstance(value, Record):
        return value.model_copy(update=_with_text(dict(value), change))
    if isinstance(value, dict):
        return {key: _with_text(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_text(item, change) for item in value)
    return value
