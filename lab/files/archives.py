"""Zip archives, which `.npz` files, torch checkpoints and saved runs all are."""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from lab.errors import LabError
from lab.files import limits
from lab.files.layout import Array, check_unpacked, damaged

ZIP_MAGIC = b"PK\x03\x04"
APPENDED = "It holds more than one save, or stray bytes. Save one object to each file."

_END, _END_BYTES = b"PK\x05\x06", 22  # the last record of an archive, but for its comment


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
        with path.open("rb") as file:
            file.seek(-_END_BYTES - len(archive.comment), os.SEEK_END)
            if file.read(4) != _END or min((m.header_offset for m in members), default=0):
                raise LabError(APPENDED)
        yield archive


def stored_bytes(data: Array, member: ZipInfo) -> Array:
    """A member that is not compressed, as a view of the archive's bytes, if its checksum holds."""
    start = member.header_offset + 30
    start += sum(struct.unpack("<HH", data[start - 4 : start].tobytes()))  # its name and extras
    stored = data[start : start + member.file_size]
    # Torch can be told to write no checksums, and then writes 0.
    if member.CRC and zlib.crc32(stored.data) != member.CRC:
        raise LabError(f"It is damaged: {member.filename!r:.80} fails its CRC. Copy it again.")
    return stored
