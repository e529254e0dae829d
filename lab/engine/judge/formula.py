"""Telling a layer's formula from its precision, by what the candidate computes in float64."""

from torch import Tensor

from lab.engine.budget.reference import Reference
from lab.engine.budget.residual import difference, rms
from lab.engine.judge.measures import error_in_roundoffs, relative_error, slab_of, slabs
from lab.engine.judge.regions import Region
from lab.engine.thresholds import THRESHOLDS as T


def formula_error(
    region: Region,
    real: tuple[Tensor, Tensor],
    unrounded: Region,
    reference: Reference,
    hidden: float,
) -> float | None:
    """The relative error of a region that is another function, though rounding hides that.

    `real` is its values, `hidden` the share that its budget hides, and `unrounded` the same region
    in the candidate's float64 run. The result is None if that differs no more than a rounded
    constant or a fast approximation would, or if the real run does not share its error, as when
    the code branches on the dtype or a tie falls the other way.
    """
    noise = hidden * rms(real[1]) / T.rms
    wide = unrounded.values()
    if wide is None or not wide[0].shape == wide[1].shape == real[0].shape:
        return None
    size = error_in_roundoffs(*wide, region.arithmetic, noise)
    if size <= 1:
        return None
    by_constants = max(
        error_in_roundoffs(port[region.name], real[1], region.arithmetic, noise)
        for port in reference.ports()
    )
    if size <= 1 + T.widening * by_constants:
        return None
    explained = 0.0  # how much of the real run's squared error goes with the unrounded run's
    for rows in slabs(*real):
        real_error, wide_error = (difference(*(slab_of(t, rows) for t in s)) for s in (real, wide))
        explained += float(real_error.square().sum() - (real_error - wide_error).square().sum())
    return relative_error(*wide) if explained > 0 else None
