"""The four ways of writing a convolution followed by a batch norm.

With r the running deviation and Q the fake quantiser, the folded weight is W gamma / r. The two
quantised layers are MindSpore's Conv2dBnFoldQuant and Conv2dBnFoldQuantOneConv.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lab.arithmetic import fused
from lab.ops.batch_norm import Norm, NormSteps, batch_norm, new_state, per_channel, statistics
from lab.ops.convolution import Margins, convolve, output_major
from lab.ops.fake_quant import QuantiserSteps, fake_quantise, levels_of, observe
from lab.ops.op import Tensors, altered
from lab.requests import ConvBnFold
from lab.results import state_name


@dataclass(frozen=True)
class FoldSteps(NormSteps, QuantiserSteps):
    """The steps of a fold that a mistake can replace."""

    margins: Margins = ConvBnFold.margins
    output_major: Callable[[Tensor, ConvBnFold], Tensor] = output_major
    scale_bias: Callable[[Tensor, Tensor], Tensor] = torch.mul
    guards_zero_gamma: bool = True


STEPS = FoldSteps()


def unfolded(t: Tensors, request: ConvBnFold, steps: FoldSteps = STEPS) -> Tensors:
    """The definition: BatchNorm(x * W + b)."""
    u = convolve(t["x"], t["w"], t.get("b"), request, steps.margins)
    y, updated = batch_norm(u, Norm.of(t), request, steps)
    return {"y": y, **new_state(updated)}


def folded(t: Tensors, request: ConvBnFold, steps: FoldSteps = STEPS) -> Tensors:
    """One convolution with the norm folded in. Training needs another for its statistics."""
    norm = Norm.of(t)
    u = convolve(t["x"], t["w"], t.get("b"), request, steps.margins) if request.training else None
    mean, deviation, updated = statistics(u, norm, request, steps)
    scale = _scale(norm.gamma, deviation)
    w = steps.output_major(_scaled(steps.output_major(t["w"], request), scale), request)
    b = _folded_bias(t.get("b"), norm.beta, mean, scale, steps)
    return {"y": convolve(t["x"], w, b, request, steps.margins), **new_state(updated)}


def two_conv(t: Tensors, request: ConvBnFold, steps: FoldSteps = STEPS) -> Tensors:
    """Convolves by Q(W gamma / r), and corrects that to the statistics of x * W."""
    quantiser, norm = request.quantiser, Norm.of(t)
    w, observed = _quantised_weight(t, request, steps)
    w = steps.output_major(w, request)
    p = convolve(t["x"], w, None, request, steps.margins)
    is_frozen = quantiser.kernels == "gpu" and quantiser.step >= quantiser.freeze_after
    uses_batch = request.training and not is_frozen
    u = convolve(t["x"], t["w"], t.get("b"), request, steps.margins) if uses_batch else None

    def correct(p: Tensor, u: Tensor | None, b: Tensor | None, *rest: Tensor) -> tuple[Tensor, ...]:
        norm = Norm(*rest)
        running = steps.deviation(norm.running_var, request.norm.epsilon)
        mean, deviation, updated = statistics(u, norm, request, steps)
        if b is not None:
            p = p + per_channel(steps.scale_bias(b, _scale(norm.gamma, running)))
        shift = _folded_bias(None, norm.beta, mean, _scale(norm.gamma, deviation), steps)
        return p * per_channel(running / deviation) + per_channel(shift), *updated

    y, *updated = fused(correct, p, u, t.get("b"), *norm)
    return {"y": y, **new_state(tuple(updated)), **observed}


def one_conv(t: Tensors, request: ConvBnFold, steps: FoldSteps = STEPS) -> Tensors:
    """Convolves by Q(W gamma / r), divides gamma / r out again, and applies an ordinary norm."""
    norm = Norm.of(t)
    w, observed = _quantised_weight(t, request, steps)
    scale = _scale(norm.gamma, steps.deviation(norm.running_var, request.norm.epsilon))
    if steps.guards_zero_gamma:
        # Such a channel's folded weights are exactly 0, so no quantisation error is lost.
        is_zero = scale == 0
        w = torch.where(is_zero.reshape(-1, 1, 1, 1), steps.output_major(t["w"], request), w)
        scale = torch.where(is_zero, torch.ones_like(scale), scale)
    b = steps.scale_bias(t["b"], scale) if "b" in t else None
    p = convolve(t["x"], steps.output_major(w, request), b, request, steps.margins)
    if request.quantiser.step >= request.quantiser.freeze_after:
        request = altered(request, training=False)
    y, updated = batch_norm(p / per_channel(scale), norm, request, steps)
    return {"y": y, **new_state(updated), **observed}


class Deployed(NamedTuple):
    """A folded layer as it is shipped: its weight is (codes - zero_point) * scale."""

    codes: Tensor  # int32 from 0 to 2^bits - 1, with the output channels on axis 0
    scale: Tensor
    zero_point: Tensor
    bias: Tensor


def deploy(t: Tensors, request: ConvBnFold) -> Deployed:
    """The integer weight and the bias with which a quantised layer evaluates."""
    norm = Norm.of(t)
    with torch.no_grad():
        w, _ = _quantised_weight(t, altered(request, training=False), STEPS)
        low, high = (t[name].reshape(-1, 1, 1, 1) for name in ("range_min", "range_max"))
        levels = levels_of(low, high, request.quantiser)
        mean, deviation, _ = statistics(None, norm, request, STEPS)
        bias = _folded_bias(t.get("b"), norm.beta, mean, _scale(norm.gamma, deviation), STEPS)
        codes = (w / levels.scale + levels.zero_point).round().int()
    return Deployed(codes, levels.scale, levels.zero_point.int(), bias)


def folded_weight(t: Tensors, request: ConvBnFold, steps: FoldSteps = STEPS) -> Tensor:
    """W gamma / r, with its output channels on axis 0."""

    def fold(w: Tensor, gamma: Tensor | None, variance: Tensor) -> Tensor:
        return _scaled(w, _scale(gamma, steps.deviation(variance, request.norm.epsilon)))

    return fused(fold, steps.output_major(t["w"], request), t.get("gamma"), t["running_var"])


def _quantised_weight(t: Tensors, request: ConvBnFold, steps: FoldSteps) -> tuple[Tensor, Tensors]:
    """Q(W gamma / r) with its output channels on axis 0, and the observer's new range."""
    quantiser, w = request.quantiser, folded_weight(t, request, steps)
    if not quantiser.enabled:
        return w, {}
    low, high, observed = t["range_min"], t["range_max"], {}
    if request.training:
        low, high = observe(w, low, high, quantiser)
        observed = {state_name("range_min"): low, state_name("range_max"): high}
        if quantiser.kernels == "gpu" and quantiser.step < quantiser.delay:
            return w, observed
    return fused(partial(fake_quantise, quantiser=quantiser, steps=steps), w, low, high), observed


def _scale(gamma: Tensor | None, deviation: Tensor) -> Tensor:
    return deviation.reciprocal() if gamma is None else gamma / deviation


def _scaled(w: Tensor, scale: Tensor) -> Tensor:
    return w * scale.reshape(-1, 1, 1, 1)


def _folded_bias(
    b: Tensor | None, beta: Tensor | None, mean: Tensor, scale: Tensor, steps: FoldSteps
) -> Tensor:
    shift = -mean * scale if b is None else steps.scale_bias(b, scale) - mean * scale
    return shift if beta is None else shift + beta
