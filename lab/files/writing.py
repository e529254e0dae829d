"""Writing a file so that a kill or a full disk leaves the earlier one whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lab.errors import LabError
from lab.files.paths import AnyPath, as_path


def check_writable(path: AnyPath) -> None:
    """Refuse a place where no file can be, or whose file is read-only."""
    target = as_path(path)
    try:
        folder = Path(os.path.realpath(target)).parent
        # Through a missing folder and `..`, a name could lead to a file that no check would see.
        has_folder = folder.is_dir() and target.parent.is_dir()
        if target.is_dir() or not (target.exists() or has_folder):
            raise LabError(f"Cannot write {path}. Choose a file name in a folder that exists.")
        if target.exists() and is_read_only(target):
            raise LabError(f"Cannot write {path}: it is read-only. Choose another name.")
        if (target.is_file() or not target.exists()) and not os.access(folder, os.W_OK):
            raise LabError(f"Cannot write {path}: its folder is read-only. Choose another.")
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}. Choose another name.") from None


def is_read_only(path: Path) -> bool:
    """A rename would replace such a file, and root may write to it, so its mode is read too."""
    return not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK))


@contextmanager
def atomic_file(path: AnyPath) -> Iterator[BinaryIO]:
    """A file to write, which takes the place of `path` only if the block ends well."""
    check_writable(path)
    target = as_path(path)
    try:
        if target.exists() and not target.is_file():
            # A pipe or /dev/stdout is written to, never replaced.
            with target.open("wb") as file:
                yield file
        else:
            with _replacing(Path(os.path.realpath(target))) as file:
                yield file
    except OSError as error:
        raise LabError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file is unchanged. "
            "Choose a file name in a folder that exists, can be written and has room."
        ) from error


def atomic_write(path: AnyPath, data: bytes) -> None:
    """Replace the file's content with `data`, wholly or not at all."""
    with atomic_file(path) as file:
        file.write(data)


@contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()
