"""The lab's verdict beside the rules that people use, and how large each planted bug is."""

import logging
from dataclasses import dataclass

import torch
from torch._dynamo.utils import same

from benchmarks.corpus.cases import Case, as_tuple
from lab.engine.budget.reference import in_float64
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.examination import examine_trial
from lab.frontends.pytorch.trial import Trial
from lab.results import Outcome

logging.getLogger("torch._dynamo.utils").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Score:
    case: Case
    outcome: Outcome
    alarms: dict[str, bool]  # by rule
    is_clear: bool  # moves some tensor 4 times as far as rounding in RMS, or 10 times at worst


def score(case: Case) -> Score:
    inputs, reference = case.inputs(), case.family.reference
    # This is `lab.check` without the search for causes, which comes after the verdict.
    found = examine_trial(
        Trial(case.candidate, reference, Inputs.of(inputs, reference)), explain=False
    )
    outcome = found.outcome(case.name, "supplied")
    upstream = _upstream(reference, inputs)
    exact = list(in_float64(lambda dtype: _run(reference, inputs, upstream, dtype)).values())
    eager = list(_run(reference, inputs, upstream, case.dtype).values())
    actual = list(_run(case.candidate, inputs, upstream, case.dtype).values())
    triples = list(zip(actual, eager, exact, strict=False))  # a runtime has no gradients
    # An inconclusive verdict counts against the lab both ways.
    verdict = outcome.verdict
    alarms = {"lab.check": verdict == "mismatch" if case.is_bug else verdict != "rounding"}
    alarms |= {name: not all(rule(*t) for t in triples) for name, rule in RULES.items()}
    return Score(case, outcome, alarms, case.is_bug and any(_is_clear(*t) for t in triples))


def _assert_close(actual, eager, exact):
    try:
        torch.testing.assert_close(actual, eager.to(actual.dtype))
    except AssertionError:
        return False
    return True


RULES = {
    "assert_close": _assert_close,
    "twice eager's error": lambda a, eager, x: (a - x).abs().max() <= 2 * (eager - x).abs().max(),
    "dynamo same": lambda a, eager, x: same(eager, a, x),
}


def _is_clear(actual, eager, exact):
    """Rounding's distance is eager's error, or storing the result once if eager was luckier."""
    moved, rounding = (actual - exact).abs(), (eager - exact).abs()
    once = exact.abs() * torch.finfo(actual.dtype).eps / 5  # the RMS error of one rounding
    return bool(
        moved.norm() >= 4 * max(rounding.norm(), once.norm()) > 0
        or moved.max() >= 10 * max(rounding.max(), once.max()) > 0
    )


def _upstream(reference, inputs):
    generator = torch.Generator().manual_seed(7)
    outputs = as_tuple(reference(*inputs))
    return [torch.randn(y.shape, generator=generator).to(y.dtype) for y in outputs]


def _run(function, inputs, upstream, dtype):
    tensors = [
        t.detach().to(dtype).requires_grad_(t.requires_grad) if t.is_floating_point() else t
        for t in inputs
    ]
    results = as_tuple(function(*tensors))
    if results[0].requires_grad:
        leaves = [t for t in tensors if t.requires_grad]
        results += torch.autograd.grad(results, leaves, [g.to(dtype) for g in upstream])
    return {str(i): t.detach() for i, t in enumerate(results)}
