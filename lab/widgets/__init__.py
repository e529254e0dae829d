"""`lab.interact`: a page's form and result, in a notebook."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lab.jobs.entry import Runnable, as_request, run
from lab.report import notebook
from lab.requests import Request
from lab.results import Result

if TYPE_CHECKING:
    from lab.widgets.panel import Panel


@dataclass(frozen=True, slots=True)
class StaticPanel:
    """A request and its result, where there can be no controls."""

    request: Request
    result: Result

    def _ipython_display_(self) -> None:
        """`interact` has shown the result already."""


def interact(request: type[Request] | Runnable) -> "Panel | StaticPanel":
    """Show a request's form and result in a notebook, and run it again after each change.

    Give a class, such as `ConvBnFold`, or anything that `lab.run` takes. The panel's `request` and
    `result` are those of the settings on the screen. Without ipywidgets there is no form.
    """
    first = as_request(request() if isinstance(request, type) else request)
    if notebook.has_widgets():
        from lab.widgets.panel import Panel

        return Panel(first)
    result = run(first)
    if notebook.kernel():
        notebook.display(result)
        print("For controls, run `pip install ipywidgets` and restart Jupyter.", file=sys.stderr)
    return StaticPanel(first, result)
