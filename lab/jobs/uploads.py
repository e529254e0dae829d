"""Uploaded files on the disk. Each is known by its content and by the box that it was put in."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple

MODEL_SUFFIX = ".onnx"
_PREFIX = "numerics-lab-"

Sent = Sequence[tuple[str, bytes]]  # the path that the browser gave each file, and its content


class Stored(NamedTuple):
    """One file's content, which stays on the disk while anything refers to it."""

    digest: str
    folder: TemporaryDirectory[str]

    @property
    def path(self) -> Path:
        return Path(self.folder.name, self.digest)


class Upload(NamedTuple):
    """What one box holds: a file, a folder, or a model with its data files."""

    name: str
    files: Mapping[str, Stored]  # by their paths, which start with `name` but for data files

    @property
    def data_files(self) -> list[str]:
        return [path for path in self.files if PurePosixPath(path).parts[0] != self.name]

    @staticmethod
    def of(sent: Sent) -> Upload:
        """One file, or those of a folder. Several of either go into one new folder."""
        files = _store(sent)
        roots = list(dict.fromkeys(PurePosixPath(path).parts[0] for path in files))
        if len(roots) == 1:
            return Upload(roots[0], files)
        name = f"{roots[0]} and {len(roots) - 1} more"
        return Upload(name, {f"{name}/{path}": stored for path, stored in files.items()})

    @staticmethod
    def of_model(sent: Sent, held: Upload | None) -> Upload:
        """Data files join the model in the box, and go with it when another takes its place.

        That holds for a model of the same bytes too, since two exports may differ only in data.
        """
        files: dict[str, Stored] = {}
        if held and not (is_model(held.name) and any(is_model(path) for path, _ in sent)):
            files |= held.files
        models = [position for position, (path, _) in enumerate(sent) if is_model(path)]
        if len(models) > 1:  # they were sent one after the other, so the last replaces the rest
            files, sent = {}, sent[models[-1] :]
        files |= _store(sent)
        return Upload(next(filter(is_model, files), next(iter(files))), files)


class Uploads:
    """What a page's boxes hold. It never changes, so its `id` stands for all of that."""

    def __init__(self, boxes: Mapping[str, Upload]) -> None:
        self.boxes = dict(sorted(boxes.items()))
        digests = [
            (box, sorted((path, stored.digest) for path, stored in upload.files.items()))
            for box, upload in self.boxes.items()
        ]
        self.id = hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:16]

    def path(self, box: str, name: str | None = None) -> str:
        """What a request calls the upload in a box, or one of its data files.

        That is the user's own name for it, unless one box's file could be taken for another's.
        """
        uploads, name = self.boxes.values(), name or self.boxes[box].name
        names = {upload.name.casefold() for upload in uploads}
        could_be_confused = len(names) < len(uploads) or any(u.data_files for u in uploads)
        return f"{box}/{name}" if could_be_confused and len(uploads) > 1 else name

    def paths(self) -> set[str]:
        """All that a request may name."""
        return {
            self.path(box, name)
            for box, upload in self.boxes.items()
            for name in (upload.name, *upload.data_files)
        }

    @contextmanager
    def laid_out(self) -> Iterator[str]:
        """A folder in which a run finds them. It has copies, as ONNX refuses linked data files."""
        with TemporaryDirectory(prefix=_PREFIX) as folder:
            for box, upload in self.boxes.items():
                place = Path(folder, self.path(box)).parent
                for name, stored in upload.files.items():
                    (place / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(stored.path, place / name)
            yield folder


def is_model(name: str) -> bool:
    return name.lower().endswith(MODEL_SUFFIX)


def _store(sent: Sent) -> dict[str, Stored]:
    folder, files = TemporaryDirectory(prefix=_PREFIX), {}
    for name, content in sent:
        digest = hashlib.sha256(content).hexdigest()
        Path(folder.name, digest).write_bytes(content)
        # No step of the path may lead out of the folder.
        steps = (re.sub(r"[\\\0:]|^~|^\.{0,2}$", "_", step) for step in name.split("/"))
        files["/".join(steps)] = Stored(digest, folder)
    return files
