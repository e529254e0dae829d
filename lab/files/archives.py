"""Zip archives, which `.npz` files, torch checkpoints and saved runs all are."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from lab.errors import LabError
from lab.files import limits
from lab.files.layout import check_unpacked, damaged

ZIP_MAGIC = b"PK\x03\x04"


@contextmanager
def open_archive(path: Path, kind: str) -> Iterator[ZipFile]:
    """An archive whose directory is within the limits. No member yields more than it declares."""
    with damaged(kind), ZipFile(path) as archive:
        members = archive.infolist()
        limits.TENSORS.check(len(members), "It")
        check_unpacked(sum(member.file_size for member in members), path)
        # Python unpacks the other methods with no bound on what one read may yield.
        if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in members):
            raise LabError("It is compressed by a method other than deflate. Save it again.")
        yield archive
