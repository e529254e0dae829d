"""No output may take the place of an input, of another output or of a read-only file.

Work that ends in writing runs inside `writing_to`. Whatever learns the name of an input then tells
`note_inputs`, as every reader does. Files are told apart by their inodes, so links do not matter.
"""

import ast
import mmap
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from lab.errors import LabError
from lab.files.paths import AnyPath, as_path, paths_among
from lab.files.writing import check_writable

_Inode = tuple[int, int]
_Version = tuple[int, ...]  # of a file, since a new one may be given a deleted one's inode
_REMEMBERED = 100_000  # inputs, as many as a folder may hold

_REPORT_START = re.compile(
    rb'[\[\s]*\{\s*"verdict": "|(candidate|result|file|cell),(.*,)?verdict\b'
    rb"|PK\x03\x04(?s:.{26})(run\.json|arrays/0\.npy|files/0)"
    # Markdown and HTML.
    rb"|(## .*\n\n)?### (\xe2\x9c[\x93\x97]|\?) |\s*<!DOCTYPE html>[^\0]*Numerics Lab</title>",
    re.IGNORECASE,
)
# In protobuf, the entry of a tensor's `external_data` that names its file, up to the name's length.
_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")

_to_be_replaced: ContextVar[Mapping[_Inode, AnyPath] | None] = ContextVar("outputs", default=None)
_were_read: deque[tuple[_Version, Path]] = deque(maxlen=_REMEMBERED)


@contextmanager
def writing_to(*outputs: AnyPath) -> Iterator[None]:
    """Refuse outputs that cannot be written or are one file, and in the block any that is read."""
    places: dict[_Inode | str, AnyPath] = {}
    for output in outputs:
        check_writable(output)
        place = _inode(as_path(output)) or os.path.realpath(as_path(output))
        if place in places:
            raise LabError(
                f"Two outputs, {places[place]} and {output}, are one file. Give each its own."
            )
        places[place] = output
    existing = {place: output for place, output in places.items() if isinstance(place, tuple)}
    token = _to_be_replaced.set(existing)
    try:
        yield
    finally:
        _to_be_replaced.reset(token)


def note_inputs(settings: object) -> None:
    """Refuse to go on if an output would replace a file that is named here, at any depth.

    That includes the files in a folder and those that a file refers to. Among those, an earlier
    report may be replaced, so that a command can be repeated.
    """
    paths = list(paths_among(settings))
    _were_read.extend((version, path) for path in paths if (version := _version(path)))
    if not (outputs := _to_be_replaced.get()):
        return
    precious = {inode: name for inode, name in outputs.items() if not is_report(as_path(name))}
    for path in paths:
        _refuse([path], outputs)
        if precious:
            _refuse(_reached_from(path), precious)


def check_output(output: AnyPath, inputs: object) -> None:
    """Both checks at once, for one output whose inputs are all known."""
    with writing_to(output):
        note_inputs(inputs)


def check_report(output: AnyPath, inputs: object) -> None:
    """As `check_output`. Nor may a report replace any data that this process has read.

    A Result of Python objects has no request, which would name the files among them.
    """
    check_output(output, inputs)
    if not is_report(path := as_path(output)) and (
        read := dict(_were_read.copy()).get(_version(path))
    ):
        raise _loss(output, read)


def is_report(path: Path) -> bool:
    """Whether it is a document or a saved run, as the lab writes them and never reads as data."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(_REPORT_START.match(file.read(1000)))
    return False


def _refuse(inputs: Iterable[Path], outputs: Mapping[_Inode, AnyPath]) -> None:
    for path in inputs:
        if (inode := _inode(path)) and inode in outputs:
            raise _loss(outputs[inode], path)


def _loss(output: AnyPath, source: Path) -> LabError:
    return LabError(
        f"Cannot write {output}: it is the input {source}, which would be lost. "
        "Choose another name."
    )


def _version(path: Path) -> _Version:
    """Of the regular file that the path leads to. It is empty if there is none."""
    with suppress(OSError):
        if inode := _inode(path):
            return *inode, path.stat().st_mtime_ns, path.stat().st_size
    return ()


def _inode(path: Path) -> _Inode | None:
    """Of the regular file that the path leads to, if there is one."""
    with suppress(OSError, ValueError):
        if path.is_file():
            return path.stat().st_dev, path.stat().st_ino
    return None


def _reached_from(path: Path) -> Iterator[Path]:
    with suppress(OSError, ValueError, SyntaxError, RecursionError):  # its reader will say why
        if path.is_dir():
            yield from _files_under(path)
        elif path.suffix == ".py":
            yield from _named_in_python(path)
        elif path.is_file():
            yield from _onnx_data_files(path)


def _files_under(folder: Path) -> Iterator[Path]:
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [name for name in folders if Path(parent, name).resolve() not in visited]
        yield from (Path(parent, name) for name in names)


def _named_in_python(path: Path) -> Iterator[Path]:
    """The modules that a check file can import, and any file that it spells out."""
    yield from (file for pattern in ("*.py", "*/*.py") for file in path.parent.glob(pattern))
    nodes = ast.walk(ast.parse(path.read_bytes()))
    for named in paths_among([node.value for node in nodes if isinstance(node, ast.Constant)]):
        yield from (named, path.parent / named)


def _onnx_data_files(path: Path) -> Iterator[Path]:
    """Found without parsing the model, which could take gigabytes. Other files yield nothing."""
    with path.open("rb") as file:
        if file.read(1) != b"\x08":  # a model begins with its IR version
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as model:
            spans = [(found.end(), found[1]) for found in _ONNX_LOCATION.finditer(model)]
            names = {model[start : start + _varint(length)] for start, length in spans}
    yield from (path.parent / os.fsdecode(name) for name in names)


def _varint(data: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data))
