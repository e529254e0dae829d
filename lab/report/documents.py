"""One or several Results as HTML, Markdown, CSV or JSON."""

import json
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path

from lab.errors import LabError
from lab.files import atomic_write
from lab.files.outputs import check_report
from lab.report.tables import main_table, table_csv
from lab.results import Result, Table
from lab.results.sharing import shareable

Results = Result | Iterable[Result]


def _html_report(results: Sequence[Result]) -> str:
    from lab.report.html import html_report  # with Plotly, which the command line need not wait for

    return html_report(results)


def _markdown_report(results: Sequence[Result]) -> str:
    from lab.report.markdown import markdown_report

    return markdown_report(results)


def _csv_report(results: Sequence[Result]) -> str:
    tables = [main_table(result) for result in results]
    if len(tables) == 1:
        return table_csv(tables[0])
    records = [
        {"Result": position, "Title": result.title, **dict(zip(table.columns, row, strict=True))}
        for position, (result, table) in enumerate(zip(results, tables, strict=True), 1)
        for row in table.rows
    ]
    columns = tuple(dict.fromkeys(column for record in records for column in record))
    rows = tuple(tuple(record.get(column) for column in columns) for record in records)
    return table_csv(Table(name="results", title="Results", columns=columns, rows=rows))


def _json_report(results: Sequence[Result]) -> str:
    plain = [result.to_dict() for result in results]
    return json.dumps(plain if len(plain) > 1 else plain[0], indent=2, allow_nan=False) + "\n"


WRITERS: dict[str, Callable[[Sequence[Result]], str]] = {
    ".html": _html_report,
    ".md": _markdown_report,
    ".csv": _csv_report,
    ".json": _json_report,
}


def render(results: Results, suffix: str, path: str | PathLike[str] | None = None) -> str:
    """The document of the kind that `suffix` names. It is also written to `path`, if given."""
    each = [results] if isinstance(results, Result) else list(results)
    if not each or not all(isinstance(result, Result) for result in each):
        raise LabError("A report needs a Result, or a list of at least one. `lab.load` opens one.")
    # A file's name that is not UTF-8 reaches Python with surrogates, which cannot be written.
    data = WRITERS[suffix]([*map(shareable, each)]).encode(errors="backslashreplace")
    if path is not None:
        check_report(path, [result.request for result in each])
        atomic_write(path, data)
    return data.decode()


def write(results: Results, path: str | PathLike[str]) -> None:
    """Write one report of one or several results. The file's extension chooses its kind."""
    render(results, suffix_of(path), path)


def suffix_of(path: str | PathLike[str]) -> str:
    """The kind of report that a file's name asks for."""
    suffix = Path(path).suffix.lower()
    suffix = {".htm": ".html", ".markdown": ".md"}.get(suffix, suffix)
    if suffix not in WRITERS:
        raise LabError(f"{Path(path).name}: a report's name must end in {', '.join(WRITERS)}.")
    return suffix
