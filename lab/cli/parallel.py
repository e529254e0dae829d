"""`numerics-lab parallel`."""

from __future__ import annotations

from typing import Any

import click
from click import argument

from lab.cli.options import (
    examples,
    ignore_option,
    json_option,
    reports_option,
    run_fields,
    save_option,
)


@click.command(epilog=examples("parallel step/ reference.py --report step.html"))
@argument("folder")
@argument("file")
@ignore_option
@json_option
@reports_option
@save_option
def parallel(ignore: tuple[str, ...], **fields: Any) -> None:
    """Judge a step that ran on several ranks, and name the rank, parameter and factor.

    FOLDER is what `lab.recording` or SGLang's dumper wrote. FILE is a Python file that defines
    `reference`, which returns the loss on one device, and `inputs`, the whole batch.
    """
    run_fields("parallel", ignore=ignore or None, **fields)
