"""The search: order all ways to widen a layer by their worth, and find how far along to go.

Noise powers add, so choosing is a multiple-choice knapsack. Its greedy solution is one path of
plans, from the narrowest to the widest. The estimates predict where on it the goal is met, and a
few trials of the real model correct them.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from lab.planning.goals import Goal
from lab.planning.sensitivity import Sensitivity
from lab.planning.subject import NARROW, WIDE, Choices, Layer

_GUIDED_TRIALS = 4  # after these, or for a goal whose losses do not add, the path is bisected
_MOST_TRIALS = 10
_CLOSE = 0.02  # two plans whose costs differ by less are not worth a trial to tell apart
_SPARE_USED = 0.7  # of the noise that a plan has room for, since a trimmed one gets only one trial


class Move(NamedTuple):
    """One layer takes a wider choice."""

    layer: str
    choice: str
    cost: float
    saves: float


class WideningPath:
    """Plan number n has made the first n moves. The last still has something that is not wide."""

    def __init__(
        self,
        layers: Sequence[Layer],
        sensitivity: Sensitivity,
        allowed: Collection[str],
        overhead: float,
    ) -> None:
        self.noises = {layer.name: _noises(layer, sensitivity, allowed) for layer in layers}
        self.first: dict[str, str] = {}
        work, weights = (sum(getattr(x, size) for x in layers) or 1 for size in ("work", "weights"))
        moves = []
        for layer in layers:
            price = layer.work / work + layer.weights / weights + overhead / len(layers) + 1e-12
            costs = {choice: price * cost for choice, cost in layer.costs.items()}
            self.first[layer.name], own = _hull(layer.name, costs, self.noises[layer.name])
            moves += own
        moves.sort(key=lambda move: -move.saves / move.cost)
        self.moves = moves
        if moves and set(self.choices(len(moves)).values()) == {WIDE}:
            self.moves = moves[:-1]
        self.costs = [0.0, *accumulate(move.cost for move in self.moves)]
        self.estimates = [*accumulate((m.saves for m in reversed(moves)), initial=0.0)][::-1]
        self.last = len(self.moves)

    def choices(self, number: int) -> dict[str, str]:
        return self.first | {move.layer: move.choice for move in self.moves[:number]}

    def safest(self) -> dict[str, str]:
        """All wide but for the one choice that adds the least noise."""
        each = [(n, x, c) for x, own in self.noises.items() for c, n in own.items() if c != WIDE]
        narrow = {layer: choice for noise, layer, choice in sorted(each)[:1] if noise < math.inf}
        return dict.fromkeys(self.noises, WIDE) | narrow

    def trimmed(self, number: int, room: float) -> dict[str, str] | None:
        """A plan without the earlier moves that a large last one has made needless, if any."""
        kept, fixed, freed = [], set(), 0.0
        for move in reversed(self.moves[:number]):
            if move.layer not in fixed and move.saves <= room:
                room, freed = room - move.saves, freed + move.cost
            else:
                fixed.add(move.layer)
                kept.append(move)
        choices = self.first | {move.layer: move.choice for move in reversed(kept)}
        return choices if freed > _CLOSE * self.costs[number] else None


class ScoredPlan(NamedTuple):
    """A plan's loss on the searched samples, and the same with a margin for new ones."""

    choices: Choices
    loss: float
    bound: float


def search(path: WideningPath, goal: Goal, attempt: Callable[[Choices], ScoredPlan]) -> ScoredPlan:
    """The narrowest plan that met the goal in a trial, or else the best."""
    trials: dict[int, ScoredPlan] = {}
    failed, passed = -1, path.last + 1
    while passed - failed > 1 and len(trials) < _MOST_TRIALS:
        is_found = passed <= path.last
        is_bracketed = is_found and failed >= 0
        if is_bracketed and path.costs[passed] - path.costs[failed] < _CLOSE * path.costs[passed]:
            break
        if goal.is_additive and len(trials) < _GUIDED_TRIALS:
            number = max(_predicted(path, goal.limit, trials, failed, passed), failed + 1)
            if is_found and number >= passed:
                break
        else:
            number = (failed + passed) // 2 if trials else 0
        if not is_found and len(trials) == _MOST_TRIALS - 1:
            number = path.last
        number = min(number, path.last)
        trials[number] = attempt(path.choices(number))
        if goal.meets(trials[number].bound):
            passed = number
        else:
            failed = number
    if passed > path.last:
        if (safest := path.safest()) != path.choices(path.last):
            trials[passed] = attempt(safest)
        return min(trials.values(), key=lambda trial: trial.loss)
    best = trials[passed]
    if goal.is_additive and best.bound:
        room = path.estimates[passed] * (goal.limit / best.bound - 1) * _SPARE_USED
        if (choices := path.trimmed(passed, room)) and goal.meets((last := attempt(choices)).bound):
            return last
    return best


def _predicted(
    path: WideningPath, limit: float, trials: Mapping[int, ScoredPlan], failed: int, passed: int
) -> int:
    """The first plan within the limit, by a line through the trials on either side of it."""
    ends = [(path.estimates[n], trials[n].bound) for n in (passed, failed) if n in trials]
    if any(math.isinf(bound) for _, bound in ends):
        return (failed + passed) // 2
    (x0, y0), (x1, y1) = [(0.0, 0.0), *(ends or [(1.0, 1.0)])][-2:]
    room = x0 + (limit - y0) * (x1 - x0) / (y1 - y0) if y1 != y0 else math.inf
    return next((n for n in range(path.last) if path.estimates[n] <= room), path.last)


def _noises(layer: Layer, sensitivity: Sensitivity, allowed: Collection[str]) -> dict[str, float]:
    offered = (c for c in layer.costs if {NARROW, *allowed}.issuperset(c.split(", ")))
    noises = {choice: sensitivity.noise(layer.name, choice) for choice in offered}
    return {choice: noise for choice, noise in noises.items() if noise is not None} | {WIDE: 0.0}


def _hull(
    layer: str, costs: Mapping[str, float], noises: Mapping[str, float]
) -> tuple[str, list[Move]]:
    """A layer's cheapest finite choice, and the moves along the convex hull of its others."""
    finite = [choice for choice, noise in noises.items() if noise < math.inf]
    first = now = min(finite, key=lambda choice: (costs[choice], noises[choice]))
    moves = []
    while steps := [
        Move(layer, choice, costs[choice] - costs[now], noises[now] - noises[choice])
        for choice in finite
        if costs[choice] > costs[now] and noises[choice] <= noises[now]
    ]:
        moves.append(max(steps, key=lambda move: move.saves / move.cost))
        now = moves[-1].choice
    return first, moves
