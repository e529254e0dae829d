"""What each ONNX op means, in torch. Importing a module of rules enters them in the table."""

from lab.graphs.rules import elementwise, layers, layout, quantisation, resize, windows
from lab.graphs.rules.table import RULES, Rule, rule_for

__all__ = [
    "RULES",
    "Rule",
    "elementwise",
    "layers",
    "layout",
    "quantisation",
    "resize",
    "rule_for",
    "windows",
]
