"""A form, the run that follows each change to it, and the result."""

import time
from dataclasses import dataclass
from html import escape
from threading import Thread

import ipywidgets
from IPython.display import display

from lab.errors import LabError, first_line
from lab.jobs.entry import run
from lab.progress import Cancelled, Progress
from lab.report import markup, notebook
from lab.report.notebook import NOTHING, Slot
from lab.report.pickers import ExhibitPicker, HeatmapPicker, ReloadNotice
from lab.requests import Request
from lab.requests.fields import changed, to_texts
from lab.results import Result
from lab.widgets.form import Form
from lab.widgets.turns import TURN, share_with_cells

# Seconds between drawings, so that drawing does not crowd out the work.
_BETWEEN_BARS = 0.2
_BETWEEN_PARTIALS = 1.0


@dataclass(slots=True)
class _Run:
    """One state of the form, and what came of it."""

    request: Request | LabError  # an error if the form holds a bad value
    outcome: Result | Exception | None = None  # None until it has ended
    partial: Result | None = None
    is_stopped: bool = False


class Panel(ipywidgets.VBox):
    """What `lab.interact` gives. In a kernel it displays itself, and then makes its first run."""

    def __init__(self, request: Request) -> None:
        self.form = Form(request, self._start)
        self.summary, self.heatmaps, self.exhibits = Slot(), HeatmapPicker(), ExhibitPicker()
        self.button = ipywidgets.Button(layout={"width": "8em", "flex": "none"})
        self.button.on_click(self._stop_or_start)
        self._bar = ipywidgets.FloatProgress(max=1, layout={"width": "12em", "flex": "none"})
        self._status, self._notice = ipywidgets.Label(), ReloadNotice()
        status = ipywidgets.HBox([self.button, self._bar, self._status, self._notice])
        super().__init__([self.form, status])
        self._run, self._displayed_in = _Run(request), None
        if notebook.kernel():
            share_with_cells()
            self._ipython_display_()
        self._catch_up()

    @property
    def request(self) -> Request:
        """The settings on the screen. A bad one raises a LabError."""
        if isinstance(request := self._run.request, LabError):
            raise request
        return request

    @property
    def result(self) -> Result:
        """The result of the settings on the screen. If there is none, the reason is raised."""
        if isinstance(outcome := self._catch_up(), Exception):
            raise outcome
        return outcome

    def _ipython_display_(self) -> None:
        """Display the panel, once in a cell: the call that made it may also end that cell."""
        if not notebook.kernel():
            print(self.summary.content["text/plain"])
            return
        cell = notebook.kernel().get_parent().get("msg_id")
        if cell != self._displayed_in:
            self._displayed_in = cell
            self._notice.displayed()
            display({**self._repr_mimebundle_(), **NOTHING}, raw=True)
            display(self.summary)
            self.heatmaps.display()
            self.exhibits.display()

    def __repr__(self) -> str:
        return f"<Panel {self.summary.content['text/plain']}>"

    def _start(self) -> None:
        """Replace the current run. A thread makes the new one, so that the form stays alive."""
        self._notice.check()
        self._show_start("Waiting for its turn")
        try:
            self._run = _Run(self.form.read())
        except LabError as error:
            self._run = _Run(error)
        Thread(target=self._catch_up, daemon=True).start()

    def _stop_or_start(self, _: object) -> None:
        if self._run.outcome is None:
            self._run.is_stopped = True
        else:
            self._start()

    def _catch_up(self) -> Result | Exception:
        """Make the current run unless it has been made, and give its outcome."""
        with TURN:
            while (current := self._run).outcome is None:
                self._complete(current)
            return current.outcome

    def _complete(self, current: _Run) -> None:
        outcome: Result | Exception = LabError("You stopped the run before its result.")
        try:
            if isinstance(current.request, LabError):
                raise current.request
            outcome = run(current.request, self._progress(current))
        except Cancelled:
            pass
        except Exception as error:
            outcome = error
        finally:  # also when the kernel is interrupted
            current.outcome = outcome
            if current is self._run:
                self._show_outcome(current, outcome)

    def _progress(self, current: _Run) -> Progress:
        self._show_start("Starting")
        bar_due, partial_due = 0.0, time.monotonic() + _BETWEEN_PARTIALS
        drawn: Result | None = None

        def listen(done: float, text: str, partial: Result | None) -> None:
            nonlocal bar_due, partial_due, drawn
            if partial is not None:
                current.partial = partial
            if current.is_stopped or current is not self._run:
                raise Cancelled
            if time.monotonic() >= bar_due:
                self._show_progress(done, text)
                bar_due = time.monotonic() + _BETWEEN_BARS
            if current.partial is not drawn and time.monotonic() >= partial_due:
                self._show_result(current, drawn := current.partial)
                partial_due = time.monotonic() + _BETWEEN_PARTIALS

        return Progress(listen)

    def _show_start(self, text: str) -> None:
        self.summary.set(notebook.caption("These settings have no verdict yet."))
        self._show_progress(0, text)

    def _show_progress(self, done: float, text: str) -> None:
        self.button.description, self._status.value = "Stop", text
        self._bar.value, self._bar.layout.display = done, None

    def _show_outcome(self, current: _Run, outcome: Result | Exception) -> None:
        if isinstance(outcome, Result):
            self._show_result(current, outcome)
        else:
            is_explained = isinstance(outcome, LabError)
            message = str(outcome) if is_explained else f"The run failed: {first_line(outcome)}"
            self._show_result(current, current.partial, message)
        self.button.description, self._bar.layout.display = "Run again", "none"
        self._status.value = f"Verdict: {outcome.verdict}" if isinstance(outcome, Result) else ""

    def _show_result(self, current: _Run, result: Result | None, problem: str = "") -> None:
        """The settings stand above the result, for a reader of the notebook who sees no form."""
        pieces, text = [], problem
        if problem:
            look = 'class="lab-answer" role="alert" style="--tone: #8a8f98"'
            pieces.append(f"<p {look}>{escape(problem)}</p>")
        if isinstance(current.request, Request):
            pieces.append(markup.help_line(_settings(current.request)))
        if result is not None:
            pieces.append(notebook.summary_html(result))
            text = text or result.answer
        self.summary.set({"text/html": markup.stacked(*pieces), "text/plain": text})
        self.heatmaps.show(result)
        self.exhibits.show(result)


def _settings(request: Request) -> str:
    texts = changed(type(request), to_texts(request))
    settings = "; ".join(f"{path} = {text or 'none'}" for path, text in texts.items())
    return f"{request.title}, with {settings or 'the default settings'}."
