"""Walking tensors of any size, dtype and layout in a little memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

CHUNK = 1 << 14  # a few chunks of float64 fit in the second-level cache


def chunks(
    *arrays: ArrayLike, dtypes: Any = None
) -> Iterator[tuple[int, tuple[NDArray[Any], ...]]]:
    """Flat stretches of the arrays in C order, as float64, each with the position of its start.

    The arrays broadcast against each other. A stretch is valid until the next is drawn.
    """
    each: Any = ["readonly", "contig", "aligned"]  # NumPy's stubs misspell "contig"
    walk = np.nditer(
        [np.asarray(array) for array in arrays],
        flags=["external_loop", "buffered", "zerosize_ok"],
        op_flags=[each] * len(arrays),
        op_dtypes=dtypes or [np.float64] * len(arrays),
        order="C",
        casting="unsafe",
        buffersize=CHUNK,
    )
    for parts in walk:
        yield walk.iterindex, parts if len(arrays) > 1 else (np.asarray(parts),)
