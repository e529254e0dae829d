"""What a check will hold beside the models themselves, estimated before anything runs.

The figures are bytes, fitted to the peaks of `benchmarks/long_inputs.py`, with some to spare.
"""

from collections.abc import Mapping

from torch import Tensor

from lab.engine.tape.tape import Tape
from lab.files import limits

_PER_RESULT = 128  # for each element with a budget: the reference, its noisy runs and the limits
_PER_ACTIVATION = 50  # that a matrix takes or gives: its taps, and the reference's values there
_PER_LATER = 12  # for those past the first `_AT_WORK`, which are only kept and not worked on
_AT_WORK = 2**24
_PER_UNTAPPED = 12  # the same where there are no taps, but only the noise of a product
_PER_OUTPUT = 36  # such as a logit, of which only some rows have a budget at a time
_PER_REPLAYED = 52  # of the largest tensor inside a region, such as a matrix of attention
_PER_BACKWARD = 78  # more for each activation, where there are gradients
_PER_GRADIENT = 16  # the candidate's, and the traced weight with its own
_PER_LARGEST = 6  # for each element of the largest weight, which is widened whole while tracing
END_TO_END_WEIGHTS = 2**22  # whose results are also judged from the model's inputs
_WIDEST_LAYER = 8  # times its other side; a wider matrix is a vocabulary's
_SMALLER = "Give a smaller batch or fewer tokens, or check fewer layers at a time."


def estimate(
    state: Mapping[str, Tensor], inputs: Mapping[str, Tensor], *, trains: bool, dumped: int | None
) -> int:
    """The bytes that checking a reference takes. Each matrix is taken to see every row.

    `dumped` counts the elements of the candidate's dumps, if it is known by those alone.
    """
    rows = max(map(_rows, inputs.values()), default=0)
    shapes = [sorted(tensor.shape) for tensor in state.values() if tensor.ndim == 2]
    activations = rows * sum(short + min(long, _WIDEST_LAYER * short) for short, long in shapes)
    outputs = rows * max((long for _, long in shapes), default=0)
    sizes = [tensor.numel() for tensor in state.values()]
    total = sum(tensor.nbytes for tensor in state.values() if not tensor.is_cpu)
    total += _PER_LARGEST * max(sizes, default=0) + _PER_OUTPUT * outputs
    if dumped is not None:
        return total + _PER_UNTAPPED * (activations + 2 * dumped)
    later = 0 if trains else max(activations - _AT_WORK, 0)
    total += _PER_ACTIVATION * (activations - later) + _PER_LATER * later
    if trains:
        total += _PER_BACKWARD * activations + _PER_GRADIENT * (sum(sizes) + outputs)
        total += 32 * max(sizes, default=0)
        total += _PER_RESULT * min(sum(sizes), END_TO_END_WEIGHTS)
    return total


def check_model(
    state: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    *,
    trains: bool,
    dumped: int | None = None,
) -> None:
    """Refuse a reference whose check would not fit."""
    forward, advice = estimate(state, inputs, trains=False, dumped=dumped), _SMALLER
    if trains and forward <= limits.memory():
        advice = f"With gradients=False it needs about {forward / 1e9:.2g} GB."
    limits.check_memory(estimate(state, inputs, trains=trains, dumped=dumped), "This check", advice)


def check_tape(tape: Tape) -> None:
    """Refuse a reference that holds too large a tensor, as written-out attention does at length."""
    largest = max((tape.shapes[value].numel() for value in tape.activations), default=0)
    advice = f"{_SMALLER} A reference that calls scaled_dot_product_attention needs less."
    limits.check_memory(_PER_REPLAYED * largest, "Replaying the reference", advice)


def check_results(results: Mapping[str, Tensor]) -> None:
    """Refuse to draw the budgets of tensors that would fill the memory."""
    size = _PER_RESULT * sum(tensor.numel() for tensor in results.values())
    limits.check_memory(size, "Judging these results", "Give smaller inputs.")


def _rows(tensor: Tensor) -> int:
    """Tokens, or vectors. An image is left to the recording, which stops in time."""
    if tensor.is_floating_point():
        return tensor.shape[:-1].numel() if 1 < tensor.ndim < 4 else 1
    return tensor.numel() if tensor.ndim < 3 else 1
