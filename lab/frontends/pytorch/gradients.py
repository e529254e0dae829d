"""Gradients under a given upstream gradient, named so that they are judged like outputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lab.arithmetic.internals import is_lazy_zero
from lab.engine.tape.masks import Mask
from lab.formats import round_to
from lab.requests import Arithmetic
from lab.results import gradient_name
from lab.results.ledger import Waivers


class _Outputs(Protocol):
    @property
    def tensors(self) -> Mapping[str, Tensor]: ...

    @property
    def extras(self) -> frozenset[str]: ...


Upstream = Callable[[_Outputs], Mapping[str, Tensor]]
"""Gives the gradient to send back from each output."""


class RandomUpstream:
    """Draws once, in values that the candidate's format holds. A cache or padding gets none."""

    def __init__(
        self,
        seed: int,
        mask_for: Callable[[Any], Mask],
        arithmetic: Arithmetic | None,
        waivers: Waivers,
    ) -> None:
        self.drawn: dict[str, Tensor] = {}
        self._generator = torch.Generator().manual_seed(seed + 0x5EED)  # unlike the user's inputs
        self._mask_for, self._arithmetic, self._waivers = mask_for, arithmetic, waivers

    def __call__(self, outputs: _Outputs) -> dict[str, Tensor]:
        floats = {n: t for n, t in outputs.tensors.items() if t.is_floating_point()}
        for name in (n for n in floats if n not in self.drawn and n not in self._waivers):
            if name in outputs.extras and floats.keys() - outputs.extras:
                continue
            values = torch.randn(floats[name].shape, generator=self._generator, dtype=torch.float32)
            if values.numel() == 1:  # a small one would only make gradients underflow
                values = 1.25 + values.tanh() / 8
            if self._arithmetic:
                values = round_to(values, self._arithmetic.storage)
            values = values.to(floats[name].dtype).float()
            self.drawn[name] = self._mask_for(outputs).of_result(name, values)
        return self.drawn


def differentiate(
    outputs: Mapping[str, Tensor],
    leaves: Mapping[str, Tensor],
    upstream: Mapping[str, Tensor],
    optional: Sequence[str] = (),
) -> dict[str, Tensor]:
    """The gradient of each leaf, with zeros for one that no output depends on, unless `optional`.

    The result is empty if no output with an upstream gradient is differentiable.
    """
    names = [name for name in upstream if name in outputs and outputs[name].requires_grad]
    roots = [outputs[name] for name in names]
    # Asked of the class, since a custom function's node is its `ctx`, which may hold any `name`.
    steps = {type(node).name(node) for node in _backward_nodes(roots)}
    # An op without a backward pass, such as a quantised layer's, only warns and passes nothing on.
    if not roots or not leaves or "torch::autograd::WarnNotImplemented" in steps:
        return {}
    # Copied, because a custom backward pass may write to the gradient that it is given.
    given = [upstream[name].to(outputs[name], copy=True) for name in names]
    gradients: Sequence[Tensor | None]
    if "CheckpointFunctionBackward" in steps:  # a reentrant checkpoint refuses `grad`
        torch.autograd.backward(roots, given)
        gradients = [leaf.grad for leaf in leaves.values()]
    else:
        gradients = torch.autograd.grad(roots, list(leaves.values()), given, allow_unused=True)
    return {
        gradient_name(name): as_real(torch.zeros_like(leaf) if gradient is None else gradient)
        for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
        if gradient is not None or name not in optional
    }


def as_real(tensor: Tensor) -> Tensor:
    """Dense, and with a complex number's two parts along a last axis."""
    if is_lazy_zero(tensor):
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    dense = tensor.to_dense().resolve_neg()
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense


def has_custom_backward(outputs: Iterable[Tensor]) -> bool:
    """Whether a step of their backward pass is written in Python, or compiled."""
    return any(isinstance(node, BackwardCFunction) for node in _backward_nodes(outputs))


def _backward_nodes(roots: Iterable[Tensor]) -> set[Any]:
    seen = set()
    waiting = [root.grad_fn for root in roots]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen
