"""A mismatch's culprit alone, as a script that needs no lab.

An entry point's module has `drafts`, which yields the ways to write it, best first. The first that
shows the fault in a process of its own is handed over.
"""

from collections.abc import Callable, Generator
from contextlib import closing
from importlib import import_module
from pathlib import Path

from lab.errors import LabError
from lab.files.outputs import note_inputs, writing_to
from lab.files.paths import AnyPath, as_path
from lab.progress import Listener, Progress
from lab.progress_bar import progress_bar
from lab.reproducers.folder import (
    SCRIPT,
    Draft,
    UncapturedError,
    check_destination,
    failure_of,
    placed,
    write,
)
from lab.results import Result, Verdict
from lab.results.sharing import shareable

__all__ = ["write_reproducer"]

_MODULES = {"check": "model", "onnx": "subgraph", "op": "op"}


def write_reproducer(
    result: Result, folder: AnyPath, progress: Progress | Listener | None = None
) -> Path:
    """See `Result.write_reproducer`."""
    if why := _why_not(result):
        raise LabError(why)
    place = as_path(folder).absolute()  # the user's code may change the working folder
    with writing_to(*check_destination(as_path(folder))):
        note_inputs([result.request, result.origin.given])
    module = import_module(f"lab.reproducers.{_MODULES[result.origin.entry_point]}")
    drafts: Callable[..., Generator[Draft, None, None]] = module.drafts
    failure = "its error is too small to tell from rounding without the lab"
    answer, last_resort = shareable(result).answer, None
    with progress_bar(progress) as report:
        try:
            with closing(drafts(answer, report.part(0, 0.9), **result.origin.given)) as each:
                for draft in each:
                    report(0.9, "Running the reproducer")
                    if failure := failure_of(draft):
                        continue
                    files, finds_its_code = placed(draft, place)
                    if finds_its_code:
                        write(files, place)
                        return as_path(folder) / SCRIPT
                    last_resort = last_resort or files  # it runs from the folder of that code
        except UncapturedError as why:
            failure = str(why)
    if last_resort is None:
        raise LabError(f"No reproducer was written, as {failure}.")
    write(last_resort, place)
    return as_path(folder) / SCRIPT


def _why_not(result: Result) -> str:
    if result.verdict is not Verdict.MISMATCH:
        return f"There is no fault to reproduce: the verdict is {result.verdict}."
    if result.origin.entry_point == "dead device":
        return (
            "A reproducer is cut by running the candidate again, and its device is dead. "
            "Save result.inputs, on which it died."
        )
    if result.origin.entry_point:
        return ""
    if result.origin.is_lost:
        return "This result came from another process, which kept the code. Run it again here."
    return (
        "This result holds no code to cut a reproducer from. A loaded run must be run again, with "
        "lab.run or the call that made it. Tensors from files and training runs have no "
        "reproducer, and of a sweep or a folder you can run one cell or file alone."
    )
