"""The ops that the lab compares, and what it takes to add one."""

from lab.arithmetic import fused
from lab.ops.conv_bn_fold import CONV_BN_FOLD
from lab.ops.inputs import Inputs
from lab.ops.op import OPS, Mistake, Op, Source, register
from lab.ops.residual_block import RESIDUAL_BLOCK
from lab.ops.smooth_l1 import SMOOTH_L1

__all__ = [
    "CONV_BN_FOLD",
    "OPS",
    "RESIDUAL_BLOCK",
    "SMOOTH_L1",
    "Inputs",
    "Mistake",
    "Op",
    "Source",
    "fused",
    "register",
]
