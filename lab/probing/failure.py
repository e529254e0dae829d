"""The input that a search reports, and what is said of it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lab.engine.causes.ranking import UNKNOWN
from lab.engine.judge.driver import Examination
from lab.frontends.pytorch.examination import examine_trial
from lab.frontends.pytorch.trial import Trial
from lab.probing.attempts import Attempt
from lab.probing.causes import Inquiry
from lab.probing.search import Search
from lab.probing.space import Case
from lab.probing.thresholds import LIMITS
from lab.results import Cause

# Causes that describe an error, and test no mechanism.
_PATTERNS = {
    *("one_channel", "one_element", "one_stretch", "borders", "zeroed", "nan", "toward_zero"),
    *("constant_factor", "constant_offset", "shift", "reversal", "transposition"),
}


@dataclass(frozen=True)
class Failure:
    search: Search
    case: Case
    trial: Trial
    found: Examination

    @classmethod
    def of(cls, search: Search) -> Failure:
        """The smallest that a full check confirms. One did confirm the first."""
        bench, (first, *smaller) = search.bench, search.failures
        for attempt in reversed(smaller):
            if found := attempt.found or bench.judged(attempt.case, _trial(attempt)).found:
                return cls(search, attempt.case, _trial(attempt), found)
        return cls(search, first.case, _trial(first), first.found or bench.verdict_on_example)

    def explained(self) -> Examination:
        """Causes that were tested rank first, then what the fault depends on, then patterns."""
        bench, case, remarks = self.search.bench, self.case, self.found.remarks
        inquiry = Inquiry(bench, case, self.trial, bench.evidence(self.trial))
        causes, further = inquiry.causes(), list[Cause]()
        if not causes:
            judged = self._causes_at_full_size()
            if any(t.metrics and t.metrics.special_mismatches for t in self.found.whole.tensors):
                # Many a mistake would put a NaN in the same place. Its source was seen.
                judged = [c for c in judged if c.name in ("overflow", "undefined")] or judged
            causes = [cause for cause in judged if cause.fit and cause.name not in _PATTERNS]
            further = [*inquiry.observations(), *judged, UNKNOWN]
        if not inquiry.needs_context and not any(c.name == "earlier_call" for c in causes):
            case = replace(case, context=None)
        remarks = replace(
            remarks,
            opening=f"they differ on {bench.space.describe(case)}",
            causes=[*causes, *remarks.causes],
            further=further,
            notes=[*self._notes(), *remarks.notes],
        )
        return replace(self.found, remarks=remarks)

    @property
    def _full_size(self) -> Attempt:
        """A few values fit any hypothesis or none, so causes are sought before shrinking."""
        space, failures = self.search.bench.space, self.search.failures
        enough = min(space.elements(failures[0].case), LIMITS.explained)
        return [attempt for attempt in failures if space.elements(attempt.case) >= enough][-1]

    def _causes_at_full_size(self) -> list[Cause]:
        """A pattern names places, so it says which input it is about."""
        larger = self._full_size
        found = examine_trial(_trial(larger))
        causes = found.layers.faults[0].causes if found.layers.faults else found.whole.causes
        if larger.case == self.case:
            return list(causes)
        where = self.search.bench.space.describe(Case(larger.case.sizes))
        return [
            c.model_copy(update={"text": f"on {where}, {c.text}"}) if c.name in _PATTERNS else c
            for c in causes
        ]

    def _notes(self) -> list[str]:
        space, larger = self.search.bench.space, self._full_size.case
        if self.search.failures[0].case == space.given != self.case:
            return ["It fails on the inputs given too."]
        return [] if larger == self.case else [f"It also fails on {space.describe(larger)}."]


def _trial(failure: Attempt) -> Trial:
    assert failure.trial is not None
    return failure.trial
