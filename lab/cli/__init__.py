"""The `numerics-lab` command. Work is imported only once a command runs, so help comes at once."""

from lab.cli.commands import main

__all__ = ["main"]
