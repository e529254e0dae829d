"""Assertions for test suites, with no tolerance to choose."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from lab.experiments.check import check
from lab.experiments.probe import probe
from lab.frontends.dumps.files import Dumps
from lab.requests import Arithmetic
from lab.results import Result, TensorDiff, Verdict

__all__ = ["assert_probe_passes", "assert_within_rounding"]

_MOST_TENSORS = 8


def assert_within_rounding(
    candidate: Callable[..., Any] | Dumps,
    reference: Callable[..., Any],
    inputs: Any,
    arithmetic: str | Arithmetic | Mapping[str, Any] | None = None,
    *,
    gradients: bool | None = None,
    mask: Any = None,
    ignore: Collection[str] = (),
    weights: Any = None,
    seed: int = 0,
) -> Result:
    """Run `lab.check`, and raise an AssertionError unless its verdict is `rounding`.

    An inconclusive check fails too, since such a test could not catch a bug.
    """
    __tracebackhide__ = True
    result = check(
        candidate,
        reference,
        inputs,
        arithmetic,
        gradients=gradients,
        mask=mask,
        ignore=ignore,
        weights=weights,
        seed=seed,
    )
    if result.verdict is not Verdict.ROUNDING:
        raise AssertionError(_message(result))
    return result


def assert_probe_passes(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Any,
    arithmetic: str | Arithmetic | Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """Run `lab.probe` with these options, and raise an AssertionError unless it says `rounding`."""
    __tracebackhide__ = True
    result = probe(candidate, reference, inputs, arithmetic, **options)
    if result.verdict is not Verdict.ROUNDING:
        raise AssertionError(_message(result))
    return result


def _message(result: Result) -> str:
    (outcome,) = result.candidates
    failing = [t for t in outcome.tensors if t.verdict not in (Verdict.ROUNDING, None)]
    passing = [t.name for t in outcome.tensors if t.verdict is Verdict.ROUNDING]
    lines = [result.summary(), ""]
    for tensor in failing[:_MOST_TENSORS]:
        lines += _describe(tensor)
    if len(failing) > _MOST_TENSORS:
        lines.append(f"... and {len(failing) - _MOST_TENSORS} more tensors")
    if passing:
        more = ", ..." if len(passing) > _MOST_TENSORS else ""
        lines.append(f"Within the budget: {', '.join(passing[:_MOST_TENSORS])}{more}")
    lines += [
        f"{'Likely cause' if rank == 0 else 'Or'}: {cause}"
        for rank, cause in enumerate(outcome.causes[:3])
    ]
    lines += [f"What to change: {cause.fix}" for cause in outcome.causes[:1]]
    return "\n".join([*lines, *outcome.notes])


def _describe(tensor: TensorDiff) -> list[str]:
    heading = f"{tensor.name} {list(tensor.shape)}: {tensor.verdict}"
    use = tensor.budget
    if use is None or use.element is None:
        return [f"{heading}, {tensor.note}".rstrip(", ")]
    worst = use.element
    times = f" ({use.worst:.3g} times its budget)" if use.worst < 1e30 else ""
    return [
        f"{heading}, {use.beyond:,} elements beyond the budget, RMS {use.rms:.3g} times it",
        f"  worst at {list(worst.index)}: {worst.actual:.7g}, expected {worst.expected:.7g}{times}",
    ]
