"""The band that rounding alone produces, and the step at which a run leaves it.

Training is chaotic, so no bound on one step's error says how far a sound run may drift. Control
runs measure it. They have the candidate's arithmetic and rounding noise, and none of its faults:
they keep the reference's module, optimiser and clipping, round updates without bias, and neither
underflow nor overflow for want of a better loss scale.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lab.backends.eager import FLOAT32
from lab.backends.emulated import emulation_of
from lab.formats import Format, get_format
from lab.requests import Arithmetic
from lab.requests.policy import Policy
from lab.training.curves import gap
from lab.training.learner import Learner, Setup
from lab.training.wide_steps import for_module

Values = NDArray[np.float64]

WINDOW = 15  # steps over which gaps are pooled, and for which a run must stay outside
_BRIEFEST = 3  # steps outside, at the end of a run
MARGIN = 4.0
# In fp32 a run stays close until a ReLU flips, which is rare. Runs that start this far to either
# side, 128 roundings, flip before it does. In 16 bits the nudge only makes them round differently.
_NUDGE = 2.0**-17
_LOSS_ROUNDOFF = get_format("fp32").unit_roundoff


def control_policy(candidate: Learner) -> Policy:
    """The candidate's policy without its faults."""
    policy, weights = candidate.setup.policy, candidate.weights
    has_little_range = candidate.setup.execution.storage.exponent_bits < 8
    # Skipping steps is what a dynamic scale is meant to do, so the controls do it too.
    scale = policy.loss_scale if policy.dynamic_scale else 2.0**24 if has_little_range else None
    return policy.replace(
        weights=_with_full_range(weights.working_format),
        state=_with_full_range(weights.state_format),
        stochastic_updates=True,
        loss_scale=scale,
    )


def make_controls(reference: Setup, arithmetic: Arithmetic, policy: Policy) -> list[Learner]:
    """Two sound runs, which start on opposite sides of the reference."""
    is_fp32 = arithmetic == FLOAT32.arithmetic  # which torch does itself, three times as fast
    backend = FLOAT32 if is_fp32 else emulation_of(arithmetic)
    execution = for_module(backend, promotes=reference.execution.promotes)
    setup = replace(reference, execution=execution, policy=policy, retries=not policy.dynamic_scale)
    setup, controls = setup.clipping_at(reference.policy.clip_norm), []
    for number, sign in enumerate((1, -1), start=1):
        control = Learner(replace(setup, rounding_seed=number))
        vector = control.weights.vector
        generator = torch.Generator().manual_seed(reference.seed)
        vector *= 1 + sign * _NUDGE * torch.randn(vector.shape, generator=generator).double()
        control.refresh()
        controls.append(control)
    return controls


def band(reference: Values, controls: Sequence[Values], storage: Format) -> Values:
    """How large the gap in loss may be at each step. It is NaN from where a control diverged.

    It is never below the error of storing the loss itself, which may be computed in float32.
    """
    limits = max(storage.unit_roundoff, MARGIN * _LOSS_ROUNDOFF) * _pooled(reference)
    for control in controls:
        own = MARGIN * _held(_pooled(gap(control, reference)))
        limits = np.maximum(limits, np.append(own, np.full(len(limits) - len(own), np.nan)))
    return limits


def departure(gaps: Values, limits: Values) -> int | None:
    """The step from which a run is mostly outside the band for a whole window, or to its end."""
    return next((int(start) + 1 for start in np.flatnonzero(excursions(gaps, limits) > 1)), None)


def excursions(gaps: Values, limits: Values) -> Values:
    """For each step, the multiple of the band that the run mostly exceeds from there on."""
    if len(gaps) < _BRIEFEST:
        return np.zeros(0)
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(gaps / limits[: len(gaps)], nan=0.0, posinf=np.inf)
    windows = np.sort(_windows(ratios), axis=1)  # the NaN that pads one at either end goes last
    medians = windows[np.arange(len(gaps)), (np.sum(~np.isnan(windows), axis=1) - 1) // 2]
    ahead = sliding_window_view(np.append(medians, np.full(WINDOW - 1, np.inf)), WINDOW)
    sustained: Values = np.minimum(ratios, ahead.min(axis=1))[: len(gaps) - _BRIEFEST + 1]
    return sustained


def _pooled(values: Values) -> Values:
    with np.errstate(over="ignore"):  # a reference that is blowing up
        pooled: Values = np.sqrt(np.nanmean(_windows(values**2), axis=1))
    return pooled


def _held(values: Values) -> Values:
    """The recent maximum, since a control that wanders back past the reference is close by luck."""
    padded = np.concatenate([np.zeros(2 * WINDOW + 1), values])
    held: Values = sliding_window_view(padded, 2 * WINDOW + 1).max(axis=1)[1:]
    return held


def _windows(values: Values) -> Values:
    """The steps around each step. Looking ahead allows for chaos that sets in a little sooner."""
    if not len(values):
        return np.empty((0, WINDOW))
    return sliding_window_view(np.pad(values, WINDOW // 2, constant_values=np.nan), WINDOW)


def _with_full_range(format: Format) -> str:
    return format.name if format.exponent_bits >= 8 else f"e8m{format.mantissa_bits}"
