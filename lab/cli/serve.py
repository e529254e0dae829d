"""`numerics-lab app`."""

from __future__ import annotations

import os
import socket
import sys
from pathlib import Path

import click
from click import option

import lab
from lab.cli.options import examples


@click.command(
    "app", epilog=examples("app", "app --folder ~/models", "app --port 8600 --no-browser")
)
@option("--port", type=click.IntRange(1, 65535), help="By default 8501 or the next free.")
@option("--host", default="127.0.0.1", help="Anyone who can reach it can use the app.")
@option("--name", help="The host name in users' browsers, if it is not this machine's own.")
@option("--browser/--no-browser", default=True, help="Open the app in a browser.")
@option(
    "--folder",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="The app may open the models and run the check files under it, and no others.",
)
def serve(port: int | None, host: str, name: str | None, browser: bool, folder: str | None) -> None:
    """Start the app, on this machine only unless --host says otherwise."""
    if folder:
        from lab.files.local import FOLDER

        os.environ[FOLDER] = folder
    package = Path(lab.__file__).parent
    # An editable install also leaves a copy in _app, which would go stale.
    in_checkout = (package.parent / "pyproject.toml").is_file() and (
        package.parent / "app.py"
    ).is_file()
    script = (package.parent if in_checkout else package / "_app") / "app.py"
    command = [sys.executable, "-P", "-m", "streamlit", "run", str(script)]
    command += [f"--server.address={host or '127.0.0.1'}", "--browser.gatherUsageStats=false"]
    if host in ("0.0.0.0", "::"):  # given no name, Streamlit asks outside hosts for an address
        name = name or socket.gethostname()
    if name:
        command.append(f"--browser.serverAddress={name}")
    if port:
        command.append(f"--server.port={port}")
    if not browser:
        command.append("--server.headless=true")
    if os.name == "nt":  # where exec would detach the server from the console
        import subprocess

        raise SystemExit(subprocess.call(command))
    os.execv(sys.executable, command)
