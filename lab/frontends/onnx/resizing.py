"""Trying a model at other sizes of its dynamic axes, where an export may have frozen one."""

from dataclasses import dataclass, field, replace

from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError
from lab.frontends.onnx.comparison import Comparison
from lab.frontends.onnx.examination import ExaminedRun, Refusal
from lab.frontends.onnx.interpreting.runs import Failure
from lab.frontends.onnx.loading.sizes import Axes, Group, Move, stale_axes
from lab.frontends.onnx.runtimes.base import Runtime
from lab.frontends.onnx.runtimes.native import examine_runtime
from lab.frontends.onnx.runtimes.refusals import holds_a_size, reference_runs
from lab.progress import Progress
from lab.results import Verdict

_GROUPS_ALONE = 4  # that are tried by themselves, where the model takes no change of all


@dataclass
class Resized:
    """The sizes were the lab's own choice, so only a pass or a proven fault is a candidate."""

    runs: list[ExaminedRun | Refusal] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    unjudged: dict[str, str] = field(default_factory=dict)  # why, by size

    @property
    def clauses(self) -> list[str]:
        sides = {"it also agrees at ": self.passed, "not judged at ": list(self.unjudged)[:2]}
        return [start + " and at ".join(sizes) for start, sizes in sides.items() if sizes]

    @property
    def notes(self) -> list[str]:
        return [
            f"Not judged at {sizes}: {why.rstrip('.')}." for sizes, why in self.unjudged.items()
        ]

    @property
    def has_fault(self) -> bool:
        return any(each.outcome.verdict is Verdict.MISMATCH for each in self.runs)


def at_other_sizes(first: Comparison, runtime: Runtime, progress: Progress) -> Resized:
    """All axes smaller and larger together, and then by itself any that has not moved yet."""
    axes, found = Axes(first.graph, first.feeds), Resized()
    failures: dict[tuple[tuple[Group, int], ...], tuple[str, Failure | None]] = {}

    def is_runnable_at(move: Move) -> bool:
        if (key := tuple(move.items())) in failures:
            return False
        feeds = axes.resized(move)
        sizes = axes.label(feeds)
        failures[key] = sizes, None
        try:
            comparison = first.check.on(feeds, is_generated=True)
            if comparison.meaning.failure and not reference_runs(comparison):
                failures[key] = sizes, comparison.meaning.failure
                raise comparison.meaning.failure.error
            label = f"{runtime.name} at {sizes}"
            run = _examine_resized(comparison, first, runtime, label, progress)
        except LabError as error:
            found.unjudged[sizes] = str(error)
            return False
        if run.outcome.verdict is Verdict.INCONCLUSIVE:
            found.unjudged[sizes] = run.outcome.reason
            return run.outcome.status == "ran"
        found.runs.append(run)
        found.passed.append(sizes)
        return True

    still = list(axes.free)
    for move in axes.together():
        if not found.has_fault and is_runnable_at(move):
            still = [group for group in still if group not in move]
    for group in still[:_GROUPS_ALONE]:
        if (
            found.has_fault
            or any(map(is_runnable_at, moves := axes.alone(group)))
            or first.has_reference
        ):
            continue
        tried = [failures[tuple(move.items())] for move in moves]
        sizes, failure = tried[0]
        if failure and all(each for _, each in tried) and _is_frozen(first, group, failure):
            reason = f"{axes.names(group)[0]} is declared dynamic, but runs only at {group.size}"
            reason += f" ({str(failure.error).rstrip('.')})"
            label, feeds = f"{runtime.name} at {sizes}", axes.resized(moves[0])
            found.runs.append(Refusal(label, reason, failure.node.name, feeds=feeds))
            found.unjudged.clear()
    return found


def agrees_as_at_first(comparison: Comparison, first: Comparison) -> bool:
    """Whether the file's meaning is as near the reference as on the inputs that were judged."""
    return comparison.meaning.failure is None and all(
        distance <= max(T.as_near * first.distances.get(name, 0), T.same_meaning)
        for name, distance in comparison.distances.items()
    )


def _examine_resized(
    comparison: Comparison, first: Comparison, runtime: Runtime, label: str, progress: Progress
) -> ExaminedRun | Refusal:
    if not comparison.has_reference:
        runs = first.meaning.values, comparison.meaning.values
        if stale := next(stale_axes(comparison.graph, *runs), None):
            return Refusal(label, f"a size is frozen: {stale}", has_run=True)
    elif agrees_as_at_first(comparison, first):  # which leaves only the runtime to judge
        alone = replace(comparison.check, reference=None)
        comparison = Comparison(alone, comparison.meaning, is_generated=True)
    is_alone = not comparison.has_reference
    return examine_runtime(comparison, runtime, label, progress, outputs_first=is_alone)


def _is_frozen(comparison: Comparison, group: Group, failure: Failure) -> bool:
    """Weights may well fix an image's channels, but never the size of a batch."""
    return group.is_batch or holds_a_size(comparison.graph, failure.node)
