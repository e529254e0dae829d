"""Quantised torch tensors, such as torchao's, which their own package decodes."""

import sys
from functools import cache
from typing import Any

import numpy as np

from lab.errors import LabError, first_line
from lab.files.layout import Array
from lab.formats import Format, format_of, get_format
from lab.formats.arrays import is_tensor
from lab.frontends.weights import grids
from lab.frontends.weights.stored import Stored


def is_quantised(leaf: Any) -> bool:
    return is_tensor(leaf) and (leaf.is_quantized or type(leaf).__module__.startswith("torchao"))


def from_subclass(name: str, tensor: Any) -> Stored:
    """It is decoded whole when it is first read, and kept until it is released."""
    shape = tuple(tensor.shape)
    width = shape[-1] if len(shape) < 4 else tensor.numel() // shape[0]

    @cache
    def rows() -> Array:
        try:
            return _as_array(_dequantised(tensor)).reshape(-1, width)
        except Exception as error:  # whatever the package raises for an op that it lacks
            kind = type(tensor).__name__
            raise LabError(
                f"{name} is a {kind} that cannot be decoded: {first_line(error)}"
            ) from None

    scales = getattr(tensor, "act_pre_scale", None)
    return Stored(
        name,
        shape,
        _grid(name, tensor, width),
        width,
        lambda index: rows()[index],
        input_scales=None if scales is None else _as_array(scales).reshape(-1),
        on_release=rows.cache_clear,
    )


def _as_array(tensor: Any) -> Array:
    return np.asarray(tensor.detach().float().cpu().numpy())


def _dequantised(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if hasattr(tensor, "get_original_weight"):
        return tensor.get_original_weight()
    if tensor.is_quantized or type(tensor).dequantize is not torch.Tensor.dequantize:
        return tensor.dequantize()
    # A tensor that is packed for one kernel can only be multiplied.
    identity = torch.eye(tensor.shape[1], dtype=tensor.dtype, device=tensor.device)
    if (scales := getattr(tensor, "act_pre_scale", None)) is not None:
        identity = identity / scales
    return torch.nn.functional.linear(identity, tensor).T


def _grid(name: str, tensor: Any, width: int) -> grids.Grid:
    if tensor.is_quantized:
        return grids.integers(8, (1, 0) if "channel" in str(tensor.qscheme()) else (0, 0))
    kind, scales = type(tensor).__name__, format_of(tensor.dtype)
    block = _block(getattr(tensor, "block_size", None), width)
    if kind == "NF4Tensor":  # its scales are stored in eight bits
        floor = 0.016 / float(tensor.quantization_factor.float().min()) * 127
        return grids.nf4(block if width % block[1] == 0 else (0, 0), scales, floor=floor)
    if (element := _element(kind, tensor)) is None:
        raise LabError(f"{name} is a {kind}, whose format is unknown. Give its dequantised values.")
    if isinstance(element, Format):
        return grids.floats(element, block, scales)
    return grids.integers(element, block, scales)


def _block(size: Any, width: int) -> grids.Block:
    if isinstance(size, int):
        return 1, size
    if not size:
        return 0, 0
    if len(size) > 3:
        return size[0], 0
    return int(np.prod(size[:-1])), size[-1] if size[-1] < width else 0


def _element(kind: str, tensor: Any) -> int | Format | None:
    """The bits of an integer code, or the format of a floating-point one."""
    if "Int4" in kind:
        return 4
    codes = getattr(tensor, "qdata", None)
    named = (getattr(tensor, key, None) for key in ("target_dtype", "elem_dtype"))
    dtype = str(next(filter(None, named), getattr(codes, "dtype", ""))).removeprefix("torch.")
    if kind == "NVFP4Tensor" or dtype.startswith("float4"):
        return get_format("e2m1")
    if dtype.startswith(("float8", "fp6_")):
        return get_format(dtype.removeprefix("fp6_"))
    return int(dtype[3:]) if dtype.startswith("int") and int(dtype[3:]) <= 8 else None
