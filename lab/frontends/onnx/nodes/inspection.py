"""Two matched graphs as regions for the localiser, with what their nodes' attributes tell."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lab.engine.causes.hypotheses import Suspect, short
from lab.engine.judge.judgement import Judgement, Policy
from lab.engine.judge.localise import Finding
from lab.engine.judge.measures import (
    RowErrors,
    is_plainly_rounding,
    row_errors,
    slabs,
    with_masks_of,
)
from lab.engine.judge.regions import Alignment, Inspection, Region
from lab.engine.judge.slabs import assess_slabs
from lab.engine.judge.subject import Subject
from lab.engine.thresholds import THRESHOLDS as T
from lab.errors import LabError
from lab.frontends.onnx.budgets import GraphReference, Piece
from lab.frontends.onnx.interpreting.interpreter import NodeError, carried
from lab.frontends.onnx.interpreting.runs import arithmetic_of
from lab.frontends.onnx.loading.graph import Node
from lab.frontends.onnx.nodes.causes import effect, explanations, imitation, undefined
from lab.frontends.onnx.nodes.departure import departure
from lab.frontends.onnx.nodes.differences import Difference
from lab.frontends.onnx.nodes.regions import MatchedRuns, Stretch
from lab.frontends.onnx.nodes.settings import setting_differences
from lab.frontends.onnx.quantised.grids import clipping, other_rounding, swamping
from lab.frontends.onnx.quantised.saturation import Saturation
from lab.frontends.onnx.quantised.stored_weights import scaled_weights
from lab.requests import Arithmetic
from lab.results import Cause, Verdict

OUT_OF_RANGE = "the generated inputs pass its calibrated range"
_CLAIMS = {  # of faults that a quantiser's own budget would allow
    "mask_range": "one quantiser wipes out what it is given",
    "rounding_mode": "both models round to the same steps, and disagree where there is no tie",
}


@dataclass
class NodeAlignment(Alignment):
    """Its keys are the names of the reference's tensors."""

    noun = "node"

    runs: MatchedRuns
    seed: int
    has_generated_inputs: bool = False  # which need not suit a calibrated range
    moves_output: Callable[["NodeRegion"], bool] = lambda _: True  # by its overflow or its NaN
    saturation: Saturation | None = None
    assumes_exact_sums: bool = False  # in the nodes that saturated
    _unpinned: dict[frozenset[str], MatchedRuns] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        outputs = self.runs.reference.graph.outputs
        self.is_whole = set(self.keys) >= {name for name in outputs if name in self.runs.pairs}

    @cached_property
    def keys(self) -> list[str]:
        return self.runs.computed()

    def region(self, key: str, unpinned: frozenset[str]) -> "NodeRegion":
        if unpinned not in self._unpinned:
            pairs = {name: p for name, p in self.runs.pairs.items() if name not in unpinned}
            self._unpinned[unpinned] = replace(self.runs, pairs=pairs)
        return NodeRegion(self, self._unpinned[unpinned].stretch(key, self.runs.pairs[key]))


class NodeRegion(Region):
    """The nodes of both graphs that make one matched tensor."""

    is_reported = True

    def __init__(self, alignment: NodeAlignment, stretch: Stretch) -> None:
        self.alignment, self.stretch = alignment, stretch
        self._found: list[Difference] | None = None  # its explanations, once they are sought

    @property
    def name(self) -> str:
        return self.stretch.tensor

    @property
    def layer(self) -> str:
        return self.stretch.node.name

    @property
    def sources(self) -> Collection[str]:
        runs = self.stretch.runs
        computed = runs.candidate.graph.producers
        return [name for name in self.stretch.reference.feeds if runs.pairs.get(name) in computed]

    @property
    def is_port(self) -> bool:
        runs = self.stretch.runs
        return runs.is_alone or self.stretch.reference_tensor in runs.reference.graph.outputs

    @cached_property
    def arithmetic(self) -> Arithmetic:
        stretch, run = self.stretch, self.stretch.runs.candidate
        if run.emulated:
            return run.emulated.within(node.name for node in stretch.candidate.nodes)
        declared = (p.graph.formats(p.nodes) for p in (stretch.reference, stretch.candidate))
        return arithmetic_of(set(run.formats), *declared)

    @property
    def longest_sum(self) -> int:
        return self.stretch.longest_sum

    @property
    def roundoff(self) -> float:
        return max(super().roundoff, self.stretch.runs.candidate.least_error)

    def values(self) -> tuple[Tensor, Tensor] | None:
        return self._values

    @cached_property
    def _values(self) -> tuple[Tensor, Tensor] | None:
        stretch = self.stretch
        try:
            expected = stretch.reference()[self.name]
        except NodeError:  # an earlier fault has changed a shape
            return None
        if not isinstance(expected, Tensor) or any(f.doubt for f in stretch.reference.fallbacks):
            return None
        return self._actual(expected), expected

    def _actual(self, expected: Tensor) -> Tensor:
        stretch = self.stretch
        is_made_exact = self.alignment.assumes_exact_sums and self._saturated_nodes
        held = stretch.interpreted if is_made_exact else stretch.actual
        actual: Tensor = carried(held, torch.float32 if held.itemsize <= 4 else torch.float64)
        is_inner = self.name not in stretch.candidate.graph.outputs
        return with_masks_of(actual, expected) if is_inner else actual

    def inherited(self, expected: Tensor) -> RowErrors:
        return row_errors(expected, carried(self.stretch.free_running, torch.float64))

    def reference(self, expected: Tensor) -> GraphReference:
        return self._budget(self.stretch.reference, expected)

    def _budget(self, piece: Piece, expected: Tensor) -> GraphReference:
        stretch = self.stretch
        is_other_graph, is_quantised = not stretch.runs.is_alone, stretch.candidate.is_quantised
        return GraphReference(
            piece,
            self.arithmetic,
            self.alignment.seed,
            candidate=stretch.candidate if is_other_graph and is_quantised else None,
            faces_float=is_other_graph and not is_quantised,
            candidate_unit=stretch.unit,
            expected={self.name: expected},
        )

    def suspects(self) -> Sequence[Suspect] | None:
        found = self._settings
        suspects = [Suspect(d.cause.name, d.cause.text, imitation(self.stretch, d)) for d in found]
        return suspects if found or swamping(self.stretch) or undefined(self.stretch) else None

    def inspect(self, judgement: Judgement, error: float) -> Inspection:
        stretch, settings, saturation = self.stretch, self._settings, self.alignment.saturation
        is_beyond = judgement.verdict is Verdict.MISMATCH
        if is_beyond and self._received_overflow:
            return Inspection(excuse="it received a NaN or an infinity from an earlier node")
        nodes = [] if self.alignment.assumes_exact_sums else self._saturated_nodes
        if is_beyond and saturation and nodes:
            claim = self._beyond_steps(error)
            return Inspection((saturation.cause,), nodes[0].name, is_fault=True, claim=claim)
        is_clipped = error > T.hopeless and clipping(stretch, harmful_only=True)
        is_scaled = any(each.cause.name == "constant_factor" for each in settings)
        if is_beyond or is_clipped or is_scaled or swamping(stretch) or other_rounding(stretch):
            return self._explained(judgement, error)
        # 0 / 0 is NaN in float64 too, so the node where rounded inputs make one is within budget.
        if (cause := undefined(stretch)) and self.alignment.moves_output(self):
            claim = "one node makes a NaN that the reference does not"
            return Inspection((cause,), is_fault=True, claim=claim)
        if len(settings) != 1 or settings[0].cause.name != "attribute":
            return Inspection()  # several differences may make up for each other
        # A wrong epsilon is no less wrong because fp16 rounds more coarsely than it shows.
        size = effect(stretch, settings[0])
        if T.felt < size < math.inf:
            if not self._leaves_rounding(imitation(stretch, settings[0])):
                return Inspection()  # the candidate's other nodes make up for it
            return self._explained(judgement, error)
        note = f"In {settings[0].node.name}, {settings[0].cause}, to no visible effect."
        return Inspection(note=note if size else "")

    def _explained(self, judgement: Judgement, error: float) -> Inspection:
        """A fault, with the causes that the graphs show. They rank ahead of fitted ones."""
        if self._found is None:
            facts = judgement.tensors[0], self._settings, self.arithmetic.storage_format
            self._found = explanations(self.stretch, *facts, self._leaves_rounding)
        causes = tuple(cause for each in self._found for cause in _causes_of(each))
        node = self._found[0].node if self._found else self.stretch.node
        if not causes or causes[0].name == "structure":
            # What is right differs by about the roundoff, and what is wrong by about the error.
            node = departure(self.stretch, math.sqrt(self.roundoff * min(error, 1))) or node
        layer = node.name
        first = next(iter([*causes, *judgement.causes]), None)
        kind = first.name if first else ""
        if kind == "saturation" and self.alignment.has_generated_inputs:
            return Inspection(causes, layer, excuse=OUT_OF_RANGE)
        if kind == "overflow" and not self.alignment.moves_output(self):
            excuse = "its overflow does not move the output"
            return Inspection(causes, layer, excuse=excuse, note=f"In {layer}, {first}.")
        claim = _CLAIMS.get(kind) or self._beyond_steps(error)
        return Inspection(causes, layer, is_fault=True, claim=claim)

    def _leaves_rounding(self, changed: Piece) -> bool:
        """Whether the candidate's result would pass, if the reference's side were this one."""
        try:
            expected = changed()[self.name]
        except LabError:
            return False
        if (actual := self._actual(expected)).shape != expected.shape:
            return False
        parts = slabs(actual, expected)
        doubtful = [s for s in parts if not is_plainly_rounding(actual, expected, s, self.roundoff)]
        if not doubtful:
            return True
        subject = Subject({self.name: actual}, self._budget(changed, expected))
        judgement = assess_slabs(subject, doubtful, Policy(explain=False, stray=T.stray))
        return judgement.verdict is not Verdict.MISMATCH

    def _beyond_steps(self, error: float) -> str:
        """A quantised node's budget is its steps', which the arithmetic's name would not say."""
        if not (self.stretch.candidate.is_quantised and 0 < error < math.inf):
            return ""
        return (
            f"one node's result is off by {float(f'{100 * error:.2g}'):g}% on the inputs that it "
            "really received, which its quantisers' steps do not explain"
        )

    @cached_property
    def _settings(self) -> list[Difference]:
        roundoff = self.arithmetic.storage_format.unit_roundoff
        return [*scaled_weights(self.stretch), *setting_differences(self.stretch, roundoff)]

    @property
    def _saturated_nodes(self) -> list[Node]:
        saturation = self.alignment.saturation
        return [n for n in self.stretch.candidate.nodes if saturation and n in saturation.nodes]

    @property
    def _received_overflow(self) -> bool:
        """An infinity is no excuse where both results are finite, as after a masked softmax."""
        free, received = self.stretch.runs.reference.values, self.stretch.reference.feeds.items()
        is_finite = all(result.isfinite().all() for result in self._values or ())
        is_broken = np.isnan if is_finite else lambda values: ~np.isfinite(values)
        return any(is_broken(v).any() and np.isfinite(free[n]).all() for n, v in received)


def stretch_of(finding: Finding) -> Stretch:
    """The nodes behind a finding of the localiser."""
    assert isinstance(finding.region, NodeRegion)
    return finding.region.stretch


def _causes_of(difference: Difference) -> list[Cause]:
    """An epsilon is an attribute in ONNX, and a cause of its own at every other entry point."""
    cause = difference.cause
    if difference.attribute != "epsilon" or cause.estimate is None:
        return [cause]
    text = f"it behaves as if epsilon were {short(cause.estimate)}"
    return [cause, Cause(name="epsilon", text=text, estimate=cause.estimate)]
