"""NumPy arrays from the records of a checkpoint, as torch's `_rebuild` functions make tensors."""

import re
from dataclasses import dataclass
from operator import index
from pathlib import Path
from typing import Any

import numpy as np

from lab.errors import LabError
from lab.files import layout
from lab.files.layout import Array
from lab.files.pickles import Record, Reference

_ARRAY = re.compile(
    r"storage|torch\._(utils|tensor)\._rebuild_(?!wrapper_subclass)\w+"
    r"|numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)"
)
_STORAGES = {"Double": "f8", "Float": "f4", "Half": "f2", "BFloat16": "bf16", "Bool": "bool"}
_STORAGES |= {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Untyped": "u1"}
_STORAGES |= {"QInt32": "i4", "QInt8": "i1", "QUInt8": "u1"}
_OTHER_SIZES = {"ComplexFloat": 8, "ComplexDouble": 16}


def is_array(node: Any) -> bool:
    """Whether it stands for a tensor. A subclass that only wraps others is walked instead."""
    if not isinstance(node, Record) or not _ARRAY.fullmatch(node.kind):
        return False
    if node.kind.startswith("numpy"):
        dtype = node.state[-3] if node.state else node.arguments[1]
        return not str(dtype.arguments[0]).startswith(("U", "S"))  # strings
    return not node.kind.endswith("from_type_v2") or bool(_ARRAY.fullmatch(node.arguments[0].kind))


def is_scalar(node: Any) -> bool:
    """Whether it stands for one of NumPy's real numbers."""
    is_numpy = isinstance(node, Record) and re.fullmatch(
        r"numpy\.\w+\.multiarray\.scalar", node.kind
    )
    return bool(is_numpy and re.fullmatch(r"[fiub][1248]", str(node.arguments[0].arguments[0])))


def itemsize(storage: Reference) -> int:
    """The bytes of one of its elements."""
    name = _stored_type(storage)
    return _OTHER_SIZES.get(name) or layout.get_dtype(_STORAGES.get(name, "u1")).itemsize


def _stored_type(storage: Reference) -> str:
    return str(storage.arguments[0].kind.rpartition(".")[2].removesuffix("Storage"))


@dataclass(slots=True)
class Rebuilder:
    """Makes the arrays of one file, and counts the memory that they stand for."""

    path: Path
    storages: dict[str, Array]  # of bytes
    big_endian: bool
    unpacked: int = 0

    def array(self, record: Record, what: str) -> Array:
        """A LabError concerns this tensor alone. Any other error means a damaged file."""
        given = record.arguments
        match record.kind.rpartition(".")[2].removeprefix("_rebuild_"):
            case "storage":
                return self._view(what, record, 0, [given[3]], [1])
            case "tensor" | "tensor_v2":
                values = self._view(what, *given[:4])
                return -values if given[6:] and (given[6] or {}).get("neg") else values
            case "tensor_v3":
                return self._view(what, *given[:4], given[6].kind)
            case "from_type_v2":
                return self.array(given[0](*given[2]), what)
            case "parameter" | "parameter_with_state":
                return self.array(given[0], what)
            case "device_tensor_from_cpu_tensor" | "device_tensor_from_numpy":
                values, dtype = self.array(given[0], what), layout.stated_dtype(given[1].kind, what)
                self.spend(values.shape, dtype.itemsize * (dtype != values.dtype), what)
                return values.astype(dtype, copy=False)
            case "qtensor":
                return self._dequantised(what, self._view(what, *given[:4]), *given[4][1:])
            case "sparse_tensor":
                return self._dense(what, given[0].arguments[0], given[1])
            case "_reconstruct":
                *_, shape, dtype, fortran, data = record.state
                return self._numpy(what, data, dtype, shape, "F" if fortran else "C")
            case "scalar":
                return self._numpy(what, given[1], given[0], (), "C")
            case "_frombuffer":
                return self._numpy(what, *given[:4])
            case "meta_tensor_no_storage":
                raise LabError(f"{what} is on the meta device and has no values.")
            case kind:
                raise LabError(f"{what} is a {kind:.60}. Save it as a plain tensor.")

    def _view(self, what: str, storage: Any, *place: Any) -> Array:
        offset, shape, strides, *stated = place
        name = stated[0] if stated else _STORAGES.get(_stored_type(storage), _stored_type(storage))
        is_fp4 = name == "torch.float4_e2m1fn_x2"
        dtype = layout.stated_dtype("u1" if is_fp4 else name, what)
        _, key, _, count, *window = storage.arguments
        if key not in self.storages:
            raise ValueError("a tensor has no data")
        if (data := self.storages[key]).size < count * itemsize(storage):
            raise ValueError("it holds less data than it promises")
        offset += window[0][1] if any(window) else 0
        reach = sum((size - 1) * index(step) for size, step in zip(shape, strides, strict=True))
        if not self.spend(shape, dtype.itemsize, what):
            return np.empty(shape, dtype)
        if min([offset, *strides]) < 0 or (offset + reach + 1) * dtype.itemsize > data.size:
            raise ValueError("a tensor reaches past its data")
        if data.ctypes.data % dtype.itemsize:  # aligned once, so that tied weights stay one
            data = self.storages[key] = data.copy()
        stretch = data[offset * dtype.itemsize : (offset + reach + 1) * dtype.itemsize]
        bits = stretch.view(f"u{dtype.itemsize}")
        bits = bits.byteswap() if self.big_endian else bits
        steps = [step * dtype.itemsize for step in strides]
        values = np.ndarray(shape, bits.dtype, bits, strides=steps).view(dtype)
        return layout.unpack_fp4(values) if is_fp4 else values

    def _dequantised(
        self, what: str, codes: Array, scale: Any, zero: Any, axis: int | None = None
    ) -> Array:
        self.spend(codes.shape, 4, what)
        if axis is not None:
            along = [-1] + [1] * (codes.ndim - axis - 1)
            scale, zero = (self.array(part, what).reshape(along) for part in (scale, zero))
        return np.asarray((codes.astype(np.float32) - np.float32(zero)) * np.float32(scale))

    def _dense(self, what: str, kind: str, parts: tuple[Any, ...]) -> Array:
        """Only sparse tensors need torch."""
        import torch

        *indices, values = (self.array(part, what) for part in parts if is_array(part))
        for part in (*indices, values):
            self.spend(part.shape, 8, what)
        shape = next(p.arguments[0] for p in parts if getattr(p, "kind", "") == "torch.Size")
        self.spend(shape, 8, what)
        wide = values.astype(np.float64 if values.dtype.kind not in "biu" else np.int64)
        tensors = [torch.tensor(part) for part in (*indices, wide)]
        options = {"layout": getattr(torch, kind.removeprefix("torch."))}
        make: Any = torch.sparse_compressed_tensor
        if len(indices) == 1:
            make, options = torch.sparse_coo_tensor, {}
        dense = make(*tensors, shape, check_invariants=True, **options).to_dense()
        return np.asarray(dense.numpy().astype(values.dtype))

    def _numpy(self, what: str, data: Any, dtype: Record, shape: Any, order: Any) -> Array:
        code = dtype.arguments[0]
        dtype_name = code if isinstance(code, str) else code.kind.rpartition(".")[2]
        kind = layout.stated_dtype("bool" if code == "b1" else dtype_name, what)
        if isinstance(data, Record):  # protocol 2 spells bytes as a call that encodes text
            data = data.arguments[0] if data.arguments else b""
        raw = layout.bytes_as_array(data.encode("latin-1") if isinstance(data, str) else data)
        self.spend(shape, kind.itemsize, what)
        return layout.decode(raw, kind, dtype.state[1] == ">").reshape(shape, order=order)

    def spend(self, shape: Any, itemsize: int, what: str) -> int:
        """A sparse tensor, or one under many names, can stand for far more than is stored."""
        count = layout.check_shape(shape, what)
        self.unpacked += count * itemsize
        layout.check_unpacked(self.unpacked, self.path)
        return count
