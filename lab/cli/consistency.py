"""`numerics-lab consistency`."""

from __future__ import annotations

from typing import Any

import click
from click import argument, option

from lab.cli.options import examples, json_option, reports_option, run_fields, save_option


@click.command(
    epilog=examples(
        "consistency HuggingFaceTB/SmolLM2-135M-Instruct",
        "consistency ./checkpoint --way packing --way padding --report ways.html",
    )
)
@argument("model")
@option("--prompt", metavar="TEXT", help="A few dozen tokens are enough.")
@option("--token-ids", metavar="IDS", help="In place of a prompt, such as 1,450,4996,17354.")
@option("--dtype", metavar="NAME", help="bf16, which is the default, fp16 or fp32.")
@option("--attention", metavar="NAME", help="sdpa, which is the default, or eager.")
@option(
    "--way",
    "ways",
    multiple=True,
    metavar="NAME",
    help="batch, padding, packing, cache, causality or repeat. Repeatable; by default, all.",
)
@json_option
@reports_option
@save_option
def consistency(ways: tuple[str, ...], token_ids: str | None, **fields: Any) -> None:
    """Run a language model batched, padded, packed and cached, and find what leaks.

    MODEL is a causal model's folder, or its name on Hugging Face.
    """
    ids = None if token_ids is None else token_ids.replace(",", " ").split()
    run_fields("consistency", ways=ways or None, token_ids=ids, **fields)
