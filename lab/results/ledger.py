"""The ledger: everything that a comparison had to judge, and what became of each entry.

A pass is earned only if no entry is left open. Whatever else may go unjudged in a pass, or may
widen a budget, is a row of `ALLOWANCES`.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any, Literal

from lab.errors import LabError
from lab.files.layout import listed
from lab.results.record import Record

Status = Literal["open", "waived", "exempt", "judged"]

SKIPPED_FILE = "skipped_file"
_FILES_NAMED = 50  # in a sentence

ALLOWANCES = {
    # What may go unjudged.
    "optional_output": "A port need not return a cache, or the logits before the last position.",
    "no_backward": "Code outside torch, or an op with no backward pass, has no gradients.",
    "unused_weight": "A weight that one side never reads has no gradient.",
    "own_weight": "A weight that only one side has needs no gradient judged, if the forward pass "
    "agrees and the backward pass is torch's own, with no custom function, hook or detach.",
    "judged_together": "A layer with no counterpart in the reference is judged with the next.",
    "end_of_dumps": "Dumps are judged as far into the model as they go.",
    "scratch_input": "The candidate may overwrite an input, which the sentence then says.",
    "other_state": "A module may keep other tensors in its attributes than the reference, if a "
    "second call, in which the reference reads its own, agrees.",
    "unsupported_way": "A model need not take every way of being run, such as a cache in chunks.",
    "no_weight": "A table, a counter or a scale of activations need not be on both sides.",
    "outputs_only": "An ONNX model's nodes are judged by its outputs at the lab's other sizes, "
    "and where a runtime does not show them.",
    "padded_vocabulary": "An embedding or a head may have rows for no token on one side alone.",
    SKIPPED_FILE: "A folder's settings, vocabularies, logs, pictures and hidden files are skipped.",
    # What may widen a budget.
    "reference_error": "The reference itself errs as much in this arithmetic, or with its "
    "constants rounded.",
    "stray_element": "One element of a layer may take twice its limit, if the RMS is within it.",
    "calibrated": "GPTQ, AWQ and the like move weights beyond their nearest level, but evenly.",
    "rounded_reference": "A reference whose weights were all cast to 16 bits may be off by that "
    "rounding from the candidate's source.",
    "rounded_start": "The reference starts from the candidate's cache, if that is within a few "
    "roundings of its own, or differs only where the call does not read it.",
    "stored_logprobs": "Log-probs that were all kept in 16 bits or to a few decimals may be off by "
    "that rounding too.",
    "amplified": "The model amplifies rounding past any useful budget, and every layer is sound.",
    "opaque_kernel": "An ONNX op with no rule, or a runtime's approximate kernel, has a fixed "
    "budget of a few roundings.",
    "harmless_clamp": "The reference takes the constants that an fp16 converter clamped, if that "
    "does not move its outputs.",
}


class Entry(Record):
    """One output, write, gradient, weight, layer or entry of a file."""

    name: str
    status: Status = "judged"
    reason: str = ""  # a clause on why it was not judged: "only the reference has it"
    allowance: str = ""  # the key in `ALLOWANCES` that exempts it, or that widened its budget
    advice: str = ""  # for an open entry, what to pass if not `ignore=`: "gradients=False"


@dataclass(frozen=True)
class Waivers:
    """The patterns of `ignore=`. A `*` stands for any text, and a name covers all inside it.

    A `$` at the end keeps it to that name alone.
    """

    patterns: tuple[str, ...] = ()

    @classmethod
    def of(cls, ignore: Any) -> Waivers:
        """From None, one pattern or several."""
        given = [ignore] if isinstance(ignore, str) else () if ignore is None else ignore
        patterns = tuple(given) if isinstance(given, Iterable) else (given,)
        if not all(isinstance(pattern, str) and pattern for pattern in patterns):
            raise LabError(
                f'ignore: give names or patterns, such as ["*.bias"], not {ignore!r:.80}.'
            )
        return cls(patterns)

    def __contains__(self, name: str) -> bool:
        return any(_covers(pattern, name) for pattern in self.patterns)

    def applied(self, entries: Iterable[Entry]) -> tuple[Entry, ...]:
        """The entries, with those that a pattern covers marked as waived."""
        return tuple(waived(entry.name) if entry.name in self else entry for entry in entries)

    def notes(self, entries: Sequence[Entry]) -> Iterator[str]:
        """A sentence on each pattern that covers nothing, since it may be misspelt."""
        for pattern in self.patterns:
            if not any(_covers(pattern, entry.name) for entry in entries):
                yield f"ignore: nothing is called {pattern}."


NO_WAIVERS = Waivers()


def waived(name: str, by: str = "ignore") -> Entry:
    """An entry that the user has left out, by the argument named."""
    return Entry(name=name, status="waived", reason=f"{by} leaves it out")


def open_clause(entries: Iterable[Entry]) -> str:
    """What bars a pass, and what to pass instead. It is empty if no entry is open."""
    still_open = [entry for entry in entries if entry.status == "open"]
    if not still_open:
        return ""
    first = still_open[0]
    names = [entry.name for entry in still_open if entry.reason == first.reason]
    advice = first.advice or f"ignore=[{json.dumps(_pattern_for(names), ensure_ascii=False)}]"
    clause = f"not judged, as {first.reason}: {listed(names, 2)} (pass {advice} to do without)"
    others = len(still_open) - len(names)
    return f"{clause}, and {others:,} more for other reasons" if others else clause


def unjudged_clauses(entries: Iterable[Entry]) -> Iterator[str]:
    """For the sentence of a pass, a clause on each kind of entry that was waived or is exempt."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        if entry.status in ("waived", "exempt"):
            fate = (
                "judged only with later layers"
                if entry.allowance == "judged_together"
                else "not judged"
            )
            groups.setdefault(f"{fate}, as {entry.reason}", []).append(entry)
    for clause, group in groups.items():
        most = _FILES_NAMED if group[0].allowance == SKIPPED_FILE else 2
        yield f"{clause}: {listed([entry.name for entry in group], most)}"


def _covers(pattern: str, name: str) -> bool:
    literal = pattern.replace("[", "[[]")  # brackets belong to names, as in output[0]
    if literal.endswith("$") and fnmatchcase(name, literal[:-1]):
        return True
    inside = "*" if literal.endswith("/") else "[.[/]*"
    return fnmatchcase(name, literal) or fnmatchcase(name, literal + inside)


def _pattern_for(names: Sequence[str]) -> str:
    """A pattern that covers the names, or the first of them if they share no start and no end."""
    start = _shared_start(names)
    end = _shared_start([name.removeprefix(start)[::-1] for name in names])[::-1]
    return f"{start}*{end}" if len(set(names)) > 1 and (start or end) else names[0]


def _shared_start(texts: Sequence[str]) -> str:
    columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in columns)
