"""The request that compares two sets of tensors."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from lab.requests.arithmetic import Arithmetic
from lab.requests.base import Preset, Request, setting
from lab.requests.catalogue import ARITHMETICS, get_arithmetic

_BINARY = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".ckpt", ".tar", ".pb", ".bin", ".raw")
SUFFIXES = (
    *_BINARY,
    ".gguf",
    ".csv",
    ".tsv",
    ".txt",
    ".json",
    ".jsonl",
    "/",
)  # the last stands for a folder
DTYPES = ("fp32", "fp16", "bf16", "fp64", "e4m3", "e5m2", "int8", "uint8", "int32", "int64")
_NAMES = "What to compare"
_RAW = "Raw and text files"

Example = Literal["padding", "correct", "layout", "hidden_bf16", "overflow"]


def _sizes(shape: Any) -> Any:
    if isinstance(shape, str):
        return tuple(filter(None, re.split(r"(?<=\d)\s*x|[\s,()\[\]]+", shape)))
    return (shape,) if isinstance(shape, int) else shape


Shape = Annotated[tuple[int, ...] | None, BeforeValidator(_sizes)]


def _preset(example: Example, title: str, about: str) -> tuple[str, Preset]:
    return example, Preset(title=title, about=about, fields={"example": example})


class Diff(Request):
    """Tensors dumped from a device or another framework, beside the ones that you expected."""

    kind = "diff"
    title = "Your tensors"
    presets: ClassVar[Mapping[str, Preset]] = dict(
        [
            _preset("correct", "A correct bf16 device", "Every layer differs, by rounding alone."),
            _preset("layout", "Channels last", "The device dumps NHWC, and names from a wrapper."),
            _preset(
                "hidden_bf16", "bf16 inside fp32", "The file says fp32. The values are all bf16."
            ),
            _preset("overflow", "Overflow in fp16", "Large activations pass 65,504."),
        ]
    )

    actual: str | None = setting(
        None, "Actual", "The tensors to judge, such as a device's dump.", suffixes=SUFFIXES
    )
    expected: str | None = setting(
        None, "Expected", "The tensors that you trust, paired by name.", suffixes=SUFFIXES
    )
    baseline: str | None = setting(
        None,
        "Baseline",
        "Optional: trusted code's result in the actual's precision. Its own error against the "
        "expected, which is then a precise run, sets the budget.",
        suffixes=SUFFIXES,
    )
    arithmetic: str | Arithmetic | None = setting(
        None,
        "Arithmetic",
        "What computed the tensors. By default, the coarser dtype of each pair.",
        options=ARITHMETICS,
    )

    rtol: float | None = setting(
        None,
        "Relative tolerance",
        "The verdict then follows |actual - expected| <= atol + rtol |expected|.",
        group="Verdict",
        ge=0,
    )
    atol: float | None = setting(
        None, "Absolute tolerance", "Given one of the two, the other is 0.", group="Verdict", ge=0
    )
    same_names: bool = setting(
        False, "Require the same names", "A name on one side only is a mismatch.", group="Verdict"
    )

    ignore: tuple[str, ...] = setting(
        (),
        "Ignore",
        "Names or patterns to leave out, with commas between them: optimizer.*, epoch",
        group=_NAMES,
    )
    actual_subtree: str | None = setting(
        None, "Subtree of the actual", "Only what is under this name, such as model.", group=_NAMES
    )
    expected_subtree: str | None = setting(
        None, "Subtree of the expected", "The same, such as state_dict.", group=_NAMES
    )

    dtype: str | None = setting(
        None,
        "Dtype",
        "Of files that do not state one. Begin with > for big-endian.",
        group=_RAW,
        options=DTYPES,
    )
    expected_dtype: str | None = setting(
        None, "Dtype of the expected", "If it is another.", group=_RAW, options=DTYPES
    )
    shape: Shape = setting(None, "Shape", "Such as 1,3,224,224. One size may be -1.", group=_RAW)
    decimal: Literal["auto", "point", "comma"] = setting(
        "auto", "Decimal mark", "Needed only where 1,234 could mean two things.", group=_RAW
    )

    example: Example = setting(
        "padding", "Built-in dump", "What is compared when no file is given.", group="Without files"
    )

    @field_validator("arithmetic")
    @classmethod
    def _is_known(cls, arithmetic: str | Arithmetic | None) -> str | Arithmetic | None:
        return get_arithmetic(arithmetic).name if isinstance(arithmetic, str) else arithmetic

    @model_validator(mode="after")
    def _has_both_sides(self) -> Self:
        if (self.actual is None) != (self.expected is None):
            missing = "actual" if self.actual is None else "expected"
            raise ValueError(f"{missing}: give this file too, so that there are two to compare.")
        if self.baseline is not None and self.actual is None:
            raise ValueError("baseline: give the actual and the expected file too.")
        return self

    def applies(self, field: str) -> bool:
        if field in ("dtype", "expected_dtype", "shape", "decimal"):
            return self.actual is not None
        return field != "example" or self.actual is None
