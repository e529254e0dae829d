"""How the outputs of a matmul are cut into pieces of work."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.formats.lanes import WIDTH, inline, kernel

ROWS = 64  # enough to repay the packing of a piece of b, which then stays in the first-level cache


def count_tiles(out: NDArray[Any]) -> int:
    batches, rows, columns = out.shape
    return int(batches * -(-rows // ROWS) * -(-columns // WIDTH))


@inline
def locate(tile: int, out: NDArray[Any]) -> tuple[int, int, int, int, int]:
    """A tile's batch, its first row and the one past its last, its first column and its width."""
    _, rows, columns = out.shape
    rest, down = divmod(tile, -(-rows // ROWS))
    batch, across = divmod(rest, -(-columns // WIDTH))
    top, left = down * ROWS, across * WIDTH
    return batch, top, min(top + ROWS, rows), left, min(WIDTH, columns - left)


@kernel
def square(dtype: Any) -> NDArray[Any]:
    """Room for WIDTH lanes that starts on a cache line, so that no load straddles two."""
    room = np.empty(WIDTH * WIDTH + 64, dtype)
    start = (64 - np.int64(room.ctypes.data) % 64) // room.itemsize
    return room[start : start + WIDTH * WIDTH].reshape(WIDTH, WIDTH)
