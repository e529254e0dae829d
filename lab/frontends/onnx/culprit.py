"""What a mismatch keeps for its reproducer: some nodes with their feeds, and none of the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lab.frontends.onnx.budgets import Piece
from lab.frontends.onnx.comparison import Comparison
from lab.frontends.onnx.examination import ExaminedRun, Refusal
from lab.frontends.onnx.nodes.inspection import stretch_of
from lab.frontends.onnx.quantised.quantisers import Coding, coding_of
from lab.requests import Arithmetic
from lab.results import Verdict


@dataclass(frozen=True)
class Culprit:
    """Each piece has one result, under the candidate's name for it."""

    name: str
    candidate: Piece
    reference: Piece
    arithmetic: Arithmetic
    coding: Coding | None = None  # if the candidate's result is codes of the reference's floats


def origin_of(runs: Sequence[ExaminedRun | Refusal], comparison: Comparison) -> dict[str, Any]:
    """The first wrong node and the first wrong output, or the inputs that are refused."""
    wrong = [each for each in runs if each.outcome.verdict is Verdict.MISMATCH]
    if not wrong:
        return {}
    first, culprits = min(wrong, key=lambda each: each.outcome.execution != "native"), []
    for fault in first.layers.faults[:1]:
        stretch = stretch_of(fault)
        run = stretch.runs.candidate
        is_decoded = stretch.actual.dtype != run.values[stretch.tensor].dtype
        coding = coding_of(run.graph, stretch.tensor, run.everything) if is_decoded else None
        pieces = stretch.candidate, stretch.reference
        culprits.append(Culprit(fault.name, *pieces, fault.region.arithmetic, coding))
    tensors = first.examination.whole.tensors if isinstance(first, ExaminedRun) else ()
    for name in [t.name for t in tensors if t.verdict is Verdict.MISMATCH][:1]:
        reference = comparison.reference
        candidate = Piece.whole(comparison.graph, comparison.feeds, {name: name})
        expected = Piece.whole(
            reference.run.graph, reference.feeds, {name: reference.outputs[name]}
        )
        culprits.append(Culprit("the whole model", candidate, expected, comparison.arithmetic()))
    feeds = first.feeds if isinstance(first, Refusal) else None
    return {
        "culprits": culprits,
        "refused": (comparison.graph, feeds) if feeds else None,
        "is_emulated": first.outcome.execution != "native",
        "seed": comparison.check.seed,
    }
