"""The request that holds a converted or quantised checkpoint against its source."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from lab.requests.base import Preset, Request, setting
from lab.requests.catalogue import split_weights

SUFFIXES = (".gguf", ".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".npz", "/")

Example = Literal["scale", "correct", "zero_point", "swapped", "nibbles"]


def _preset(example: Example, title: str, about: str) -> tuple[str, Preset]:
    return example, Preset(title=title, about=about, fields={"example": example})


class Weights(Request):
    """A checkpoint that was converted or quantised, beside the one that it was made from."""

    kind = "weights"
    title = "Weights"
    presets: ClassVar[Mapping[str, Preset]] = dict(
        [
            _preset(
                "correct",
                "A right 4-bit model",
                "Every matrix is about 10% off, by rounding alone.",
            ),
            _preset("zero_point", "Zero points one off", "GPTQ's two versions were mixed up."),
            _preset("swapped", "Gate and up swapped", "In one block, each has the other's place."),
            _preset(
                "nibbles", "AWQ's order of nibbles", "One matrix is packed for another kernel."
            ),
        ]
    )

    candidate: str | None = setting(
        None,
        "Candidate",
        "The converted checkpoint: GGUF, compressed-tensors, GPTQ, AWQ, fp8 or plain.",
        suffixes=SUFFIXES,
    )
    reference: str | None = setting(
        None, "Reference", "The checkpoint that it was made from.", suffixes=SUFFIXES
    )
    arithmetic: str | None = setting(
        None,
        "Declared format",
        "Needed only for float weights that hold a narrower format's values.",
        group="Verdict",
        options=("int8", "int4", "int4-128", "nf4", "e4m3", "mxfp4", "nvfp4", "bf16", "fp16"),
    )
    ignore: tuple[str, ...] = setting(
        (), "Ignore", "Names or patterns of weights to leave out, such as mtp.*", group="Verdict"
    )
    example: Example = setting(
        "scale",
        "Built-in example",
        "What is compared when no file is given.",
        group="Without files",
    )

    @field_validator("arithmetic")
    @classmethod
    def _is_known(cls, arithmetic: str | None) -> str | None:
        if arithmetic is not None:
            split_weights(arithmetic)
        return arithmetic

    @model_validator(mode="after")
    def _has_both_sides(self) -> Self:
        if (self.candidate is None) != (self.reference is None):
            missing = "candidate" if self.candidate is None else "reference"
            raise ValueError(f"{missing}: give this file too, so that there are two to compare.")
        return self

    def applies(self, field: str) -> bool:
        return field != "example" or self.candidate is None
