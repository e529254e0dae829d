"""The table of known mistakes. Each is made in the reference, and tested before it is named."""

from lab.engine.causes.mistakes import (
    attention,
    functions,
    general,
    losses,
    norms,
    precision,
    rotary,
    weights,
    wiring,
)
from lab.engine.causes.mistakes.site import Site
from lab.engine.causes.mistakes.table import MISTAKES, Variant, known_mistake, suspects

__all__ = [
    "MISTAKES",
    "Site",
    "Variant",
    "attention",
    "functions",
    "general",
    "known_mistake",
    "losses",
    "norms",
    "precision",
    "rotary",
    "suspects",
    "weights",
    "wiring",
]
