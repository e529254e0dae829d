"""How far one op of an arithmetic can be off, where no budget is drawn."""

from lab.engine.thresholds import THRESHOLDS as T
from lab.formats import INTEGER_BITS, BlockFormat
from lab.requests import Arithmetic


def step_roundoff(arithmetic: Arithmetic) -> float:
    """The relative error of one op, from its operands, its sum and its stored result."""
    operands = arithmetic.operand_format
    if operands is None:  # the largest value, which sets the step, is about 4 times the RMS
        multiplied = 2.0 ** (2 - INTEGER_BITS[arithmetic.operands])
    else:
        element = operands.element if isinstance(operands, BlockFormat) else operands
        multiplied = element.unit_roundoff * _reach(arithmetic.operand_rounding)
    stored = arithmetic.storage_format.unit_roundoff * _reach(arithmetic.rounding)
    summed = arithmetic.accumulator_roundoff * _reach(arithmetic.accumulator_rounding)
    return max(stored, multiplied) + T.sum_roundings * summed


def _reach(mode: str) -> int:
    """Any rounding but to nearest can err twice as far."""
    return 1 if mode.startswith("nearest") else 2
