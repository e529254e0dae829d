"""GGUF, the file format of llama.cpp. The `gguf` package knows its types and decodes them.

The header is read here, since that package's reader has no limits and makes an array of every
token in the vocabulary, which takes seconds.
"""

import math
import re
import struct
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from lab.errors import LabError, UnavailableError
from lab.files import layout, limits
from lab.files.layout import NO_HINTS, Array, Contents, Hints
from lab.files.leaves import add_metadata

_KIND = "a GGUF file"
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by type, as struct has them
_STRING, _ARRAY = 8, 9
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_PLAIN = {
    **{f"F{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bf16",
}


class GgufTensor(NamedTuple):
    """One tensor, still on the disk. Its shape is in NumPy's order, the reverse of ggml's."""

    type: str  # such as "F16" or "Q4_K"
    shape: tuple[int, ...]
    data: Array  # its values if the type is plain, and else a row of bytes for each row

    @property
    def is_quantised(self) -> bool:
        return self.type not in _PLAIN

    def decode(self, rows: slice | Array = slice(None)) -> Array:
        """Some rows of a quantised tensor, in float32."""
        gguf = gguf_package()
        try:
            with np.errstate(all="ignore"):
                return np.asarray(
                    gguf.dequantize(self.data[rows], gguf.GGMLQuantizationType[self.type])
                )
        except NotImplementedError:
            raise LabError(f"The gguf package cannot decode {self.type}. Upgrade it.") from None


class Gguf(NamedTuple):
    """A file's metadata, by key, and its tensors."""

    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def gguf_package() -> ModuleType:
    """llama.cpp's own Python package, which is optional."""
    try:
        return import_module("gguf")
    except ImportError:
        raise UnavailableError("Reading GGUF needs its package: pip install gguf") from None


def open_gguf(path: Path, hints: Hints = NO_HINTS) -> Gguf:
    """Read the header, and leave the tensors where they are."""
    gguf_package()
    data = layout.file_bytes(path, hints)
    with layout.damaged(_KIND):
        header = _Header(data)
        if header.take(4) != b"GGUF":
            raise ValueError("it does not begin with GGUF")
        if (version := header.number("I")) not in (2, 3):
            raise LabError(f"It is big-endian, or of GGUF version {version}. Convert it again.")
        count, keys = header.number("Q"), header.number("Q")
        limits.TENSORS.check(max(count, keys), "Its header")
        metadata = {header.text(): header.value(header.number("I")) for _ in range(keys)}
        entries = [header.tensor() for _ in range(count)]
        start = header.position + -header.position % metadata.get("general.alignment", 32)
        tensors = {
            name: _tensor(name, shape, code, data[start + offset :])
            for name, shape, code, offset in entries
        }
        if len(tensors) < count:
            raise ValueError("two tensors have one name")
    return Gguf(metadata, tensors)


def shards_of(path: Path) -> list[Path]:
    """All the files of a split model, in order, as llama.cpp names them. Else the file alone."""
    if not (match := _SHARD.fullmatch(path.name)):
        return [path]
    stem, count, suffix = match.groups()
    names = (f"{stem}-{at:05}-of-{count}{suffix}" for at in range(1, int(count) + 1))
    return [path.with_name(name) for name in names] or [path]


def read_gguf(path: Path, hints: Hints) -> Contents:
    """Every tensor. Quantised ones are decoded to float32."""
    (metadata, tensors), contents = open_gguf(path, hints), Contents()
    if hints.plain_numbers:
        add_metadata(contents, metadata)
    quantised = [tensor for tensor in tensors.values() if tensor.is_quantised]
    limits.UNPACKED_BYTES.check(sum(4 * math.prod(each.shape) for each in quantised), "It")
    for name, tensor in tensors.items():
        values = tensor.decode().reshape(tensor.shape) if tensor.is_quantised else tensor.data
        contents.add(name, values)
    if quantised:
        types = layout.listed(sorted({tensor.type for tensor in quantised}))
        contents.notes.append(
            f"Its {types} tensors were decoded to float32. To hold them against their source, by "
            "the step of their format, use numerics-lab weights."
        )
    return contents


def _tensor(name: str, shape: tuple[int, ...], code: int, data: Array) -> GgufTensor:
    gguf = gguf_package()
    count, kind = layout.check_shape(shape, repr(name)), gguf.GGMLQuantizationType(code)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    size = count // block * block_bytes
    layout.check_length(size, min(size, data.size), repr(name))
    if kind.name in _PLAIN:
        values = layout.decode(data[:size], layout.get_dtype(_PLAIN[kind.name]))
        return GgufTensor(kind.name, shape, values.reshape(shape))
    row_bytes = gguf.quant_shape_to_byte_shape(shape, kind)[-1]
    return GgufTensor(kind.name, shape, data[:size].reshape(-1, row_bytes))


class _Header:
    """Reads one field after another."""

    def __init__(self, data: Array) -> None:
        self._data, self._most = data.data, limits.TEXT_BYTES.value
        self.position = 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            raise ValueError("its header is longer than the file")
        if self.position > self._most:
            limits.TEXT_BYTES.check(self.position, "Its header")
        return bytes(self._data[start : self.position])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.number(_SCALARS[kind])
        kind, count = self.number("I"), self.number("Q")
        if kind in _SCALARS:
            dtype = np.dtype(f"<{_SCALARS[kind]}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        return [self.value(kind) for _ in range(count)]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, axes = self.text(), self.number("I")
        sizes = struct.unpack(f"<{axes}Q", self.take(8 * axes))
        return name, sizes[::-1], self.number("I"), self.number("Q")
