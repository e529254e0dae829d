"""SGD, Momentum, Adam, AdamW and Lamb, as PyTorch, PaddlePaddle and MindSpore compute them.

They are ordinary `torch.optim` optimisers, and name their state as PyTorch's do:

    optimiser = lab.optim.Adam(model.parameters(), lr=1e-3, convention="mindspore")

A setting left at None takes that framework's default.
"""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal, get_args

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from lab.errors import LabError, first_line

__all__ = ["SGD", "Adam", "AdamW", "Convention", "Lamb", "Momentum"]

Convention = Literal["pytorch", "paddle", "mindspore"]
_Values = dict[str, Any]

_DEFAULTS: dict[str, _Values] = {
    "SGD": {"lr": 1e-3, "weight_decay": 0.0},
    "Momentum": {"lr": 1e-3, "weight_decay": 0.0},
    "Adam": {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.0},
    "AdamW": {"lr": 1e-3, "eps": 1e-8, "weight_decay": 0.01},
    "Lamb": {"lr": 1e-3, "eps": 1e-6, "weight_decay": 0.01},
}
_MINDSPORE_DEFAULTS: dict[str, _Values] = {
    "SGD": {"lr": 0.1},
    "AdamW": {"eps": 1e-6, "weight_decay": 0.0},
    "Lamb": {"weight_decay": 0.0},
}
_TORCH_SWITCHES = ("amsgrad", "maximize", "decoupled_weight_decay")  # each changes the rule


class _Optimiser(Optimizer):
    """Moves each weight by the learning rate times a subclass's `_direction`."""

    _rule: str

    def __init__(self, params: ParamsT, convention: Convention, **given: Any) -> None:
        own = _MINDSPORE_DEFAULTS.get(self._rule, {}) if convention == "mindspore" else {}
        given = {name: value for name, value in given.items() if value is not None}
        settings = {**_DEFAULTS[self._rule], **own, **given, "convention": convention}
        try:
            super().__init__(params, settings)
        except LabError:
            raise
        except (TypeError, ValueError) as error:
            raise LabError(f"params: {first_line(error)}. Give a module's parameters().") from None

    def add_param_group(self, param_group: _Values) -> None:
        self._check({**self.defaults, **param_group})
        super().add_param_group(param_group)
        if any(weight.is_complex() for weight in param_group["params"]):
            self.param_groups.pop()
            raise LabError("params: some are complex. Keep real and imaginary parts as real ones.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:
            self._check(group)
        super().__setstate__(state)
        # A state dict from PyTorch's own optimiser has no convention.
        self.param_groups = [{**self.defaults, **group} for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every weight that has a gradient, and return what the closure returned."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        gradient = weight.grad.to_dense()
                        direction = self._direction(weight, gradient, self.state[weight], group)
                        weight.sub_(direction, alpha=float(group["lr"]))
        return loss

    def _direction(self, w: Tensor, g: Tensor, state: _Values, group: _Values) -> Tensor:
        raise NotImplementedError

    def _check(self, group: _Values) -> None:
        if (convention := group.get("convention", "pytorch")) not in get_args(Convention):
            known = ", ".join(get_args(Convention))
            raise LabError(f"convention: {convention!r} is unknown. Choose from: {known}.")
        for name in ("lr", "eps", "weight_decay", "momentum", "dampening"):
            if not _is_below(value := group.get(name, 0), math.inf):
                raise LabError(f"{name}: should be finite and at least 0, but is {value!r:.80}.")
        betas = group.get("betas", (0, 0))
        if not (isinstance(betas, Sequence) and [_is_below(b, 1) for b in betas] == [True, True]):
            raise LabError(f"betas: should be two numbers from 0 to below 1, but is {betas!r:.80}.")
        for name in _TORCH_SWITCHES:
            if group.get(name) and (name, self._rule) != ("decoupled_weight_decay", "AdamW"):
                raise LabError(f"{name}: lab.optim.{self._rule} lacks it. Use torch's optimiser.")


class SGD(_Optimiser):
    """Gradient descent with L2 decay and optional momentum. All three frameworks agree on it."""

    _rule = "SGD"

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float | None = None,
        nesterov: bool = False,
        *,
        convention: Convention = "pytorch",
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise LabError("nesterov: it needs a momentum above 0 and no dampening.")
        heavy_ball = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, convention, lr=lr, weight_decay=weight_decay, **heavy_ball)

    def _direction(self, w: Tensor, g: Tensor, state: _Values, group: _Values) -> Tensor:
        g = _decayed(g, w, group)
        if not (momentum := group["momentum"]):
            return g
        if state.get("momentum_buffer") is None:
            state["momentum_buffer"] = g.clone()  # the first gradient is not dampened
        else:
            state["momentum_buffer"].mul_(momentum).add_(g, alpha=1 - group["dampening"])
        velocity: Tensor = state["momentum_buffer"]
        return g.add(velocity, alpha=momentum) if group["nesterov"] else velocity


class Momentum(SGD):
    """SGD with momentum 0.9. It honours `nesterov`, which MindSpore's CPU kernel ignores."""

    _rule = "Momentum"

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        momentum: float = 0.9,
        weight_decay: float | None = None,
        nesterov: bool = False,
        *,
        convention: Convention = "pytorch",
    ) -> None:
        super().__init__(params, lr, momentum, 0.0, weight_decay, nesterov, convention=convention)


class Adam(_Optimiser):
    """Adam with L2 decay (Kingma and Ba, 2015).

    MindSpore adds epsilon before it corrects the second moment's bias. That acts like PyTorch's
    and Paddle's Adam with eps / sqrt(1 - beta2^t), which is 32 times larger at the first step.
    """

    _rule = "Adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | None = None,
        weight_decay: float | None = None,
        *,
        convention: Convention = "pytorch",
    ) -> None:
        super().__init__(params, convention, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _direction(self, w: Tensor, g: Tensor, state: _Values, group: _Values) -> Tensor:
        m, v = _moments(_decayed(g, w, group), state, group)
        first, second = _bias_corrections(state, group)
        eps = group["eps"] / (math.sqrt(second) if group["convention"] == "mindspore" else 1)
        return (m / first).div_((v / second).sqrt_().add_(eps))


class AdamW(Adam):
    """Adam with decoupled decay. MindSpore's, `AdamWeightDecay`, has no bias correction."""

    _rule = "AdamW"

    def _direction(self, w: Tensor, g: Tensor, state: _Values, group: _Values) -> Tensor:
        m, v = _moments(g, state, group)
        corrects = group["convention"] != "mindspore"
        first, second = _bias_corrections(state, group) if corrects else (1.0, 1.0)
        return _decayed((m / first).div_((v / second).sqrt_().add_(group["eps"])), w, group)


class Lamb(_Optimiser):
    """AdamW, with each tensor's step scaled by a trust ratio (You et al., 2020).

    Paddle's ratio is |w| / |update|, but 1 without weight decay unless `always_adapt` is set.
    PyTorch has no Lamb, so its convention takes Paddle's. MindSpore's ratio has epsilon inside the
    root and stops at 10; that is read from its source, with no recording to check it against.
    """

    _rule = "Lamb"

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | None = None,
        weight_decay: float | None = None,
        always_adapt: bool = False,
        *,
        convention: Convention = "paddle",
    ) -> None:
        settings = {"betas": betas, "eps": eps, "always_adapt": always_adapt}
        super().__init__(params, convention, lr=lr, weight_decay=weight_decay, **settings)

    def _direction(self, w: Tensor, g: Tensor, state: _Values, group: _Values) -> Tensor:
        m, v = _moments(g, state, group)
        first, second = _bias_corrections(state, group)
        m, v = m / first, v / second
        update = _decayed(m / (v.sqrt() + group["eps"]), w, group)
        if group["convention"] == "mindspore":
            measured = _decayed(m / (v + group["eps"]).sqrt(), w, group)
            return update * _trust_ratio(w, measured).clamp(max=10)
        adapts = group["weight_decay"] or group["always_adapt"]
        return update * _trust_ratio(w, update) if adapts else update


def _decayed(direction: Tensor, w: Tensor, group: _Values) -> Tensor:
    return direction.add(w, alpha=group["weight_decay"]) if group["weight_decay"] else direction


def _moments(g: Tensor, state: _Values, group: _Values) -> tuple[Tensor, Tensor]:
    """Advance the running means of the gradient and its square."""
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(g), exp_avg_sq=torch.zeros_like(g))
    beta1, beta2 = group["betas"]
    state["step"] = int(state["step"]) + 1
    m = state["exp_avg"].mul_(beta1).add_(g, alpha=1 - beta1)
    return m, state["exp_avg_sq"].mul_(beta2).addcmul_(g, g, value=1 - beta2)


def _bias_corrections(state: _Values, group: _Values) -> tuple[float, float]:
    beta1, beta2 = group["betas"]
    return 1 - beta1 ** state["step"], 1 - beta2 ** state["step"]


def _trust_ratio(w: Tensor, update: Tensor) -> Tensor:
    """|w| / |update|, or 1 if either is zero, as a new bias is."""
    size, step = torch.linalg.vector_norm(w), torch.linalg.vector_norm(update)
    return torch.where((size > 0) & (step > 0), size / step, 1.0)


def _is_below(value: Any, limit: float) -> bool:
    return isinstance(value, Real | Tensor) and 0 <= float(value) < limit
