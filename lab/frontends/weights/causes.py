"""Why a weight is not within the step of its format.

Each hypothesis says what the candidate would hold under one mistake. It is a cause only if that
leaves nothing but rounding, and is clearly nearer than the source. The simplest one is given.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lab.files.layout import Array
from lab.formats import get_format, round_array
from lab.frontends.weights.declared import grid_of_values
from lab.frontends.weights.findings import Finding
from lab.frontends.weights.guesses import Guess, Sample, cause_of
from lab.frontends.weights.orders import reordered_columns, reordered_rows
from lab.frontends.weights.search import Piece
from lab.frontends.weights.stored import Stored, by_group, slope
from lab.frontends.weights.tally import tally
from lab.results import Cause


@np.errstate(all="ignore")
def explain(finding: Finding, others: Sequence[Piece], *, allows_fitting: bool) -> Cause:
    """`others` are the pieces that were found by value, which may show whose values these are."""
    if finding.tally.not_finite:
        return _not_finite(finding)
    if owner := _owner(finding.piece, others, allows_fitting):
        which = "another part" if owner is finding.piece.reference else "the values"
        return cause_of("misplaced", f"it holds {which} of {owner.name}")
    sample = Sample.of(finding, allows_fitting)
    guesses = (guess for hypothesis in _HYPOTHESES for guess in hypothesis(sample))
    fitting = (g.cause for g in guesses if sample.is_explained_by(g.expected, g.fit))
    cause = _constant(sample) or next(fitting, None) or _observation(sample)
    finding.piece.release()
    return cause


def _not_finite(finding: Finding) -> Cause:
    total, format = finding.tally, finding.piece.candidate.grid.format
    if format and abs(total.worst_pair[1]) > format.max_value:
        return cause_of(
            "overflow", f"{total.not_finite:,} of its values are too large for {format}"
        )
    return cause_of(
        "nan", f"{total.not_finite:,} of its values are NaN or infinite on one side only"
    )


def _owner(piece: Piece, others: Sequence[Piece], allows_fitting: bool) -> Stored | None:
    for other in others:
        is_foreign = other.overlaps(piece) and not other.shares_source(piece)
        if is_foreign and np.ptp(other.expected(slice(64))):
            standing = Finding(other).standing
            if standing == "rounded" or (standing == "fitted" and allows_fitting):
                return other.reference
    return None


def _constant(sample: Sample) -> Cause | None:
    total, value = sample.finding.tally, float(sample.values[0, 0])
    is_everywhere = np.isclose(total.squares[0], total.count * value**2, rtol=1e-4, atol=0)
    is_unset = np.ptp(sample.expected) > 0 or value in (0, 1)
    if not np.ptp(sample.values) and is_everywhere and is_unset:
        return cause_of(
            "not_loaded", f"every value is {value:g}, as if it had never been loaded", value
        )
    return None


def _unscaled(sample: Sample) -> Iterator[Guess]:
    if sample.finding.is_rescaled:
        text = "it is as in the source, although a scale was moved across the channels that it uses"
        yield Guess(
            cause_of("not_rescaled", text),
            sample.piece.expected(sample.at).reshape(sample.values.shape),
        )


def _layout(sample: Sample) -> Iterator[Guess]:
    piece = sample.piece
    if len(piece.lines) == piece.length:
        flipped = piece.expected().T[sample.at]
        yield Guess(
            cause_of("transposition", "it is transposed, unlike the other matrices"), flipped
        )
    if piece.is_reordered:
        unmoved = piece.expected(piece.ranks[sample.at])
        text = (
            "its rows are in the source's order, and the halves of each head should be interleaved"
        )
        yield Guess(cause_of("row_order", text), unmoved.reshape(sample.values.shape))


def _one_number(sample: Sample) -> Iterator[Guess]:
    values, expected, steps = sample.values, sample.expected, sample.decoded.steps
    errors = values.astype(float) - expected
    if sample.grid.format:
        if not np.any(np.abs(values) > np.abs(expected)) and np.all(np.abs(errors) <= steps):
            yield Guess(cause_of("toward_zero", "it was truncated instead of rounded"), values)
    else:
        truncated = np.sign(expected) * np.maximum(np.abs(expected) - steps / 2, 0)
        if np.mean(np.abs(values) > np.abs(expected) + steps / 8) < 1e-3:
            yield Guess(
                cause_of("toward_zero", "its codes were truncated"), truncated, "many numbers"
            )
    factor = float(slope(values, expected))
    if sample.grid.bits > 3 and not sample.grid.relative:  # again, without what may be clipped
        is_inner = np.abs(factor * expected) * sample.grid.absolute < 0.7 * steps
        factor = float(slope(values, expected * is_inner))
    if np.isfinite(factor) and _is_related(values, expected):
        text = f"its values are {factor:.4g} times the source's, as with a wrong scale"
        yield Guess(cause_of("scale", text, factor), factor * expected, "one number")
    if not sample.grid.format:
        shift = float(np.mean(errors / _spacing(sample)))
        if abs(shift) > 0.3:
            text = f"its codes are {shift:+.2g} from where they belong, as with a wrong zero point"
            yield Guess(
                cause_of("zero_point", text, shift),
                expected + shift * _spacing(sample),
                "one number",
            )
    offset = float(np.median(errors))
    text = f"it is the source plus {offset + sample.piece.offset:.4g}"
    if sample.piece.offset:
        text += f", where the source plus {sample.piece.offset:g} is expected"
    yield Guess(cause_of("constant_offset", text, offset), expected + offset, "one number")


def _spacing(sample: Sample) -> Array:
    """The scale of each value's group, as the least gap between its stored values."""
    gaps = []
    for group in range(sample.groups.max() + 1):
        apart = np.diff(np.sort(sample.values[:, sample.groups == group]), axis=1)
        gaps.append(np.where(apart > 0, apart, np.inf).min(1, initial=np.inf))
    spacing = np.stack(gaps, 1)[:, sample.groups]
    return np.asarray(np.where(spacing < 3 * sample.decoded.steps, spacing, sample.decoded.steps))


def _is_related(values: Array, expected: Array) -> bool:
    """Whether the two agree or disagree in sign more often than chance has it."""
    signs = (np.sign(each - np.median(each)) for each in (values, expected))
    return bool(abs(np.mean(np.multiply(*signs))) > min(max(0.1, 4 / np.sqrt(values.size)), 0.7))


def _narrower(sample: Sample) -> Iterator[Guess]:
    casts = ("fp16", "bf16", "e4m3", "e5m2") if sample.grid.bits >= 8 else ()
    for format in map(get_format, casts):
        text = (
            f"it was rounded to {format} on the way (if that is meant, pass arithmetic='{format}')"
        )
        rounded = round_array(np.ascontiguousarray(sample.expected), format, "nearest_even")
        yield Guess(cause_of("coarser_arithmetic", text), rounded)
    stored = Stored.plain("", sample.values)
    for bits in () if stored.is_vector else range(2, 9):
        if bits < sample.grid.bits and (grid := grid_of_values(stored, bits)):
            coarse = replace(stored, grid=grid).decoded(stored.views()[0], slice(None))
            if tally(grid, coarse, sample.expected).standing != "wrong":
                text = f"it has {bits} bits (if that is meant, pass arithmetic='{grid.name}')"
                yield Guess(cause_of("coarser_arithmetic", text, bits), sample.values)


def _clipped(sample: Sample) -> Iterator[Guess]:
    low, high = float(sample.values.min()), float(sample.values.max())
    text = f"its values were clipped to the range from {low:.3g} to {high:.3g}"
    yield Guess(cause_of("clipping", text, max(-low, high)), sample.expected.clip(low, high))


def _by_group(sample: Sample) -> Iterator[Guess]:
    """Scales or zero points that are wrong in some rows or groups, or each in its own way."""
    expected, length = sample.expected, sample.values.shape[1]
    if sample.piece.length == 1 or length < 8:
        return
    wrong = sample.wrong_lines()
    is_one = len(wrong) == 1 and sample.finding.tally.beyond <= length
    row = int(sample.piece.reference_lines[sample.at[wrong[0]]]) if is_one else None
    for groups, what in ((np.zeros(length, int), "row"), (sample.groups, "group")):
        slopes = sample.slopes(expected, groups)
        if np.mean(slopes > 0) > 0.9 or _is_related(np.abs(sample.values), np.abs(expected)):
            cause = cause_of("scale", f"its {what}s have wrong scales")
            if row is not None:
                factor = float(max(slopes[wrong[0]], key=lambda each: abs(each - 1)))
                where = f"row {row}" if what == "row" else f"a group in row {row}"
                cause = cause_of("scale", f"{where} is {factor:.3g} times the source's", factor)
            elif _are_exchanged(sample):
                cause = cause_of("group_order", "its groups have one another's scales")
            yield Guess(cause, expected * slopes[:, groups], "many numbers")
        if not sample.grid.format and len(wrong):
            means = by_group(np.add, sample.values - expected, groups) / np.bincount(groups)
            text = f"its {what}s are offset by whole codes, as with wrong zero points"
            shift = float(np.median(np.abs(means[:, groups] / _spacing(sample))[wrong]))
            yield Guess(
                cause_of("zero_point", text, shift), expected + means[:, groups], "many numbers"
            )
    if len(expected) >= 8 and _is_related(sample.values, expected):
        text = "its columns are scaled, and no layer before it makes up for that"
        columns = np.nan_to_num(slope(sample.values, expected, 0), nan=1)
        yield Guess(cause_of("scale", text), expected * columns, "many numbers")


def _are_exchanged(sample: Sample) -> bool:
    """Whether the groups' ranges are those of the source, but in another order."""
    slopes = sample.slopes(sample.expected, sample.groups)
    sizes = by_group(np.fmax, np.abs(sample.expected), sample.groups)
    own, source = (np.sort(np.abs(each), axis=None) for each in (sizes * slopes, sizes))
    moved = float(np.mean(np.abs(slopes - 1)))
    return slopes.shape[1] > 1 and float(np.mean(np.abs(own - source) / source.mean())) < moved / 4


_HYPOTHESES: tuple[Callable[[Sample], Iterator[Guess]], ...] = (
    _unscaled,
    _layout,
    _narrower,
    _one_number,
    _clipped,
    _by_group,
    reordered_columns,
    reordered_rows,
)


def _observation(sample: Sample) -> Cause:
    """What can be said when no mistake fits."""
    piece, total = sample.piece, sample.finding.tally
    sizes = [np.linalg.norm(each, axis=1) for each in (sample.values, sample.expected)]
    is_shuffled = len(sample.values) >= 16 and np.corrcoef(*sizes)[0, 1] > 0.7  # within its rows
    is_foreign = not is_shuffled and not _is_related(sample.values, sample.expected)
    if is_foreign and 2 * total.beyond > total.count:
        text = "it has nothing in common with the source, as if it had never been loaded"
        return cause_of("not_loaded", text)
    is_beyond = sample.beyond()
    if total.beyond == 1 and sample.fits(np.where(is_beyond, sample.values, sample.expected)):
        return cause_of("one_element", "one of its values is wrong")
    wrong = sample.wrong_lines() if piece.length > 1 else np.zeros(0, int)
    rows = piece.reference_lines[sample.at[wrong]]
    mended = np.where(is_beyond.any(1, keepdims=True), sample.values, sample.expected)
    is_few = 0 < len(rows) < len(sample.at) / 2
    if is_few and total.beyond == is_beyond.sum() and sample.fits(mended):
        where = (
            f"row {rows[0]}"
            if len(rows) == 1
            else f"{len(rows)} rows from {min(rows)} to {max(rows)}"
        )
        return cause_of("one_stretch", f"its wrong values all lie in {where}")
    return cause_of("unknown", "no known mistake of conversion explains it")
