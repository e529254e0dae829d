"""The one driver. Front ends supply facts, and all policy is here.

Each layer is judged on the inputs that it really received. The results are then judged from the
model's inputs, whatever its size, since layers that are each within budget can add up to a fault.
A pass is earned only if the ledger has no open entry.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from lab.engine.judge.judgement import FIRST_LOOK, Judgement, Policy, assess
from lab.engine.judge.localise import NO_LAYERS, Finding, Layers, localise
from lab.engine.judge.regions import Alignment
from lab.engine.judge.sentences import notes_on, reason_for
from lab.engine.judge.slabs import assess_sample
from lab.engine.judge.subject import NO_REMARKS, Remarks, Subject
from lab.engine.thresholds import THRESHOLDS as T
from lab.progress import SILENT, Progress
from lab.results import Cause, Entry, Outcome, Verdict
from lab.results.ledger import NO_WAIVERS, Waivers, waived

Execution = Literal["native", "emulated", "supplied"]


def examine(
    subject: Subject,
    alignment: Alignment | None = None,
    remarks: Remarks = NO_REMARKS,
    *,
    waivers: Waivers = NO_WAIVERS,
    explain: bool = True,
    progress: Progress = SILENT,
) -> Examination:
    """Judge a candidate's results, and its layers if an `alignment` shows them.

    Without `explain`, no causes are sought. The verdict is the same.
    """
    layers = NO_LAYERS
    if alignment is not None:
        layers = localise(alignment, waivers, progress.part(0, 0.6), explain=explain)
    progress(0.6, "Drawing the outputs' budget")
    names = [*subject.results, *(tensor.name for tensor in subject.unpaired)]
    left_out = [waived(name) for name in names if name in waivers]
    subject = replace(
        subject,
        results={name: t for name, t in subject.results.items() if name not in waivers},
        unpaired=[tensor for tensor in subject.unpaired if tensor.name not in waivers],
    )
    policy = Policy(
        explain=explain and not layers.faults,  # a layer's own error is the easier to explain
        samples=T.pairs if subject.suspects else FIRST_LOOK,  # a faint mistake needs steady noise
        is_vouched=layers.vouch_for_outputs,
        is_faulty=bool(layers.faults),
    )
    # Where the layers have judged every element, a sample of rows shows how their errors add up.
    whole = (assess_sample if layers.is_whole else assess)(subject, policy)
    remarks = replace(remarks, entries=[*remarks.entries, *left_out])
    return Examination(whole, layers, remarks, waivers)


@dataclass(frozen=True)
class Examination:
    """All that was found of one candidate."""

    whole: Judgement
    layers: Layers = NO_LAYERS
    remarks: Remarks = NO_REMARKS
    waivers: Waivers = NO_WAIVERS

    @cached_property
    def ledger(self) -> tuple[Entry, ...]:
        """Each thing that had to be judged, once, with the gravest of its fates."""
        entries = (*self._result_entries(), *self._layer_entries(), *self.remarks.entries)
        by_name: dict[str, Entry] = {}
        for entry in entries:
            by_name[entry.name] = max(by_name.get(entry.name, entry), entry, key=_gravity)
        return self.waivers.applied(by_name.values())

    @property
    def verdict(self) -> Verdict:
        """A layer's fault is a mismatch even where later layers hide it."""
        if self.layers.faults or self.whole.verdict is Verdict.MISMATCH:
            return Verdict.MISMATCH
        if any(entry.status == "open" for entry in self.ledger):
            return Verdict.INCONCLUSIVE
        # Depth can widen the budget of the whole past any use, while each layer's stays narrow.
        return Verdict.ROUNDING if self.layers.vouch_for_outputs else self.whole.verdict

    @property
    def first_fault(self) -> Finding | None:
        """The first layer that is beyond its budget."""
        return next(iter(self.layers.faults), None)

    def with_remarks(self, **changes: Any) -> Examination:
        """A copy in which some fields of the remarks have other values."""
        return replace(self, remarks=replace(self.remarks, **changes))

    def outcome(self, label: str, execution: Execution) -> Outcome:
        """The verdict and its evidence, as a Result holds them."""
        whole, layers, remarks, fault = self.whole, self.layers, self.remarks, self.first_fault
        found = fault.causes if fault else whole.causes
        causes = _distinct(*remarks.causes, *found, *remarks.further)
        culprit = fault.layer if fault else None
        if causes and not fault and self.verdict is Verdict.MISMATCH:
            culprit = remarks.places.get(causes[0].name)
        notes = *remarks.notes, *whole.notes, *notes_on(layers), *self.waivers.notes(self.ledger)
        # A pattern may cover more than was meant. What gradients=False leaves out is plain.
        said = [e for e in self.ledger if e.status != "waived" or e.name in self.waivers]
        return Outcome(
            label=label,
            execution=execution,
            arithmetic=whole.arithmetic.name,
            evidence=whole.arithmetic.evidence if execution == "emulated" else "",
            verdict=self.verdict,
            reason=reason_for(self.verdict, whole, layers, said, remarks),
            tensors=(*whole.tensors, *layers.tensors([tensor.name for tensor in whole.tensors])),
            causes=causes,
            culprit=culprit,
            notes=tuple(dict.fromkeys(notes)),
            ledger=self.ledger,
            seconds=remarks.seconds,
        )

    def _result_entries(self) -> Iterator[Entry]:
        for tensor in self.whole.tensors:
            allowance = self.whole.allowances.get(tensor.name, "")
            if tensor.verdict is Verdict.INCONCLUSIVE and self.layers.vouch_for_outputs:
                allowance = "amplified"
            yield Entry(name=tensor.name, allowance=allowance)

    def _layer_entries(self) -> Iterator[Entry]:
        in_whole = {tensor.name for tensor in self.whole.tensors}
        for finding in self.layers.findings:
            region = finding.region
            is_result = region.is_port and region.role != "output"
            name = region.name if is_result or region.name in in_whole else finding.name
            reason = finding.excuse or "rounding alone could hide a large fault in it"
            if finding.is_waived:
                yield waived(name)
            elif finding.verdict in (Verdict.ROUNDING, Verdict.MISMATCH):
                yield Entry(name=name, allowance=finding.allowance)
            elif is_result and name not in in_whole:  # nothing later is computed from it
                yield Entry(name=name, status="open", reason=reason)
            elif name not in in_whole:
                yield Entry(name=name, status="exempt", reason=reason, allowance="judged_together")
        for name, _ in self.layers.together:
            reason = "it is like no tensor of the reference"
            yield Entry(name=name, status="exempt", reason=reason, allowance="judged_together")


def _gravity(entry: Entry) -> tuple[bool, bool, bool]:
    return entry.status == "open", entry.status != "judged", bool(entry.allowance)


def _distinct(*causes: Cause) -> tuple[Cause, ...]:
    """Each cause once, and `unknown` only where it stands alone."""
    known = {(cause.name, cause.text): cause for cause in causes if cause.name != "unknown"}
    return tuple(known.values()) or causes[:1]
