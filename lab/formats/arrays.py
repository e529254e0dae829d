"""Users' NumPy arrays and torch tensors, taken in and given back as they came."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.errors import LabError, first_line
from lab.formats.scalar import format_of


def is_tensor(values: Any) -> bool:
    """Whether this is a torch tensor. There can be none while torch is not loaded."""
    return isinstance(values, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_numpy(values: Any, what: str) -> NDArray[Any]:
    """The values as float32, float64 or integers, exactly, and without a copy where possible."""
    try:
        if is_tensor(values):
            narrow = values.is_floating_point() and values.element_size() < 4
            array = (values.detach().float() if narrow else values).numpy(force=True)
        else:
            array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LabError(f"{what} must be a dense array of numbers: {first_line(error)}") from None
    if array.dtype.kind in "iu":
        return np.asarray(array)
    try:
        wide = format_of(array.dtype).bits > 32
    except LabError:
        raise LabError(f"{what} must hold real numbers, but its type is {array.dtype}.") from None
    return np.asarray(array, np.float64 if wide else np.float32)


def same_kind(array: NDArray[Any], original: Any) -> Any:
    """The array as a tensor on the original's device if that is a tensor, else as it is."""
    if is_tensor(original):
        return sys.modules["torch"].from_numpy(array).to(original.device)
    return array
