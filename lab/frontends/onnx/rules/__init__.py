"""What each ONNX op means, in torch. Importing a module of rules enters them in the table."""

from lab.frontends.onnx.rules import (  # noqa: F401
    attention,
    control,
    elementwise,
    fused,
    indexing,
    integer,
    layers,
    layout,
    packed,
    quantisation,
    recurrent,
    resize,
    rotary,
    signal,
    windows,
)
from lab.frontends.onnx.rules.table import RULES, Codes, Rule, rule_for

__all__ = ["RULES", "Codes", "Rule", "rule_for"]
