"""Whether an array holds only the values of a narrower format than its own."""

import numpy as np

from lab.diffing.thresholds import LIMITS
from lab.engine.causes.samples import Array, sample_index
from lab.formats import FORMATS, Format
from lab.results.chunks import chunks

_NARROWEST_FIRST = ("e5m2", "e4m3", "bf16", "fp16", "tf32", "fp32")


@np.errstate(all="ignore")
def narrow_format(array: Array, unit: float) -> Format | None:
    """The narrowest format with a roundoff above `unit` that holds every finite value.

    Whole numbers and a handful of distinct values fit by chance, and give None.
    """
    array = np.atleast_1d(array)
    sample = array[sample_index(array.shape)].astype(np.float64)
    sample = np.unique(sample[np.isfinite(sample)])
    if sample.size < LIMITS.distinct_values or _evenly_spaced(sample):
        return None
    for format in (FORMATS[name] for name in _NARROWEST_FIRST):
        likely = format.unit_roundoff > unit and holds(format, sample)
        if likely and all(holds(format, part) for _, (part,) in chunks(array)):
            return format
    return None


def holds(format: Format, values: Array) -> bool:
    """Whether every finite value is one of the format's."""
    steps = values / format.spacing(values)
    held = (steps == np.rint(steps)) & (np.abs(values) <= format.max_value)
    return bool(np.all(held | ~np.isfinite(values)))


def _evenly_spaced(values: Array) -> bool:
    """Counts, or multiples of a half or a quarter."""
    return bool(np.all(values * 4 == np.rint(values * 4)))
