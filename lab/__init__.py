"""Numerics Lab: is it rounding or a bug, where did it enter, and does it matter in training?

Each name is imported on first use, so `import lab` loads no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lab.errors import LabError

if TYPE_CHECKING:
    from lab import optim
    from lab.arithmetic.matmul import matmul
    from lab.experiments.diff import diff
    from lab.formats import round_to
    from lab.jobs.entry import run, sweep
    from lab.requests import Arithmetic, MatrixUnit
    from lab.results import Result, Verdict
    from lab.results.saved import load

__version__ = "0.1.0"

_SUBMODULES = ("optim",)
_HOMES = {
    "matmul": "lab.arithmetic.matmul",
    "sweep": "lab.jobs.entry",
    "diff": "lab.experiments.diff",
    "load": "lab.results.saved",
    "run": "lab.jobs.entry",
    "Arithmetic": "lab.requests",
    "MatrixUnit": "lab.requests",
    "round_to": "lab.formats",
    "Result": "lab.results",
    "Verdict": "lab.results",
}

__all__ = [
    "Arithmetic",
    "LabError",
    "MatrixUnit",
    "Result",
    "Verdict",
    "diff",
    "load",
    "matmul",
    "optim",
    "round_to",
    "run",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"lab.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'lab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
