"""The ways in which engines round a product's activations. Rows are tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from math import inf

import torch
from torch import Tensor
from torch.nn.functional import pad

from lab.frontends.quantised.epsilons import EPSILONS, NO_EPSILON, Epsilon

_TENSOR, _TOKEN = -1, 0  # in place of a block's length


@dataclass(frozen=True)
class Quantiser(ABC):
    """It computes in the dtype that it is given, as the engine did, and returns float64."""

    name: str

    @abstractmethod
    def __call__(self, x: Tensor, nudge: float = 0.0) -> Tensor:
        """`nudge` moves each scaled value by that share before it is rounded, to find ties."""


@dataclass(frozen=True)
class Cast(Quantiser):
    """Its ties fall alike in every engine."""

    dtype: torch.dtype = torch.float64

    def __call__(self, x: Tensor, nudge: float = 0.0) -> Tensor:
        return x.to(self.dtype).double()


@dataclass(frozen=True)
class Dynamic(Quantiser):
    """Its scales come from the activations themselves."""

    epsilon: Epsilon = field(default=NO_EPSILON, kw_only=True)

    def with_each_epsilon(self) -> list[Quantiser]:
        """The same quantiser, with each of the epsilons that engines use in place of its own."""
        name = self.name.removesuffix(f" ({self.epsilon})")
        return [replace(self, name=f"{name} ({each})", epsilon=each) for each in EPSILONS]


@dataclass(frozen=True)
class Scaled(Dynamic):
    """Symmetric: the largest magnitude of each block becomes `top`."""

    block: int
    top: float = 127.0
    element: torch.dtype = torch.int8
    scale: torch.dtype = torch.float32  # in which the scale is stored once it has been used

    def __call__(self, x: Tensor, nudge: float = 0.0) -> Tensor:
        width = x.shape[1]
        length = {_TENSOR: x.numel(), _TOKEN: width}.get(self.block, self.block)
        padded = pad(x, (0, -width % length)) if self.block > 0 else x
        blocks = padded.reshape(-1, length)
        divisor, step = self.epsilon.steps(blocks.abs().amax(1, keepdim=True), self.top)
        scaled = (blocks * (1 / divisor)).nan_to_num(0, 0, 0) * (1 + nudge)
        if self.element.is_floating_point:
            codes = scaled.clamp(-self.top, self.top).to(self.element)
        else:
            codes = scaled.round().clamp(-128, 127)
        values = codes.double() * step.to(self.scale).double()
        return values.reshape(padded.shape)[:, :width]


@dataclass(frozen=True)
class Affine(Dynamic):
    """Eight bits with a zero point. The range of each token, or of them all, has so many steps."""

    block: int
    steps: int = 255

    def __call__(self, x: Tensor, nudge: float = 0.0) -> Tensor:
        axes = (0, 1) if self.block == _TENSOR else (1,)
        low, high = x.amin(axes, keepdim=True).clamp(max=0), x.amax(axes, keepdim=True).clamp(min=0)
        divisor, step = self.epsilon.steps(high - low, self.steps)
        divisor = divisor.clamp(min=torch.finfo(torch.float32).tiny)
        lowest = (low / divisor * (1 + nudge)).round()
        codes = (x * (1 / divisor) * (1 + nudge)).round().clamp(lowest, lowest + 255)
        return codes.double() * step.double()


@dataclass(frozen=True)
class Static(Quantiser):
    """By the scale and the zero point that the checkpoint holds for one layer."""

    step: float
    zero: float
    element: torch.dtype

    def __call__(self, x: Tensor, nudge: float = 0.0) -> Tensor:
        scaled = x / self.step * (1 + nudge)
        if self.element.is_floating_point:
            return scaled.clamp(-448, 448).to(self.element).double() * self.step
        lowest = torch.iinfo(self.element).min - self.zero
        return scaled.round().clamp(lowest, lowest + 255).double() * self.step


@dataclass(frozen=True)
class SplitOutliers(Quantiser):
    """LLM.int8: a column that reaches the threshold stays whole, and the rest go through fp16."""

    threshold: float
    gain: float

    def __call__(self, x: Tensor, nudge: float = 0.0) -> Tensor:
        half = x.half().float()
        is_outlier = half.abs() >= self.threshold
        rounded = Scaled("", _TOKEN)(half.masked_fill(is_outlier, 0), nudge)
        return x.double().where(is_outlier.any(0), rounded * self.gain)


NONE = Cast("not rounded")
_FP16 = Cast("rounded to fp16", torch.float16)
_BF16 = Cast("rounded to bf16", torch.bfloat16)
_BLOCKS_OF_32 = Scaled("rounded to int8 in blocks of 32", 32, scale=torch.float16)
_BLOCKS_OF_256 = Scaled("rounded to int8 in blocks of 256", 256)

QUANTISERS: tuple[Quantiser, ...] = (
    NONE,
    _FP16,
    _BF16,
    *(
        Scaled(f"rounded to {name} per {unit}", block, top, element)
        for unit, block in (("token", _TOKEN), ("tensor", _TENSOR), ("group of 128", 128))
        for name, top, element in (
            ("int8", 127.0, torch.int8),
            ("int8", 127.5, torch.int8),  # torchao's, which uses -128 too
            ("fp8", 448.0, torch.float8_e4m3fn),
        )
    ),
    Affine("rounded to int8 per token, with a zero point", _TOKEN),
    Affine("rounded to int8 per tensor, with a zero point", _TENSOR),
    Affine("rounded to 7 bits per tensor, with a zero point", _TENSOR, 127),  # torch.ao's on x86
    *(
        SplitOutliers(f"rounded to int8 per token{how}", threshold, gain)
        for how, threshold in ((" by way of fp16", inf), (", but for outliers", 6.0))
        for gain in (1.0, 6.200124e-5 * 127**2)  # bitsandbytes' CPU kernel has that for 1 / 127²
    ),
    _BLOCKS_OF_32,
    _BLOCKS_OF_256,
)
INT8_PER_TOKEN = next(each for each in QUANTISERS if isinstance(each, Dynamic))


def static_quantisers(step: float, zero: float) -> tuple[Quantiser, ...]:
    """A stored scale does not say which codes it is for."""
    elements = ("int8", torch.int8), ("uint8", torch.uint8), ("fp8", torch.float8_e4m3fn)
    return tuple(
        Static(f"rounded to {name} by stored scales", step, zero, element)
        for name, element in elements
    )


def usual_for(format: str) -> Quantiser:
    """What llama.cpp's CPU kernels do beside a GGUF type. Other storage does not say."""
    if format in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"):
        return _BLOCKS_OF_32
    if format.endswith("_K") or format.startswith(("IQ", "TQ")):
        return _BLOCKS_OF_256
    return {"F16": _FP16, "BF16": _BF16}.get(format, NONE)
