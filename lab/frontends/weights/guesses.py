"""A guess at what a wrong weight holds, and the sample of that weight on which it is tried."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from lab.files.layout import Array
from lab.frontends.weights import grids
from lab.frontends.weights.findings import Finding
from lab.frontends.weights.search import Piece
from lab.frontends.weights.stored import Decoded, by_group
from lab.frontends.weights.tally import tally
from lab.results import Cause

_SAMPLE = 1 << 21  # elements around the worst one, on which hypotheses are tried
_SIGMAS = 4.0  # by which a guess must be nearer than the source is
_AFTER_A_FIT = 0.42  # steps of RMS error, where rounding alone leaves 0.29

_Fit = Literal["nothing", "one number", "many numbers"]

_FIXES = {
    "misplaced": "Correct the converter's table of names, or the order in which it fuses.",
    "not_loaded": "Load it from the checkpoint, and refuse missing keys (strict=True).",
    "scale": "Check which scale is stored for it, and whether that is meant to multiply or divide.",
    "zero_point": "Store zero points as the reader expects them; GPTQ's two versions differ by 1.",
    "nibble_order": "Pack the codes in the order that the format defines.",
    "group_order": "Lay out the groups and their scales in one order, and check g_idx.",
    "row_order": "Permute the rows as the engine expects, with the right number of heads.",
    "column_order": "Store the columns in the source's order, or store their permutation too.",
    "transposition": "Transpose it as the other matrices are; a square one raises no error.",
    "constant_offset": "See whether the engine's norm multiplies by the weight or by 1 + weight.",
    "not_rescaled": "Apply the moved scale to every layer that reads or writes those channels.",
    "coarser_arithmetic": "Convert from the source directly, or declare that format as arithmetic.",
    "clipping": "Widen the range, or find the scale from this tensor's own largest value.",
    "one_stretch": "Convert it again, and look at the offsets and sizes that reach those rows.",
    "unknown": "Convert it again, and check that both sides come from one revision of the model.",
}


def cause_of(name: str, text: str, estimate: float | None = None) -> Cause:
    fix = {"fix": _FIXES[name]} if name in _FIXES else {}
    return Cause(name=name, text=text, estimate=estimate, fit=float(name != "unknown"), **fix)


@dataclass(frozen=True)
class Sample:
    """Some consecutive lines of a piece. A vector is one line."""

    finding: Finding
    at: Array
    decoded: Decoded
    expected: Array
    allows_fitting: bool

    @classmethod
    def of(cls, finding: Finding, allows_fitting: bool) -> "Sample":
        piece = finding.piece
        count = 1 << max(_SAMPLE // piece.length, 256).bit_length() - 1
        start = finding.tally.worst_at[0] // count * count
        at = np.arange(start, min(start + count, len(piece.lines)))
        decoded, expected = finding.block(at)
        if piece.length == 1:
            decoded, expected = Decoded(*(each.T for each in decoded)), expected.T
        return cls(finding, at, decoded, expected, allows_fitting)

    @property
    def piece(self) -> Piece:
        return self.finding.piece

    @property
    def values(self) -> Array:
        return self.decoded.values

    @property
    def grid(self) -> grids.Grid:
        return self.piece.candidate.grid

    @property
    def groups(self) -> Array:
        is_own = self.piece.candidate.is_own(self.piece.view)
        length = self.values.shape[1]
        return self.grid.groups_of(length) if is_own else np.zeros(length, int)

    def fits(self, expected: Array, fit: _Fit = "nothing") -> bool:
        """Whether the stored values are a rounding of these. A fit has an error of its own."""
        slack = 4 * self.grid.format.unit_roundoff if self.grid.format else self.grid.roundoff
        steps = self.decoded.steps + (0 if fit == "nothing" else slack * np.abs(expected))
        left = tally(self.grid, self.decoded._replace(steps=steps), expected)
        if left.standing != "fitted":
            return left.standing == "rounded"
        # The right lines must not make up for one that stays wrong.
        worst = np.sqrt(np.square((self.values - expected) / steps).mean(1).max())
        is_small = left.rms_steps < _AFTER_A_FIT and worst < 2 * _AFTER_A_FIT
        return self.allows_fitting or bool(fit == "many numbers" and is_small)

    def is_explained_by(self, expected: Array, fit: _Fit = "nothing") -> bool:
        """Whether these values leave nothing but rounding, and take away more than chance would."""
        before, after = (
            float(np.square((self.values - each) / self.decoded.steps, dtype=float).sum())
            for each in (self.expected, expected)
        )
        if not before - after > _SIGMAS**2 * after / self.values.size:
            return False
        # Where the slack of a fit would pass the source itself, passing shows nothing.
        is_slack = fit != "nothing" and 2 * after > before and self.fits(self.expected, fit)
        return not is_slack and self.fits(expected, fit)

    def slopes(self, expected: Array, groups: Array) -> Array:
        """The factor from the expected values to the stored ones, in each group of each line."""
        products = by_group(np.add, self.values * expected, groups)
        squares = by_group(np.add, expected.astype(float) ** 2, groups)
        return np.where(squares > 0, products / squares, 1)

    def beyond(self) -> Array:
        """Whether each value is past its limit."""
        return self.finding.empty_tally().add(self.decoded, self.expected) > 1

    def wrong_lines(self) -> Array:
        return np.flatnonzero(self.beyond().any(1))


class Guess(NamedTuple):
    cause: Cause
    expected: Array
    fit: _Fit = "nothing"
