"""Gradients under a given upstream gradient, named so that they are judged like outputs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lab.results import gradient_name


def differentiate(
    outputs: Mapping[str, Tensor], leaves: Mapping[str, Tensor], upstream: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The gradient of each leaf, with zeros for one that no output depends on.

    The result is empty if no output with an upstream gradient is differentiable.
    """
    roots = [name for name in upstream if name in outputs and outputs[name].requires_grad]
    if not roots or not leaves:
        return {}
    gradients = torch.autograd.grad(
        [outputs[name] for name in roots],
        list(leaves.values()),
        # Copied, because a custom backward pass may write to the gradient that it is given.
        [upstream[name].to(outputs[name], copy=True) for name in roots],
        allow_unused=True,
    )
    return {
        gradient_name(name): torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
    }
