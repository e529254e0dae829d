"""Whether a candidate's optimiser makes the reference's update, and if not, whose it makes.

A shadow of the candidate's optimiser is given the reference's weights and gradients at every step,
so its state is the reference's own. Both work in float64, so a wrong formula shows even where the
candidate's rounding would hide it.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lab import optim
from lab.results import Cause
from lab.training.execution import FLOAT64
from lab.training.learner import Learner
from lab.training.policy import MakeOptimiser, Weights

_SAME = 1e-6  # of an update's size: an optimiser may keep its constants in float32
_EXPLAINS = 0.99

_FORMULAS: dict[str, tuple[Callable[..., Any], optim.Convention, str]] = {
    "pytorch_adam": (
        optim.Adam,
        "pytorch",
        "it behaves like PyTorch's and Paddle's Adam, which adds epsilon after the bias correction "
        "and weight decay to the gradient",
    ),
    "mindspore_epsilon": (
        optim.Adam,
        "mindspore",
        "it behaves like MindSpore's Adam, whose epsilon comes before the bias correction and so "
        "starts 32 times larger",
    ),
    "decoupled_decay": (optim.AdamW, "pytorch", "it behaves like AdamW, with decoupled decay"),
    "no_bias_correction": (
        optim.AdamW,
        "mindspore",
        "it behaves like MindSpore's AdamWeightDecay, which has no bias correction",
    ),
    "paddle_lamb": (
        optim.Lamb,
        "paddle",
        "it behaves like Paddle's Lamb, which uses its trust ratio only with weight decay",
    ),
    "mindspore_lamb": (
        optim.Lamb,
        "mindspore",
        "it behaves like MindSpore's Lamb, whose trust ratio has epsilon inside the root",
    ),
    "plain_sgd": (optim.SGD, "pytorch", "it behaves like SGD without momentum"),
}
_SWITCHES = {"nesterov": "Nesterov momentum", "always_adapt": "Lamb's always_adapt"}
_NUMBERS = {"lr": "learning_rate", "eps": "epsilon", "weight_decay": "weight_decay"}
_NUMBERS |= {name: name for name in ("momentum", "dampening", "beta1", "beta2")}


@dataclass(frozen=True, slots=True)
class WrongUpdate:
    """The first step at which two optimisers part."""

    step: int
    size: float  # of the difference, as a share of the reference's update
    cause: Cause


class Moment:
    """The reference just before an update, from which other updates can be tried."""

    def __init__(self, reference: Learner) -> None:
        self.reference, self.rate = reference, reference.rate
        self.saved = copy.deepcopy(reference.weights.state_dict())
        self.settings = _spread(reference.weights.optimiser.param_groups[0])
        self.settings["lr"] = reference.weights.first_rates[0]

    def follow(self, weights: Weights) -> Tensor:
        """How another optimiser's update differs from the one that the reference has now made."""
        ours = self.reference.weights
        weights.vector.copy_(self.saved["vector"])
        gradients = {n: t.grad.clone() for n, t in ours.tensors.items() if t.grad is not None}
        weights.update(gradients, self.rate)
        return weights.vector - ours.vector

    def attempt(self, make: MakeOptimiser | None = None, **changes: Any) -> Tensor:
        """The same for the reference's own state, under another formula or other settings."""
        weights = shadow_of(self.reference, make or self.reference.setup.optimiser)
        for index, state in self.saved["optimiser"]["state"].items():
            groups = weights.optimiser.param_groups
            tensor = [t for group in groups for t in group["params"]][index]
            weights.optimiser.state[tensor] = copy.deepcopy(state)
        for group in weights.optimiser.param_groups:
            settings = _spread(group) | changes
            group.update({name: settings[name] for name in group})
            if "betas" in group:
                group["betas"] = settings["beta1"], settings["beta2"]
        weights.first_rates = [group["lr"] for group in weights.optimiser.param_groups]
        return self.follow(weights)


def shadow_of(reference: Learner, make: MakeOptimiser) -> Weights:
    """Another optimiser, on a float64 copy of the reference's weights."""
    return Weights(reference.weights.tensors, make, reference.setup.policy, FLOAT64)


def check_update(moment: Moment, shadow: Weights) -> WrongUpdate | None:
    """Let the shadow make the step that the reference has just made."""
    residual, now = moment.follow(shadow), moment.reference.weights.vector
    update = float((now - moment.saved["vector"]).norm())
    if residual.norm() <= _SAME * update + torch.finfo(now.dtype).eps * now.norm():
        return None
    size = float(residual.norm()) / update if update else float("inf")
    return WrongUpdate(moment.reference.steps, size, _explain(moment, residual))


def _explain(moment: Moment, residual: Tensor) -> Cause:
    """The suspect whose own difference is most like the residual. Of equals, the first."""
    best = Cause(name="unknown", text="no known difference between optimisers explains it", fit=0)
    for cause, difference in _suspects(moment, residual):
        fit = 1 - float((difference - residual).norm() / residual.norm()) ** 2
        if fit > max(best.fit, _EXPLAINS):
            best = cause.model_copy(update={"fit": fit})
        if fit > 1 - 1e-9:
            break
    return best


def _suspects(moment: Moment, residual: Tensor) -> Iterator[tuple[Cause, Tensor]]:
    settings = moment.settings
    shared = {
        k: settings[k] for k in ("lr", "beta1", "beta2", "eps", "weight_decay") if k in settings
    }
    for name, (rule, convention, text) in _FORMULAS.items():
        # A port keeps either the reference's settings or its own framework's defaults.
        for kept in (shared, {"lr": settings["lr"]}):
            with suppress(KeyError):  # the reference's state is of another kind
                difference = moment.attempt(partial(rule, convention=convention), **kept)
                yield Cause(name=name, text=text), difference
    for name in _SWITCHES.keys() & settings.keys():
        text = f"it behaves as if {_SWITCHES[name]} were {'off' if settings[name] else 'on'}"
        yield Cause(name=name, text=text), moment.attempt(None, **{name: not settings[name]})
    for key, name in _NUMBERS.items():
        if isinstance(settings.get(key), int | float):
            with suppress(ArithmeticError, ValueError, KeyError):  # no usable value is near
                value = _estimate(moment, key, residual)
                text = f"it behaves as if {name.replace('_', ' ')} were {value:.3g}"
                cause = Cause(name=name, text=text, estimate=value)
                yield cause, moment.attempt(None, **{key: value})


def _estimate(moment: Moment, key: str, residual: Tensor) -> float:
    """The value of one setting that best gives the residual, by Gauss-Newton."""
    value = float(moment.settings[key])
    for _ in range(40):
        step = 1e-5 * value or 1e-12
        here = moment.attempt(None, **{key: value})
        slope = (moment.attempt(None, **{key: value + step}) - here) / step
        change = float(slope @ (residual - here)) / float(slope @ slope)
        value = max(value + change, value / 100)
        if not abs(change) > 1e-6 * value:
            break
    return value if value > 1e-30 else 0.0


def _spread(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings, with each beta under a name of its own."""
    return {**group, **dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))}
