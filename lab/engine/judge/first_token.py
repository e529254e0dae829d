"""The token from which a layer is wrong, which points to a window, a cache or a packed batch."""

from collections.abc import Sequence

from lab.engine.judge.localise import Finding
from lab.engine.thresholds import THRESHOLDS as T
from lab.results import Cause

_EARLIEST = 2  # the first token attends only to itself, so nearly any fault in attention spares it


def first_token(fault: Finding | None, token_shape: Sequence[int]) -> list[Cause]:
    """An observation, if the model takes token ids and the layer has the earlier tokens right."""
    if fault is None or not fault.rows or not fault.hidden or len(token_shape) != 2:
        return []
    (batch, length), own = token_shape, fault.rows[0]
    errors = (own.error / own.signal).nan_to_num(0).sqrt()
    if errors.shape == (batch * length,) or errors.shape[:2] == (batch, length):
        errors = errors.reshape(batch, length, -1).amax((0, 2))
    elif errors.ndim == 3 and errors.shape[::2] == (batch, length):  # heads come before tokens
        errors = errors.amax((0, 1))
    else:
        return []
    wrong = (errors > T.stray * fault.hidden).nonzero().flatten().tolist()
    if not wrong or wrong[0] < _EARLIEST:
        return []
    text = f"token {wrong[0]}, counted from 0, is the first that differs"
    return [Cause(name="first_token", text=text, fit=0.0, estimate=wrong[0])]
