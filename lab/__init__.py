"""Numerics Lab: is it rounding or a bug, where did it enter, and does it matter in training?

Each name is imported on first use, so `import lab` loads no torch.
"""

from typing import TYPE_CHECKING

from lab import telemetry
from lab.errors import LabError
from lab.lazy import lazy_exports

if TYPE_CHECKING:
    from lab import optim, testing
    from lab.arithmetic import emulate
    from lab.arithmetic.matmul import matmul
    from lab.arithmetic.precision import Precision
    from lab.engine.causes.mistakes import known_mistake
    from lab.experiments.check import check, record
    from lab.experiments.consistency import check_consistency
    from lab.experiments.diff import diff
    from lab.experiments.identify import identify
    from lab.experiments.logprobs import check_logprobs
    from lab.experiments.parallel import recording
    from lab.experiments.plan import plan
    from lab.experiments.probe import probe
    from lab.experiments.train import train
    from lab.experiments.weights import check_weights
    from lab.formats import round_to
    from lab.frontends.onnx.check import check_onnx
    from lab.frontends.onnx.exporting.export import export
    from lab.jobs.entry import run, sweep
    from lab.requests import Arithmetic, MatrixUnit
    from lab.results import Result, Verdict
    from lab.results.saved import load
    from lab.widgets import interact

__version__ = "0.1.0"

telemetry.switch_off()

# Those that the manual reaches through `lab.`.
_MODULES = ("backends", "ops", "optim", "planning", "report", "requests", "results", "testing")
_HOMES = {
    "identify": "lab.experiments.identify",
    "interact": "lab.widgets",
    **{name: f"lab.{name}" for name in _MODULES},
    "emulate": "lab.arithmetic",
    "check": "lab.experiments.check",
    "check_consistency": "lab.experiments.consistency",
    "check_logprobs": "lab.experiments.logprobs",
    "plan": "lab.experiments.plan",
    "probe": "lab.experiments.probe",
    "record": "lab.experiments.check",
    "recording": "lab.experiments.parallel",
    "check_onnx": "lab.frontends.onnx.check",
    "check_weights": "lab.experiments.weights",
    "export": "lab.frontends.onnx.exporting.export",
    "known_mistake": "lab.engine.causes.mistakes",
    "matmul": "lab.arithmetic.matmul",
    "sweep": "lab.jobs.entry",
    "train": "lab.experiments.train",
    "diff": "lab.experiments.diff",
    "load": "lab.results.saved",
    "run": "lab.jobs.entry",
    "Arithmetic": "lab.requests",
    "MatrixUnit": "lab.requests",
    "Precision": "lab.arithmetic.precision",
    "round_to": "lab.formats",
    "Result": "lab.results",
    "Verdict": "lab.results",
}

__all__ = [
    "Arithmetic",
    "LabError",
    "MatrixUnit",
    "Precision",
    "Result",
    "Verdict",
    "check",
    "check_consistency",
    "check_logprobs",
    "check_onnx",
    "check_weights",
    "diff",
    "emulate",
    "export",
    "identify",
    "interact",
    "known_mistake",
    "load",
    "matmul",
    "optim",
    "plan",
    "probe",
    "record",
    "recording",
    "round_to",
    "run",
    "sweep",
    "testing",
    "train",
]


__getattr__ = lazy_exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
