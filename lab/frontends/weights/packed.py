"""Weights that a checkpoint spreads over several tensors: codes, scales and zero points.

Each family's reader takes the tensors of one layer, by the last part of their names. It gives None
if they are not of its family, and removes those that it uses.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lab.errors import LabError
from lab.files import layout, limits
from lab.files.layout import Array
from lab.formats import Format, format_of, get_format
from lab.formats.grouped import NF4_LEVELS
from lab.frontends.weights import grids
from lab.frontends.weights.stored import Family, Index, Packing, Stored

Parts = dict[str, Array]
Config = Mapping[str, Any]  # the `quantization_config` of the checkpoint's config.json

_AWQ_ORDER = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])
_FP4_LEVELS = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12  # bitsandbytes', by their codes
_BNB_TABLES = {"nf4": np.asarray(NF4_LEVELS), "fp4": np.concatenate([_FP4_LEVELS, -_FP4_LEVELS])}
_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "scales", "scale", "SCB")


def unpack(words: Array, bits: int, count: int) -> Array:
    """The first codes of each row of a stream of bits, in which the lowest comes first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        codes = np.stack([(data >> at) & (2**bits - 1) for at in range(0, 8, bits)], -1)
        return codes.reshape(len(data), -1)[:, :count]
    stream = np.unpackbits(data, axis=1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(len(data), count, bits), axis=-1, bitorder="little")[..., 0]


def _affine(
    family: Family,
    name: str,
    shape: tuple[int, ...],
    element: int | Format,
    codes: Callable[[Index], Array],
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    block: tuple[int, int] | None = None,
    factor: float = 1.0,
) -> Stored:
    """(code - zero point) * scale * factor, with scales for the tensor, its rows or its blocks."""
    layout.check_shape(shape, name)
    rows, width = _matrix(shape, scales)
    precision = format_of(scales.dtype if scales.itemsize > 1 else np.float32)
    scales = scales.reshape(-1, scales.shape[-1] if scales.ndim == len(shape) < 4 else 1)
    down, across = block or (_block(rows, len(scales)), _block(width, scales.shape[1]))
    size = (down, across if across < width else 0)
    if isinstance(element, int):
        grid = grids.integers(element, size, precision, groups=groups, calibrated=True)
    else:
        grid = grids.floats(element, size, precision, groups=groups, calibrated=True)
    of_row, of_column = np.arange(rows) // down, grid.groups_of(width)
    if (-(-rows // down), len(np.unique(of_column))) != scales.shape or len(of_column) != width:
        raise ValueError(f"scales of shape {scales.shape} do not fit a weight of shape {shape}")
    if zeros is not None and zeros.size != scales.size:
        raise ValueError(f"it has {zeros.size:,} zero points and {scales.size:,} scales")
    points = None if zeros is None else zeros.reshape(scales.shape)

    @np.errstate(all="ignore")
    def read(index: Index) -> Array:
        values = codes(index).astype(np.float32).reshape(-1, width)
        if points is not None:
            values -= grid.spread(points[of_row[index]].astype(np.float32), width)
        values *= grid.spread(scales[of_row[index]].astype(np.float32) * factor, width)
        return values

    extremes = None
    if points is not None:
        is_unsigned = family in (Family.GPTQ, Family.AWQ, Family.PACKED)
        middle = 2 ** (grid.bits - 1) if is_unsigned else 0
        extremes = float(points.min()) - middle, float(points.max()) - middle
    return Stored(name, shape, grid, width, read, packing=Packing(family, extremes))


def _matrix(shape: tuple[int, ...], scales: Array) -> tuple[int, int]:
    """A stack of matrices has scales for its rows, and a convolution one for each filter."""
    is_filter = len(shape) > 2 and scales.size == shape[0]
    width = math.prod(shape[1:]) if is_filter else shape[-1]
    return math.prod(shape) // width, width


def _block(size: int, count: int) -> int:
    """The size of each of so many blocks. If the last is short, the others are a power of two."""
    return size // count if size % count == 0 else 2 ** math.ceil(math.log2(size / count))


def _gptq_or_awq(layer: str, parts: Parts, config: Config) -> Stored | None:
    if not {"qweight", "qzeros", "scales"} <= parts.keys():
        return None
    words, packed_zeros, scales = (parts.pop(key) for key in ("qweight", "qzeros", "scales"))
    rows = scales.shape[1]
    bits = 32 * packed_zeros.shape[1] // rows
    groups, name = parts.pop("g_idx", None), f"{layer}qweight"
    zeros = unpack(packed_zeros, bits, rows)
    if words.shape[1] != rows:  # AWQ packs the outputs, and GPTQ the inputs
        order = (np.arange(0, rows, 8)[:, None] + _AWQ_ORDER).ravel()

        def codes(index: Index) -> Array:
            at = order[index]
            return np.asarray((words[:, at // 8] >> (4 * (at % 8)).astype(np.int32)) & 15).T

        return _affine(
            Family.AWQ, name, (rows, len(words)), bits, codes, scales.T, zeros[:, order].T
        )
    width = len(words) * 32 // bits
    if _stores_zeros_less_one(config, zeros, bits):
        zeros = (zeros.astype(np.int32) + 1) % 2**bits
    return _affine(
        Family.GPTQ,
        name,
        (rows, width),
        bits,
        lambda index: unpack(words.T[index], bits, width),
        scales.T,
        zeros.T,
        groups,
    )


def gptq_format(config: Config) -> str:
    """The layout that a config names, under either of its keys."""
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def _stores_zeros_less_one(config: Config, zeros: Array, bits: int) -> bool:
    """GPTQ's first version does. Bare tensors are taken for it, unless they are plainly not."""
    if config:
        return gptq_format(config) != "gptq_v2"
    return not np.all(zeros == 2 ** (bits - 1))


def _compressed_tensors(layer: str, parts: Parts, config: Config) -> Stored | None:
    if not {"weight_packed", "weight_scale"} <= parts.keys():
        return None
    words, scales = parts.pop("weight_packed"), parts.pop("weight_scale")
    name, rows = f"{layer}weight_packed", words.reshape(-1, words.shape[-1])
    if words.dtype == np.uint8:
        factor = 1 / float(parts.pop("weight_global_scale", np.ones(1)).item())
        family = Family.MXFP4 if scales.dtype == np.uint8 else Family.NVFP4
        return _fp4(family, name, words, scales, factor)
    shape = tuple(parts.pop("weight_shape").tolist())
    bits = 32 * words.shape[-1] // shape[-1]
    half, zeros = 2 ** (bits - 1), parts.pop("weight_zero_point", np.zeros(scales.shape, np.int8))
    if zeros.shape == scales.shape:
        zeros = zeros.astype(np.int32) + half
    else:
        zeros = unpack(zeros.T, bits, len(scales)).T
    groups = parts.pop("weight_g_idx", None)
    groups = None if groups is None or groups.min() < 0 else groups
    return _affine(
        Family.PACKED,
        name,
        shape,
        bits,
        lambda index: unpack(rows[index], bits, shape[-1]),
        scales,
        zeros,
        groups,
    )


def _model_optimizer(layer: str, parts: Parts, config: Config) -> Stored | None:
    if not {"weight", "weight_scale", "weight_scale_2"} <= parts.keys():
        return None
    factor = float(parts.pop("weight_scale_2").item())
    pairs, scales = parts.pop("weight"), parts.pop("weight_scale")
    return _fp4(Family.MODEL_OPTIMIZER, f"{layer}weight", pairs, scales, factor)


def _fp4(family: Family, name: str, pairs: Array, scales: Array, factor: float) -> Stored:
    is_mx = scales.dtype == np.uint8
    scales = scales.view(layout.get_dtype("e8m0")) if is_mx else scales
    shape, rows = (*pairs.shape[:-1], 2 * pairs.shape[-1]), pairs.reshape(-1, pairs.shape[-1])
    stored = _affine(
        family,
        name,
        shape,
        get_format("e2m1"),
        lambda i: layout.unpack_fp4(rows[i]),
        scales,
        factor=factor,
    )
    floor = stored.grid.floor if is_mx else abs(factor) * 2.0**-6  # where e4m3 scales run out
    return replace(
        stored, grid=replace(stored.grid, name="mxfp4" if is_mx else "nvfp4", floor=floor)
    )


def _bytes_with_scales(layer: str, parts: Parts, config: Config) -> Stored | None:
    """int8 or fp8, under any of the names that their scales go by."""
    codes, key = parts.get("weight"), next((key for key in _SCALES if key in parts), None)
    if codes is None or key is None or codes.itemsize != 1 or codes.dtype == np.uint8:
        return None
    is_mx = codes.dtype != np.int8 and parts[key].dtype == np.uint8
    if is_mx:
        parts[key] = parts[key].view(layout.get_dtype("e8m0"))
    elif parts[key].dtype.kind in "biu" or (codes.dtype == np.int8 and parts[key].itemsize == 1):
        return None  # such scales are themselves codes, by a rule that their names do not give
    del parts["weight"]
    parts.pop("weight_format", None)
    scales, zeros = parts.pop(key), parts.pop("weight_zero_point", None)
    element = 8 if codes.dtype == np.int8 else format_of(codes.dtype)
    rows = codes.reshape(_matrix(codes.shape, scales))
    block = config.get("weight_block_size") if scales.ndim == 2 else None
    if block and scales.shape != tuple(-(-n // m) for n, m in zip(rows.shape, block, strict=True)):
        block = None  # the config is then the culprit
    family = Family.INT8 if codes.dtype == np.int8 else Family.FP8
    family = Family.BITSANDBYTES if key == "SCB" else family
    factor = 1 / 127 if key == "SCB" else 1.0  # bitsandbytes stores each row's largest value
    stored = _affine(
        family,
        f"{layer}weight",
        codes.shape,
        element,
        rows.__getitem__,
        scales,
        zeros,
        None,
        block,
        factor,
    )
    if key == "SCB":  # which it finds and divides by in half precision
        stored.grid = grids.integers(8, (1, 0), get_format("fp16"))
    return stored


def fit_in(codes: Array, bits: int) -> bool:
    """Whether signed codes need no more bits than these."""
    half = 2 ** (bits - 1)
    return bool(-half <= int(codes.min()) and int(codes.max()) < half)


def _torchao(layer: str, parts: Parts, config: Config) -> Stored | None:
    """A code in each byte, as `save_pretrained` or `torch.save` flattens torchao's tensors."""
    start = "" if re.search(r"weight\.\d\.$", layer) else "_weight_"
    keys = [start + key for key in ("qdata", "scale", "zero_point")]
    codes, scales, zeros = map(parts.get, keys)
    if codes is None or scales is None or codes.itemsize != 1 or codes.dtype == np.uint8:
        return None
    is_packed_for_a_kernel = scales.itemsize == 1 or (zeros is not None and zeros.dtype != np.int8)
    if is_packed_for_a_kernel or codes.ndim not in (2, 3):
        return None
    element = _torchao_bits(codes, config) if codes.dtype == np.int8 else format_of(codes.dtype)
    if element is None:
        return None
    for key in keys:
        parts.pop(key, None)
    # It widens the scales that it found in the model's dtype, whose rounding they still have.
    halves = scales.astype(layout.get_dtype("bfloat16")), scales.astype(np.float16)
    narrowest = next((each for each in halves if np.array_equal(each, scales)), scales)
    rows, name = codes.reshape(_matrix(codes.shape, scales)), layer + keys[0]
    stored = _affine(Family.TORCHAO, name, codes.shape, element, rows.__getitem__, narrowest, zeros)
    return replace(stored, grid=replace(stored.grid, calibrated=False))


def _torchao_bits(codes: Array, config: Config) -> int | None:
    """Narrower codes lie in bytes too, and only the config can say that they are meant."""
    named = re.findall(r"'_data': 'int([1-7])'", str(config.get("quant_type")))
    fitting = [bits for bits in map(int, named) if fit_in(codes, bits)]
    return min(fitting, default=None if fit_in(codes, 7) else 8)


def _mlx(layer: str, parts: Parts, config: Config) -> Stored | None:
    """code * scale + bias. Only the config tells few wide codes from many narrow ones."""
    if not {"weight", "scales", "biases"} <= parts.keys() or parts["weight"].dtype != np.uint32:
        return None
    own = config.get(layer.rstrip("."))
    settings = own if isinstance(own, Mapping) else config
    if not {"bits", "group_size"} <= settings.keys():
        return None
    bits, size, front = settings["bits"], settings["group_size"], parts["weight"].shape[:-1]
    words, scales, biases = (
        parts.pop(key).reshape(math.prod(front), -1) for key in ("weight", "scales", "biases")
    )
    width = size * scales.shape[1]
    if not 0 < bits <= 8 or width * bits != 32 * words.shape[1]:
        raise ValueError(f"they are not of {bits} bits in groups of {size}, as the config says")
    grid = grids.integers(bits, (1, size), format_of(scales.dtype))

    def read(index: Index) -> Array:
        scale, bias = (
            grid.spread(each[index].astype(np.float32), width) for each in (scales, biases)
        )
        return np.asarray(unpack(words[index], bits, width) * scale + bias)

    return Stored(f"{layer}weight", (*front, width), grid, width, read, packing=Packing(Family.MLX))


def _bnb_table(parts: Parts, kind: str) -> Array:
    """Most kernels have their own table for `quant_type`. That for one token uses the stored one.

    Where they differ, the stored one is left among the parts, so that the layer cannot pass.
    """
    stored = parts["weight.quant_map"].astype(np.float32)
    if kind not in _BNB_TABLES:
        raise ValueError(f"its quant_type is {kind!r}, and neither nf4 nor fp4")
    kinds = [name for name, table in _BNB_TABLES.items() if np.allclose(stored, table, atol=1e-4)]
    if kind in kinds:
        del parts["weight.quant_map"]
    return _BNB_TABLES[kind].astype(np.float32) if kinds and kind not in kinds else stored


def _bitsandbytes(layer: str, parts: Parts, config: Config) -> Stored | None:
    """Four-bit codes index a table. Blocks run on from row to row."""
    key = next((key for key in parts if key.startswith("weight.quant_state.bitsandbytes")), None)
    if key is None:
        return None
    limits.TEXT_BYTES.check(parts[key].size, layer + key)
    state = json.loads(parts.pop(key).tobytes())
    shape, block = tuple(state["shape"]), state["blocksize"]
    layout.check_shape(shape, f"{layer}weight")
    pairs, width = parts.pop("weight").reshape(-1).view(np.uint8), shape[-1]
    table, tops = _bnb_table(parts, state["quant_type"]), parts.pop("weight.absmax")
    if tops.ndim > 1:
        raise LabError(
            f"{layer}weight was repacked for this CPU when it first ran, after which bitsandbytes "
            "gives its scales in another order. Load the model again, and check it before it runs."
        )
    layout.check_length(-(-math.prod(shape) // 2), pairs.size, f"{layer}weight")
    grid = grids.nf4((1, block) if width % block == 0 else (0, 0), get_format(state["dtype"]))
    if state["quant_type"] == "fp4":
        grid = replace(grid, name="fp4", absolute=grid.roundoff + 1 / 6, relative=0.25)
    if "nested_offset" in state:  # the scales are themselves quantised, after the codes were found
        nested = parts.pop("weight.nested_absmax").repeat(state["nested_blocksize"])[: len(tops)]
        tops = parts.pop("weight.nested_quant_map")[tops] * nested + state["nested_offset"]
        floor = 0.04 * state["nested_offset"] + 0.006 * float(nested.max())
        grid = replace(grid, absolute=grid.absolute + 0.02, floor=floor, roundoff=0.015)
    starts = np.arange(0, math.prod(shape), width)

    def read(index: Index) -> Array:
        at = starts[index, None] + np.arange(width)
        codes = np.where(at & 1, pairs[at >> 1] & 15, pairs[at >> 1] >> 4)
        return np.asarray(table[codes] * tops[at // block], np.float32)

    return Stored(f"{layer}weight", shape, grid, width, read, packing=Packing(Family.BITSANDBYTES))


FAMILIES = (
    _gptq_or_awq,
    _compressed_tensors,
    _model_optimizer,
    _bitsandbytes,
    _torchao,
    _mlx,
    _bytes_with_scales,
)
