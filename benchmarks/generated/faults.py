"""General kinds of fault. Each edits one layer of a float64 model in place, by a relative size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from benchmarks.generated.models import ACTIVATIONS, NORMS, override


@dataclass(frozen=True)
class Fault:
    apply: Callable  # of the layer and the size
    suits: Callable  # of a layer
    is_backward: bool = False

    @property
    def name(self):
        return self.apply.__name__


def _on_output(layer, change):
    override(layer, lambda _, forward, x: change(forward(x)))


def scaled_output(layer, size):
    _on_output(layer, lambda y: y * (1 + size))


def offset_output(layer, size):
    _on_output(layer, lambda y: y + size)


def leaking_neighbour(layer, size):
    _on_output(layer, lambda y: y + size * y.roll(1, -1))


def wrong_last_column(layer, size):
    _on_output(layer, lambda y: torch.cat([y[..., :-1], y[..., -1:] * (1 + 4 * size)], -1))


def noisy_weight(layer, size):
    layer.weight.mul_(1 + size * torch.randn_like(layer.weight))


def scaled_weight(layer, size):
    layer.weight.mul_(1 - size)


def transposed_weight(layer, _):
    layer.weight.copy_(layer.weight.transpose(-1, -2).clone())


def dropped_term(layer, _):
    layer.weight[:, -1] = 0


def dropped_bias(layer, _):
    layer.bias.zero_()


def wrong_epsilon(layer, size):
    layer.eps += 2 * size


def wrong_activation(layer, _):
    wrong = torch.nn.functional.silu if isinstance(layer, nn.GELU) else torch.nn.functional.gelu
    override(layer, lambda _, forward, x: wrong(x))


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def scaled_gradient(layer, size):
    _on_output(layer, lambda y: _ScaleGradient.apply(y, 1 + size))


def scaled_weight_gradient(layer, size):
    """The gradient that the layer passes on is right."""

    def forward(_, original, x):
        return _ScaleGradient.apply(original(_ScaleGradient.apply(x, 1 / (1 + size))), 1 + size)

    override(layer, forward)


def is_layer(part):
    """Whether it computes by itself, with weights or as an activation."""
    return hasattr(part, "weight") or isinstance(part, ACTIVATIONS)


def _has_weight(layer):
    return "weight" in layer._parameters


def has_matrix(layer):
    return _has_weight(layer) and layer.weight.ndim > 1 and not isinstance(layer, nn.Embedding)


def _is_square(layer):
    return has_matrix(layer) and layer.weight.shape[-1] == layer.weight.shape[-2] > 1


FAULTS = (
    Fault(scaled_output, is_layer),
    Fault(offset_output, is_layer),
    Fault(leaking_neighbour, is_layer),
    Fault(wrong_last_column, is_layer),
    Fault(noisy_weight, _has_weight),
    Fault(scaled_weight, _has_weight),
    Fault(transposed_weight, _is_square),
    Fault(dropped_term, has_matrix),
    Fault(dropped_bias, lambda layer: getattr(layer, "bias", None) is not None),
    Fault(wrong_epsilon, lambda layer: isinstance(layer, NORMS)),
    Fault(wrong_activation, lambda layer: isinstance(layer, ACTIVATIONS)),
    Fault(scaled_gradient, is_layer, is_backward=True),
    Fault(scaled_weight_gradient, has_matrix, is_backward=True),
)
