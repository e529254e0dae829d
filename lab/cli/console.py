"""What a command prints. Results go to standard output; progress and errors do not."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table as Columns
from rich.text import Text

import lab
from lab import report
from lab.errors import LabError
from lab.files.outputs import note_inputs, writing_to
from lab.files.paths import as_path
from lab.progress import Progress
from lab.progress_bar import progress_bar
from lab.report.documents import suffix_of
from lab.report.sections import findings
from lab.report.tables import gravest_first, summary_table, tensor_table
from lab.report.text import number
from lab.results import Result, Table, Verdict
from lab.results.sharing import shareable

STATUS = {Verdict.ROUNDING: 0, Verdict.MISMATCH: 1, Verdict.INCONCLUSIVE: 3}
_COLOURS = {"rounding": "green", "mismatch": "red", "inconclusive": "yellow", "failed": "yellow"}
_COLUMNS_LEFT_OUT = {"Run", "Cosine", "Time (ms)", "Note", "Answer", "Key", "Could hide"}
_MOST_ROWS = 20


def conclude(
    work: Callable[[Progress], Sequence[Result]],
    *,
    as_json: bool,
    reports: Sequence[Path],
    save: Path | None = None,
    reproducer: Path | None = None,
    also_written: Sequence[Path] = (),
    inputs: object = (),
) -> int:
    """Do the work, print and write its results, and give the exit status.

    No output may be among `inputs` or what the work reads. `also_written` are the work's own.
    """
    for path in reports:
        suffix_of(path)
    outputs = [*reports, *filter(None, [save]), *also_written]
    if reproducer:
        from lab.reproducers.folder import check_destination

        outputs += check_destination(as_path(reproducer), beside=outputs)
    # The user's code may change the working folder, and the outputs must not move with it.
    with writing_to(*outputs), chdir(Path.cwd()):
        note_inputs(inputs)
        with progress_bar(after=0) as progress, _output_to_stderr():
            results = work(progress)
    shared = [shareable(result) for result in results]
    try:
        if save:
            results[0].save(save)
        for path in reports:
            report.write(shared, path)
    finally:
        _write(report.render(shared, ".json") if as_json else "".join(map(_text, shared)))
    if reproducer and results[0].verdict is Verdict.MISMATCH:
        print(inert(_reproduced(results[0], reproducer)), file=sys.stderr)
    return STATUS[Verdict.worst(result.verdict for result in results)]


def _reproduced(result: Result, folder: Path) -> str:
    """A sentence on how it went. The verdict stands either way."""
    try:
        with progress_bar(after=0) as progress, _output_to_stderr():
            if result.origin.is_lost and result.request:  # it ran under a timeout, and kept to it
                result = lab.run({**result.request, "timeout": None}, progress)
            script = result.write_reproducer(folder, progress)
    except LabError as error:
        return f"--reproducer: {error}"
    return f"Wrote {script}. Its folder holds real weights and inputs."


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Libraries print, some of them from C, and that must not spoil the JSON."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def inert(text: str) -> str:
    """Names come from files, and must not send a terminal its control codes."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:  # a reader such as `head` has had enough, and the status must stand
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _text(result: Result) -> str:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 200)
    console.begin_capture()
    word, colon, rest = inert(result.answer).partition(":")
    console.print(
        Text.assemble((word, f"bold {_COLOURS[result.verdict]}"), colon, rest), soft_wrap=True
    )
    one = len(result.candidates) == 1 and result.candidates[0].tensors
    if table := tensor_table(result) if one else summary_table(result):
        console.print()
        console.print(_columns(table, leave_out={"Candidate"} if one else set()))
        console.print()
    for outcome in result.candidates:
        for label, text in findings(outcome):
            is_said = label == "Why" and (len(result.candidates) == 1 or outcome.causes)
            if label == "Note" or (outcome.verdict is not Verdict.ROUNDING and not is_said):
                whose = f"{outcome.label}: " if len(result.candidates) > 1 else ""
                console.print(Text(inert(f"{whose}{label}: {text}"), "dim"), soft_wrap=True)
    for note in result.notes:
        console.print(Text(inert(f"Note: {note}"), "dim"), soft_wrap=True)
    return console.end_capture()


def _columns(table: Table, leave_out: set[str]) -> Columns:
    """The rows that fail come first when not all fit. A report has every row and column."""
    rows = (gravest_first(table) if len(table.rows) > _MOST_ROWS else table).rows
    kept = [
        position
        for position, name in enumerate(table.columns)
        if name not in _COLUMNS_LEFT_OUT | leave_out
        and (name not in ("NaN", "Inf", "Flips") or any(row[position] for row in rows))
    ]
    more = f"and {len(rows) - _MOST_ROWS:,} more rows" if len(rows) > _MOST_ROWS else None
    drawn = Columns(box=box.SIMPLE_HEAD, caption=more, caption_justify="left", show_edge=False)
    for position in kept:
        is_text = any(isinstance(row[position], str) for row in rows)
        title = Text(inert(table.columns[position]))
        drawn.add_column(title, justify="left" if is_text else "right", overflow="fold")
    for row in rows[:_MOST_ROWS]:
        texts = [inert(number(row[position])) for position in kept]
        drawn.add_row(*(Text(text, _COLOURS.get(text, "")) for text in texts))
    return drawn
