"""Inputs that hold a NaN. ONNX does not say whether ops such as Relu and MaxPool pass one on."""

import numpy as np

from lab.frontends.onnx.comparison import Comparison
from lab.frontends.onnx.examination import ExaminedRun, Refusal
from lab.frontends.onnx.resizing import agrees_as_at_first
from lab.frontends.onnx.rules.table import is_float
from lab.frontends.onnx.runtimes.base import Runtime
from lab.frontends.onnx.runtimes.native import examine_runtime
from lab.frontends.onnx.runtimes.session import RefusalError
from lab.progress import Progress
from lab.results import Verdict


def examine_with_nans(
    comparison: Comparison, runtime: Runtime, label: str, progress: Progress, has_run: bool = False
) -> tuple[Comparison, ExaminedRun | Refusal]:
    """The runtime is judged with another value in their place. The reference is held to both.

    It returns the comparison that was judged, too.
    """
    floats = {name: x for name, x in comparison.feeds.items() if is_float(x.dtype)}
    nans = {name: where for name, x in floats.items() if (where := np.isnan(x)).any()}
    if not nans:
        return comparison, examine_runtime(comparison, runtime, label, progress, has_run=has_run)
    filled = {name: np.where(nans[name], floats[name].dtype.type(1), floats[name]) for name in nans}
    clean = comparison.check.on(comparison.feeds | filled, is_generated=comparison.is_generated)
    run = examine_runtime(clean, runtime, label, progress, has_run=has_run)
    if isinstance(run, Refusal) or run.outcome.verdict is Verdict.MISMATCH:
        return clean, run
    name, where = next(iter(nans.items()))
    count, first = sum(int(each.sum()) for each in nans.values()), np.argwhere(where)[0].tolist()
    held = f"the input {name} holds a NaN at {first}"
    if count > 1:
        held += f" (one of {count:,})"
    if comparison.has_reference and not agrees_as_at_first(comparison, clean):
        other = examine_runtime(comparison, runtime, label, progress, has_run=True)
        if isinstance(other, ExaminedRun):
            note = f"T{held[1:]}, and the model and its reference agree without it."
            other = other.remarking([note])
        return comparison, other
    caveat = f"{held}, so it was judged with 1 there; {_reach_of_nans(comparison, runtime)}"
    return clean, run.remarking(caveats=[caveat])


def _reach_of_nans(comparison: Comparison, runtime: Runtime) -> str:
    try:
        outputs = runtime.deploy(comparison.graph, comparison.feeds).outputs
    except RefusalError:
        return "with the NaN, it does not run"
    actual, expected = (
        sum(int(np.isnan(values.get(name, 0)).sum()) for name in outputs)
        for values in (outputs, comparison.meaning.values)
    )
    seen = f"the NaN reaches {actual:,} of the outputs' values"
    if actual == expected:
        return seen
    return f"{seen}, and would reach {expected:,} if every op passed it on"
