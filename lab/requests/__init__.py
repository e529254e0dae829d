"""Requests: what to run, as validated data. Importing them loads no torch."""

from lab.requests.arithmetic import EVIDENCE, Arithmetic, MatrixUnit
from lab.requests.base import Preset, Request, Settings, setting
from lab.requests.catalogue import ARITHMETICS, get_arithmetic
from lab.requests.check import Check
from lab.requests.comparison import Comparison
from lab.requests.consistency import Consistency
from lab.requests.conv_bn_fold import ConvBnFold
from lab.requests.diff import Diff
from lab.requests.export import Export
from lab.requests.formats import Formats
from lab.requests.logprobs import Logprobs
from lab.requests.parallel import Parallel
from lab.requests.plan import Planning
from lab.requests.quantiser import Quantiser
from lab.requests.residual_block import ResidualBlock
from lab.requests.smooth_l1 import SmoothL1
from lab.requests.sweep import Sweep
from lab.requests.training import Training
from lab.requests.weights import Weights
from lab.requests.your_model import YourModel

__all__ = [
    "ARITHMETICS",
    "EVIDENCE",
    "Arithmetic",
    "Check",
    "Comparison",
    "Consistency",
    "ConvBnFold",
    "Diff",
    "Export",
    "Formats",
    "Logprobs",
    "MatrixUnit",
    "Parallel",
    "Planning",
    "Preset",
    "Quantiser",
    "Request",
    "ResidualBlock",
    "Settings",
    "SmoothL1",
    "Sweep",
    "Training",
    "Weights",
    "YourModel",
    "get_arithmetic",
    "setting",
]
