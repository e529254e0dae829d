"""How one training run keeps and updates its weights, and the short texts that vary that."""

from __future__ import annotations

import re
from typing import Any, Literal, NamedTuple

from pydantic import field_validator

from lab.errors import LabError
from lab.formats import get_format
from lab.requests.arithmetic import Arithmetic
from lab.requests.base import Settings, setting, suggestion
from lab.requests.catalogue import ARITHMETICS, get_arithmetic

NATIVE = {"torch-fp32": "fp32", "torch-fp16": "fp16", "torch-bf16": "bf16"}
"""Runs that torch really does in that dtype, and the arithmetic that judges each."""

_FORMATS = ("fp32", "bf16", "fp16", "e5m2", "e4m3")
_GROUP = "Optimiser"


class Policy(Settings):
    """What is stored between steps, and how. The defaults are ordinary mixed precision."""

    master_weights: bool = setting(
        True, "Master weights", "Update an fp32 copy, and round it for each forward pass."
    )
    weights: str | None = setting(
        None, "Weight format", "By default, the arithmetic's storage format.", options=_FORMATS
    )
    state: str = setting(
        "fp32", "State format", "Of the optimiser's momentum and moments.", options=_FORMATS
    )
    stochastic_updates: bool = setting(
        False, "Stochastic updates", "Round updated weights and state up or down at random."
    )
    loss_scale: float | None = setting(
        None,
        "Loss scale",
        "Multiplies the loss, so that small gradients survive. By default 1, or 65536 if dynamic.",
        ge=1e-30,
        le=1e30,
    )
    dynamic_scale: bool = setting(
        False, "Dynamic scale", "Skip a step whose gradients overflow, and halve the scale."
    )
    growth_interval: int = setting(
        2000, "Growth interval", "Good steps after which a dynamic scale doubles.", ge=1
    )

    clip_norm: float | None = setting(
        None,
        "Clip norm",
        "Scale the gradients down to this norm, as clip_grad_norm_ does. The reference does too.",
        gt=0,
        le=1e30,
    )
    clip_scaled: bool = setting(
        False, "Clip before unscaling", "Plant a mistake: clip with the loss scale still in."
    )

    @field_validator("weights", "state")
    @classmethod
    def _is_format(cls, name: str | None) -> str | None:
        return None if name is None else get_format(name).name


class Descent(Settings):
    """An optimiser of `lab.optim`, as data."""

    optimiser: Literal["sgd", "momentum", "adam", "adamw", "lamb"] = setting(
        "adam", "Optimiser", "The update rule.", group=_GROUP
    )
    convention: Literal["pytorch", "paddle", "mindspore"] = setting(
        "pytorch", "Convention", "Whose formula and defaults apply.", group=_GROUP
    )
    learning_rate: float | None = setting(
        None, "Learning rate", "By default, that framework's.", group=_GROUP, ge=0, le=1e30
    )
    momentum: float = setting(
        0.9, "Momentum", "The share of the velocity that a step keeps.", group=_GROUP, gt=0, lt=1
    )
    nesterov: bool = setting(False, "Nesterov", "Look one step ahead.", group=_GROUP)
    beta1: float = setting(
        0.9, "Beta 1", "The share of the first moment that a step keeps.", group=_GROUP, ge=0, lt=1
    )
    beta2: float = setting(
        0.999, "Beta 2", "The same for the second moment.", group=_GROUP, ge=0, lt=1
    )
    epsilon: float | None = setting(
        None, "Epsilon", "Added to the divisor. By default, that framework's.", group=_GROUP, ge=0
    )
    weight_decay: float | None = setting(
        None, "Weight decay", "By default, that framework's.", group=_GROUP, ge=0, le=1e30
    )

    def applies(self, field: str) -> bool:
        """Whether this optimiser has such a setting."""
        if field in ("momentum", "nesterov"):
            return self.optimiser == "momentum"
        has_moments = self.optimiser not in ("sgd", "momentum")
        return has_moments or field not in ("beta1", "beta2", "epsilon")

    def varied(self, **changes: Any) -> Descent:
        """Like `replace`, but no change goes unheeded. As in torch, SGD takes a momentum."""
        if changes.get("optimiser", self.optimiser) == "sgd" and changes.get("momentum"):
            changes["optimiser"] = "momentum"
        varied = self.replace(**changes)
        for field in changes:
            if not varied.applies(field):
                raise LabError(f"{field}: it changes nothing in {varied.optimiser}. Leave it out.")
        return varied


class CandidateText(NamedTuple):
    """A candidate as a text describes it."""

    label: str
    arithmetic: Arithmetic
    native: bool
    policy: Policy
    descent: dict[str, Any]  # what it changes in the reference's optimiser
    layers: dict[str, str]  # what it changes in a built-in model's layers: variant, mistake


_SWITCHES: dict[str, tuple[str, Any]] = {
    "master": ("master_weights", True),
    "no-master": ("master_weights", False),
    "stochastic": ("stochastic_updates", True),
    "dynamic": ("dynamic_scale", True),
    "clip-scaled": ("clip_scaled", True),
    "nesterov": ("nesterov", True),
    **{name: ("convention", name) for name in ("pytorch", "paddle", "mindspore")},
    **{name: ("variant", name) for name in ("folded", "fused")},
}
_SHORT = {"scale": "loss_scale", "lr": "learning_rate", "eps": "epsilon", "clip": "clip_norm"}
_LAYERS = ("variant", "mistake")


def read_candidate(candidate: str | Arithmetic, policy: Policy) -> CandidateText:
    """Read a text such as "fp16+no-master+scale=1024": what runs it, then changes to the rest."""
    if isinstance(candidate, Arithmetic):
        return CandidateText(candidate.name, candidate, False, policy, {}, {})
    # The sign in 1e+3 separates nothing.
    runner, *words = (word.strip() for word in re.split(r"\+(?!\d)", candidate))
    try:
        arithmetic = get_arithmetic(NATIVE.get(runner, runner))
    except LabError:
        offer = suggestion(runner, (*NATIVE, *ARITHMETICS))
        raise LabError(f"{runner!r} is no arithmetic or native run. {offer}") from None
    changes = dict(map(_read_change, words))
    policy = policy.replace(**{k: v for k, v in changes.items() if k in Policy.model_fields})
    descent = Descent(**{k: v for k, v in changes.items() if k in Descent.model_fields})
    layers = {k: v for k, v in changes.items() if k in _LAYERS}
    changed = descent.model_dump(exclude_unset=True)
    return CandidateText(candidate, arithmetic, runner in NATIVE, policy, changed, layers)


def _read_change(word: str) -> tuple[str, Any]:
    if word in _SWITCHES:
        return _SWITCHES[word]
    name, _, value = (part.strip() for part in word.partition("="))
    fields = (*_SHORT, *Policy.model_fields, *Descent.model_fields, "mistake")
    if name not in fields or not value:
        offer = suggestion(name, (*_SWITCHES, *(f"{field}=" for field in fields)))
        raise LabError(f"{word!r} is no change that a candidate can make. {offer}")
    return _SHORT.get(name, name), value
