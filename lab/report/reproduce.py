"""A Result's request as settings to read, a request file and Python, with no absolute path."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import tomli_w

from lab.errors import LabError
from lab.requests import Request
from lab.results.sharing import shareable_request


def configuration(request: Mapping[str, Any]) -> dict[str, str]:
    """The settings that had an effect on the run, by name."""
    request = shareable_request(request)
    names = [name for name in request if name != "kind"]
    with suppress(LabError):  # a saved run may hold a request that this version cannot read
        names = list(filter(Request.from_dict(request).applies, names))
    return {name: _plain(request[name]) for name in names if request[name] is not None}


def as_file(request: Mapping[str, Any]) -> str:
    """Every setting, so that the file means the same after a default changes.

    It is TOML, unless a setting is None against its default, which only JSON can say.
    """
    request = shareable_request(request)
    written = _without_none(request)
    with suppress(LabError):
        if Request.from_dict(written) != Request.from_dict(request):
            return json.dumps(request, indent=2) + "\n"
    return tomli_w.dumps(written)


def file_name(text: str) -> str:
    """What to call the file that `as_file` gave."""
    return "request.json" if text.startswith("{") else "request.toml"


def as_python(request: Mapping[str, Any]) -> str:
    """A program that runs the request. It leaves out the settings that are at their default."""
    request = shareable_request(request)
    cls = Request.kinds.get(str(request.get("kind")))
    defaults = cls().model_dump(mode="json") if cls else {}
    lines = [
        f"    {name!r}: {value!r},\n"
        for name, value in request.items()
        if name not in defaults or value != defaults[name]
    ]
    return f"import lab\n\nresult = lab.run({{\n{''.join(lines)}}})\nprint(result.summary())\n"


def _plain(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"({', '.join(f'{name} {_plain(item)}' for name, item in value.items())})"
    return ", ".join(map(_plain, value)) if isinstance(value, list | tuple) else str(value)


def _without_none(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_none(item) for name, item in value.items() if item is not None}
    return list(map(_without_none, value)) if isinstance(value, list | tuple) else value
