"""The request that looks at formats and accumulators by themselves."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import field_validator

from lab.formats import BLOCK_FORMATS, FORMATS, get_any_format
from lab.requests.arithmetic import Arithmetic
from lab.requests.base import Preset, Request, setting
from lab.requests.catalogue import ARITHMETICS, get_arithmetic
from lab.requests.comparison import TENSOR_SUFFIXES, OneOrMore
from lab.requests.diff import DTYPES, SUFFIXES, Shape

SCALE_POWER = 256  # of two, in the largest scale
_SUMS, _IDENTIFY = "Long sums", "Identify an arithmetic"


def _preset(title: str, about: str, **fields: Any) -> Preset:
    return Preset(title=title, about=about, fields=fields)


class Formats(Request):
    """Does a tensor fit a format, what becomes of one number, and how wrong does a long sum get?"""

    kind = "formats"
    title = "Formats"
    presets: ClassVar[Mapping[str, Preset]] = {
        "loss_scaling": _preset(
            "Loss scaling", "Gradients that underflow fp16 fit it once scaled.", scale=2.0**27
        ),
        "outliers": _preset(
            "Outliers in fp8",
            "A few large activations overflow e4m3. Block scales take them in.",
            example="activations",
            formats=("fp16", "e5m2", "e4m3", "mxfp8-ceil"),
        ),
        "four_bits": _preset(
            "Four-bit weights",
            "e2m1 is useless alone, and NVFP4's finer scales beat MXFP4's.",
            example="weights",
            formats=("e2m1", "mxfp4", "nvfp4", "mxfp6-e2m3"),
        ),
    }

    example: Literal["gradients", "activations", "weights", "normal"] = setting(
        "gradients",
        "Tensor",
        "Generated values: tiny and widely spread, with outliers, small, or standard normal.",
    )
    file: str | None = setting(
        None, "Your tensor", "Takes the place of the generated one.", suffixes=SUFFIXES
    )
    tensor: str | None = setting(
        None, "Name in the file", "Which tensor to look at. By default, the one that fits worst."
    )
    dtype: str | None = setting(
        None, "Dtype", "Of a raw file. Begin with > for big-endian.", options=DTYPES
    )
    shape: Shape = setting(
        None, "Shape", "Of a raw file, such as 64,4096. Block formats scale along the last axis."
    )
    formats: Annotated[tuple[str, ...], OneOrMore] = setting(
        ("bf16", "fp16", "e5m2", "mxfp8"),
        "Formats",
        "Scalar or block formats. Type your own as e5m4: 5 exponent and 4 mantissa bits.",
        options=(*FORMATS, *BLOCK_FORMATS),
        min_length=1,
    )
    scale: float = setting(
        1.0,
        "Scale",
        "Multiplies the tensor first, as a loss scale does. It may be a power such as 2^27.",
        ge=2.0**-SCALE_POWER,
        le=2.0**SCALE_POWER,
    )
    number: float = setting(0.1, "A number", "Its neighbours and bits are shown in each format.")

    candidates: Annotated[tuple[str | Arithmetic, ...], OneOrMore] = setting(
        ("fp32-sequential", "fp16-sequential", "fp16-pairwise", "h100-bf16", "h100-e4m3"),
        "Accumulators",
        "The arithmetics whose sums are measured. Those of your own join the identification too.",
        group=_SUMS,
        options=ARITHMETICS,
    )
    longest: int = setting(
        16384, "Longest sum", "The number of terms to go up to.", group=_SUMS, ge=2, le=2**20
    )
    seed: int = setting(0, "Seed", "Fixes every random draw.", group=_SUMS, ge=0, lt=2**32)

    recording: str | None = setting(
        None,
        "A device's matmul",
        "A file with operands a and b, the device's result d = a @ b + c, and c if it had one.",
        group=_IDENTIFY,
        suffixes=TENSOR_SUFFIXES,
    )
    stand_in: str = setting(
        "a100-bf16",
        "Stand-in device",
        "Without a file, this arithmetic is emulated, and the lab tries to recognise it.",
        group=_IDENTIFY,
        options=ARITHMETICS,
    )

    @field_validator("scale", mode="before")
    @classmethod
    def _reads_a_power(cls, given: Any) -> Any:
        power = re.fullmatch(r"\s*2\s*(?:\^|\*\*)\s*(-?\d{1,3})\s*", str(given))
        return 2.0 ** int(power[1]) if power else given

    @field_validator("formats")
    @classmethod
    def _are_formats(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(get_any_format(name).name for name in names))

    @field_validator("candidates")
    @classmethod
    def _are_arithmetics(cls, chosen: tuple[str | Arithmetic, ...]) -> tuple[str | Arithmetic, ...]:
        arithmetics = {get_arithmetic(each): each for each in chosen}
        if len({arithmetic.name for arithmetic in arithmetics}) < len(arithmetics):
            raise ValueError("two have the same name. Give each arithmetic a name of its own.")
        return tuple(arithmetics.values())

    @field_validator("stand_in")
    @classmethod
    def _is_arithmetic(cls, name: str) -> str:
        return get_arithmetic(name).name

    def applies(self, field: str) -> bool:
        conditions = {
            "example": self.file is None,
            **dict.fromkeys(("tensor", "dtype", "shape"), self.file is not None),
            "stand_in": self.recording is None,
        }
        return conditions.get(field, True)
