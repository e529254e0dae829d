"""The group of commands."""

import atexit
import gc

import click

import lab
from lab.cli.check import check
from lab.cli.consistency import consistency
from lab.cli.diff import diff
from lab.cli.logprobs import logprobs
from lab.cli.onnx import onnx
from lab.cli.options import examples
from lab.cli.parallel import parallel
from lab.cli.plan import plan
from lab.cli.runs import run, show
from lab.cli.serve import serve
from lab.cli.sweep import sweep
from lab.cli.weights import weights


def main() -> None:
    """Run the command line."""
    atexit.register(gc.freeze)  # or Python would search torch's objects for garbage as it leaves
    app(prog_name="numerics-lab")


@click.group(
    commands=[
        serve,
        check,
        consistency,
        logprobs,
        parallel,
        run,
        diff,
        weights,
        onnx,
        plan,
        sweep,
        show,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples("app", "diff device.npz golden.npz", "onnx model.onnx --report model.html"),
)
@click.version_option(lab.__version__, message="numerics-lab %(version)s")
def app() -> None:
    """Is it rounding or a bug, where did it enter, and does it matter in training?

    \b
    Exit status: 0 rounding, 1 mismatch, 2 bad input, 3 inconclusive.
    """
