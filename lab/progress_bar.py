"""A bar for long work, in a terminal or a notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lab.progress import SILENT, Listener, Progress

_PATIENCE = 1.5  # seconds; quicker work draws nothing
_BETWEEN_UPDATES = 0.2

Draw = Callable[[float, str], None]


def kernel() -> Any:
    """The Jupyter kernel that this runs in. In a script or a terminal it is None."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None)


@contextmanager
def progress_bar(
    given: Progress | Listener | None = None, after: float = _PATIENCE
) -> Iterator[Progress]:
    """The caller's own progress if there is one. Else a bar, which is gone when the work is."""
    is_notebook = kernel() is not None
    if given is not None or not (is_notebook or (sys.stderr and sys.stderr.isatty())):
        yield given if isinstance(given, Progress) else Progress(given) if given else SILENT
        return
    due, draw = time.monotonic() + after, None

    def listen(done: float, text: str, _: object) -> None:
        nonlocal due, draw
        if time.monotonic() >= due:
            draw = draw or stack.enter_context(_in_notebook() if is_notebook else _in_terminal())
            draw(done, "".join(c if c.isprintable() else repr(c)[1:-1] for c in text))
            due = time.monotonic() + _BETWEEN_UPDATES * is_notebook

    with ExitStack() as stack:
        yield Progress(listen)


@contextmanager
def _in_terminal() -> Iterator[Draw]:
    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn
    from rich.progress import Progress as Bar

    label = TextColumn("{task.description}", markup=False)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), label
    with Bar(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Starting", total=1)
        yield lambda done, text: bar.update(task, completed=done, description=text)


@contextmanager
def _in_notebook() -> Iterator[Draw]:
    from html import escape

    from IPython.display import display

    handle = display({"text/plain": ""}, raw=True, display_id=True)

    def draw(done: float, text: str) -> None:
        bar = f'<progress value="{done:.3f}"></progress> {escape(text)}'
        handle.update({"text/html": bar, "text/plain": f"{done:.0%} {text}"}, raw=True)

    try:
        yield draw
    finally:
        handle.update({"text/plain": ""}, raw=True)
