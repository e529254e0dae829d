"""A reference that was rounded to 16 bits after the candidate was made, as by `.bfloat16()`.

Its weights then lie up to half a step of their own dtype from the candidate's true source.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lab.frontends.weights.findings import Finding

_MANY = 32  # values, among which no factor explains half of an error by chance


def with_rounded_source(findings: Sequence[Finding]) -> list[Finding]:
    """The findings, with those that the reference's own rounding explains judged again.

    Such a cast rounds all weights. So it must show in several whose format leaves no doubt, and
    no weight may show that the candidate was made from the rounded values.
    """
    narrow = [each for each in findings if _reference_bits(each) == 16]
    if any(map(_is_made_from_rounded, narrow)):
        return list(findings)
    failing = [each for each in narrow if each.standing != "rounded"]
    mended = _mended([each for each in failing if not each.piece.candidate.grid.calibrated])
    if len(mended) < 2:
        return list(findings)
    mended |= _mended([each for each in failing if each.piece.candidate.grid.calibrated])
    return [mended.get(each, each) for each in findings]


def _reference_bits(finding: Finding) -> float:
    format = finding.piece.reference.grid.format
    return format.bits if format else 0


def _is_made_from_rounded(finding: Finding) -> bool:
    """Whether a finer dtype holds just the reference's values, which are not all round numbers."""
    piece = finding.piece
    held, source = piece.candidate.grid.format, piece.reference.grid.format
    if not (held and source and held.mantissa_bits > source.mantissa_bits):
        return False
    return finding.standing == "rounded" and len(np.unique(piece.expected(slice(_MANY)))) > 8


def _mended(findings: Sequence[Finding]) -> dict[Finding, Finding]:
    again = {each: replace(each, is_source_rounded=True) for each in findings}
    return {
        old: new for old, new in again.items() if new.standing == "rounded" and not _is_scaled(new)
    }


def _is_scaled(finding: Finding) -> bool:
    """Whether a factor on the whole weight explains most of its error, as rounding never does."""
    stored, source, error = finding.tally.squares[:3]
    along_source = (stored - source - error) / 2
    return bool(finding.tally.count >= _MANY and 2 * along_source**2 > error * source)
