"""An arithmetic as data: what is stored, what is multiplied, and how products are summed."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import ConfigDict, field_validator, model_validator

from lab.formats import (
    BLOCK_FORMATS,
    FORMATS,
    INTEGER_BITS,
    BlockFormat,
    Format,
    Mode,
    get_any_format,
    get_format,
)
from lab.formats.grouped import WeightSpec
from lab.requests.base import Settings, setting

Evidence = Literal["hardware", "library", "model", "documented", "user"]

EVIDENCE: dict[Evidence, str] = {
    "hardware": "reproduces recordings of the real device bit for bit",
    "library": "its rounding equals that of an independent library, on every case tested",
    "model": "follows a published model of the device that no recording of ours exercises",
    "documented": "follows a written definition, and is compared with no device",
    "user": "described by you, and compared with nothing",
}


class MatrixUnit(Settings):
    """A unit that aligns a block of exact products to the largest, cuts them, and rounds once."""

    terms: int = setting(16, "Terms per block", "Products summed in one step.", ge=1, le=64)
    alignment_bits: int = setting(
        25, "Alignment bits", "Bits of a term kept below the block's largest exponent.", ge=1, le=40
    )
    sum_bits: int = setting(
        23, "Mantissa bits of the sum", "At most this many survive each step.", ge=1, le=23
    )
    floor: int = setting(
        -133, "Least exponent", "Terms are never aligned to a lower one.", ge=-300, le=0
    )
    warp: bool = setting(
        False,
        "Warp-level route",
        "Deal pairs of terms to two blocks in turn, start from zero, and add the running sum last.",
    )
    group: int = setting(
        1, "Products per group", "Under block scales, this many are summed exactly first.", ge=1
    )


class Arithmetic(Settings):
    """Storage format, operand format, accumulator and rounding mode, with a name.

    `Arithmetic(base="h100-e4m3", name="mine", promote_every=64)` starts from a known one.
    """

    # So that a request refuses a `Precision`, of which it would keep only these fields.
    model_config = ConfigDict(revalidate_instances="subclass-instances")

    name: str = setting("custom", "Name", "What results call it.", min_length=1, max_length=80)
    storage: str = setting(
        "fp32", "Storage", "The format of tensors between ops, such as e5m4.", options=FORMATS
    )
    operands: str = setting(
        "",
        "Operands",
        "What matmuls and convolutions multiply; empty for the storage format. Integers, and "
        "other formats of 8 bits or fewer, are scaled per tensor.",
        options=("", *FORMATS, *INTEGER_BITS, *BLOCK_FORMATS),
    )
    accumulator: str = setting(
        "fp32", "Accumulator", "The format of a sum of products.", options=("exact", *FORMATS)
    )
    rounding: Mode = setting("nearest_even", "Rounding", "How a result is rounded to storage.")
    operand_rounding: Mode = setting(
        "nearest_even",
        "Operand rounding",
        "How a stored value becomes a floating-point operand.",
        group="Sums",
    )
    accumulator_rounding: Literal["nearest_even", "toward_zero"] = setting(
        "nearest_even", "Accumulator rounding", "How each step of a sum is rounded.", group="Sums"
    )
    order: Literal["any", "sequential", "pairwise", "split"] = setting(
        "any",
        "Order of the sum",
        "With 'any', an exact, fp64 or fp32 sum takes torch's order, and others are sequential.",
        group="Sums",
    )
    chunk: int = setting(
        64, "Terms per part", "The length of each part of a split sum.", group="Sums", ge=1
    )
    promote_every: int = setting(
        0,
        "Promote every",
        "Restart the sum after this many terms, and add the parts in fp32. 0 never does.",
        group="Sums",
        ge=0,
    )
    saturate_pairs: bool = setting(
        False,
        "Saturate pairs",
        "Clip each pair of uint8 by int8 products to 16 bits, as x86 does without VNNI.",
        group="Sums",
    )
    unit: MatrixUnit | None = setting(
        None, "Matrix unit", "Sum in aligned blocks, as a tensor core does.", group="Matrix unit"
    )

    def __str__(self) -> str:
        return self.name

    def within(self, scopes: Iterable[str]) -> Arithmetic:
        """What these submodules use. Only a `Precision` tells them apart."""
        return self

    def weight_spec(self, name: str) -> WeightSpec | None:
        """The narrow format that the matrix of this name is held to, if there is one."""
        is_narrow = self.scales_operands and self.operands != "int16"
        return WeightSpec.of(self.operands) if is_narrow else None

    @property
    def storage_format(self) -> Format:
        return get_format(self.storage)

    @property
    def operand_format(self) -> Format | BlockFormat | None:
        """None for integer operands."""
        return None if self.operands in INTEGER_BITS else get_any_format(self.operands)

    @property
    def scales_operands(self) -> bool:
        """Whether operands pass through a quantiser with a scale, and not just a rounding."""
        format = self.operand_format
        if isinstance(format, Format):
            return format.bits <= 8 and self.operands != self.storage
        return True

    @property
    def accumulator_format(self) -> Format:
        """The format that a running sum really has: e8m13 in Hopper's "fp32" sums of fp8."""
        format = get_format("fp64" if self.accumulator == "exact" else self.accumulator)
        if self.unit and self.unit.sum_bits < format.mantissa_bits:
            name = f"e{format.exponent_bits}m{self.unit.sum_bits}"
            return dataclasses.replace(format, name=name, mantissa_bits=self.unit.sum_bits)
        return format

    @property
    def accumulator_roundoff(self) -> float:
        """The accumulator's unit roundoff, or 0 if it is exact."""
        return 0.0 if self.accumulator == "exact" else self.accumulator_format.unit_roundoff

    @property
    def accumulator_truncates(self) -> bool:
        """Whether the errors of a long sum all point toward zero."""
        return self.accumulator_rounding == "toward_zero"

    @property
    def sums_natively(self) -> bool:
        """Whether torch's own kernels can do the sums, since their order is left open."""
        modelled = self.unit or self.saturate_pairs or self.promote_every or self.order != "any"
        wide = self.accumulator in ("exact", "fp64", "fp32")
        return wide and not modelled and not self.accumulator_truncates

    @property
    def sums_stepwise(self) -> bool:
        """Whether a sum is rounded after every add, in an order that the lab models."""
        return not (self.sums_natively or self.unit or self.saturate_pairs)

    @property
    def evidence(self) -> Evidence:
        """How far it has been checked; see `EVIDENCE`. A changed copy loses its grade."""
        from lab.requests.catalogue import entry_of

        return entry_of(self).evidence

    @property
    def about(self) -> str:
        """What it stands for, what it does, and what its grade means."""
        from lab.requests.catalogue import entry_of

        entry = entry_of(self)
        return (
            f"{entry.stands_for} Stores {self.storage}, multiplies {self.operands}, and sums "
            f"{self._summation()}. Evidence: {entry.evidence} ({EVIDENCE[entry.evidence]})."
        ).lstrip()

    def _summation(self) -> str:
        if self.accumulator == "exact":
            return "pairs in 16 bits, saturating" if self.saturate_pairs else "exactly"
        text = f"in {self.accumulator}"
        if self.unit:
            text += f" by blocks of {self.unit.terms}, aligned to {self.unit.alignment_bits} bits"
        elif self.sums_stepwise:
            order = "sequential" if self.order == "any" else self.order
            text += f", rounding every add, in {order} order"
        return f"{text}, promoted every {self.promote_every} terms" if self.promote_every else text

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        fields = dict(given)
        if "base" in fields:
            from lab.requests.catalogue import get_arithmetic

            base = get_arithmetic(fields.pop("base"))
            fields = {**dict(base), "name": f"{base.name} (changed)", **fields}
        if not fields.get("operands"):
            fields["operands"] = fields.get("storage", "fp32")
        return fields

    @field_validator("storage")
    @classmethod
    def _scalar(cls, name: str) -> str:
        return get_format(name).name

    @field_validator("operands")
    @classmethod
    def _operand(cls, name: str) -> str:
        return name if name in INTEGER_BITS else get_any_format(name).name

    @field_validator("accumulator")
    @classmethod
    def _exact_or_scalar(cls, name: str) -> str:
        return name if name == "exact" else get_format(name).name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for broken, message in self._rules():
            if broken:
                raise ValueError(message)
        return self

    def _rules(self) -> list[tuple[object, str]]:
        operands, single = self.operand_format, FORMATS["fp32"]
        stepped = not self.sums_natively and not self.saturate_pairs
        block = operands.size if isinstance(operands, BlockFormat) else 1
        return [
            (
                self.operand_rounding == "stochastic",
                "operand_rounding: it cannot be stochastic. Set that as the storage's rounding.",
            ),
            (
                self.saturate_pairs and (self.operands, self.accumulator) != ("int8", "exact"),
                "saturate_pairs: it needs int8 operands and an exact accumulator.",
            ),
            (
                self.saturate_pairs and (self.promote_every or self.order != "any"),
                "saturate_pairs: its sum is exact, so an order or promotion would change nothing.",
            ),
            (
                stepped and not single.holds(self.accumulator_format),
                "accumulator: an order, a matrix unit, promotion or truncation needs a format "
                "that fp32 holds. Choose fp32 or a narrower one.",
            ),
            (
                stepped and isinstance(operands, Format) and not single.holds(operands),
                "operands: this accumulator needs a format that fp32 holds. Choose a narrower one.",
            ),
            (
                self.unit and operands is None,
                "unit: a matrix unit multiplies floating-point operands. Remove it for integers.",
            ),
            (
                self.unit and self.order != "any",
                "order: a matrix unit has an order of its own. Leave it at 'any'.",
            ),
            (
                self.unit and self.unit.warp and (self.unit.terms % 2 or block > 1),
                "unit.warp: it needs an even number of terms and operands of a scalar format.",
            ),
            (
                self.unit and (block % self.unit.group or self.unit.terms % self.unit.group),
                "unit.group: it must divide the unit's terms and the size of a block format.",
            ),
        ]
