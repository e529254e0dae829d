"""RNN, GRU and LSTM, one step at a time. A cell is a few lines, and `_unroll` does the rest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lab.frontends.onnx.rules.fused import sum_of
from lab.frontends.onnx.rules.integer import matmul_dynamically
from lab.frontends.onnx.rules.table import Codes, rule, rule_for

_Function = Callable[[Tensor], Tensor]
_Multiply = Callable[[Tensor, int], Tensor]  # by the weights of the direction with that index

_OWN_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {  # the others are ops too
    "Affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: alpha * torch.tanh(beta * x),
}
_PARAMETER_COUNTS = {  # alpha, then beta
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), 0),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), 1),
    **dict.fromkeys(("Affine", "HardSigmoid", "ScaledTanh"), 2),
}


@dataclass(frozen=True)
class _Direction:
    """What a cell needs of one direction."""

    index: int
    recur: _Function  # multiplies by the recurrent weights
    bias: Tensor  # of that product
    activations: Sequence[_Function]
    clip: _Function


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[_Function]:
    """Each takes the next alpha and beta that it has a use for."""
    spelt = {name.lower(): name for name in _PARAMETER_COUNTS}
    left = {"alpha": list(alphas), "beta": list(betas)}
    for name in (spelt[name.lower()] for name in names):
        function = _OWN_ACTIVATIONS.get(name) or rule_for(name, 1)
        assert function is not None
        used = list(left)[: _PARAMETER_COUNTS[name]]
        yield partial(function, **{key: left[key].pop(0) for key in used if left[key]})


def _unroll(
    cell: Callable[..., Sequence[Tensor]],
    usual: Sequence[str],
    x: Tensor,
    products: tuple[_Multiply, _Multiply],
    biases: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    hidden_size: int,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    layout: int = 0,
    **unknown: Any,
) -> tuple[Tensor, ...]:
    """Every step's output, which is zero past a sequence's end, and then each last state."""
    if unknown:
        raise NotImplementedError(", ".join(unknown))
    orders = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    names = activations or [*usual] * len(orders)
    functions = list(_activations(names, activation_alpha, activation_beta))
    if layout:
        x, initial = x.transpose(0, 1), [s if s is None else s.transpose(0, 1) for s in initial]
    steps, batch, _ = x.shape
    ends = torch.full((batch, 1), steps) if lengths is None else lengths[:, None]
    zeros, results = x.new_zeros(batch, hidden_size), []
    for index, order in enumerate(orders):
        inputs = products[0](x, index)
        bias = x.new_zeros(2, inputs.shape[2]) if biases is None else biases[index].reshape(2, -1)
        way = _Direction(
            index,
            lambda h, index=index: products[1](h, index),  # type: ignore[misc]
            bias[1],
            functions[index * len(usual) :][: len(usual)],
            lambda gate: gate if clip is None else gate.clamp(-clip, clip),
        )
        inputs, outputs = inputs + bias[0], [zeros] * steps
        states = [zeros if state is None else state[index] for state in initial]
        for step in range(steps)[::order]:
            new, is_running = cell(way, inputs[step], *states), step < ends
            states = [a.where(is_running, b) for a, b in zip(new, states, strict=True)]
            outputs[step] = new[0].where(is_running, zeros)
        results.append([torch.stack(outputs), *(s.where(ends > 0, zeros) for s in states)])
    y, *last = (torch.stack(each, -3) for each in zip(*results, strict=True))
    return tuple(each.movedim(-2, 0) if layout else each for each in (y, *last))


def _products(w: Tensor, r: Tensor) -> tuple[_Multiply, _Multiply]:
    return lambda x, index: x @ w[index].T, lambda h, index: h @ r[index].T


@rule("RNN")
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(way: _Direction, given: Tensor, h: Tensor) -> list[Tensor]:
        return [way.activations[0](way.clip(given + way.recur(h) + way.bias))]

    attributes.setdefault("hidden_size", r.shape[2])
    return _unroll(cell, ["Tanh"], x, _products(w, r), biases, lengths, [initial], **attributes)


@rule("GRU")
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(way: _Direction, given: Tensor, h: Tensor) -> list[Tensor]:
        (f, g), gates = way.activations, 2 * h.shape[1]
        recurred = way.recur(h) + way.bias
        update, reset = f(way.clip(given[:, :gates] + recurred[:, :gates])).chunk(2, 1)
        if linear_before_reset:
            remembered = reset * recurred[:, gates:]
        else:
            remembered = (way.recur(reset * h) + way.bias)[:, gates:]
        return [(1 - update) * g(way.clip(given[:, gates:] + remembered)) + update * h]

    attributes.setdefault("hidden_size", r.shape[2])
    usual = ["Sigmoid", "Tanh"]
    return _unroll(cell, usual, x, _products(w, r), biases, lengths, [initial], **attributes)


def _lstm(
    x: Tensor,
    products: tuple[_Multiply, _Multiply],
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    def cell(way: _Direction, given: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        f, g, squash = way.activations
        sums = (given + way.recur(h) + way.bias).chunk(4, 1)  # input, output, forget, cell

        def gate(which: int, state: Tensor) -> Tensor:
            peep = None if peepholes is None else peepholes[way.index].chunk(3)[which] * state
            return f(way.clip(sum_of(sums[which], peep)))

        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * g(way.clip(sums[3]))
        return [gate(1, c) * squash(c), c]

    usual, initial = ["Sigmoid", "Tanh", "Tanh"], [initial_h, initial_c]
    return _unroll(cell, usual, x, products, biases, lengths, initial, **attributes)


@rule("LSTM")
def lstm(x: Tensor, w: Tensor, r: Tensor, *inputs: Any, **attributes: Any) -> tuple[Tensor, ...]:
    attributes.setdefault("hidden_size", r.shape[2])
    return _lstm(x, _products(w, r), *inputs, **attributes)


@rule("com.microsoft.DynamicQuantizeLSTM")
def lstm_quantised(
    x: Tensor, w: Tensor, r: Tensor, *inputs: Any, codes: Codes, **attributes: Any
) -> tuple[Tensor, ...]:
    """The whole input is quantised once, and the state at each step. Weights are transposed."""
    *rest, w_scale, w_zero, r_scale, r_zero = inputs

    def by(weights: Tensor, scale: Tensor, zero: Tensor) -> _Multiply:
        return lambda a, i: matmul_dynamically(a, weights[i], scale[i], zero[i], codes=codes)

    return _lstm(x, (by(w, w_scale, w_zero), by(r, r_scale, r_zero)), *rest, **attributes)
