"""Codes in a storage that the lab cannot decode. They are no weights, so they prove no fault."""

from collections.abc import Sequence

from lab.frontends.weights import names
from lab.frontends.weights.findings import Finding
from lab.frontends.weights.grids import EXACT
from lab.frontends.weights.stored import Family, Stored
from lab.results import Entry

_ADVICE = "dequantised weights and their format as arithmetic="
_CODES = "it is held as codes in a storage that the lab cannot decode"
_NOT_FOUND = "it was not found, and the candidate has codes in a storage that the lab cannot decode"
_CODES_IN_A_WORD = 32  # at most
_TOLD_BY_NAMES = (Family.INT8, Family.FP8, Family.TORCHAO)  # other storages have such parts too


class Undecoded:
    """What the tensors that no weight accounts for say about the candidate's storage."""

    def __init__(self, spare: Sequence[Stored]) -> None:
        self._parts = [t.name for t in spare if not names.is_bias(t.name)]
        self._most_codes = max((t.size for t in spare if _is_raw(t)), default=0)

    def entry(self, weight: Stored, findings: Sequence[Finding], *, is_whole: bool) -> Entry | None:
        """An open one for a weight that such codes keep from being judged."""
        failing = [each for each in findings if each.standing != "rounded"]
        if failing and all(map(self._compares_codes, failing)):
            return Entry(name=weight.name, status="open", reason=_CODES, advice=_ADVICE)
        could_be_packed = _CODES_IN_A_WORD * self._most_codes >= weight.size
        if could_be_packed and not (failing or is_whole or weight.is_vector):
            return Entry(name=weight.name, status="open", reason=_NOT_FOUND, advice=_ADVICE)
        return None

    def _compares_codes(self, finding: Finding) -> bool:
        """Integers against floats, or bytes whose layer has a part that was not applied to them."""
        held, source = finding.piece.candidate, finding.piece.reference
        if (held.grid is EXACT) != (source.grid is EXACT):
            return not source.is_vector
        are_bytes = held.packing.family in _TOLD_BY_NAMES if held.packing else _is_raw(held)
        layer = held.name[: held.name.rfind(".") + 1]
        has_part = any(name.startswith(layer) for name in self._parts)
        return are_bytes and has_part and source.grid is not EXACT


def is_undecoded(entry: Entry) -> bool:
    """Whether the candidate's tensor for a weight was found, but only as such codes."""
    return entry.reason == _CODES


def _is_raw(tensor: Stored) -> bool:
    """Whether it holds integers, or fp8 to which no scale was applied."""
    return tensor.grid is EXACT or bool(tensor.grid.format and tensor.grid.bits <= 8)
