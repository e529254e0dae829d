"""Rounding float32 and float64 arrays to a scalar format, in one step."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from lab.errors import LabError
from lab.formats.scalar import Format, format_of
from lab.formats.threads import in_parallel

Mode = Literal[
    "nearest_even",
    "nearest_away",
    "toward_zero",
    "toward_positive",
    "toward_negative",
    "stochastic",
]
MODES: tuple[Mode, ...] = get_args(Mode)

_VALUES_PER_THREAD = 1 << 19  # fewer are rounded sooner than a thread starts


class Grid(NamedTuple):
    """A format and its overflow rules, as the numbers that a kernel needs."""

    least: float  # the lowest binade
    most: float  # the highest binade of the array's own type
    up: float  # with 2 / binade, scales the spacing to 1
    down: float  # with the binade, scales it back
    largest: float
    above: float  # the magnitude that a positive finite value overflows to
    below: float  # the same for a negative one
    infinite: float  # the same for an infinity
    flush: float  # results below this become zero
    zero: float  # adding +0 clears the sign of a zero, and adding -0 keeps it


@lru_cache(maxsize=256)
def grid_for(
    format: Format, dtype: np.dtype[Any], mode: str, saturate: bool = False, flush: bool = False
) -> NDArray[Any] | None:
    """The `Grid` as an array of `dtype`, or None if that type cannot hold the format."""
    if mode not in MODES:
        raise LabError(f"{mode!r:.80} is no rounding mode. Choose from: {', '.join(MODES)}.")
    computed_in = format_of(dtype)
    if not computed_in.holds(format) or format.min_exponent < computed_in.min_exponent:
        return None
    overflow = format.max_value if saturate else format.overflow
    grid = Grid(
        least=format.min_normal,
        most=math.ldexp(1.0, computed_in.max_exponent),
        up=math.ldexp(1.0, format.mantissa_bits - 1),
        down=math.ldexp(1.0, -format.mantissa_bits),
        largest=format.max_value,
        above=format.max_value if mode in ("toward_zero", "toward_negative") else overflow,
        below=format.max_value if mode in ("toward_zero", "toward_positive") else overflow,
        infinite=overflow,
        flush=format.min_normal if flush else 0.0,
        zero=0.0 if format.specials == "fnuz" else -0.0,
    )
    return np.array(grid, dtype)


def round_array(
    values: NDArray[Any],
    format: Format,
    mode: str = "nearest_even",
    *,
    saturate: bool = False,
    flush: bool = False,
    seed: int = 0,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """Round a float32 or float64 array of any strides. `out` may be `values` itself.

    Stochastic rounding depends on the seed and on each element's index, not on the layout.
    """
    if out is None:
        out = np.empty_like(values)
    grid = grid_for(format, values.dtype, mode, saturate, flush)
    if grid is None:
        wide = values.astype(np.float64)
        round_array(wide, format, mode, saturate=saturate, flush=flush, seed=seed, out=wide)
        with np.errstate(over="ignore"):
            out[...] = wide
        return out
    source, target = values, out
    if not target.flags.c_contiguous and mode != "stochastic":
        memory_order = sorted(range(out.ndim), key=lambda axis: -out.strides[axis])
        source, target = values.transpose(memory_order), out.transpose(memory_order)
    direct = target.flags.c_contiguous
    flat = target.ravel() if direct else np.empty(target.size, target.dtype)
    key = key_of(seed) if mode == "stochastic" else 0
    in_stretches(partial(_kernel(), source.ravel(), flat, grid, MODES.index(mode), key), flat.size)
    if not direct:
        target[...] = flat.reshape(target.shape)
    return out


def in_stretches(run: Callable[[int, int], None], size: int, block: int = 1) -> None:
    """Call `run(start, stop)` over `range(size)`, on all cores if that pays, splitting no block."""
    if size < 2 * _VALUES_PER_THREAD:
        run(0, size)
    else:
        least = _VALUES_PER_THREAD // block
        in_parallel(lambda start, stop: run(start * block, stop * block), size // block, least)


def key_of(seed: int) -> int:
    """63 bits in which neighbouring seeds have nothing in common (SplitMix64's finaliser)."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        seed = (seed ^ (seed >> shift)) * factor % 2**64
    return (seed ^ (seed >> 31)) >> 1


@cache
def _kernel() -> Any:
    from lab.formats.kernels import round_run

    return round_run
