"""`numerics-lab logprobs`."""

from __future__ import annotations

from typing import Any

import click
from click import argument, option

from lab.cli.options import (
    arithmetic_option,
    examples,
    json_option,
    reports_option,
    run_fields,
    save_option,
)


@click.command(
    epilog=examples(
        "logprobs answer.json --model HuggingFaceTB/SmolLM2-135M --prompt 'Once upon a time'",
        "logprobs rollout.npy --model checkpoint/ --input-ids ids.npy --trainer recomputed.npy",
        "logprobs rollout.npy --trainer recomputed.npy",
    )
)
@argument("logprobs")
@option("--model", metavar="NAME", help="A causal language model: its folder, or its hub name.")
@option("--input-ids", metavar="FILE", help="The token ids of prompt and response.")
@option("--prompt", metavar="TEXT", help="In their place, for an answer that names its tokens.")
@option("--trainer", metavar="FILE", help="A trainer's log-probs of the same tokens.")
@option("--mask", metavar="FILE", help="1 at each token that counts.")
@arithmetic_option
@json_option
@reports_option
@save_option
def logprobs(**fields: Any) -> None:
    """Judge an inference engine's log-probs, token by token.

    LOGPROBS is the JSON that llama.cpp's server, vLLM or SGLang answered, or an array in which
    [b, t] scores token t. A saved batch may also hold the ids, the mask and the trainer's.
    """
    run_fields("logprobs", **fields)
