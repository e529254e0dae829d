"""Rounding or bug: the budget, the judgement and the causes. Only the budget needs torch."""

from typing import TYPE_CHECKING

from lab.lazy import lazy_exports

if TYPE_CHECKING:
    from lab.verdict.backward import differentiate
    from lab.verdict.judgement import judge
    from lab.verdict.reference import Program, Reference, in_float64
    from lab.verdict.suspects import Suspect

__all__ = ["Program", "Reference", "Suspect", "differentiate", "in_float64", "judge"]

__getattr__ = lazy_exports(
    __name__,
    {
        "Program": "lab.verdict.reference",
        "Reference": "lab.verdict.reference",
        "Suspect": "lab.verdict.suspects",
        "differentiate": "lab.verdict.backward",
        "in_float64": "lab.verdict.reference",
        "judge": "lab.verdict.judgement",
    },
)
