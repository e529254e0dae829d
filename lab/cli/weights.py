"""`numerics-lab weights`."""

from typing import Any

import click
from click import argument, option

from lab.cli.options import (
    examples,
    ignore_option,
    json_option,
    reports_option,
    run_fields,
    save_option,
)


@click.command(
    epilog=examples(
        "weights model-Q4_K_M.gguf source/",
        "weights gptq/ source/ --ignore 'mtp.*' --report weights.html",
        "weights on-a-grid.safetensors source.safetensors --arithmetic int4",
    )
)
@argument("candidate")
@argument("reference")
@option("--arithmetic", metavar="NAME", help="For float weights on a grid: int4, nf4, bf16, ...")
@ignore_option
@json_option
@reports_option
@save_option
def weights(**fields: Any) -> None:
    """Hold a converted or quantised checkpoint against its source.

    CANDIDATE and REFERENCE are files or folders, which need share no names. Reads GGUF,
    compressed-tensors, GPTQ, AWQ, bitsandbytes, fp8 and plain checkpoints, and needs no inputs.
    """
    run_fields("weights", **fields)
