"""Where a result was computed."""

import platform
from functools import cache
from importlib import metadata

from lab import __version__

_PACKAGES = ("torch", "numpy", "onnx", "onnxruntime", "numba")


@cache
def environment() -> dict[str, str]:
    """Versions and hardware, with nothing that identifies the user or the host."""
    return {
        "numerics-lab": __version__,
        "python": platform.python_version(),
        **{package: metadata.version(package) for package in _PACKAGES},
        "system": platform.system(),
        "device": f"CPU ({platform.machine()})",
    }
