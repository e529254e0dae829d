"""Requests: what to run, as validated data. Importing them loads no torch."""

from lab.requests.arithmetic import EVIDENCE, Arithmetic, MatrixUnit
from lab.requests.base import Preset, Request, Settings, setting
from lab.requests.catalogue import ARITHMETICS, get_arithmetic

__all__ = [
    "ARITHMETICS",
    "EVIDENCE",
    "Arithmetic",
    "MatrixUnit",
    "Preset",
    "Request",
    "Settings",
    "get_arithmetic",
    "setting",
]
