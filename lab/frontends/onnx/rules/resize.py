"""Resizing and sampling. `Resize` works out its positions in float64, one axis at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lab.arithmetic.internals import without_modes
from lab.arithmetic.mode import active_mode
from lab.engine.budget.noise import Noise
from lab.engine.budget.positions import misplacement
from lab.files import limits
from lab.formats import get_format
from lab.frontends.onnx.loading.graph import Array
from lab.frontends.onnx.rules.table import integers, rule, to_tensor

# Where output position i falls in the input, from the scale, the input's size n, and the output's.
_SOURCES: dict[str, Callable[[Array, float, int, int], Array]] = {
    "half_pixel": lambda i, scale, n, out: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, n, out: (i + 0.5 - out / 2) / scale + n / 2 - 0.5,
    "pytorch_half_pixel": lambda i, scale, n, out: (i + 0.5) / scale - 0.5 if out > 1 else 0 * i,
    "align_corners": lambda i, scale, n, out: i * (n - 1) / max(out - 1, 1),
    "asymmetric": lambda i, scale, n, out: i / scale,
    "tf_half_pixel_for_nn": lambda i, scale, n, out: (i + 0.5) / scale,
}
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@rule("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if mode != "nearest" and not x.is_floating_point():
        raise NotImplementedError("interpolation between integers")
    along = [axis % x.ndim for axis in axes or range(x.ndim)]
    targets = _targets([x.shape[axis] for axis in along], scales, sizes, keep_aspect_ratio_policy)
    for index, (axis, (scale, out)) in enumerate(zip(along, targets, strict=True)):
        size, steps = x.shape[axis], np.arange(out, dtype=np.float64)
        limits.check_elements(x.numel() // size * out, "A resized tensor")
        is_crop = roi is not None and coordinate_transformation_mode == "tf_crop_and_resize"
        if roi is not None and is_crop:
            start, end = roi.tolist()[index :: len(along)]
            sources = (start + (end - start) * (steps / (out - 1) if out > 1 else 0.5 + steps)) * (
                size - 1
            )
        elif out == size and scale == 1:
            continue
        else:
            sources = _SOURCES[coordinate_transformation_mode](steps, scale, size, out)
        if mode == "nearest":
            # A position that is a tie in exact arithmetic must still be one here.
            x = _take(x, axis, _NEAREST[nearest_mode](sources.round(9)))
        else:
            stretch = min(scale, 1) if antialias else 1
            taps, weights = _taps(sources, stretch, cubic_coeff_a if mode == "cubic" else None)
            if exclude_outside:
                weights *= (taps >= 0) & (taps < size)
            shares = _spread(weights / weights.sum(1, keepdims=True), x, axis)
            x = _with_position_noise(
                (_take(x, axis, taps) * shares).sum(axis + 1), x, axis, sources
            )
        if is_crop:
            x = x.masked_fill(
                _spread((sources < 0) | (sources > size - 1), x, axis), extrapolation_value
            )
    return x


@rule("GridSample", since=16)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    is_cubic = "cubic" in mode
    # Which element is nearest depends, near a tie, on how a runtime rounds the position.
    if (
        mode == "nearest"
        or not x.is_floating_point()
        or x.ndim not in ((4,) if is_cubic else (4, 5))
    ):
        raise NotImplementedError
    mode = "bicubic" if is_cubic else "bilinear"
    return F.grid_sample(x, grid, mode, padding_mode, bool(align_corners))


@rule("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    shape = integers(size)
    limits.check_elements(math.prod(shape[2:]) * theta.shape[:2].numel(), "A grid")
    if align_corners and 1 in shape[2:]:  # torch puts a lone point in the middle, and ONNX at -1
        raise NotImplementedError
    return F.affine_grid(theta, shape, bool(align_corners))


def _with_position_noise(y: Tensor, x: Tensor, axis: int, sources: Array) -> Tensor:
    """A runtime has the positions at which it reads `x` in float32."""
    if isinstance(noise := active_mode(), Noise):
        roundoff = get_format("fp32").unit_roundoff
        with without_modes():
            noise.perturb(
                y, lambda: roundoff * _take(misplacement(x, [axis]), axis, sources.round())
            )
    return y


def _targets(
    shape: list[int], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[tuple[float, int]]:
    """Each axis's scale and new size."""
    if sizes is None or not sizes.numel():
        assert scales is not None
        given = zip(scales.tolist(), shape, strict=True)
        return [(scale, int(np.float32(scale * size))) for scale, size in given]
    each = [(out / size, out) for out, size in zip(integers(sizes), shape, strict=True)]
    if policy == "stretch":
        return each
    common = (min if policy == "not_larger" else max)(scale for scale, _ in each)
    return [(common, int(common * size + 0.5)) for size in shape]


def _taps(sources: Array, stretch: float, cubic: float | None) -> tuple[Array, Array]:
    """For each source position, the input positions around it and their weights."""
    reach = int(np.ceil((1 if cubic is None else 2) / stretch))
    taps = np.floor(sources)[:, None] + np.arange(1 - reach, 1 + reach)
    d = np.abs(taps - sources[:, None]) * stretch
    if cubic is None:
        return taps, np.maximum(1 - d, 0)
    near, far = ((cubic + 2) * d - (cubic + 3)) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
    return taps, np.select([d <= 1, d < 2], [near, far], 0)


def _take(x: Tensor, axis: int, positions: Array) -> Tensor:
    inside = torch.from_numpy(positions.clip(0, x.shape[axis] - 1).astype(np.int64))
    taken: Tensor = x.index_select(axis, inside.flatten()).unflatten(axis, positions.shape)
    return taken


def _spread(values: Array, x: Tensor, axis: int) -> Tensor:
    """Values for each position along an axis, ready to broadcast over the later axes."""
    return to_tensor(values.reshape(*values.shape, *[1] * (x.ndim - axis - 1)), x.dtype)
