"""`numerics-lab plan`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import argument, option

import lab
from lab.cli.options import examples, finish, json_option, reports_option, save_option
from lab.errors import LabError

if TYPE_CHECKING:
    from lab.progress import Progress
    from lab.results import Result


@click.command(
    epilog=examples(
        "plan model.onnx --samples batch.npz --snr 30 --output model.int8.onnx",
        "plan model.onnx --samples prompts/ --precision int4 --kl 0.05",
        "plan model.onnx --samples batch.npz --precision fp16 --report plan.html",
    )
)
@argument("model")
@option(
    "--samples",
    "--inputs",
    metavar="PATH",
    help="Real inputs: a file with them stacked, or a folder with a file for each.",
)
@option("--precision", default="int8", help="int8 (the default), int4, fp16, bf16 or int8-weights.")
@option("--snr", type=float, metavar="DB", help="The least SNR. With no other goal it is 30.")
@option("--kl", type=float, metavar="NATS", help="The greatest KL divergence of the logits.")
@option("--top1", type=float, metavar="SHARE", help="The least top-1 agreement, such as 0.99.")
@option("--on", metavar="NAME", help="The output that counts.")
@option("-o", "--output", type=Path, metavar="FILE", help="By default, NAME.PRECISION.onnx here.")
@option("--seed", type=int, help="Of the estimates.")
@json_option
@reports_option
@save_option
def plan(
    output: Path | None, as_json: bool, reports: Any, save: Path | None, **fields: Any
) -> None:
    """Keep as much of an ONNX model narrow as a goal allows, and write it.

    The exit status is 0 if the goal is met, 1 if it is missed, and 3 with no real samples.
    """
    given = {name: value for name, value in fields.items() if value is not None}
    path = output or Path(f"{Path(given['model']).stem}.{given['precision']}.onnx")

    def work(progress: Progress) -> Result:
        from lab.files import atomic_write

        goals = [name for name in ("snr", "kl", "top1") if name in given] or ["snr"]
        if len(goals) > 1:
            raise LabError(f"Give one goal, not --{' and --'.join(goals)}.")
        result = lab.run({"kind": "plan", "goal": goals[0], **given}, progress)
        atomic_write(path, *result.files.values())
        return result.model_copy(update={"notes": (f"It is written to {path}.", *result.notes)})

    finish(work, as_json, reports, save, also_written=[path])
