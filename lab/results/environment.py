"""Where a result was computed."""

import platform
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata

from lab import __version__

_PACKAGES = ("torch", "numpy", "onnx", "onnxruntime", "numba")


def environment(devices: Sequence[str] = ()) -> dict[str, str]:
    """Versions and hardware, with nothing that identifies the user or the host.

    `devices` are those other than the CPU on which a candidate ran.
    """
    named = ", ".join(sorted(set(devices)))
    return {**_versions(), "device": named or f"CPU ({platform.machine()})"}


def devices_in(environment: Mapping[str, str]) -> list[str]:
    """Those that it was made with."""
    named = environment["device"]
    return [] if named.startswith("CPU") else named.split(", ")


@cache
def _versions() -> dict[str, str]:
    return {
        "numerics-lab": __version__,
        "python": platform.python_version(),
        **{package: metadata.version(package) for package in _PACKAGES},
        "system": platform.system(),
    }
