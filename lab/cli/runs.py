"""`numerics-lab run` and `report`: request files and saved runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click
from click import argument

import lab
from lab.cli.options import (
    examples,
    finish,
    json_option,
    reports_option,
    reproducer_option,
    save_option,
)


@click.command(epilog=examples("run fold.toml --report fold.html", "run earlier.lab --json"))
@argument("request")
@json_option
@reports_option
@save_option
@reproducer_option
def run(request: str, **outputs: Any) -> None:
    """Run a TOML or JSON request, or a saved run again."""
    finish(lambda progress: lab.run(request, progress), **outputs)


@click.command("report", epilog=examples("report run.lab", "report a.lab b.lab --report both.html"))
@argument("runs", nargs=-1, required=True, metavar="RUN...")
@json_option
@reports_option
def show(runs: Sequence[str], **outputs: Any) -> None:
    """Show saved runs or write their report, without running them."""
    finish(lambda _: [lab.load(path) for path in runs], **outputs)
