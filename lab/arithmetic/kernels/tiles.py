"""How the outputs of a matmul are cut into squares, each small enough to stay in cache."""

from typing import Any

from numpy.typing import NDArray

from lab.formats.lanes import WIDTH, inline


def count_tiles(out: NDArray[Any]) -> int:
    batches, rows, columns = out.shape
    return int(batches * -(-rows // WIDTH) * -(-columns // WIDTH))


@inline
def locate(tile: int, out: NDArray[Any]) -> tuple[int, int, int, int, int]:
    """A tile's batch, its first row and its height, and its first column and its width."""
    _, rows, columns = out.shape
    rest, down = divmod(tile, -(-rows // WIDTH))
    batch, across = divmod(rest, -(-columns // WIDTH))
    top, left = down * WIDTH, across * WIDTH
    return batch, top, min(WIDTH, rows - top), left, min(WIDTH, columns - left)
