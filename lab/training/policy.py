"""A training policy at work: the stored weights and optimiser state, and the loss scale."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lab import optim
from lab.arithmetic.rounding import round_tensor
from lab.backends import Backend
from lab.errors import LabError, first_line
from lab.formats import Format, format_of, get_format
from lab.requests.policy import Descent, Policy

MakeOptimiser = Callable[[list[nn.Parameter]], Optimizer]

_FIRST_DYNAMIC_SCALE = 2.0**16  # as in torch.amp.GradScaler


def optimiser_for(descent: Descent) -> MakeOptimiser:
    """The optimiser that these settings describe."""
    moments: dict[str, Any] = {"betas": (descent.beta1, descent.beta2), "eps": descent.epsilon}
    rules: dict[str, Callable[..., Optimizer]] = {
        "sgd": optim.SGD,
        "momentum": partial(optim.Momentum, momentum=descent.momentum, nesterov=descent.nesterov),
        "adam": partial(optim.Adam, **moments),
        "adamw": partial(optim.AdamW, **moments),
        "lamb": partial(optim.Lamb, **moments),
    }
    return partial(
        rules[descent.optimiser],
        lr=descent.learning_rate,
        weight_decay=descent.weight_decay,
        convention=descent.convention,
    )


def mixed_seed(*parts: int) -> int:
    """One seed from several. No generator's state is kept, so a checkpoint needs none."""
    return hash(parts) % 2**32  # integers hash alike in every process


@dataclass(slots=True)
class LossScale:
    """A static scale, or a dynamic one by the rule of `torch.amp.GradScaler`."""

    policy: Policy
    value: float
    good_steps: int = 0

    @classmethod
    def start(cls, policy: Policy) -> "LossScale":
        default = _FIRST_DYNAMIC_SCALE if policy.dynamic_scale else 1.0
        return cls(policy, policy.loss_scale or default)

    def back_off(self) -> None:
        self.value, self.good_steps = self.value / 2, 0

    def succeed(self) -> None:
        self.good_steps += 1
        if self.policy.dynamic_scale and self.good_steps == self.policy.growth_interval:
            self.value, self.good_steps = self.value * 2, 0


class Lost(NamedTuple):
    """The shares of an update's changes that rounding undid. NaN where that was not measured."""

    updates: float = math.nan
    state: float = math.nan


class Weights:
    """The weights that an optimiser updates, as one vector, with that optimiser.

    An update is one fused kernel: it reads what is stored, works wide, and rounds what it stores.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        make_optimiser: MakeOptimiser,
        policy: Policy,
        execution: Backend,
    ) -> None:
        # A native run's optimiser works in float32, so that it is the user's own loop to the bit.
        is_native = not execution.is_emulated and execution.dtype != torch.float64
        wide = torch.float32 if is_native and not policy.stochastic_updates else torch.float64
        self.shapes = {name: p.shape for name, p in parameters.items()}
        self.vector = _flat(p.detach().cpu() for p in parameters.values()).to(wide)
        self.tensors = {name: nn.Parameter(t) for name, t in self.split(self.vector).items()}
        self.optimiser = _build(make_optimiser, list(self.tensors.values()))
        self.gradients: Mapping[str, Tensor] = {}  # those of the last update, before clipping
        self.first_rates = [float(group["lr"]) for group in self.optimiser.param_groups]
        self.working_format = get_format(policy.weights) if policy.weights else execution.storage
        has_masters = policy.master_weights and self.working_format.bits < 32
        self.stored_format = get_format("fp32") if has_masters else self.working_format
        self.state_format = get_format(policy.state)
        rounding = execution.arithmetic.rounding
        self.is_stochastic = policy.stochastic_updates or rounding == "stochastic"
        # Under a Precision, the two formats above are the coarsest of any layer.
        own = {n: execution.arithmetic.within([n]).storage_format for n in self.shapes}
        self.formats = dict.fromkeys(own, self.working_format) if policy.weights else own
        self._stored_formats = [
            self.stored_format if has_masters else f for f in self.formats.values()
        ]
        self.vector.copy_(self._rounded(self.vector, self._stored_formats))

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of a vector, shaped and named like the parameters."""
        pieces = vector.split([shape.numel() for shape in self.shapes.values()])
        return {n: p.view(shape) for (n, shape), p in zip(self.shapes.items(), pieces, strict=True)}

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The inverse of `split`, with zeros for the names that are absent."""
        vector = torch.zeros_like(self.vector)
        for name, piece in self.split(vector).items():
            if name in tensors:
                piece.copy_(tensors[name])
        return vector

    def working(self) -> dict[str, Tensor]:
        """The weights as the forward pass reads them."""
        return self.split(self._rounded(self.vector, [*self.formats.values()]))

    def update(
        self,
        gradients: Mapping[str, Tensor],
        rate: float = 1.0,
        seed: int = 0,
        clip_norm: float | None = None,
    ) -> Lost:
        """One step of the optimiser, at `rate` times the learning rate that it began with."""
        for group, first in zip(self.optimiser.param_groups, self.first_rates, strict=True):
            group["lr"] = first * rate
        self.gradients = gradients
        for name, tensor in self.tensors.items():  # copies, since an optimiser may change them
            tensor.grad = gradients[name].clone() if name in gradients else None
        if clip_norm:
            nn.utils.clip_grad_norm_(self.tensors.values(), clip_norm)
        before = self.vector.clone()
        state_before = _flat(self.state()) if self.state_format.bits < 32 else None
        self.optimiser.step()
        return Lost(
            self._store([self.vector], before, self._stored_formats, seed),
            self._store(self.state(), state_before, [self.state_format], seed + 1),
        )

    def state(self) -> list[Tensor]:
        """The optimiser's momentum and moments."""
        return [
            value
            for state in self.optimiser.state.values()
            for name, value in state.items()
            if name != "step" and isinstance(value, Tensor) and value.is_floating_point()
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"vector": self.vector, "optimiser": self.optimiser.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.vector.copy_(saved["vector"])
        self.optimiser.load_state_dict(saved["optimiser"])

    def _rounded(
        self, vector: Tensor, to: list[Format], mode: str = "nearest_even", seed: int = 0
    ) -> Tensor:
        """A vector in one format, or in one for each parameter."""
        if len(set(to)) == 1:
            return round_tensor(vector, to[0], mode, seed)
        pieces = enumerate(zip(self.split(vector).values(), to, strict=True))
        return _flat(round_tensor(piece, f, mode, mixed_seed(seed, i)) for i, (piece, f) in pieces)

    def _store(
        self, tensors: list[Tensor], before: Tensor | None, to: list[Format], seed: int
    ) -> float:
        """Round in place, and give the share of the changes since `before` that this undoes."""
        if not tensors or set(to) == {format_of(self.vector.dtype)}:
            return math.nan
        wide = _flat(tensors)
        stored = self._rounded(
            wide, to, "stochastic" if self.is_stochastic else "nearest_even", seed
        )
        for tensor, piece in zip(tensors, stored.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(piece.view(tensor.shape))
        if before is None or before.shape != wide.shape:
            return math.nan
        changed = wide != before
        return float((changed & (stored == before)).sum() / changed.sum())


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([torch.empty(0), *(tensor.flatten() for tensor in tensors)])


def _build(make: MakeOptimiser, parameters: list[nn.Parameter]) -> Optimizer:
    cure = "It should take a list of parameters, and return a torch optimiser of those."
    try:
        optimiser = make(parameters)
        held = {id(p) for group in optimiser.param_groups for p in group["params"]}
    except LabError:
        raise
    except Exception as error:
        raise LabError(f"optimiser: {first_line(error).rstrip('.')}. {cure}") from error
    if not held & set(map(id, parameters)):
        raise LabError(f"optimiser: it updates other tensors than it is given. {cure}")
    return optimiser
