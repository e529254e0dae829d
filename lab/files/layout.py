"""What the readers share: dtypes, and checks on a header before its data is touched."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.errors import LabError, first_line
from lab.files import limits
from lab.requests.base import suggestion

if TYPE_CHECKING:
    from lab.files.text import Written

Array = NDArray[Any]
DType = np.dtype[Any]

_MOST_AXES = 32
_MAP_FROM = 1 << 24  # bytes; a small file is copied, so that it may change afterwards

_WHOLE = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
DTYPES = {
    **{f"fp{bits}": f"float{bits}" for bits in (64, 32, 16)},
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    **{name: f"float8_{name}" for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
    "e8m0": "float8_e8m0fnu",
    **{name: name for name in (*_WHOLE, "bool")},
}
"""What a file's elements can be said to be, with the name that NumPy and torch give each."""


@dataclass(frozen=True, slots=True)
class Hints:
    """How to read a file. The first three are what the user says of one that does not say it."""

    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    decimal: Literal["auto", "point", "comma"] = "auto"
    plain_numbers: bool = False  # every leaf counts, and each file of a folder, as in `diff`
    mapped: bool | None = None  # left on the disk until it is looked at; by default, if large
    other_side: Path | None = None  # of a comparison; a file that it has too keeps its plain name


NO_HINTS = Hints()


class Unread(NamedTuple):
    """A file, or an entry of one, that could hold tensors and was not read."""

    path: Path
    reason: str  # empty for a kind of file that has no reader
    flaw: str = ""  # a clause, if it bars a pass even when both sides have it: "it is missing"


@dataclass(slots=True)
class Contents:
    """The tensors of a file or folder, and what their user should know of the reading."""

    tensors: dict[str, Array] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    text: dict[str, "Written"] = field(default_factory=dict)  # with no dtype and no true shape
    numbers: set[str] = field(default_factory=set)  # tensors made of plain scalars and lists
    literals: dict[str, list[Any]] = field(default_factory=dict)  # text and the like, by cell
    unread: dict[str, Unread] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # names without that of their file
    in_file: dict[str, tuple[str, str]] = field(default_factory=dict)  # its file, and its own name
    skipped: dict[str, Path] = field(default_factory=dict)  # a folder's settings, logs and the like
    weights: dict[str, str] = field(default_factory=dict)  # as aliases, for each copy of a model
    has_module: bool = False  # a live one, which stands for its state_dict
    stand_in: str = ""  # the name that a lone file gave to its tensor, which had none

    def leave_unread(self, name: str, path: Path, reason: str) -> None:
        """Go on without it. Whoever judges the rest must say so."""
        self.unread[name] = Unread(path, reason)

    def add(self, name: str, tensor: Array) -> None:
        """Add a tensor under a name that no other has."""
        if name in self.tensors:
            raise LabError(f"Two tensors are both named {name!r}. Rename or remove one.")
        limits.TENSORS.check(len(self.tensors) + 1, "It")
        self.tensors[name] = tensor


UNNAMED = ""
"""The name of the only tensor in a file that stores no names."""


def get_dtype(name: str) -> DType:
    """The dtype for a name such as `bf16`, `float32`, `torch.float16` or `<f4`."""
    bare = name.strip().lower().lstrip("<>").removeprefix("torch.")
    if code := re.fullmatch(r"([fiu])([1248])", bare):
        bare = {"f": "float", "i": "int", "u": "uint"}[code[1]] + str(8 * int(code[2]))
    if (full := DTYPES.get(bare, bare)) not in DTYPES.values():
        raise LabError(f"dtype: {name!r} is unknown. {suggestion(bare, DTYPES)}")
    # ml_dtypes is slow to import, and most files do without it.
    kind: type[np.generic] = getattr(np if hasattr(np, full) else import_module("ml_dtypes"), full)
    return np.dtype(kind)


def stated_dtype(name: str, what: str) -> DType:
    """The dtype that a file gives one of its tensors."""
    try:
        return get_dtype(name)
    except LabError:
        if "complex" in name.lower() or re.fullmatch(r"c\d+", name, re.IGNORECASE):
            check_real(np.dtype(complex), what)
        raise LabError(f"{what} has the dtype {name!r:.40}. Save it as floats.") from None


def unpack_fp4(pairs: NDArray[np.uint8]) -> Array:
    """Two values from each byte along the last axis, the low half first."""
    codes = np.stack([pairs & 0xF, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1)
    return np.asarray(codes.view(import_module("ml_dtypes").float4_e2m1fn))


def check_shape(shape: Sequence[int], what: str) -> int:
    """The number of elements, if the shape is possible and within the limit."""
    if len(shape) > _MOST_AXES or not all(type(size) is int and size >= 0 for size in shape):
        raise LabError(f"{what} has the impossible shape {list(shape)!s:.80}. Save it again.")
    # An empty tensor's other axes count too: whatever walks it would follow them.
    limits.FILE_ELEMENTS.check(math.prod(size or 1 for size in shape), what)
    return math.prod(shape)


def fit_shape(shape: tuple[int, ...] | None, count: int) -> tuple[int, ...]:
    """The shape that the user gave, with a size of -1 worked out."""
    if shape is None:
        return (count,)
    if shape.count(-1) != 1 or (known := -math.prod(shape)) <= 0:
        return shape
    return tuple(count // known if size == -1 else size for size in shape)


def check_length(needed: int, found: int, what: str) -> None:
    """Refuse a header that promises more or less data than there is."""
    if found != needed:
        raise LabError(
            f"{what} should have {needed:,} bytes of data but has {max(found, 0):,}. "
            "The file is cut short or its header is wrong: copy or save it again."
        )


def check_unpacked(size: int, path: Path) -> None:
    """Refuse a file that grows past the limit. Data that is really on the disk is no threat."""
    if size > 2 * path.stat().st_size:
        limits.UNPACKED_BYTES.check(size, "It")


@contextmanager
def damaged(kind: str) -> Iterator[None]:
    """Around another library's parser, which may raise anything at a file that it dislikes."""
    try:
        yield
    except (LabError, MemoryError):
        raise
    except Exception as error:
        problem = first_line(error).rstrip(".")[:160]
        raise LabError(f"It is damaged, or not {kind} ({problem}). Save it again.") from error


def is_mapped(path: Path, hints: Hints) -> bool:
    """Whether `file_bytes` leaves the file on the disk."""
    size = path.stat().st_size
    return size > 0 and (size >= _MAP_FROM if hints.mapped is None else hints.mapped)


def file_bytes(path: Path, hints: Hints = NO_HINTS) -> NDArray[np.uint8]:
    """The whole file. One that is mapped takes no memory until it is looked at."""
    if is_mapped(path, hints):
        return np.asarray(np.memmap(path, np.uint8, mode="c"))
    return np.fromfile(path, np.uint8)


def bytes_as_array(data: bytes) -> NDArray[np.uint8]:
    """A copy that may be written to, as torch wants of an array."""
    return np.frombuffer(data, np.uint8).copy()


def decode(data: NDArray[np.uint8], dtype: DType, big_endian: bool = False) -> Array:
    """Bytes as a flat array in this machine's byte order."""
    if big_endian and dtype.itemsize > 1:
        if dtype.type.__module__ == "numpy":
            return data.view(dtype).byteswap()
        return data.view(np.uint16).byteswap().view(dtype)  # bfloat16
    return data != 0 if dtype.kind == "b" else data.view(dtype)


def check_real(dtype: DType, what: str) -> None:
    """Refuse text, objects, records and complex numbers."""
    if dtype.kind == "c":
        raise LabError(f"{what} is complex. Give its real and imaginary parts as two tensors.")
    if dtype.kind == "O":
        raise LabError(
            f"{what} holds pickled Python objects, which could run code and are never loaded. "
            "Save arrays of numbers: numpy.savez(path, **tensors) keeps their names."
        )
    if dtype.kind not in "biuf" and not np.can_cast(dtype, np.float64):
        raise LabError(f"{what} holds {dtype!s:.60}, not numbers. Save it as floats or integers.")


def listed(names: Sequence[str], most: int = 8) -> str:
    """The first few names, for a sentence."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
