import socket

import pytest
from click.testing import CliRunner

from lab.cli.serve import serve
from tests.app.browser import ROOT


@pytest.mark.parametrize(
    ("options", "name"),
    [(["--host", "0.0.0.0"], socket.gethostname()), (["--name", "lab.invalid"], "lab.invalid")],
)
def test_the_command_starts_the_guarded_app_with_a_name_so_that_none_is_looked_up(
    monkeypatch, options, name
):
    started = []
    monkeypatch.setattr("os.execv", lambda program, command: started.extend(command))
    assert CliRunner().invoke(serve, options).exit_code == 0
    assert {str(ROOT / "app.py"), f"--browser.serverAddress={name}"} <= set(started)
