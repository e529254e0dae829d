"""One training run: a module, its arithmetic, its policy and its optimiser."""

import io
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from numbers import Real

import torch
from torch import Tensor, nn

from lab.arithmetic.internals import pytree
from lab.backends import Backend
from lab.backends.eager import FLOAT64
from lab.errors import LabError
from lab.requests.policy import Policy
from lab.training.passes import Batch, Loss, Pass, layer_of, run_pass, trainable
from lab.training.policy import LossScale, Lost, MakeOptimiser, Weights, mixed_seed

Schedule = Callable[[int], float]
"""The factor on the learning rate, given the number of steps already taken."""


@dataclass(frozen=True, slots=True)
class Setup:
    """All that decides a run, apart from its batches. By default it is the float64 reference."""

    module: nn.Module
    loss: Loss
    optimiser: MakeOptimiser
    schedule: Schedule | None = None
    execution: Backend = FLOAT64
    policy: Policy = field(default_factory=lambda: Policy(state="fp64"))
    seed: int = 0
    rounding_seed: int = 0  # of stochastic updates
    retries: bool = False  # repeat a step that overflows, at half the loss scale

    def clipping_at(self, norm: float | None) -> "Setup":
        return replace(self, policy=self.policy.replace(clip_norm=norm, clip_scaled=False))


@dataclass(frozen=True, slots=True)
class Divergence:
    """Where a run first met a NaN or an infinity."""

    step: int
    layer: str
    what: str  # "output", "loss", "gradient" or "weights"


@dataclass(frozen=True, slots=True)
class Step:
    """What happened in one step."""

    loss: float  # before the update
    scale: float
    skipped: bool = False
    rounded_away: float = math.nan  # see `Lost`
    state_lost: float = math.nan


class Learner:
    """Trains its own copy of a module. After a `divergence` it must take no more steps."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.module = setup.execution.adopt(setup.module)
        self.loss = setup.loss
        if isinstance(setup.loss, nn.Module):  # it may hold class weights
            wide = torch.promote_types(setup.execution.dtype, torch.float32)
            self.loss = FLOAT64.adopt(setup.loss, wide)
        parameters = trainable(setup.module)
        self.weights = Weights(parameters, setup.optimiser, setup.policy, setup.execution)
        self.scale = LossScale.start(setup.policy)
        self.steps = 0
        self.divergence: Divergence | None = None
        self.unmodelled: set[str] = set()
        self.refresh()

    @property
    def pass_seed(self) -> int:
        """The seed of the next step's pass, which is the same for all runs."""
        return mixed_seed(self.setup.seed, self.steps)

    @property
    def rate(self) -> float:
        """The factor on the next step's learning rate."""
        factor = self.setup.schedule(self.steps) if self.setup.schedule else 1.0
        if not (isinstance(factor, Real | Tensor) and 0 <= float(factor) < math.inf):
            raise LabError(
                f"schedule: it should give a factor of at least 0, but gives {factor!r:.80} after "
                f"{self.steps} steps."
            )
        return float(factor)

    @property
    def clip_norm(self) -> float | None:
        """The norm to which the true gradients are clipped, without their loss scale."""
        policy = self.setup.policy
        if policy.clip_norm and policy.clip_scaled:
            return policy.clip_norm / self.scale.value
        return policy.clip_norm

    def step(self, batch: Batch) -> Step:
        """Train on one batch."""
        done, gradient = self._differentiate(batch)
        step, number = Step(done.loss, self.scale.value), self.steps + 1
        if not math.isfinite(done.loss):
            layer = _first_non_finite(done.outputs)
            self.divergence = Divergence(number, layer or "loss", "output" if layer else "loss")
        elif gradient.isfinite().all():
            lost = self._descend(done, gradient)
            step = replace(step, rounded_away=lost.updates, state_lost=lost.state)
        elif self.setup.policy.dynamic_scale:
            step = replace(step, skipped=True)
            self.scale.back_off()
        else:
            name = _first_non_finite(reversed(done.gradients.items()))
            self.divergence = Divergence(number, layer_of(name), "gradient")
        self.steps = number
        return step

    def refresh(self) -> None:
        """Give the module the weights that are now stored."""
        with torch.no_grad():
            working = self.weights.working()
            for name, parameter in trainable(self.module).items():
                parameter.copy_(working[name].to(parameter.dtype))

    def checkpoint(self) -> bytes:
        """All that `resume` needs, as a file that `torch.load` reads with `weights_only`."""
        state = {
            "module": pytree.tree_map_only(Tensor, Tensor.cpu, self.module.state_dict()),
            "weights": self.weights.state_dict(),
            "scale": (self.scale.value, self.scale.good_steps),
            "steps": self.steps,
        }
        file = io.BytesIO()
        torch.save(state, file)
        return file.getvalue()

    def resume(self, checkpoint: bytes) -> None:
        """Carry on from where a run of the same setup was."""
        state = torch.load(io.BytesIO(checkpoint), weights_only=True)
        self.module.load_state_dict(state["module"])
        self.weights.load_state_dict(state["weights"])
        self.scale.value, self.scale.good_steps = state["scale"]
        self.steps = state["steps"]

    def _differentiate(self, batch: Batch) -> tuple[Pass, Tensor]:
        setup = self.setup
        while True:
            scale = self.scale.value
            done = run_pass(
                self.module, self.loss, batch, setup.execution, seed=self.pass_seed, scale=scale
            )
            self.unmodelled |= done.unmodelled
            gradient = self.weights.join(done.gradients).div_(scale)
            if not setup.retries or scale <= 1 or gradient.isfinite().all():
                return done, gradient
            self.scale.back_off()

    def _descend(self, done: Pass, gradient: Tensor) -> Lost:
        weights = self.weights
        reached = {n: g for n, g in weights.split(gradient).items() if n in done.gradients}
        seed = mixed_seed(self.pass_seed, self.setup.rounding_seed)
        lost = weights.update(reached, self.rate, seed, self.clip_norm)
        self.scale.succeed()
        self.refresh()
        if not weights.vector.isfinite().all():
            name = _first_non_finite(weights.tensors.items())
            self.divergence = Divergence(self.steps + 1, layer_of(name), "weights")
        return lost


def _first_non_finite(tensors: Iterable[tuple[str, Tensor]]) -> str:
    return next((name for name, tensor in tensors if not tensor.isfinite().all()), "")
