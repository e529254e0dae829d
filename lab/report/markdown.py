"""A short summary in Markdown, for a comment on a pull request."""

from collections.abc import Iterable, Iterator, Sequence

from lab.files.layout import listed
from lab.report.sections import by_gravity, ledger_summary, overview
from lab.report.style import SYMBOLS
from lab.report.tables import for_reading, summary_table
from lab.report.text import markdown_literal, number, sentence
from lab.results import Result, Verdict
from lab.results.exhibits import Cell

_ROWS = 12


def markdown_report(results: Sequence[Result]) -> str:
    """For each result its answer, its candidates and what went wrong."""
    heading = [f"## {overview(results)}"] if len(results) > 1 else []
    paragraphs = (each for result in by_gravity(results) for each in _paragraphs(result))
    return "\n\n".join([*heading, *paragraphs]) + "\n"


def _paragraphs(result: Result) -> Iterator[str]:
    yield f"### {SYMBOLS[result.verdict]} {markdown_literal(result.title)}"
    yield markdown_literal(result.answer)
    if table := summary_table(result):
        table = for_reading(table)
        rule = "|" + " --- |" * len(table.columns)
        yield "\n".join([_row(table.columns), rule, *map(_row, table.rows[:_ROWS])])
        if len(table.rows) > _ROWS:
            yield f"And {len(table.rows) - _ROWS} more rows."
    if problems := list(_problems(result)):
        yield "\n".join(f"- {markdown_literal(problem)}" for problem in problems[:_ROWS])


def _problems(result: Result) -> Iterator[str]:
    for outcome in by_gravity(result.candidates):
        if outcome.verdict is not Verdict.ROUNDING:
            clauses = filter(None, (outcome.reason, *(cause.text for cause in outcome.causes[:1])))
            yield sentence(f"{outcome.label}: {'; '.join(clauses) or outcome.verdict}")
        failed = [tensor.name for tensor in outcome.tensors if tensor.verdict is Verdict.MISMATCH]
        if len(failed) > 1:
            yield f"Mismatches of {outcome.label}: {listed(failed, _ROWS)}."
        if any(entry.status != "judged" for entry in outcome.ledger):
            yield f"Ledger of {outcome.label}: {ledger_summary(outcome)}"
    yield from result.notes


def _row(cells: Iterable[Cell]) -> str:
    texts = (markdown_literal(cell) if isinstance(cell, str) else number(cell) for cell in cells)
    return f"| {' | '.join(texts)} |"
