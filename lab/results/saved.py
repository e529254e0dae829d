"""Saved runs: a zip archive of one JSON document, `.npy` arrays and attached files. No pickles."""

import io
import json
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo, is_zipfile

import numpy as np
from pydantic import ValidationError

from lab import __version__
from lab.errors import LabError
from lab.files import Hints, atomic_write, limits
from lab.files.archives import ZIP_MAGIC, open_archive
from lab.files.npy import read_member
from lab.files.outputs import check_report, is_report, note_inputs
from lab.files.paths import AnyPath, as_path
from lab.files.reading import reading
from lab.results.plain import spell
from lab.results.record import Record
from lab.results.result import Result
from lab.results.sharing import portable_names, shareable, with_names

SUFFIX = ".lab"
VERSION = 3  # version 1 has no fixes in its causes, and versions 1 and 2 have no ledger
_FORMAT = "numerics-lab run"
_DOCUMENT = "run.json"


@dataclass(frozen=True, slots=True)
class _FromItsFolder:
    """A path that was absolute. It now starts from the saved run's folder, and moves with it."""

    name: str


def save(result: Result, path: AnyPath) -> None:
    """Write the result, wholly or not at all, and never over an input or other data."""
    check_report(path, result.request)
    target = as_path(path)
    if (
        target.suffix != ".lab"
        and target.is_file()
        and target.stat().st_size
        and not is_report(target)
    ):
        raise LabError(
            f"Cannot write {path}: it holds something other than a saved run, which would be lost. "
            "Choose a name that ends in .lab."
        )
    atomic_write(path, to_bytes(result, as_path(path).parent))


def to_bytes(result: Result, folder: Path | None = None) -> bytes:
    """The content of a saved run that will lie in `folder`. Equal results give equal bytes."""
    names = portable_names(result.request or {}, folder)
    places = {path: _FromItsFolder(name) if folder else name for path, name in names.items()}
    request = result.request and with_names(result.request, places)
    result = shareable(result, folder).model_copy(update={"request": request})
    file = io.BytesIO()
    with ZipFile(file, "w") as archive:
        header = {"format": _FORMAT, "version": VERSION, "written_by": __version__}
        document = json.dumps({**header, "result": _encode(result, archive)}, allow_nan=False)
        _add(archive, _DOCUMENT, document.encode())
    return file.getvalue()


def load(path: AnyPath) -> Result:
    """The Result that `Result.save` wrote. Opening one runs nothing and reads no other file."""
    with reading(path) as source, _opened(source) as archive:
        document = {}
        if _DOCUMENT in archive.namelist():
            limits.TEXT_BYTES.check(archive.getinfo(_DOCUMENT).file_size, "Its document")
            document = json.loads(archive.read(_DOCUMENT))
        if document.get("format") != _FORMAT:
            raise LabError("It is not a saved run. Give a file that Result.save or --save wrote.")
        if (version := document["version"]) > VERSION:
            raise LabError(
                f"It is a saved run of version {version}, which is newer than the version "
                f"{VERSION} that numerics-lab {__version__} reads. Upgrade numerics-lab."
            )
        try:
            result = Result.model_validate(_decode(document["result"], archive, source.parent))
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    note_inputs(result.request)
    return result


def is_saved_run(path: AnyPath) -> bool:
    """Whether a file is a saved run rather than a request, whatever it is called."""
    with reading(path) as source, source.open("rb") as file:
        return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC


def _opened(path: Path) -> AbstractContextManager[ZipFile]:
    if not is_zipfile(path) and is_report(path):
        raise LabError(
            "It is a report, which holds too little to be opened again. Give the saved run, "
            f"a {SUFFIX} file that Save as, Result.save or --save writes."
        )
    return open_archive(path, "a saved run")


def _add(archive: ZipFile, name: str, data: bytes) -> str:
    member = ZipInfo(name)  # dated 1980, not now
    member.external_attr = 0o644 << 16
    archive.writestr(member, data, ZIP_DEFLATED, compresslevel=1)
    return name


def _encode(value: Any, archive: ZipFile) -> Any:
    """What JSON cannot hold becomes an object with one key that begins with `$`."""
    match value:
        case Record() | dict():
            items = dict(value).items()
            return {"$" * k.startswith("$") + k: _encode(item, archive) for k, item in items}
        case list() | tuple():
            return [_encode(item, archive) for item in value]
        case np.ndarray():
            file = io.BytesIO()
            np.save(file, value, allow_pickle=False)
            return {"$array": _add(archive, f"arrays/{len(archive.filelist)}.npy", file.getvalue())}
        case bytes():
            return {"$bytes": _add(archive, f"files/{len(archive.filelist)}", value)}
        case _FromItsFolder(name):
            return {"$path": name}
        case float() if not math.isfinite(value):
            return {"$float": spell(value)}
    return value


def _decode(tree: Any, archive: ZipFile, folder: Path) -> Any:
    # Cached, or a document could name one large member many times over.
    readers: dict[str, Callable[[str], Any]] = {
        "$array": cache(lambda name: read_member(archive, archive.getinfo(name), Hints())),
        "$bytes": cache(archive.read),
        "$float": float,
        "$path": lambda name: os.path.normpath(folder.absolute() / as_path(name)),
    }

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if len(value) == 1 and (tag := next(iter(value))) in readers:
            return readers[tag](value[tag])
        return {key.removeprefix("$"): decode(item) for key, item in value.items()}

    return decode(tree)
