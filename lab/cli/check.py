"""`numerics-lab check`."""

from __future__ import annotations

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click
from click import argument, option

import lab
from lab.cli.options import (
    arithmetic_option,
    examples,
    finish,
    ignore_option,
    json_option,
    outputs_among,
    reports_option,
    reproducer_option,
    save_option,
)
from lab.errors import LabError

if TYPE_CHECKING:
    from pathlib import Path

    from lab.progress import Progress
    from lab.results import Result


def _token_ids(_context: Any, _option: Any, text: str | None) -> list[str] | None:
    """As engines print them: with commas or spaces, and perhaps in brackets."""
    return None if text is None else text.strip().strip("[]()").replace(",", " ").split()


@click.command(
    epilog=examples(
        "check softmax.py --probe --dtype bf16",
        "check 19_ReLU.py my_relu.py --scale-to 1e6",
        "check KernelBench/level1 runs/mine --scale-to 1e6 --report kernels.csv",
        "check dumps.safetensors --reference Llama-3.1-8B --token-ids 128000,9906,1917",
    )
)
@argument("file")
@argument("solution", required=False)
@option("--probe", is_flag=True, help="Search for an input that tells the two apart.")
@option("--dtype", metavar="NAME", help="Cast inputs and the candidate: fp64, fp32, fp16 or bf16.")
@option("--device", metavar="NAME", help="Move them there, such as to cuda.")
@option("--reference", metavar="MODEL", help="A transformers model's folder or name on the hub.")
@option("--prompt", metavar="TEXT", help="That model's input.")
@option("--token-ids", metavar="1,2,3", callback=_token_ids, help="In place of a prompt.")
@arithmetic_option
@option("--gradients/--no-gradients", default=None, help="By default, as the file says.")
@ignore_option
@option("--scale-to", type=float, metavar="N", help="Halve the file's sizes down to N elements.")
@option("--seed", type=int, help="Of the file's weights and inputs, and of the check.")
@option("--timeout", type=float, metavar="SECONDS", help="For each file. In a folder, 600.")
@option("--workers", type=int, help="A folder's files at once. By default, one a core.")
@option("--ray", metavar="ADDRESS", help="Check a folder's files on this Ray cluster.")
@json_option
@reports_option
@save_option
@reproducer_option
def check(workers: int | None, ray: str | None, **fields: Any) -> None:
    """Run a Python file, and judge its candidate against its reference.

    FILE defines `candidate`, `reference` and `inputs`. Or it is a KernelBench problem, with
    `Model`, `get_inputs` and `get_init_inputs`, and SOLUTION defines `ModelNew`.

    Either may be a folder. Each file then runs in a process of its own, so that one which crashes
    or hangs costs only its own row.

    With --reference, FILE may also be the activations that an engine dumped.
    """
    outputs = outputs_among(fields)

    def work(progress: Progress) -> Result:
        from lab.files.paths import as_path
        from lab.jobs.check_folder import check_folder, is_folder
        from lab.requests import Check

        if fields["reference"] and not _is_code(as_path(fields["file"])):
            fields["dumps"] = fields.pop("file")
        request = Check(**{name: value for name, value in fields.items() if value is not None})
        if is_folder(request):
            return check_folder(request, progress, workers=workers, ray=ray)
        if workers is not None or ray is not None:
            raise LabError("--workers and --ray share out a folder's files. Give a folder.")
        if not request.timeout:
            _load_engine()
        return lab.run(request, progress)

    finish(work, **outputs)


def _is_code(path: Path) -> bool:
    return path.suffix == ".py" or any(path.rglob("*.py"))


def _load_engine() -> None:
    """Imports leave no garbage, and searching for it takes a fifth of their time."""
    gc.disable()
    try:
        import_module("lab.experiments.check")
    finally:
        gc.freeze()
        gc.enable()
