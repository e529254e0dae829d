"""The one way in for a request, whatever form it comes in."""

import os
from collections.abc import Mapping
from typing import Any

from lab import experiments
from lab.errors import LabError
from lab.files.requests import read_request
from lab.progress import SILENT, Progress
from lab.requests import Request
from lab.results import Result
from lab.results.saved import is_saved_run, load

Runnable = Request | Result | Mapping[str, Any] | str | os.PathLike[str]


def run(request: Runnable, progress: Progress = SILENT) -> Result:
    """Run a Request, a dict, or a TOML or JSON file; or run a Result or a saved run again."""
    return experiments.run(as_request(request), progress)


def as_request(source: Runnable) -> Request:
    """The request that `run` would run."""
    match source:
        case Request():
            return source
        case Mapping():
            return Request.from_dict(source)
        case Result(request=None):
            raise LabError(
                "This result came from Python objects, which it does not hold, so it cannot be run "
                "again. Repeat the call that made it."
            )
        case Result():
            return Request.from_dict(source.request or {})
        case str() | os.PathLike():
            return as_request(load(source)) if is_saved_run(source) else read_request(source)
    raise LabError(
        f"A {type(source).__name__} cannot be run. Give a Request, a dict, a Result, or the path "
        "of a request file or a saved run."
    )
