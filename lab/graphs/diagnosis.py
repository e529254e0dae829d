"""How what the nodes show changes the verdict on the outputs, and its wording."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lab.graphs.findings import Finding
from lab.graphs.quantisers import is_quantised
from lab.graphs.regions import principal
from lab.results import Cause, Outcome, Verdict

_OPTIMISATION = "it comes from one of ONNX Runtime's graph optimisations"


@dataclass(frozen=True)
class Diagnosis:
    """A candidate's outcome, with the findings behind it if its nodes were examined."""

    outcome: Outcome
    findings: tuple[Finding, ...] = ()


def noted(outcome: Outcome, *notes: str) -> Outcome:
    return outcome.model_copy(update={"notes": tuple(dict.fromkeys((*outcome.notes, *notes)))})


def blamed(whole: Outcome, findings: Sequence[Finding]) -> Outcome:
    """The culprit is the first node whose own error is beyond its budget."""
    culprit = next((finding for finding in findings if finding.is_flagged), None)
    if culprit is None:
        return whole
    reason = whole.reason
    use = culprit.diff.budget
    is_faint = (
        use and max(use.worst, use.rms) <= 1 and any(c.name == "attribute" for c in culprit.causes)
    )
    if whole.verdict is not Verdict.MISMATCH and is_faint:
        reason = "one node computes another function, although by less than rounding moves it"
    elif whole.verdict is not Verdict.MISMATCH:
        own = f"is off by {100 * culprit.own:.3g}%" if math.isfinite(culprit.own) else "is wrong"
        reason = f"one node's result {own}, more than rounding explains"
        if not is_quantised(culprit.region.theirs.graph):
            reason += ", although later layers hide it on these inputs"
    blame = {"culprit": culprit.node.name, "causes": culprit.causes}
    return whole.model_copy(update={"verdict": Verdict.MISMATCH, "reason": reason, **blame})


def with_overflow(whole: Outcome, finding: Finding, *, matters: bool) -> Outcome:
    """For an overflow that has left no mark on the outputs: it is harmless, or the CPU hid it."""
    cause = finding.causes[0]
    where = f"{finding.node.name}, {cause}"
    if not matters:
        return noted(whole, f"In {where}. This does not move the output.")
    if any(known.name == cause.name for known in whole.causes):
        return noted(whole, f"In {where}.")
    reason = f"{whole.reason}, but only as the CPU works in float32: in {where}"
    advice = "To see what a 16-bit device would give, check the model in an emulated arithmetic."
    return noted(whole, advice).model_copy(update={"reason": reason, "causes": (cause,)})


def with_optimiser_blamed(diagnosis: Diagnosis, fused: Finding | None) -> Diagnosis:
    """`fused` is the optimised graph's culprit. The blame goes to the node that it came from."""
    if fused is None:
        causes = (Cause(name="optimisation", text=_OPTIMISATION),)
        return replace(diagnosis, outcome=diagnosis.outcome.model_copy(update={"causes": causes}))
    text = f"{_OPTIMISATION}, which runs it as {fused.node.proto.op_type}"
    saturation = [cause for cause in fused.causes if cause.name == "saturation"]
    culprit = replace(
        fused,
        node=principal(fused.region.ours),
        causes=(*saturation, Cause(name="optimisation", text=text)),
    )
    findings = tuple(
        replace(finding, diff=culprit.diff, own=culprit.own, causes=culprit.causes)
        if finding.node.name == culprit.node.name
        else finding
        for finding in diagnosis.findings
    )
    return Diagnosis(blamed(diagnosis.outcome, [culprit]), findings)
