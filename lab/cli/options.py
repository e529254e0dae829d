"""What the commands share: their options, and the way that each ends."""

from __future__ import annotations

import json
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from click import get_current_context, option

import lab
from lab.errors import LabError, first_line

if TYPE_CHECKING:
    from lab.progress import Progress
    from lab.results import Result


BAD_INPUT = 2
INTERRUPTED = 130
_OUTPUTS = ("as_json", "reports", "save", "reproducer")

json_option = option(
    "--json", "as_json", is_flag=True, help="Print the result as strict JSON, and nothing else."
)
reports_option = option(
    "--report",
    "reports",
    type=Path,
    multiple=True,
    metavar="FILE",
    help="Write a .html, .md, .csv or .json report. Repeatable.",
)
save_option = option("--save", type=Path, metavar="FILE", help="Keep the run, such as in run.lab.")
reproducer_option = option(
    "--reproducer", type=Path, metavar="DIR", help="Write a mismatch's culprit there, as a script."
)
arithmetic_option = option("--arithmetic", metavar="NAME", help="Such as bf16 or a100-tf32.")
ignore_option = option(
    "--ignore",
    multiple=True,
    metavar="PATTERN",
    help="Waive the entries of this name, in which * is any text. Repeatable.",
)


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  numerics-lab {line}" for line in lines)


def finish(
    work: Callable[[Progress], Result | Sequence[Result]],
    as_json: bool,
    reports: Sequence[Path],
    save: Path | None = None,
    reproducer: Path | None = None,
    also_written: Sequence[Path] = (),
) -> NoReturn:
    """Run a command's work and exit. A failure never exits with 1, which would read as a mismatch.

    Every other argument or option that names a file or folder counts as an input, which no output
    may replace. If the work itself writes a file, call its option `output` and list it in
    `also_written`.
    """
    from lab.cli.console import conclude, inert

    def several(progress: Progress) -> Sequence[Result]:
        return found if isinstance(found := work(progress), Sequence) else [found]

    try:
        given = get_current_context().params
        status = conclude(
            several,
            as_json=as_json,
            reports=reports,
            save=save,
            reproducer=reproducer,
            also_written=also_written,
            inputs=[value for name, value in given.items() if name not in (*_OUTPUTS, "output")],
        )
    except LabError as error:
        problem = str(error)
    except MemoryError:
        problem = "Memory ran out. Try smaller sizes, or fewer tensors at a time."
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    except Exception as error:
        traceback.print_exc()
        problem = f"The lab itself failed, with {type(error).__name__}: {first_line(error)}"
    except BaseException as error:  # the user's code called sys.exit or pytest.skip, for instance
        problem = f"The code that was checked raised {type(error).__name__}: {first_line(error)}"
    else:
        raise SystemExit(status)
    print(f"Error: {inert(problem)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": problem}))
    raise SystemExit(BAD_INPUT)


def outputs_among(fields: dict[str, Any]) -> dict[str, Any]:
    """Take out the options that say what to do with a result, which are `finish`'s."""
    return {name: fields.pop(name) for name in _OUTPUTS if name in fields}


def run_fields(kind: str, /, **fields: Any) -> NoReturn:
    """Run the request that a command's options spell. Those not given keep their defaults."""
    outputs = outputs_among(fields)
    request = {"kind": kind} | {name: value for name, value in fields.items() if value is not None}
    finish(lambda progress: lab.run(request, progress), **outputs)
