"""The request of the fused residual block."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import model_validator

from lab.requests.base import Preset, setting
from lab.requests.batch_norm import NormComparison, NormMistake, training_setting
from lab.requests.comparison import (
    Candidates,
    Distribution,
    OneOrMore,
    candidates_setting,
    inputs_setting,
    mistake_setting,
    size_setting,
    variants_setting,
)

BlockMistake = Literal[
    "relu_before_add", "missing_inner_relu", "shortcut_gradient_dropped", "shortcut_not_normalised"
]
BLOCKS = tuple(f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1))

_UPSTREAM = {
    "candidates": ("xpu-int16",),
    "inputs": "upstream",
    "convention": "paddle",
    "rtol": 1e-3,
    "atol": 1e-3,
    "tolerance_against": "first",
    "steps": 0,
}
_PRESETS = {
    "upstream": Preset(
        title="Paddle's fused block test",
        about="Fused against unfused at 1e-3, with int16 on both sides: it tests the fusion and "
        "says nothing about int16.",
        upstream=True,
        fields=_UPSTREAM,
    ),
    "upstream_projection": Preset(
        title="Paddle's fused block test, with a projection",
        about="The same, with a 1x1 convolution and a norm on the shortcut.",
        upstream=True,
        fields={**_UPSTREAM, "shortcut": "projection"},
    ),
    "relu_flip": Preset(
        title="int16 against float64",
        about="One ReLU input changes sign, so the input gradient misses 1e-3 by far. "
        "It is still rounding.",
        fields={**_UPSTREAM, "tolerance_against": "reference", "seed": 1},
    ),
    "resnet18": Preset(
        title="A real ResNet-18 block",
        about="Pretrained weights and a photo's activations. Downloads 47 MB once.",
        fields={"inputs": "resnet18", "training": False, "steps": 0},
    ),
    "relu_before_add": Preset(
        title="Find a planted bug",
        about="The last ReLU comes before the shortcut is added, and the lab says so.",
        fields={"mistake": "relu_before_add"},
    ),
}


class ResidualBlock(NormComparison):
    """ResNet's basic block, stored after every op or fused into one kernel that rounds less."""

    kind = "residual_block"
    title = "Fused residual block"
    presets: ClassVar[Mapping[str, Preset]] = _PRESETS
    shape_fields = frozenset({"batch", "in_channels", "out_channels", "height", "width", "stride"})

    variants: Annotated[tuple[Literal["unfused", "fused"], ...], OneOrMore] = variants_setting(
        "unfused", "fused", help="fused works one size up and stores only its results."
    )
    candidates: Candidates = candidates_setting("torch-bf16")
    inputs: Literal[Distribution, "designed", "upstream", "resnet18"] = inputs_setting(
        "upstream: Paddle's test. resnet18: a pretrained block and a photo."
    )
    mistake: Literal["none", BlockMistake, NormMistake] = mistake_setting()
    training: bool = training_setting(True)
    block: Literal[BLOCKS] = setting(  # type: ignore[valid-type]
        "layer2.0", "Block", "Which block of ResNet-18."
    )

    batch: int = size_setting(2, "Batch", "Samples in the input.")
    in_channels: int = size_setting(8, "Input channels", "Channels of the input.")
    out_channels: int = size_setting(8, "Output channels", "Channels of both convolutions.")
    height: int = size_setting(16, "Height", "Rows of the input.")
    width: int = size_setting(16, "Width", "Columns of the input.")
    stride: int = size_setting(1, "Stride", "Of the first convolution and the shortcut.")
    shortcut: Literal["auto", "identity", "projection"] = setting(
        "auto",
        "Shortcut",
        "The input itself, or a 1x1 convolution and a norm. auto projects if the shape changes.",
        group="Shape",
    )

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if not self.generated:
            return self
        if self.shortcut == "identity" and self._changes_shape:
            raise ValueError(
                "shortcut: identity needs stride 1 and as many output as input channels. "
                "Choose projection."
            )
        if self.training and self._outputs == 1:
            raise ValueError("batch: training needs more than one output value per channel.")
        return self

    @property
    def projects(self) -> bool:
        """Whether the shortcut has a convolution."""
        return self.shortcut == "projection" or self._changes_shape

    def tensor_sizes(self) -> dict[str, int]:
        inputs = self.batch * self.in_channels * self.height * self.width
        weights = 9 * self.out_channels * (self.in_channels + self.out_channels)
        outputs = self._outputs * self.out_channels
        return {
            "batch, in_channels, height and width: the input, with its gradient,": 2 * inputs,
            "in_channels and out_channels: the block, with its weights' gradients,": 2 * weights,
            "batch, out_channels, height and width: the output, with its gradient,": 2 * outputs,
        }

    def applies(self, field: str) -> bool:
        conditions = {
            "block": super().applies("photo"),
            "shortcut": self.file is not None or self.inputs not in ("resnet18", "designed"),
        }
        return conditions.get(field, super().applies(field))

    @property
    def _changes_shape(self) -> bool:
        return self.stride > 1 or self.in_channels != self.out_channels

    @property
    def _outputs(self) -> int:
        return self.batch * -(-self.height // self.stride) * -(-self.width // self.stride)
