"""Every check in a folder, each in a process of its own."""

from collections import Counter

from lab.check_files.folders import Contents, Entry, contents
from lab.errors import LabError
from lab.files.layout import listed
from lab.files.local import local_path
from lab.jobs.sweep_cells import FAILED
from lab.jobs.sweep_pools import open_pool, side_by_side
from lab.progress import SILENT, Progress
from lab.requests import Check
from lab.results import Outcome, Result, Table, Verdict
from lab.results.environment import devices_in, environment
from lab.results.outcome import all_of

_WORDS = {"mismatch": "mismatched", "inconclusive": "inconclusive", FAILED: "failed to run"}


def is_folder(request: Check) -> bool:
    return any(local_path(path).is_dir() for path in (request.file, request.solution) if path)


def check_folder(
    request: Check,
    progress: Progress = SILENT,
    *,
    workers: int | None = None,
    ray: str | None = None,
) -> Result:
    """One row for each check. One that fails, crashes or hangs does not stop the rest."""
    solutions = local_path(request.solution) if request.solution else None
    found = contents(local_path(request.file or ""), solutions)
    if not found.entries:
        raise LabError(
            f"{request.solution or request.file} holds no file that defines candidate or ModelNew."
        )
    rows: dict[Entry, Result] = {}

    def settle(number: int, going_on: Progress) -> None:
        entry = found.entries[number]
        paths = {"file": str(entry.file), "solution": entry.solution and str(entry.solution)}
        try:
            if entry.error:
                raise LabError(entry.error)
            rows[entry] = _row(entry, pool.run(request.replace(**paths), going_on).brief)
        except LabError as error:
            failed = Outcome(
                label=entry.name, execution="supplied", status="failed", reason=str(error)
            )
            rows[entry] = Result.of(entry.name, [failed])

    total = len(found.entries)
    with open_pool(workers, ray) as pool:
        side_by_side(
            settle, total, pool.width, lambda n: progress(n / total, f"{n:,} of {total:,} files")
        )
    return _result(request, found, [rows[entry] for entry in found.entries])


def _row(entry: Entry, result: Result) -> Result:
    """With only the candidate that decides it, under the file's name."""
    deciding = max(result.candidates, key=lambda outcome: outcome.verdict is result.verdict)
    changes = {"label": entry.name, "verdict": result.verdict, "notes": result.notes, "ledger": ()}
    return result.model_copy(update={"candidates": (deciding.model_copy(update=changes),)})


def _result(request: Check, found: Contents, rows: list[Result]) -> Result:
    outcomes = [row.candidates[0] for row in rows]
    statuses = [FAILED if o.status == FAILED else o.verdict.value for o in outcomes]
    verdict, counts = Verdict.worst(row.verdict for row in rows), Counter(statuses)
    if faults := [
        f"{counts[status]:,} {word}" for status, word in _WORDS.items() if counts[status]
    ]:
        first = outcomes[statuses.index(next(status for status in _WORDS if counts[status]))]
        files = "1 file" if len(rows) == 1 else f"{len(rows):,} files"
        answer = f"of {files}, {', '.join(faults)}; the first is {first.label}"
    else:
        every = "its one file is" if len(rows) == 1 else f"{all_of(len(rows))} files are"
        answer = f"{every} within rounding"
    table = Table(
        name="files",
        title="Files",
        help="Check one file alone to see its tensors and layers.",
        columns=("File", "Verdict", "Culprit", "Cause", "Answer"),
        rows=tuple(
            (o.label, status, o.culprit, o.causes[0].name if o.causes else None, row.answer)
            for o, status, row in zip(outcomes, statuses, rows, strict=True)
        ),
    )
    skipped = {"has no solution": found.unsolved, "defines no check": found.others}
    return Result(
        title=f"Check of {local_path(request.solution or request.file or '').absolute().name}",
        verdict=verdict,
        answer=f"{verdict.capitalize()}: {answer}.",
        candidates=tuple(outcomes),
        exhibits=(table,),
        notes=tuple(f"Skipped, as it {why}: {listed(n)}." for why, n in skipped.items() if n),
        request=request.to_dict(),
        seed=request.seed,
        environment=environment([name for row in rows for name in devices_in(row.environment)]),
    )
