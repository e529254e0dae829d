"""`numerics-lab diff`."""

from __future__ import annotations

from typing import Any

import click
from click import argument, option

from lab.cli.options import (
    arithmetic_option,
    examples,
    ignore_option,
    json_option,
    reports_option,
    run_fields,
    save_option,
)


@click.command(
    epilog=examples(
        "diff device.npz golden.npz",
        "diff port-bf16.npz exact.npz --baseline trusted-bf16.npz",
        "diff dumps/ golden/ --arithmetic bf16 --same-names",
        "diff new.pt old.pt --ignore 'optimizer.*' --ignore epoch",
        "diff ckpt.pt model.safetensors --actual-subtree ema",
        "diff out.bin out.npy --dtype fp16 --shape 1,64,56,56 --rtol 1e-3 --atol 1e-5",
    )
)
@argument("actual")
@argument("expected")
@option("--baseline", metavar="FILE", help="Trusted code's result in ACTUAL's precision.")
@arithmetic_option
@option("--rtol", type=float, help="Judge by atol + rtol |expected|.")
@option("--atol", type=float, help="Given one of the two, the other is 0.")
@option("--same-names", is_flag=True, help="A name on one side only is a mismatch.")
@ignore_option
@option("--actual-subtree", metavar="NAME", help="Compare only what ACTUAL has under this name.")
@option("--expected-subtree", metavar="NAME", help="The same for EXPECTED.")
@option("--dtype", help="Of files that state none, such as .bin.")
@option("--expected-dtype", help="If the expected has another.")
@option("--shape", help="Of raw and text files: 1,3,224,224.")
@option("--decimal", help="The decimal mark in text: point or comma.")
@json_option
@reports_option
@save_option
def diff(**fields: Any) -> None:
    """Compare two files or folders of named tensors.

    ACTUAL is the one to judge, and EXPECTED the one that you trust. Reads .npy, .npz,
    .safetensors, .pt, .pth, ONNX .pb, raw .bin, CSV, text, JSON and JSON Lines.

    For a deep model, give a precise run as EXPECTED and a --baseline, whose own error then sets
    the budget.
    """
    run_fields("diff", **fields)
