"""`lab.identify`: which arithmetic gave this matmul?"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.arithmetic.matmul import matmul, result_shape
from lab.errors import LabError
from lab.files.layout import listed
from lab.formats import FORMATS, Format, round_array
from lab.formats.arrays import to_numpy
from lab.progress import SILENT, Progress
from lab.requests import ARITHMETICS, Arithmetic, get_arithmetic
from lab.results import Result, Table, Verdict

Array = NDArray[Any]
_NAMED = 12  # in the sentence; the table has them all


class Match(NamedTuple):
    """How near one arithmetic comes to the device."""

    arithmetic: Arithmetic
    equal: int
    max_error: float


def identify(
    a: Any,
    b: Any,
    result: Any,
    c: Any = None,
    candidates: Iterable[str | Arithmetic | Mapping[str, Any]] | None = None,
    *,
    progress: Progress = SILENT,
) -> Result:
    """Rank arithmetics by how many elements of a device's `c + a @ b` they reproduce exactly.

    Operands are as for `matmul`. If a and b have one shape (n, k) and the result is (n,), each row
    is a dot product of its own. A result of only fp16 or bf16 values is compared in that format.
    The verdict is `rounding` if some arithmetic matches everywhere, and else `inconclusive`.
    `exhibit("ranking")` lists all `candidates`, by default every known one; ties share a rank.
    """
    chosen: Any = list(ARITHMETICS) if candidates is None else candidates
    is_one = isinstance(chosen, str | Mapping | Arithmetic) or not isinstance(chosen, Iterable)
    arithmetics = [get_arithmetic(each) for each in ([chosen] if is_one else chosen)]
    *operands, observed = _as_matmul(a, b, c, result)
    stored = _narrow_format(observed)
    outcomes: dict[Arithmetic, tuple[int, float] | None] = {}
    matches = []
    for position, arithmetic in enumerate(dict.fromkeys(arithmetics)):
        progress(position / len(arithmetics), f"Trying {arithmetic.name}")
        model = arithmetic.replace(name="model")  # several devices share one unit
        if model not in outcomes:
            outcomes[model] = _compare(operands, observed, model, stored)
        if outcome := outcomes[model]:
            matches.append(Match(arithmetic, *outcome))
    if not matches:
        raise LabError("candidates: give at least one arithmetic that takes these operands.")
    matches.sort(key=lambda match: -match.equal)
    return Result(
        title="Identify an arithmetic",
        verdict=Verdict.ROUNDING if matches[0].equal == observed.size else Verdict.INCONCLUSIVE,
        answer=_answer(matches, observed.size),
        exhibits=(_ranking(matches, observed.size),),
        notes=(f"The device's results are all {stored} values, so sums were rounded to that.",)
        if stored
        else (),
    )


def _as_matmul(a: Any, b: Any, c: Any, result: Any) -> tuple[Array, Array, Array | None, Array]:
    a, b = to_numpy(a, "a"), to_numpy(b, "b")
    c = None if c is None else to_numpy(c, "c")
    result = to_numpy(result, "result").astype(np.float64)
    if a.ndim == 2 and a.shape == b.shape and result.shape == a.shape[:1]:
        a, b, result = a[:, None], b[:, :, None], result[:, None, None]
        c = None if c is None else c.reshape(-1, 1, 1)
    if result.shape != (shape := result_shape(a.shape, b.shape)):
        raise LabError(f"The result must have the shape {shape} of a @ b, but has {result.shape}.")
    if not result.size:
        raise LabError("The result is empty, so there is nothing to match. Give larger operands.")
    matmul(a[..., :0], b[..., :0, :], c, "fp32")  # refuses a bad c once, and not per candidate
    return a, b, c, result


def _narrow_format(result: Array) -> Format | None:
    for format in (FORMATS["bf16"], FORMATS["fp16"], FORMATS["fp32"]):
        if np.array_equal(round_array(result, format), result, equal_nan=True):
            return format if format.bits < 32 else None
    return None


def _compare(
    operands: Sequence[Any], observed: Array, arithmetic: Arithmetic, stored: Format | None
) -> tuple[int, float] | None:
    a, b, c = operands
    try:
        emulated = matmul(a, b, c, arithmetic)
    except LabError:  # integers that are not this arithmetic's codes
        return None
    if stored:
        emulated = round_array(emulated, stored)
    equal = (emulated == observed) | (np.isnan(emulated) & np.isnan(observed))
    return int(equal.sum()), float(np.abs(emulated[~equal] - observed[~equal]).max(initial=0))


def _answer(matches: Sequence[Match], total: int) -> str:
    best = matches[0].equal
    top = [match.arithmetic.name for match in matches if match.equal == best]
    names = listed(top, _NAMED)
    if not best:
        return f"Inconclusive: no arithmetic reproduces any of the {total:,} results exactly."
    tie = ", which these data cannot tell apart" * (len(top) > 1)
    if best < total:
        return (
            f"Inconclusive: no arithmetic reproduces all {total:,} results; the most, {best:,}, "
            f"come from {names}{tie}."
        )
    others = f"; the next best matches {matches[len(top)].equal:,}" if matches[len(top) :] else ""
    return f"Identified: all {total:,} results are exactly those of {names}{tie}{others}."


def _ranking(matches: Sequence[Match], total: int) -> Table:
    counts = [match.equal for match in matches]
    return Table(
        name="ranking",
        title="Arithmetics by exact matches",
        help="Those that share the first rank cannot be told apart here. Longer sums and a wider "
        "spread of magnitudes separate more of them, but some devices have the same unit.",
        section="Identify",
        columns=("Rank", "Arithmetic", "Exact matches", "Share (%)", "Largest error", "Evidence"),
        rows=tuple(
            (counts.index(equal) + 1, each.name, equal, 100 * equal / total, error, each.evidence)
            for each, equal, error in matches
        ),
    )
