"""Safetensors, ONNX tensors and raw bytes."""

import json
from pathlib import Path
from typing import Any

from lab.errors import LabError
from lab.files import layout, limits
from lab.files.layout import UNNAMED, Contents, Hints
from lab.files.leaves import add_metadata

_SAFETENSORS_TYPES = {
    **{f"F{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F8_{name.upper()}": name for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0")},
    "BF16": "bf16",
    "BOOL": "bool",
}


def read_safetensors(path: Path, hints: Hints) -> Contents:
    """Read here because the library gives bfloat16 and fp8 only to torch, and copies them."""
    contents = Contents()
    with layout.damaged("a safetensors file"), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if (size := path.stat().st_size - 8 - length) < 0:
            raise ValueError("its header is longer than the file")
        limits.TEXT_BYTES.check(length, "Its header")
        entries = json.loads(file.read(length))
        metadata = entries.pop("__metadata__", None)
        if metadata and hints.plain_numbers:
            add_metadata(contents, metadata)
        spans = {name: _span(name, entry, size) for name, entry in entries.items()}
        layout.check_length(sum(span.stop - span.start for span in spans.values()), size, "It")
        data = layout.file_bytes(path, hints)[8 + length :]
        for name, entry in entries.items():
            if (kind := entry["dtype"]) == "F4":
                contents.add(name, layout.unpack_fp4(data[spans[name]]).reshape(entry["shape"]))
            elif kind in _SAFETENSORS_TYPES:
                dtype = layout.get_dtype(_SAFETENSORS_TYPES[kind])
                contents.add(name, layout.decode(data[spans[name]], dtype).reshape(entry["shape"]))
            else:
                reason = f"{name!r} has the dtype {kind!r:.40}. Save it as floats."
                contents.leave_unread(name, path, reason)
    return contents


def _span(name: str, entry: dict[str, Any], size: int) -> slice:
    count = layout.check_shape(entry["shape"], repr(name))
    start, stop = entry["data_offsets"]
    if entry["dtype"] in _SAFETENSORS_TYPES:
        itemsize = layout.get_dtype(_SAFETENSORS_TYPES[entry["dtype"]]).itemsize
        layout.check_length(count * itemsize, min(stop, size) - max(start, 0), repr(name))
    return slice(max(start, 0), stop)


def read_onnx_tensor(path: Path, hints: Hints) -> Contents:
    """One `TensorProto`, as in ONNX's test data."""
    import onnx

    limits.UNPACKED_BYTES.check(path.stat().st_size, "It")
    with layout.damaged("an ONNX tensor"):
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.data_location == tensor.EXTERNAL or tensor.external_data:
            raise LabError("Its data is in another file, which is not read. Save it in one piece.")
        if tensor.data_type == tensor.UNDEFINED:
            raise ValueError("it names no data type; models go to the onnx command")
        layout.check_shape(list(tensor.dims), "The tensor")
        values = onnx.numpy_helper.to_array(tensor)
    layout.check_real(values.dtype, "The tensor")
    return Contents({UNNAMED: values})


def read_raw(path: Path, hints: Hints) -> Contents:
    """Elements in C order with no header. With no shape they are a vector."""
    if not hints.dtype:
        raise LabError("A raw file does not say what it holds. Give its dtype and shape.")
    dtype, big_endian = layout.get_dtype(hints.dtype), hints.dtype.lstrip().startswith(">")
    size = path.stat().st_size
    shape = layout.fit_shape(hints.shape, size // dtype.itemsize)
    if (needed := layout.check_shape(shape, "It") * dtype.itemsize) != size:
        raise LabError(
            f"It has {size:,} bytes, but {hints.dtype} of shape {shape} takes {needed:,}. "
            "Check the dtype and the shape."
        )
    values = layout.decode(layout.file_bytes(path, hints), dtype, big_endian)
    return Contents({UNNAMED: values.reshape(shape)})
