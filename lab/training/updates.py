"""Whether a candidate's optimiser makes the reference's update, and if not, whose it makes.

A shadow of the candidate's optimiser is given the reference's weights and gradients at every step,
so its state is the reference's own. Both work in float64, so a wrong formula shows even where the
candidate's rounding would hide it.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lab import optim
from lab.backends.eager import FLOAT64
from lab.results import Cause
from lab.training.learner import Learner
from lab.training.policy import MakeOptimiser, Weights

_SAME = 1e-6  # of an update's size: an optimiser may keep its constants in float32
_EXPLAINS = 0.9999  # in float64 the true cause leaves next to nothing
_MORE_STEPS = 2  # many rules make the same first update, so the cause is sought again after these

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

_UNKNOWN = Cause(name="unknown", text="no known difference between optimisers explains it", fit=0)
_FIX_ITS_USE = "Both sides set it alike, so look at how the candidate's update uses it."
_FIX_GRADIENTS = "Take out the loss scale first, and then clip and average as the reference does."

Suspects = Iterable[tuple[Cause, Tensor]]  # each with the residual that it would leave


@dataclass(frozen=True, slots=True)
class WrongUpdate:
    """The first step at which two optimisers part."""

    step: int
    size: float  # of the difference, as a share of the reference's update
    cause: Cause


@dataclass(frozen=True, slots=True)
class Update:
    """One update of the reference, with all that another optimiser needs to make it too."""

    before: Tensor
    state: dict[str, Any]  # the optimiser's before it, by parameter
    gradients: Mapping[str, Tensor]
    rate: float
    after: Tensor

    def difference(self, weights: Weights, clip_norm: float | None, scale: float = 1.0) -> Tensor:
        """How far from the reference's another optimiser's update lands."""
        weights.vector.copy_(self.before)
        gradients = {name: scale * gradient for name, gradient in self.gradients.items()}
        weights.update(gradients, self.rate, clip_norm=clip_norm and scale * clip_norm)
        return weights.vector - self.after


def await_update(reference: Learner) -> Callable[[], Update]:
    """Call this before the reference's step, and what it returns afterwards."""
    weights, rate = reference.weights, reference.rate
    before, states = weights.vector.clone(), weights.optimiser.state
    state = {name: copy.deepcopy(states[t]) for name, t in weights.tensors.items() if t in states}
    return lambda: Update(before, state, weights.gradients, rate, weights.vector.clone())


class Shadow:
    """A candidate's optimiser, following the reference until a wrong update is explained."""

    def __init__(self, reference: Learner, candidate: Learner) -> None:
        self.reference, self.candidate = reference, candidate
        self.weights = self._weights_for(candidate.setup.optimiser)
        self.wrong: WrongUpdate | None = None
        self.is_settled = False
        self._recent: deque[tuple[Update, Tensor]] = deque(maxlen=2 * _MORE_STEPS)

    def follow(self, update: Update) -> None:
        """Make the update that the reference has just made."""
        residual = update.difference(self.weights, self.candidate.clip_norm)
        step = self.reference.steps
        self._recent.append((update, residual))
        size, moved = float(residual.norm()), float((update.after - update.before).norm())
        noise = torch.finfo(torch.float64).eps * float(update.after.norm())
        if self.wrong is None and not size <= _SAME * moved + noise:
            self.wrong = WrongUpdate(step, size / moved if moved else math.inf, self._cause())
        elif self.wrong and step == self.wrong.step + _MORE_STEPS:
            self.wrong, self.is_settled = replace(self.wrong, cause=self._cause()), True
            self._recent.clear()

    def attempt(self, make: MakeOptimiser | None = None, **changes: Any) -> Tensor:
        """The recent residuals that another formula, or other settings, would have left."""
        weights = self._weights_for(make or self.reference.setup.optimiser)
        groups = weights.optimiser.param_groups
        for name, state in self._recent[0][0].state.items():
            weights.optimiser.state[weights.tensors[name]] = copy.deepcopy(state)
        for group in groups:
            settings = _spread(group) | changes
            group.update({name: settings[name] for name in group})
            if "betas" in group:
                group["betas"] = settings["beta1"], settings["beta2"]
        weights.first_rates = [group["lr"] for group in groups]
        clip_norm = changes.get("clip_norm", self.reference.clip_norm)
        scale = changes.get("gradient_scale", 1.0)
        return torch.cat([u.difference(weights, clip_norm, scale) for u, _ in self._recent])

    @property
    def least_norm(self) -> float:
        """The smallest norm of the recent gradients."""
        return min(float(self.weights.join(u.gradients).norm()) for u, _ in self._recent)

    def _cause(self) -> Cause:
        if self.candidate.setup.optimiser is self.reference.setup.optimiser:
            return _other_clipping(self.candidate)
        residual = torch.cat([residual for _, residual in self._recent])
        declared, wanted = _settings(self.weights), _settings(self.reference.weights)
        shared = {key for key in (*_SWITCHES, *_NUMBERS) if declared.get(key) == wanted.get(key)}
        # Under Adam, gradients of another scale act as another epsilon would, and under SGD as
        # another rate. So a setting that both sides share is suspected last.
        likely = chain(
            _other_formulas(self),
            _other_settings(self, residual, {*_SWITCHES, *_NUMBERS} - shared),
            _other_gradients(self, residual),
        )
        if cause := _best(likely, residual):
            return cause
        cause = _best(_other_settings(self, residual, shared), residual)
        return cause.model_copy(update={"fix": _FIX_ITS_USE}) if cause else _UNKNOWN

    def _weights_for(self, make: MakeOptimiser) -> Weights:
        return Weights(self.reference.weights.tensors, make, self.reference.setup.policy, FLOAT64)


def _best(suspects: Suspects, residual: Tensor) -> Cause | None:
    """The suspect that explains the residual best, if any does. Of equals, the first."""
    best = None
    for cause, difference in suspects:
        fit = 1 - float((difference - residual).norm() / residual.norm()) ** 2
        if fit > (best.fit if best else _EXPLAINS):
            best = cause.model_copy(update={"fit": fit})
        if fit > 1 - 1e-9:
            break
    return best


def _other_formulas(shadow: Shadow) -> Suspects:
    settings = _settings(shadow.reference.weights)
    shared: dict[str, Any] = {
        k: settings[k] for k in ("lr", "beta1", "beta2", "eps", "weight_decay") if k in settings
    }
    for name, (rule, convention, text) in _FORMULAS.items():
        # A port keeps either the reference's settings or its own framework's defaults.
        for kept in (shared, {"lr": settings["lr"]}):
            with suppress(KeyError):  # the reference's state is of another kind
                difference = shadow.attempt(partial(rule, convention=convention), **kept)
                yield Cause(name=name, text=text), difference


def _other_settings(shadow: Shadow, residual: Tensor, keys: Collection[str]) -> Suspects:
    settings = {k: v for k, v in _settings(shadow.reference.weights).items() if k in keys}
    for name in _SWITCHES.keys() & settings.keys():
        text = f"it behaves as if {_SWITCHES[name]} were {'off' if settings[name] else 'on'}"
        yield Cause(name=name, text=text), shadow.attempt(None, **{name: not settings[name]})
    for key, name in _NUMBERS.items():
        if isinstance(settings.get(key), int | float):
            with suppress(ArithmeticError, ValueError, KeyError):  # no usable value is near
                value = _estimate(shadow, key, settings[key], residual)
                text = f"it behaves as if {name.replace('_', ' ')} were {value:.3g}"
                cause = Cause(name=name, text=text, estimate=value)
                yield cause, shadow.attempt(None, **{key: value})


def _other_gradients(shadow: Shadow, residual: Tensor) -> Suspects:
    """The reference's optimiser on gradients that are scaled, or clipped to another norm."""
    for key, start, how in (
        ("gradient_scale", 1.0, "multiplied by"),
        ("clip_norm", shadow.least_norm / 2, "clipped to a norm of"),
    ):
        with suppress(ArithmeticError):
            value = _estimate(shadow, key, start, residual)
            text = f"it behaves as if its gradients were {how} {value:.3g}"
            yield _gradient_scale(text, value), shadow.attempt(None, **{key: value})


def _other_clipping(candidate: Learner) -> Cause:
    """The cause for a candidate that differs from the reference only in how it clips."""
    if (norm := candidate.clip_norm) is None:
        return _gradient_scale("its gradients are not clipped, and the reference's are", None)
    text = f"its gradients are clipped to a norm of {norm:.3g}"
    if candidate.setup.policy.clip_scaled:
        text += f", as that is done before their loss scale of {candidate.scale.value:g} is removed"
    return _gradient_scale(text, norm)


def _gradient_scale(text: str, estimate: float | None) -> Cause:
    return Cause(name="gradient_scale", text=text, estimate=estimate, fix=_FIX_GRADIENTS)


def _estimate(shadow: Shadow, key: str, value: float, residual: Tensor) -> float:
    """The value of one setting that best gives the residual, by Gauss-Newton from a first one."""
    for _ in range(40):
        step = 1e-5 * value or 1e-12
        here = shadow.attempt(None, **{key: value})
        slope = (shadow.attempt(None, **{key: value + step}) - here) / step
        change = float(slope @ (residual - here)) / float(slope @ slope)
        value = max(value + change, value / 100)
        if not abs(change) > 1e-6 * value:
            break
    return value if value > 1e-30 else 0.0


def _settings(weights: Weights) -> dict[str, Any]:
    """The settings that an optimiser began with."""
    return _spread(weights.optimiser.param_groups[0]) | {"lr": weights.first_rates[0]}


def _spread(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings, with each beta under a name of its own."""
    return {**group, **dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))}
