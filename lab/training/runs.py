"""A learner with its history, and a candidate with all that has been found out about it."""

from dataclasses import dataclass, field

import numpy as np

from lab.errors import first_line
from lab.requests import Arithmetic
from lab.results import Outcome, Verdict
from lab.training.band import Values, band, departure
from lab.training.curves import gap
from lab.training.layers import ConvBn
from lab.training.learner import Learner, Step
from lab.training.passes import Batch
from lab.training.snapshots import Snapshot
from lab.training.updates import Shadow, WrongUpdate

_BLOWN_UP = 10  # times the first loss
_LAST_STEPS = 5


@dataclass
class Run:
    """Histories that are dicts are keyed by step."""

    label: str
    learner: Learner
    steps: list[Step] = field(default_factory=list)  # up to any divergence
    scores: dict[int, float] = field(default_factory=dict)  # on the held-out data
    ranges: dict[int, dict[str, tuple[float, float]]] = field(default_factory=dict)  # by layer
    failure: str = ""

    @property
    def is_alive(self) -> bool:
        return not self.failure and self.learner.divergence is None

    def history(self, measure: str) -> Values:
        """One field of `Step`, over all steps."""
        return np.array([getattr(step, measure) for step in self.steps], dtype=float)

    @property
    def losses(self) -> Values:
        return self.history("loss")

    @property
    def blows_up_at(self) -> int | None:
        """The step at which the loss shot up, if it stayed so, as after one bad batch it won't."""
        losses, divergence = self.losses, self.learner.divergence
        is_high = losses - losses[:1] > _BLOWN_UP * np.abs(losses[:1])
        if divergence and not is_high.any():
            return divergence.step
        stays_high = is_high.any() and is_high[-_LAST_STEPS:].mean() >= 0.5
        return int(is_high.argmax()) + 1 if divergence or stays_high else None

    def advance(self, batch: Batch) -> None:
        """Take one step, unless the run has ended."""
        if self.is_alive:
            step = self.learner.step(batch)
            if self.learner.divergence is None:
                self.steps.append(step)

    def fail(self, error: Exception) -> None:
        self.failure = f"{first_line(error).rstrip('.')} (at step {len(self.steps) + 1})"

    def note_ranges(self) -> None:
        """Record the widest range that each quantiser now holds."""
        layers = self.learner.module.named_modules()
        held = {n: m.tensors() for n, m in layers if isinstance(m, ConvBn) and m.is_quantised}
        self.ranges[len(self.steps)] = {
            name: (float(t["range_min"].min()), float(t["range_max"].max()))
            for name, t in held.items()
        }


@dataclass(kw_only=True)
class Candidate(Run):
    """A run that is judged against the reference."""

    arithmetic: Arithmetic  # the one that it declares, if it is native
    controls: list[Run]
    shadow: Shadow | None  # if it has an optimiser of its own
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    checked: list[int] = field(default_factory=list)
    last_check: Outcome | None = None  # the latest; there are none after a mismatch
    owes_check: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def wrong_update(self) -> WrongUpdate | None:
        return self.shadow.wrong if self.shadow else None

    @property
    def has_wrong_pass(self) -> bool:
        return self.last_check is not None and self.last_check.verdict is Verdict.MISMATCH

    def band(self, reference: Run) -> Values:
        """How large its gap in loss may be at each step."""
        controls = [control.losses for control in self.controls]
        return band(reference.losses, controls, self.arithmetic.storage_format)

    def departure(self, reference: Run) -> int | None:
        """The step at which it leaves the band."""
        return departure(gap(self.losses, reference.losses), self.band(reference))
