"""The lab's ops as layers, each running the op's own forms."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lab.errors import LabError
from lab.ops.conv_bn_fold import CONV_BN_FOLD
from lab.ops.fake_quant import value_range
from lab.ops.folding import folded_weight
from lab.ops.op import Mistake, Op, Tensors, altered
from lab.ops.residual_block import RESIDUAL_BLOCK
from lab.ops.smooth_l1 import SMOOTH_L1
from lab.requests import ConvBnFold, ResidualBlock, SmoothL1
from lab.requests.base import suggestion
from lab.requests.quantiser import Quantiser
from lab.results import state_name
from lab.training.passes import state_of


class OpLayer(nn.Module):
    """One variant of an op. Its parameters and buffers bear the op's names for them."""

    op: Op[Any]
    inputs: tuple[str, ...] = ("x",)

    def __init__(self, request: Any, variant: str) -> None:
        super().__init__()
        self.request, self.variant = request, variant
        self.planted: tuple[str, float | None] | None = None  # a mistake, and its parameter

    def forward(self, *inputs: Tensor) -> Tensor:
        form = self.op.form(self.variant)
        if self.planted:
            form = self.op.mistake(self.planted[0]).plant(form, self.planted[1])
        results = form(dict(zip(self.inputs, inputs, strict=True)) | state_of(self), self.now())
        for name, _ in list(self.named_buffers()):
            if state_name(name) in results:
                setattr(self, name, results[state_name(name)].detach())
        return next(iter(results.values()))

    def now(self) -> Any:
        """The op's settings for this call."""
        return altered(self.request, training=self.training)

    def mistakes(self) -> list[Mistake[Any]]:
        """Those that can be made in this layer."""
        return [m for m in self.op.mistakes if m.fits(self.variant, self.request)]

    def add_conv_and_norm(self, shape: tuple[int, int, int, int], suffix: str = "") -> None:
        weight = nn.init.kaiming_normal_(torch.empty(shape))
        self.register_parameter(f"w{suffix}", nn.Parameter(weight))
        self.register_parameter(f"gamma{suffix}", nn.Parameter(torch.ones(shape[0])))
        self.register_parameter(f"beta{suffix}", nn.Parameter(torch.zeros(shape[0])))
        self.register_buffer(f"running_mean{suffix}", torch.zeros(shape[0]))
        self.register_buffer(f"running_var{suffix}", torch.ones(shape[0]))


class ConvBn(OpLayer):
    """A 3x3 convolution and its batch norm."""

    op = CONV_BN_FOLD
    calls: Tensor  # in training, which the quantiser's delay and freezing count

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        sizes: dict[str, Any] = {
            "in_channels": in_channels,
            "out_channels": out_channels,
            "stride": stride,
        }
        super().__init__(ConvBnFold(**sizes, bias=False, training=True), "unfolded")
        self.add_conv_and_norm((out_channels, in_channels, 3, 3))

    @property
    def is_quantised(self) -> bool:
        return self.variant == "two_conv"

    def quantise(self, quantiser: Quantiser) -> None:
        """From now on, fake-quantise the folded weight as MindSpore's Conv2dBnFoldQuant does."""
        self.request, self.variant = altered(self.request, quantiser=quantiser), "two_conv"
        low, high = value_range(folded_weight(self.tensors(), self.request), quantiser)
        is_new = quantiser.stored_range == "initial"
        self.register_buffer("range_min", torch.full_like(low, -6) if is_new else low)
        self.register_buffer("range_max", torch.full_like(high, 6) if is_new else high)
        self.register_buffer("calls", torch.tensor(0))

    def tensors(self) -> Tensors:
        return {name: tensor.detach() for name, tensor in state_of(self).items()}

    def forward(self, *inputs: Tensor) -> Tensor:
        y = super().forward(*inputs)
        if self.is_quantised and self.training:
            self.calls = self.calls + 1
        return y

    def now(self) -> Any:
        is_counting = self.is_quantised and self.training
        return self.request.after(int(self.calls)) if is_counting else super().now()


class ResidualLayer(OpLayer):
    """The residual block, with an identity shortcut."""

    op = RESIDUAL_BLOCK

    def __init__(self, channels: int) -> None:
        super().__init__(ResidualBlock(in_channels=channels, out_channels=channels), "unfused")
        for suffix in "12":
            self.add_conv_and_norm((channels, channels, 3, 3), suffix)


class SmoothL1Loss(OpLayer):
    """The mean smooth L1 loss. As a layer it runs in the arithmetic, unlike a loss function."""

    op = SMOOTH_L1
    inputs = ("prediction", "target")

    def __init__(self, beta: float, shape: tuple[int, ...]) -> None:
        super().__init__(SmoothL1(beta=beta, reduction="mean", shape=shape), "formula")


def op_layers(module: nn.Module) -> Iterator[OpLayer]:
    return (layer for layer in module.modules() if isinstance(layer, OpLayer))


def with_variant(module: nn.Module, variant: str) -> nn.Module:
    """A copy in which each layer that has this variant runs it."""
    module = copy.deepcopy(module)
    layers = [layer for layer in op_layers(module) if variant in layer.op.variants]
    if not layers or any(isinstance(layer, ConvBn) and layer.is_quantised for layer in layers):
        raise LabError(
            f"candidates: this model has no layer that can be {variant}. 'folded' needs a conv-BN "
            "layer without a quantiser, and 'fused' the residual_block model."
        )
    for layer in layers:
        layer.variant = variant
    return module


def with_mistake(module: nn.Module, name: str, value: float | None = None) -> nn.Module:
    """A copy with a mistake planted in each layer where it can be made."""
    module = copy.deepcopy(module)
    known = known_mistakes(module)
    if name not in known:
        offer = suggestion(name, known) if known else "It has none of the lab's ops as a layer."
        raise LabError(f"candidates: {name!r} is no mistake that this model can make. {offer}")
    for layer in op_layers(module):
        if any(mistake.name == name for mistake in layer.mistakes()):
            layer.planted = name, value
    return module


def known_mistakes(module: nn.Module) -> dict[str, tuple[Mistake[Any], Any]]:
    """The mistakes that a module's layers can make, each with one such layer's settings."""
    return {m.name: (m, layer.request) for layer in op_layers(module) for m in layer.mistakes()}
