"""Every number that decides the verdict of `diff`, with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DiffThresholds:
    """A unit is `Allowance.unit`."""

    # The default rule
    element_units: int = 8  # of |expected| plus the scale: the tail of a few ops' errors
    rms_units: int = 3  # one rounding leaves 0.4 units, and a few ops in a row stay below 3
    local_rms_units: int = 4  # the same, where small values weigh as much as large ones
    vacuous: float = 0.5  # a rule that allows this share of the scale tests nothing

    # The scale
    mask_from: float = 8192.0  # attention masks are -10000 or lower
    mask_gap: int = 7  # binades between masks and the other values, about a hundredfold
    unmasked_share: float = 0.1  # fewer values below a gap are strays, and those above no masks
    # Outliers lie this many binades above this quantile. A normal sample has none.
    outliers: tuple[tuple[float, int], ...] = ((0.75, 4), (0.5, 7))
    dominance: float = 1.5  # outliers that raise the RMS by less fit in the rule's margin

    # Depth
    depth_units: int = 64  # 30 right layers reach 7 in a tensor of logits, and 30 in one token's
    depth_most: float = 0.25  # a result that is further off is of no use in any format
    depth_row: float = 2.0  # times that limit, for one row: tokens differ in conditioning
    depth_element: float = 4.0  # and for one element, the tail of a row's errors
    depth_peak: float = 12.0  # times its row's RMS, for one element: layers mix a row's errors
    contrast: float = 4.0  # a pattern must leave the rest this far within the elements' limit
    row_share: float = 1 / 3  # a row with this much of the error's energy makes its patterns
    row_leftover: float = 0.85  # units; three roundings leave 0.75, and right logits 0.94 or more

    # A baseline, whose own error is the noise
    least_noise: float = 0.3  # units; a baseline may be exact by luck, or by its order of sums
    noise_winsor: float = 4.0  # times the median: what one line can add to the others' noise
    noise_rms: float = 3.0  # two right kernels differ by up to twice in how much they round
    noise_line: float = 7.0  # one token's errors move together; right ones differ by up to 5
    noise_element: float = 24.0  # the tail of millions of errors, on top of that
    noise_values: int = 16  # the error of fewer values says little of the next run's
    hidden_most: float = 0.25  # a pass under which a larger fault could hide is inconclusive
    hidden_row_most: float = 0.5  # a row that is further off never passes, whatever the baseline

    # Text
    cut_decimals: int = 3  # this many throughout were cut off by a format; fewer may be exact
    hidden_by_typing: float = 0.01  # what digits that may be exact, as in 0.5, can excuse
    typed_digits: int = 6  # significant ones; a float that was computed has more
    straddles: float = 10.0  # times the expected count of right values whose last digits differ
    grid_bits: float = 40.0  # of evidence, before cut digits are said to be a narrow format's

    # Tables
    table_columns: int = 16  # a tensor no wider may hold another quantity in each column
    unlike_columns: float = 16.0  # a column this much smaller than the largest has its own scale
    column_rows: int = 8  # fewer values may all be small by chance

    # Values that fit a narrower format
    distinct_values: int = 8  # fewer, such as 0, 1 and 3.5, fit one by chance


LIMITS = DiffThresholds()
