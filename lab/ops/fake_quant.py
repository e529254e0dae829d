"""MindSpore's and TensorFlow's fake quantiser: an observer, a nudged range, a masked gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lab.ops.op import Form, Mistake, Tensors, altered, swapping
from lab.requests import ConvBnFold
from lab.requests.quantiser import Quantiser


class Levels(NamedTuple):
    """The values (code - zero_point) * scale, which run from `low` to `high`."""

    scale: Tensor
    zero_point: Tensor
    low: Tensor
    high: Tensor
    first_code: int


def _half_up(x: Tensor) -> Tensor:
    return (x + 0.5).floor()


def _ties_up(x: Tensor, levels: Levels) -> Tensor:
    # Counted from the range's low end, as the kernels do: in float32 that decides near-ties.
    first = levels.first_code - levels.zero_point
    return _half_up((x - first * levels.scale) / levels.scale) + first


def _ties_to_even(x: Tensor, levels: Levels) -> Tensor:
    return (x / levels.scale).round()


def _ties_away(x: Tensor, levels: Levels) -> Tensor:
    return x.sign() * _half_up(x.abs() / levels.scale)


_TIES = {"up": _ties_up, "even": _ties_to_even}


@dataclass(frozen=True)
class QuantiserSteps:
    """The steps of the quantiser that a mistake can replace."""

    nudges: bool = True
    round_value: Callable[[Tensor, Levels], Tensor] | None = None  # in place of the rule for ties
    masks_gradient: bool = True


STEPS = QuantiserSteps()


def value_range(x: Tensor, quantiser: Quantiser) -> tuple[Tensor, Tensor]:
    """The least and greatest value, widened to include 0: of all of `x`, or along its axis 0."""
    rows = x.detach().reshape(x.shape[0] if quantiser.per_channel else 1, -1)
    return rows.amin(1).clamp(max=0.0), rows.amax(1).clamp(min=0.0)


def observe(x: Tensor, low: Tensor, high: Tensor, quantiser: Quantiser) -> tuple[Tensor, Tensor]:
    """The stored range after one training call."""
    seen_low, seen_high = value_range(x, quantiser)
    if quantiser.observer == "min_max":
        return seen_low, seen_high
    rows = x.detach().reshape(len(seen_low), -1)  # the average comes before the widening
    kept = quantiser.decay if quantiser.kernels == "ascend" else 1 - quantiser.decay
    return (
        (kept * low + (1 - kept) * rows.amin(1)).clamp(max=0.0),
        (kept * high + (1 - kept) * rows.amax(1)).clamp(min=0.0),
    )


def levels_of(
    low: Tensor, high: Tensor, quantiser: Quantiser, steps: QuantiserSteps = STEPS
) -> Levels:
    """The grid over a range, nudged so that 0 is on it. An empty range holds only 0."""
    first, last = int(quantiser.narrow_range), 2**quantiser.bits - 1
    if quantiser.symmetric:
        high = torch.maximum(-low, high)
        low = -high
    width = high - low
    scale = torch.where(width > 0, width / (last - first), torch.ones_like(width))
    # Symmetric without a narrow range is a tie, which the rounding of low / scale must not decide.
    middle = torch.full_like(width, (first + last) / 2)
    zero_point = middle if quantiser.symmetric else (first - low / scale).clamp(first, last)
    if not steps.nudges:
        return Levels(scale, zero_point, low, high, first)
    zero_point = _half_up(zero_point)
    # As shares of the width, so that an end which needs no nudge stays exactly where it was.
    ends = ((code - zero_point) / (last - first) * width for code in (first, last))
    return Levels(scale, zero_point, next(ends), next(ends), first)


def fake_quantise(
    x: Tensor, low: Tensor, high: Tensor, quantiser: Quantiser, steps: QuantiserSteps = STEPS
) -> Tensor:
    """`x` on the grid over a range. The gradient passes inside the nudged range and is 0 outside.

    `low` and `high` hold one value, or one for each index of axis 0.
    """
    shape = (-1,) + (1,) * (x.ndim - 1)
    levels = levels_of(low.reshape(shape), high.reshape(shape), quantiser, steps)
    clipped = torch.minimum(torch.maximum(x.detach(), levels.low), levels.high)
    quantised = (steps.round_value or _TIES[quantiser.ties])(clipped, levels) * levels.scale
    if quantiser.kernels == "ascend":
        inside = (levels.low < x) & (x < levels.high)
    else:
        inside = (levels.low <= x) & (x <= levels.high)
    passing = torch.where(inside, x, torch.zeros_like(x)) if steps.masks_gradient else x
    return quantised + (passing - passing.detach())


def with_quantiser(form: Form, tensors: Tensors, request: ConvBnFold, **changes: Any) -> Tensors:
    """A form's results with some of the quantiser's settings changed."""
    return form(tensors, altered(request, quantiser=request.quantiser.model_copy(update=changes)))


def quantiser_mistakes(steps: QuantiserSteps, variants: tuple[str, ...]) -> list[Mistake[Any]]:
    """The mistakes of the quantiser, for the variants that have one and take these steps."""
    return [
        Mistake(
            "ties_away_from_zero",
            "its quantiser rounds ties away from zero",
            swapping(steps, round_value=_ties_away),
            variants=variants,
        ),
        Mistake(
            "truncation",
            "its quantiser rounds down instead of to the nearest level",
            swapping(steps, round_value=lambda x, levels: (x / levels.scale).floor()),
            variants=variants,
        ),
        Mistake(
            "narrow_range",
            lambda r: (
                f"its quantiser has narrow range {'off' if r.quantiser.narrow_range else 'on'}"
            ),
            lambda form, t, r: with_quantiser(
                form, t, r, narrow_range=not r.quantiser.narrow_range
            ),
            variants=variants,
        ),
        Mistake(
            "zero_point_not_rounded",
            "its quantiser does not round the zero point, so 0 is not on the grid",
            swapping(steps, nudges=False),
            variants=variants,
        ),
        Mistake(
            "gradient_not_clipped",
            "its quantiser passes the gradient of weights that it clipped",
            swapping(steps, masks_gradient=False),
            variants=variants,
        ),
        Mistake(
            "observer_direction",
            "its observer's decay runs the other way: the old range and the new swap weights",
            lambda form, t, r: with_quantiser(form, t, r, decay=1 - r.quantiser.decay),
            when=lambda r: r.training and r.quantiser.observer == "moving_average",
            variants=variants,
        ),
    ]
