"""The leaves that are no tensor, and must be equal: text, None, empty lists and huge integers."""

import re
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from numbers import Number
from typing import Any
from unicodedata import normalize

from lab.experiments.diff_sides import Side
from lab.files.layout import UNNAMED
from lab.files.leaves import LAYER, cells_of
from lab.files.pairing import Pairing, pair_contents, pair_literals
from lab.results import TensorDiff, Verdict
from lab.results.ledger import Entry, Status, Waivers, waived

_END = object()


def split_literals(actual: Side, expected: Side) -> tuple[Pairing, Pairing]:
    """The names of the tensors, and those of the literals with any tensor that one pairs with."""
    tensors = pair_contents(actual.contents, expected.contents)
    pairs = pair_literals(actual.contents, expected.contents, tensors)
    left, right = {name for name, _ in pairs}, {partner for _, partner in pairs}
    # Against a state_dict, a module stands for its own.
    layers = {n for side in (actual, expected) for n in side.contents.literals if n.endswith(LAYER)}
    left, right = left | layers, right | layers
    literals = Pairing(
        pairs,
        only_actual=[name for name in actual.contents.literals if name not in left],
        only_expected=[name for name in expected.contents.literals if name not in right],
    )
    tensors = replace(
        tensors,
        only_actual=[name for name in tensors.only_actual if name not in left],
        only_expected=[name for name in tensors.only_expected if name not in right],
    )
    return tensors, literals


@dataclass
class Literals:
    """An entry for each. Integers that differ are a mismatch, and anything else is left open."""

    actual: Side
    expected: Side
    waivers: Waivers
    same_names: bool
    entries: list[Entry] = field(default_factory=list)
    mismatches: list[TensorDiff] = field(default_factory=list)

    def compare(self, literals: Pairing, tensors: Pairing) -> None:
        """None agrees with no entry at all, unless the actual has something by that name."""
        for name, partner in literals.pairs:
            found, wanted = (
                self.actual.contents.literals.get(name),
                self.expected.contents.literals.get(partner),
            )
            if found is None:
                found = _first_cells(self.actual, name, len(wanted or ()) + 1)
            if wanted is None:
                wanted = _first_cells(self.expected, partner, len(found) + 1)
            self.judge(partner or name, found, wanted)
        extra = [name for name in literals.only_actual if not _is_none(self.actual, name)]
        parts = {part for name in (*tensors.only_actual, *extra) for part in _parts(name)}
        for name in literals.only_expected:
            if _is_none(self.expected, name) and _parts(name)[-1] not in parts:
                self.entries.append(Entry(name=name, reason="neither side has a value there"))
            elif _is_none(self.expected, name):
                self._add(name, "open", "it is empty only in expected")
            else:
                self._add(name, "open", "it is only in expected")
        for name in extra:
            self._add(name, "open" if self.same_names else "exempt", "it is only in actual")

    def judge(self, name: str, found: list[Any], wanted: list[Any]) -> None:
        """Cell by cell."""
        cells = zip_longest(found, wanted, fillvalue=_END)
        first = next((pair for pair in cells if not _are_equal(*pair)), None)
        if first is None:
            self._add(name, "judged", "it is the same on both sides")
        elif name in self.waivers:
            self.entries.append(waived(name))
        elif all(isinstance(c, Number) for c in first) and any(type(c) is int for c in first):
            note = "integers must be equal, and one differs ({} for {})".format(*map(_shown, first))
            self.mismatches.append(
                TensorDiff(name=name, shape=(len(wanted),), verdict=Verdict.MISMATCH, note=note)
            )
            self._add(name, "judged", note)
        else:
            self._add(name, "open", "it differs ({} for {})".format(*map(_shown, first)))

    def _add(self, name: str, status: Status, reason: str) -> None:
        self.entries.append(
            Entry(name="the text" if name == UNNAMED else name, status=status, reason=reason)
        )


def _first_cells(side: Side, name: str, count: int) -> list[Any]:
    return list(cells_of(side.tensors[name].flat[:count]))


def _is_none(side: Side, name: str) -> bool:
    return side.contents.literals[name] == [None]


def _parts(name: str) -> list[str]:
    return re.split(r"[./]", name)


def _are_equal(cell: Any, wanted: Any) -> bool:
    if cell != wanted and isinstance(cell, str) and isinstance(wanted, str):
        return normalize("NFC", cell) == normalize("NFC", wanted)
    return bool(cell == wanted or (cell != cell and wanted != wanted))


def _shown(cell: Any) -> str:
    if isinstance(cell, int) and cell.bit_length() > 256:  # Python refuses to print the longest
        return f"{cell:#x}"[:40] + "..."
    return "nothing" if cell is _END else f"{cell!r:.80}"
