"""Numbers that were written as text, judged at the digits that it kept."""

from dataclasses import replace

import numpy as np

from lab.diffing.arrays import Standard
from lab.diffing.findings import Doubt, Finding
from lab.diffing.thresholds import LIMITS
from lab.engine.causes.samples import Array
from lab.files.numerals import FORMAT_SHOWN_BY
from lab.formats import FORMATS, round_to
from lab.results import Verdict


@np.errstate(all="ignore")
def at_written_digits(finding: Finding, standard: Standard, *, explain: bool) -> Finding:
    """The finding once half of each side's last digit is excused, unless the user set the test."""
    pair = finding.pair
    is_open = finding.verdict is not Verdict.ROUNDING and finding.same_shape and pair.formats
    if not (is_open and any(pair.digits)) or standard.tolerance:
        return finding
    actual, expected = (side.astype(np.float64) for side in (pair.actual, pair.expected))
    sides = [(d, side) for d, side in zip(pair.digits, (actual, expected), strict=True) if d]
    steps = [digits.step(side) for digits, side in sides]
    slack, error = sum(steps) / 2, actual - expected
    allowed = finding.limit.atol + finding.limit.rtol * np.abs(expected)
    excused = (error != 0) & (np.abs(error) <= slack + allowed)
    if len(steps) == 2:
        # Cut at one digit, right values differ only as often as their error straddles a step.
        alike = steps[0] == steps[1]
        chances = np.nansum(np.minimum(allowed / slack, 1), where=alike)
        if np.count_nonzero(excused & alike) > LIMITS.straddles * chances:
            excused &= ~alike
    if not excused.any():
        return finding
    moved = np.where(excused, expected + (error - np.clip(error, -slack, slack)), actual)
    second, _ = standard.judge(replace(pair, actual=moved), 0, explain=explain)
    if second.excess and finding.narrow_explains:
        return finding
    if (
        second.excess
        and pair.digits[0]
        and (stored := _before_writing(actual, steps[0])) is not None
    ):
        third, _ = standard.judge(replace(pair, actual=stored), 0, explain=explain)
        if third.narrow_explains:
            return replace(
                finding,
                doubt=None,
                narrow=third.narrow,
                narrow_explains=True,
                patterns=third.patterns,
            )
    digits, values = sides[int(np.argmax([step.mean() for step in steps]))]
    # The rule's atol over its rtol is the tensor's scale.
    hidden = np.sqrt(np.nanmean(np.square(2 * slack * finding.limit.rtol / allowed)))
    is_cut = digits.decimals >= LIMITS.cut_decimals and digits.are_fixed(values)
    is_cut = is_cut and np.unique(values).size >= FORMAT_SHOWN_BY
    if not second.excess and hidden > (LIMITS.hidden_most if is_cut else LIMITS.hidden_by_typing):
        second = replace(second, doubt=Doubt.FEW_DIGITS)
    return replace(second, pair=pair, digits=digits.describe(values))


def _before_writing(values: Array, steps: Array) -> Array | None:
    """The 16-bit values that were written so, if the digits are enough to show that they were."""
    for format in (FORMATS["bf16"], FORMATS["fp16"]):
        nearest: Array = round_to(values, format)
        bits = np.nansum(np.log2(np.maximum(format.spacing(values) / steps, 1)))
        if bits > LIMITS.grid_bits and not np.any(np.abs(nearest - values) > 0.501 * steps):
            return nearest
    return None
