"""Experiments: a Request in, a Result out. Each is imported only when asked for."""

from importlib import import_module

from lab.progress import SILENT, Progress
from lab.requests import Request
from lab.results import Result

_MODULES = {
    "check": "check_file",
    "consistency": "consistency",
    "diff": "diff",
    "export": "export",
    "formats": "formats",
    "parallel": "parallel",
    "logprobs": "logprobs",
    "plan": "plan",
    "training": "train",
    "weights": "weights",
    "your_model": "your_model",
}


def run(request: Request, progress: Progress = SILENT) -> Result:
    """Run one request in this process. Any kind without a module of its own names an op."""
    module = import_module(f"lab.experiments.{_MODULES.get(request.kind, 'compare')}")
    result: Result = module.run(request, progress)
    return result
