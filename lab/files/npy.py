"""NumPy's `.npy` and `.npz`, with the bfloat16 and fp8 that NumPy writes but cannot read back."""

import ast
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import numpy as np

from lab.errors import LabError, LimitError
from lab.files import layout
from lab.files.archives import ZIP_MAGIC, open_archive, stored_bytes
from lab.files.layout import UNNAMED, Array, Contents, DType, Hints
from lab.files.leaves import add_leaf

NPY_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 10_000
_PIECE = 1 << 22

_MOST_TEXT = 2**20  # bytes


class _TextError(LabError):
    """An array of strings, such as the names of classes."""


@dataclass(frozen=True, slots=True)
class _Header:
    dtype: DType
    big_endian: bool
    fortran: bool
    shape: tuple[int, ...]

    def array(self, data: Array) -> Array:
        values = layout.decode(data, self.dtype, self.big_endian)
        return values.reshape(self.shape, order="F" if self.fortran else "C")


def read_numpy(path: Path, hints: Hints) -> Contents:
    """Either kind of file, whichever suffix it has."""
    with path.open("rb") as file:
        if file.read(2) == ZIP_MAGIC[:2]:
            return _read_npz(path, hints)
        file.seek(0)
        header = _read_header(file, path.stat().st_size, hints, "The array")
        return Contents({UNNAMED: header.array(layout.file_bytes(path, hints)[file.tell() :])})


def read_member(archive: ZipFile, member: ZipInfo, hints: Hints) -> Array:
    """One `.npy` of an archive."""
    with archive.open(member) as file:
        header = _read_header(file, member.file_size, hints, repr(member.filename))
        data = np.empty(member.file_size - file.tell(), np.uint8)
        done = 0
        while piece := file.read(_PIECE):
            data[done : done + len(piece)] = np.frombuffer(piece, np.uint8)
            done += len(piece)
        layout.check_length(data.size, done, repr(member.filename))
        return header.array(data)


def _text(archive: ZipFile, member: ZipInfo) -> Any:
    """An array of text. One that is large, or any other member, is known by its checksum."""
    if member.file_size <= _MOST_TEXT:
        with suppress(ValueError, MemoryError, BadZipFile), archive.open(member) as file:
            return np.lib.format.read_array(file).ravel()[:_MOST_TEXT]
    return f"checksum {member.CRC:08x}"


def _read_npz(path: Path, hints: Hints) -> Contents:
    contents = Contents()
    with open_archive(path, "a NumPy archive") as archive:
        members = [m for m in archive.infolist() if not re.match(r"__MACOSX/|.*/$", m.filename)]
        readable = []
        for member in members:  # every header first, so that a refusal comes at once
            if not member.filename.lower().endswith(".npy"):
                add_leaf(contents, member.filename, _text(archive, member))
                continue
            try:
                with archive.open(member) as file:
                    header = _read_header(file, member.file_size, hints, repr(member.filename))
                    readable.append((member, header, file.tell()))
            except _TextError:
                add_leaf(contents, member.filename[:-4], _text(archive, member))
            except LimitError:
                raise
            except LabError as error:
                contents.leave_unread(member.filename[:-4], path, str(error))
        data = layout.file_bytes(path, hints) if layout.is_mapped(path, hints) else None
        for member, header, start in readable:
            if data is not None and member.compress_type == ZIP_STORED:
                contents.add(member.filename[:-4], header.array(stored_bytes(data, member)[start:]))
            else:
                contents.add(member.filename[:-4], read_member(archive, member, hints))
    return contents


def _read_header(file: IO[bytes], size: int, hints: Hints, what: str) -> _Header:
    start = file.read(8)
    if len(start) < 8 or not start.startswith(NPY_MAGIC):
        raise LabError(f"{what} does not begin as NumPy's files do. Save it with numpy.save.")
    length = int.from_bytes(file.read(2 if start[6] == 1 else 4), "little")
    with layout.damaged("a NumPy file"), warnings.catch_warnings(action="ignore"):
        text = file.read(min(length, _LONGEST_HEADER)).decode("latin-1")
        if len(text) < length or text.count("(") + text.count("-") > 100:
            raise ValueError("its header is cut short or too long")
        fields = ast.literal_eval(text)
        descr, fortran, shape = fields["descr"], fields["fortran_order"], tuple(fields["shape"])
        dtype = _dtype(descr, hints, what)
    layout.check_length(layout.check_shape(shape, what) * dtype.itemsize, size - file.tell(), what)
    return _Header(dtype, descr.startswith(">"), bool(fortran), shape)


def _dtype(descr: object, hints: Hints, what: str) -> DType:
    if not isinstance(descr, str) or not re.fullmatch(r"[<>|=]?[a-zA-Z]\d{0,6}(\[\w+\])?", descr):
        raise LabError(f"{what} holds records, not numbers. Save each field as its own array.")
    code = descr.lstrip("<>|=")
    if code[0] in "US":
        raise _TextError(f"{what} holds text, not numbers. Save it as floats or integers.")
    if code == "V1":
        if hints.dtype and (given := layout.get_dtype(hints.dtype)).itemsize == 1:
            return given
        raise LabError(
            f"{what} holds one-byte values whose format NumPy did not record. "
            "Give its dtype: e4m3, e4m3fnuz or e5m2fnuz."
        )
    # What NumPy writes for ml_dtypes' types. Only bfloat16 has two bytes.
    extra = {"V2": "bf16", "f1": "e5m2"}.get(code)
    dtype = layout.get_dtype(extra) if extra else np.dtype(code)
    layout.check_real(dtype, what)
    return dtype
