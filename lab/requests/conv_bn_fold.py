"""The request of the conv-BN fold."""

from collections.abc import Mapping
from math import prod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import model_validator

from lab.requests.base import Preset, setting
from lab.requests.batch_norm import NormComparison, NormMistake
from lab.requests.comparison import (
    MAX_SIZE,
    Distribution,
    OneOrMore,
    inputs_setting,
    mistake_setting,
    size_setting,
    variants_setting,
)
from lab.requests.quantiser import Quantiser, QuantiserMistake
from lab.requests.residual_block import BLOCKS

FoldMistake = Literal[
    "bias_not_scaled",
    "bias_dropped",
    "variance_not_rooted",
    "transposed_axis",
    "same_padding_side",
    "flipped_kernel",
    "divides_by_gamma",
]
CONV_LAYERS = (
    "conv1",
    *(f"{block}.conv{number}" for block in BLOCKS for number in (1, 2)),
    *(f"layer{stage}.0.downsample" for stage in (2, 3, 4)),
)
_CONV = "Convolution"

_PRESETS = {
    "upstream": Preset(
        title="MindSpore's quantised fold test",
        about="A constant input has no variance, so the output is the quantisation error magnified "
        "316 times. The loss is 0.9454 in float64; the published 0.940427 needs fp16. "
        "Errors are shown against the unquantised layer, whose output is 0 and loss 1.",
        upstream=True,
        fields={
            "variants": ("two_conv",),
            "candidates": ("torch-fp32", "fp16"),
            "inputs": "upstream",
            "training": True,
            "convention": "mindspore_fold",
            "steps": 0,
        },
    ),
    "resnet18": Preset(
        title="A real ResNet-18 layer, folded and quantised",
        about="Pretrained weights and a photo's activations. Downloads 47 MB once.",
        fields={"variants": ("folded", "two_conv"), "inputs": "resnet18", "steps": 0},
    ),
    "bias_not_scaled": Preset(
        title="Find a planted bug",
        about="The fold forgets to scale the convolution's bias, and the lab says so.",
        fields={"mistake": "bias_not_scaled"},
    ),
    "hidden_epsilon": Preset(
        title="A wrong epsilon that hides in bf16",
        about="On ordinary data it is smaller than rounding. The designed inputs expose it.",
        fields={"candidates": ("torch-bf16",), "mistake": "epsilon", "inputs": "designed"},
    ),
}


class ConvBnFold(NormComparison):
    """A convolution and its batch norm, apart, folded into one, and folded and quantised."""

    kind = "conv_bn_fold"
    title = "Conv-BN fold"
    presets: ClassVar[Mapping[str, Preset]] = _PRESETS
    shape_fields = frozenset(
        {"batch", "in_channels", "out_channels", "height", "width", "kernel", "kernel_width"}
        | {"stride", "padding", "pad", "dilation", "groups", "depthwise", "transposed"}
        | {"output_padding", "bias", "affine"}
    )

    variants: Annotated[
        tuple[Literal["unfolded", "folded", "two_conv", "one_conv"], ...], OneOrMore
    ] = variants_setting(
        "unfolded", "folded", help="two_conv and one_conv fake-quantise the folded weight."
    )
    inputs: Literal[Distribution, "designed", "upstream", "resnet18"] = inputs_setting(
        "upstream: MindSpore's test. resnet18: a pretrained layer and a photo."
    )
    mistake: Literal["none", FoldMistake, NormMistake, QuantiserMistake] = mistake_setting()
    layer: Literal[CONV_LAYERS] = setting(  # type: ignore[valid-type]
        "layer2.0.conv1", "Layer", "Which convolution of ResNet-18, with the norm after it."
    )

    batch: int = size_setting(2, "Batch", "Samples in the input.")
    in_channels: int = size_setting(8, "Input channels", "Channels of the input.")
    out_channels: int = size_setting(8, "Output channels", "Channels of the output and the norm.")
    height: int = size_setting(16, "Height", "Rows of the input.")
    width: int = size_setting(16, "Width", "Columns of the input.")

    kernel: int = size_setting(3, "Kernel", "Rows of the kernel.", _CONV)
    kernel_width: int | None = size_setting(None, "Kernel width", "By default, square.", _CONV)
    stride: int = size_setting(1, "Stride", "The step between windows.", _CONV)
    padding: Literal["same", "valid", "explicit"] = setting(
        "same",
        "Padding",
        "same keeps size / stride, with an odd remainder after the data; valid adds none.",
        group=_CONV,
    )
    pad: int = setting(1, "Pad", "Zeros on every side.", group=_CONV, ge=0, le=MAX_SIZE)
    dilation: int = size_setting(1, "Dilation", "The step between a kernel's taps.", _CONV)
    groups: int = size_setting(1, "Groups", "Sets of channels that do not mix.", _CONV)
    depthwise: bool = setting(False, "Depthwise", "One group per input channel.", group=_CONV)
    transposed: bool = setting(False, "Transposed", "The upsampling convolution.", group=_CONV)
    output_padding: int = setting(
        0, "Output padding", "Extra rows and columns at the end.", group=_CONV, ge=0
    )
    bias: bool = setting(True, "Bias", "The convolution adds a bias.", group=_CONV)
    affine: bool = setting(True, "Affine", "The norm has a gamma and a beta.", group="Batch norm")

    quantiser: Quantiser = setting(
        Quantiser(), "Quantiser", "How two_conv and one_conv quantise.", group="Quantiser"
    )

    @model_validator(mode="before")
    @classmethod
    def _number_as_padding(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and type(fields.get("padding")) is int:
            return {**fields, "padding": "explicit", "pad": fields["padding"]}
        return fields

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if not self.generated:
            return self
        for field in ("in_channels", "out_channels"):
            if (channels := getattr(self, field)) % self.group_count:
                cause = "depthwise" if self.depthwise else "groups"
                raise ValueError(
                    f"{cause}: {field} is {channels}, which {self.group_count} groups cannot "
                    "share equally. Make it a multiple."
                )
        if self.applies("output_padding") and self.output_padding >= max(
            self.stride, self.dilation
        ):
            raise ValueError("output_padding: it must be less than the stride or the dilation.")
        rows, columns = self.output_size
        if min(rows, columns) < 1:
            if self.transposed:
                raise ValueError(f"pad: {self.pad} on every side crops the whole output. Lower it.")
            raise ValueError(
                f"kernel: with dilation {self.dilation} it does not fit the padded {self.height} "
                f"by {self.width} input. Use a smaller kernel, more padding or a larger input."
            )
        if self.training and self.batch * rows * columns == 1:
            raise ValueError("batch: training needs more than one output value per channel.")
        return self

    @property
    def group_count(self) -> int:
        """The groups, with `depthwise` resolved."""
        return self.in_channels if self.depthwise else self.groups

    @property
    def kernel_size(self) -> tuple[int, int]:
        """Rows and columns of the kernel."""
        return self.kernel, self.kernel_width or self.kernel

    @property
    def output_size(self) -> tuple[int, int]:
        """Rows and columns of the output."""
        rows, columns = map(self._output_length, (self.height, self.width), self.kernel_size)
        return rows, columns

    @property
    def quantises(self) -> bool:
        """Whether any of the variants has a quantiser."""
        return "two_conv" in self.variants or "one_conv" in self.variants

    def after(self, calls: int) -> Self:
        # Only passing a threshold changes anything, and equal requests share compiled code.
        start = self.quantiser.step
        thresholds = (start, self.quantiser.delay, self.quantiser.freeze_after)
        step = max(threshold for threshold in thresholds if threshold <= start + calls)
        quantiser = self.quantiser.model_copy(update={"step": step})
        return self.model_copy(update={"quantiser": quantiser})

    def margins(self, size: int, kernel: int) -> tuple[int, int]:
        """Zeros before and after one axis. A transposed convolution crops as many."""
        if self.padding != "same":
            pad = self.pad if self.padding == "explicit" else 0
            return pad, pad - self.output_padding * self.transposed
        if self.transposed:
            total = self._span(kernel) - self.stride
        else:
            total = max((size - 1) // self.stride * self.stride + self._span(kernel) - size, 0)
        before = max(total, 0) // 2
        return before, total - before

    def tensor_sizes(self) -> dict[str, int]:
        size = self.height, self.width
        planes = self.batch * self.in_channels
        padded = (n + sum(self.margins(n, k)) for n, k in zip(size, self.kernel_size, strict=True))
        taps = self.in_channels // self.group_count * prod(self.kernel_size)
        inputs, weights = planes * prod(size), self.out_channels * taps
        outputs = self.batch * self.out_channels * prod(self.output_size)
        return {
            "batch, in_channels, height and width: the input, with its gradient,": 2 * inputs,
            "out_channels, in_channels and kernel: the weight, with its gradient,": 2 * weights,
            "batch, out_channels and stride: the output, with its gradient,": 2 * outputs,
            "pad and dilation: the padded input": 0 if self.transposed else planes * prod(padded),
        }

    def applies(self, field: str) -> bool:
        conditions = {
            "pad": self.padding == "explicit",
            "groups": not self.depthwise,
            "output_padding": self.transposed and self.padding != "same",
            "layer": super().applies("photo"),
            "quantiser": self.quantises,
        }
        return conditions.get(field, True) and super().applies(field)

    def _span(self, kernel: int) -> int:
        return self.dilation * (kernel - 1) + 1

    def _output_length(self, size: int, kernel: int) -> int:
        margins = sum(self.margins(size, kernel))
        if self.transposed:
            return (size - 1) * self.stride + self._span(kernel) - margins
        return (size + margins - self._span(kernel)) // self.stride + 1
