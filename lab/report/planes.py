"""Cuts a two-dimensional picture out of a tensor's error map."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.errors import LabError
from lab.results import TensorDiff


@dataclass(frozen=True, slots=True)
class Plane:
    """The axes that run down and across. Others are held at an index, or show their worst."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]  # two, or as many as a vector or scalar has
    at: Mapping[int, int]

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        axes: tuple[int, ...] | None = None,
        at: Mapping[int, int] | None = None,
    ) -> Plane:
        """A checked plane. By default it spans the two longest axes, the later ones on a tie."""
        every = range(len(shape))
        if axes is None:
            axes = tuple(sorted(sorted(every, key=lambda axis: shape[axis])[-2:]))
        if len(set(axes) & set(every)) != len(axes) or len(axes) != min(2, len(shape)):
            raise LabError(f"axes: give two different axes of the shape {shape}, not {axes}.")
        for axis, index in (at or {}).items():
            if axis not in every or axis in axes or not 0 <= index < shape[axis]:
                raise LabError(
                    f"at: index {index} of axis {axis} is not one that can be held in the shape "
                    f"{shape} while axes {axes} are drawn."
                )
        return cls(shape, tuple(axes), dict(at or {}))

    def cut(
        self, cells: NDArray[Any], block: tuple[int, ...], side: int
    ) -> tuple[NDArray[np.float32], tuple[int, ...]]:
        """A picture of at most `side` cells each way, and the elements per cell down and across."""
        held = tuple(
            slice(start := self.at[axis] // step, start + 1) if axis in self.at else slice(None)
            for axis, step in enumerate(block)
        )
        cells = np.atleast_1d(cells[held]).astype(np.float32)
        merge = [
            math.ceil(size / side) if axis in self.axes else size
            for axis, size in enumerate(cells.shape)
        ]
        for axis, step in enumerate(merge):
            cells = _keep_worst(cells, axis, step)
        kept = np.moveaxis(cells, self.axes, range(len(self.axes)))
        steps = self.pair([block[axis] * merge[axis] for axis in self.axes], 1)
        return kept.reshape(self.pair(list(kept.shape[: len(self.axes)]), 1)), steps

    def position(self, index: tuple[int, ...]) -> tuple[int, ...] | None:
        """An element's row and column, if the plane shows it."""
        if any(index[axis] != held for axis, held in self.at.items()):
            return None
        return self.pair([index[axis] for axis in self.axes], 0)

    @staticmethod
    def pair(values: list[Any], missing: Any) -> tuple[Any, ...]:
        """Values for down and across. A vector is one row, and a scalar one cell."""
        return (missing, missing, *values)[-2:]


def axis_names(tensor: TensorDiff) -> tuple[str, ...]:
    """What to call each axis of a tensor."""
    return tensor.axes or tuple(f"axis {axis}" for axis in range(len(tensor.shape)))


def _keep_worst(cells: NDArray[np.float32], axis: int, step: int) -> NDArray[np.float32]:
    """Maps are small by now, so this spares the app's server the load of a Numba kernel."""
    last = np.moveaxis(cells, axis, -1)
    padded = np.pad(last, [(0, 0)] * (last.ndim - 1) + [(0, -last.shape[-1] % step)])
    groups = padded.reshape(*last.shape[:-1], -1, step)
    worst = np.abs(groups).argmax(-1, keepdims=True)  # argmax ranks NaN above everything
    return np.moveaxis(np.take_along_axis(groups, worst, -1)[..., 0], -1, axis)
