"""Arithmetics at work: the dispatch mode with its rules, fused regions and matrix units."""

from lab.arithmetic.emulation import emulate
from lab.arithmetic.fusion import fused

__all__ = ["emulate", "fused"]
