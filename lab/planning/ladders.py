"""The choices that a torch module's layers have, for each precision."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lab.arithmetic.precision import Precision
from lab.arithmetic.weights import WeightFormat
from lab.errors import LabError
from lab.formats import BLOCK_FORMATS
from lab.formats.grouped import weights_only
from lab.planning.subject import EIGHT_BITS, FINER, NARROW, WEIGHTS_ONLY, WIDE
from lab.requests import Arithmetic, get_arithmetic

_FP32 = get_arithmetic("fp32")
_FINER = {"int8": "mxint8", "e4m3": "mxfp8", "e5m2": "mxfp8-e5m2", "mxfp4": "nvfp4"}
_BYTE_OPERANDS = ("int8", "e4m3", "e5m2", *BLOCK_FORMATS)


class Rung(NamedTuple):
    """One choice."""

    arithmetic: Arithmetic
    weights: WeightFormat | None = None


@dataclass(frozen=True)
class Ladder:
    """`narrows` says what the precision changes, and so which submodules have a choice."""

    name: str
    narrows: Literal["weights", "products", "everything"]
    rungs: Mapping[str, Rung]

    @classmethod
    def of(cls, precision: Any) -> "Ladder":
        if isinstance(precision, Precision):
            raise LabError("precision: give one arithmetic. A Precision is what a plan makes.")
        if isinstance(precision, str) and (weights := weights_only(precision)):
            format = WeightFormat(*weights)
            return cls(format.name, "weights", _of_weights(format))
        narrow = get_arithmetic(precision)
        if narrow.operands != narrow.storage:
            return cls(narrow.name, "products", _of_products(narrow))
        if narrow.storage_format.holds(_FP32.storage_format):
            raise LabError(f"precision: {narrow} is not narrow. Try fp16, int8, e4m3 or int4.")
        return cls(narrow.name, "everything", {NARROW: Rung(narrow), WIDE: Rung(_FP32)})


def _of_weights(narrow: WeightFormat) -> dict[str, Rung]:
    formats = {NARROW: narrow}
    if narrow.block > 1:
        formats[FINER] = narrow.with_block(narrow.block // 2)
    elif narrow.name == "mxfp4":
        formats[FINER] = WeightFormat.of(_FINER[narrow.name])
    if narrow.bits < 8:
        formats[EIGHT_BITS] = WeightFormat.of("int8")
    return {choice: Rung(_FP32, format) for choice, format in formats.items()} | {WIDE: Rung(_FP32)}


def _of_products(narrow: Arithmetic) -> dict[str, Rung]:
    """Wide products are in the format that the arithmetic stores, as bf16 is for fp8."""
    wide, rungs = get_arithmetic(narrow.storage), {NARROW: Rung(narrow)}
    if narrow.operands in _FINER and narrow.sums_natively:  # a device has only its own formats
        finer = get_arithmetic(_FINER[narrow.operands])
        is_same = finer.storage == narrow.storage
        rungs[FINER] = Rung(finer if is_same else finer.replace(storage=narrow.storage))
    if narrow.operands in _BYTE_OPERANDS:
        rungs[WEIGHTS_ONLY] = Rung(wide, WeightFormat.of(narrow.operands))
    return rungs | {WIDE: Rung(wide)}
