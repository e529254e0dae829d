"""`lab.round_to`."""

import secrets
from numbers import Integral
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from lab.errors import LabError
from lab.formats.arrays import is_tensor, same_kind, to_numpy
from lab.formats.blocks import BLOCK_FORMATS, BlockFormat, round_blocks
from lab.formats.rounding import Mode, round_array
from lab.formats.scalar import Format, format_of, get_format

_Values = TypeVar("_Values")


def get_any_format(name: str | Format | BlockFormat) -> Format | BlockFormat:
    """The scalar or block format with this name."""
    if isinstance(name, BlockFormat):
        return name
    if isinstance(name, str) and (key := name.strip().lower()).startswith(("mx", "nv")):
        if key not in BLOCK_FORMATS:
            known = ", ".join(BLOCK_FORMATS)
            raise LabError(f"{name!r:.80} is no block format. Choose from: {known}.")
        return BLOCK_FORMATS[key]
    return get_format(name)


def round_to(
    x: _Values,
    format: str | Format | BlockFormat,
    mode: Mode = "nearest_even",
    saturate: bool = False,
    seed: int | None = None,
    *,
    flush_to_zero: bool = False,
    axis: int = -1,
) -> _Values:
    """Round each value once to a format, and return the same kind of array, dtype and shape.

    A value overflows if it is beyond the format's largest after rounding. It then becomes
    infinite, or NaN in a format without infinities, or the largest value in one that has neither.
    A finite value that is rounded toward zero stops at the largest. Zeros keep their sign except
    in the fnuz formats. NaN stays NaN, even where the format has no code for it.

    Args:
        x: A NumPy array, a torch tensor or a number. The result carries no gradient.
        format: A name such as "bf16", "e4m3", "e5m4" or "mxfp4".
        mode: "nearest_even", "nearest_away", "toward_zero", "toward_positive",
            "toward_negative" or "stochastic".
        saturate: Send overflows and infinities to the largest value. Block formats always do.
        seed: Makes stochastic rounding repeatable. No global generator is used.
        flush_to_zero: Make subnormal results of a scalar format zero.
        axis: The axis along which a block format's values share a scale.
    """
    target = get_any_format(format)
    if seed is not None and not isinstance(seed, Integral):
        raise LabError(f"seed must be a whole number or None, but is {seed!r:.80}.")
    if not isinstance(mode, str):
        raise LabError(f"mode must be a name such as 'nearest_even', but is {mode!r:.80}.")
    seed = secrets.randbits(63) if seed is None else int(seed)
    values = to_numpy(x, "x")
    if values.dtype.kind != "f":
        if hasattr(x, "dtype"):
            raise LabError(f"x holds {values.dtype} values. Convert it to floating point first.")
        values = values.astype(np.float64)
    if isinstance(target, Format):
        if not format_of(values.dtype).holds(target):  # so that a result that it lacks is seen
            values = values.astype(np.float64)
        saturate, flush = bool(saturate), bool(flush_to_zero)
        rounded = round_array(values, target, mode, saturate=saturate, flush=flush, seed=seed)
    elif flush_to_zero:
        raise LabError(f"{target.name} keeps its subnormals. Leave flush_to_zero out.")
    else:
        rounded = _along(values, target, mode, seed, axis)
    return cast(_Values, _as_given(rounded, x, target.name))


def _along(
    values: NDArray[Any], format: BlockFormat, mode: Mode, seed: int, axis: int
) -> NDArray[Any]:
    rows = np.atleast_1d(values)
    if not isinstance(axis, Integral) or not -rows.ndim <= axis < rows.ndim:
        raise LabError(f"axis must be one of the {rows.ndim} axes of x, but is {axis!r:.80}.")
    rounded = round_blocks(np.moveaxis(rows, axis, -1), format, mode, seed)
    return np.moveaxis(rounded, -1, axis).reshape(values.shape)


def _as_given(rounded: NDArray[Any], x: Any, name: str) -> Any:
    if not hasattr(x, "dtype"):
        return rounded if rounded.ndim else float(rounded)
    with np.errstate(over="ignore", invalid="ignore"):
        result = same_kind(rounded, x)
        result = result.to(x.dtype) if is_tensor(x) else result.astype(x.dtype, copy=False)
    narrow = result.itemsize < rounded.itemsize
    if narrow and not np.array_equal(to_numpy(result, "x"), rounded, equal_nan=True):
        raise LabError(
            f"{x.dtype} cannot hold x rounded to {name}. Convert x to {rounded.dtype} first."
        )
    return result[()] if isinstance(x, np.generic) else result
