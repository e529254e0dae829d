"""The commands and their options."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Argument, Option

import lab
from lab.errors import LabError, first_line

if TYPE_CHECKING:
    from lab.progress import Progress
    from lab.results import Result

BAD_INPUT = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help would take longer to import than all the rest
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Json = Annotated[bool, Option("--json", help="Print the result as strict JSON, and nothing else.")]
Reports = Annotated[
    list[Path] | None,
    Option(
        "--report", metavar="FILE", help="Write a .html, .md, .csv or .json report. Repeatable."
    ),
]
Save = Annotated[Path | None, Option(metavar="FILE", help="Keep the run, such as in run.lab.")]
Arithmetic = Annotated[str | None, Option(metavar="NAME", help="Such as bf16 or a100-tf32.")]


def main() -> None:
    """Run the command line."""
    app(prog_name="numerics-lab")


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  numerics-lab {line}" for line in lines)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"numerics-lab {lab.__version__}")
        raise typer.Exit


@app.callback(
    epilog=_examples("app", "diff device.npz golden.npz", "onnx model.onnx --report model.html")
)
def _about(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Is it rounding or a bug, where did it enter, and does it matter in training?

    \b
    Exit status: 0 rounding, 1 mismatch, 2 bad input, 3 inconclusive.
    """


def _finish(
    work: Callable[[Progress], Result | Sequence[Result]],
    as_json: bool,
    reports: list[Path] | None,
    save: Path | None = None,
) -> NoReturn:
    """A failure must never exit with 1, which would read as a mismatch."""
    from lab.cli.console import conclude, inert

    def several(progress: Progress) -> Sequence[Result]:
        return found if isinstance(found := work(progress), Sequence) else [found]

    try:
        raise SystemExit(conclude(several, as_json=as_json, reports=reports or [], save=save))
    except LabError as error:
        problem = str(error)
    except MemoryError:
        problem = "Memory ran out. Try smaller sizes, or fewer tensors at a time."
    except Exception as error:
        traceback.print_exc()
        problem = f"The lab itself failed, with {type(error).__name__}: {first_line(error)}"
    print(f"Error: {inert(problem)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": problem}))
    raise SystemExit(BAD_INPUT)


def _given(kind: str, **fields: Any) -> dict[str, Any]:
    return {"kind": kind} | {name: value for name, value in fields.items() if value is not None}


@app.command("app", epilog=_examples("app", "app --port 8600 --no-browser"))
def serve(
    port: Annotated[
        int | None, Option(min=1, max=65535, help="By default 8501 or the next free.")
    ] = None,
    host: Annotated[str, Option(help="Anyone who can reach it can use the app.")] = "127.0.0.1",
    browser: Annotated[bool, Option(help="Open the app in a browser.")] = True,
) -> None:
    """Start the app, on this machine only unless --host says otherwise."""
    package = Path(lab.__file__).parent
    # An editable install also leaves a copy in _app, which would go stale.
    in_checkout = (package.parent / "pyproject.toml").is_file() and (
        package.parent / "app.py"
    ).is_file()
    script = (package.parent if in_checkout else package / "_app") / "app.py"
    command = [sys.executable, "-P", "-m", "streamlit", "run", str(script)]
    command += [f"--server.address={host or '127.0.0.1'}", "--browser.gatherUsageStats=false"]
    command += [f"--server.port={port}"] * bool(port) + ["--server.headless=true"] * (not browser)
    if os.name == "nt":  # where exec would detach the server from the console
        import subprocess

        raise SystemExit(subprocess.call(command))
    os.execv(sys.executable, command)


@app.command(epilog=_examples("run fold.toml --report fold.html", "run earlier.lab --json"))
def run(
    request: Annotated[Path, Argument(help="A TOML or JSON request, or a saved run.")],
    as_json: Json = False,
    report: Reports = None,
    save: Save = None,
) -> None:
    """Run a request file, or a saved run again."""
    _finish(lambda progress: lab.run(request, progress), as_json, report, save)


@app.command(
    epilog=_examples(
        "diff device.npz golden.npz",
        "diff dumps/ golden/ --arithmetic bf16 --same-names",
        "diff out.bin out.npy --dtype fp16 --shape 1,64,56,56 --rtol 1e-3 --atol 1e-5",
    )
)
def diff(
    actual: Annotated[str, Argument(help="The file or folder to judge.")],
    expected: Annotated[str, Argument(help="The file or folder that you trust.")],
    arithmetic: Arithmetic = None,
    rtol: Annotated[float | None, Option(help="Judge by atol + rtol |expected|.")] = None,
    atol: Annotated[float | None, Option(help="Given one of the two, the other is 0.")] = None,
    same_names: Annotated[
        bool, Option("--same-names", help="A name on one side only is a mismatch.")
    ] = False,
    dtype: Annotated[str | None, Option(help="Of files that state none, such as .bin.")] = None,
    expected_dtype: Annotated[str | None, Option(help="If the expected has another.")] = None,
    shape: Annotated[str | None, Option(help="Of raw and text files: 1,3,224,224.")] = None,
    decimal: Annotated[str | None, Option(help="The decimal mark in text: point or comma.")] = None,
    as_json: Json = False,
    report: Reports = None,
    save: Save = None,
) -> None:
    """Compare two files or folders of named tensors.

    Reads .npy, .npz, .safetensors, .pt, .pth, ONNX .pb, raw .bin, CSV and text.
    """
    request = _given(
        "diff",
        actual=actual,
        expected=expected,
        arithmetic=arithmetic,
        rtol=rtol,
        atol=atol,
        same_names=same_names,
        dtype=dtype,
        expected_dtype=expected_dtype,
        shape=shape,
        decimal=decimal,
    )
    _finish(lambda progress: lab.run(request, progress), as_json, report, save)


@app.command(
    epilog=_examples(
        "onnx model.onnx",
        "onnx model.fp16.onnx --reference model.onnx --inputs batch.npz",
        "onnx model.onnx --arithmetic fp16 --report model.html",
    )
)
def onnx(
    model: Annotated[str, Argument(help="The ONNX file to check.")],
    reference: Annotated[
        str | None, Option(metavar="FILE", help="An ONNX file that it should agree with.")
    ] = None,
    inputs: Annotated[
        str | None, Option(metavar="FILE", help="Named tensors. By default they are generated.")
    ] = None,
    arithmetic: Arithmetic = None,
    seed: Annotated[int | None, Option(help="Of the generated inputs.")] = None,
    as_json: Json = False,
    report: Reports = None,
    save: Save = None,
) -> None:
    """Check an ONNX model node by node, and name the node that is wrong."""
    request = _given(
        "export", model=model, reference=reference, inputs=inputs, arithmetic=arithmetic, seed=seed
    )
    _finish(lambda progress: lab.run(request, progress), as_json, report, save)


@app.command(
    epilog=_examples(
        "sweep grid.toml --report cells.csv",
        "sweep grid.toml --folder cells --ray 127.0.0.1:6379",
        "sweep grid.toml --cell 17 --report cell.html",
    )
)
def sweep(
    request: Annotated[Path, Argument(help='A request with kind = "sweep".')],
    folder: Annotated[
        Path | None, Option(help="Where finished cells are kept. By default, your cache.")
    ] = None,
    workers: Annotated[int | None, Option(help="Cells at once. By default, one a core.")] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Use this running Ray cluster.")
    ] = None,
    cell: Annotated[int | None, Option(help="Give the full result of this one cell.")] = None,
    as_json: Json = False,
    report: Reports = None,
    save: Save = None,
) -> None:
    """Run a request over a grid of settings, arithmetics and seeds.

    After an interruption, the same command runs only the cells that are missing.
    """

    def work(progress: Progress) -> Result:
        from lab.jobs.entry import as_sweep
        from lab.jobs.sweep import open_cell, run_sweep

        if cell is not None:
            return open_cell(as_sweep(request), cell, progress, folder=folder)
        return run_sweep(as_sweep(request), progress, folder=folder, workers=workers, ray=ray)

    _finish(work, as_json, report, save)


@app.command("report", epilog=_examples("report run.lab", "report a.lab b.lab --report both.html"))
def show(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Saved runs.")],
    as_json: Json = False,
    report: Reports = None,
) -> None:
    """Show saved runs or write their report, without running them."""
    _finish(lambda _: [lab.load(path) for path in runs], as_json, report)
