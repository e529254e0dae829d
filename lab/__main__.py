"""`python -m lab` is the `numerics-lab` command, for a checkout that is not installed."""

from lab.cli import main

main()
