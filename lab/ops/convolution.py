"""A 2-D convolution with the padding rules of MindSpore, TensorFlow and ONNX."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from lab.files import limits
from lab.requests import ConvBnFold

IMAGE_AXES = ("batch", "channel", "height", "width")
WEIGHT_AXES = ("filter", "channel", "kernel row", "kernel column")
Margins = Callable[[ConvBnFold, int, int], tuple[int, int]]


def convolve(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    request: ConvBnFold,
    margins: Margins = ConvBnFold.margins,
) -> Tensor:
    """x * w + b, where the padding after an axis may differ from that before it."""
    (top, bottom), (left, right) = (
        margins(request, int(x.shape[axis]), int(w.shape[axis])) for axis in (2, 3)
    )
    stride, dilation, groups = request.stride, request.dilation, request.group_count
    if request.transposed:
        # torch crops `before` from both ends, and can give some of the far end back.
        back = max(top - bottom, 0), max(left - right, 0)
        y = functional.conv_transpose2d(x, w, b, stride, (top, left), back, groups, dilation)
        # Sliced, because the ONNX exporter loses track of the shape after a negative pad.
        rows, columns = min(top - bottom, 0), min(left - right, 0)
        return y[..., : rows or None, : columns or None] if rows or columns else y
    rows, columns = min(top, bottom), min(left, right)
    rest = (left - columns, right - columns, top - rows, bottom - rows)
    x = functional.pad(x, rest) if any(rest) else x
    return functional.conv2d(x, w, b, stride, (rows, columns), dilation, groups)


def check_windows(positions: int, w: Tensor) -> None:
    """Refuse a convolution whose windows, which torch lays out in float64, would not fit."""
    size = 8 * positions * w[0].numel()
    limits.UNPACKED_BYTES.check(size, "kernel, batch, height and width: the convolution's input")


def output_major(w: Tensor, request: ConvBnFold) -> Tensor:
    """The weight with its output channels on axis 0. Applied twice, it changes nothing.

    A transposed convolution's weight is (in, out / groups, rows, columns).
    """
    if not request.transposed:
        return w
    by_group = w.reshape(request.group_count, -1, *w.shape[1:])
    return by_group.transpose(1, 2).flatten(0, 1)
