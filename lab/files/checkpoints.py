"""Torch's `.pt` and `.pth`, weights only. Torch is loaded when one is opened."""

import io
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

from lab.errors import LabError
from lab.files import layout, limits, trees
from lab.files.archives import ZIP_MAGIC, open_archive
from lab.files.layout import Contents, Hints
from lab.files.pickles import CURE, Rehearsal
from lab.formats.arrays import is_tensor

LEGACY_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_KIND = "a torch checkpoint"


def read_checkpoint(path: Path, hints: Hints) -> Contents:
    """Every tensor, under a dotted name. Plain values such as an epoch number are left out."""
    _rehearse(path)
    found = trees.leaves(_load(path))
    tensors = {name: leaf for name, leaf in found.items() if is_tensor(leaf)}
    with layout.damaged(_KIND):
        for name, tensor in tensors.items():
            layout.check_shape(tensor.shape, repr(name) if name else "The tensor")
        # A sparse tensor, or one under many names, can stand for far more than is stored.
        layout.check_unpacked(sum(t.numel() * t.element_size() for t in tensors.values()), path)
        contents = Contents({name: trees.to_array(t, name) for name, t in tensors.items()})
    if others := [name for name in found if name not in tensors]:
        contents.notes.append(f"Left out, since they are not tensors: {layout.listed(others)}.")
    return contents


def _rehearse(path: Path) -> None:
    with path.open("rb") as file, layout.damaged(_KIND):
        start = file.read(len(LEGACY_MAGIC))
        if not start.startswith(ZIP_MAGIC):
            if start != LEGACY_MAGIC:
                raise LabError(f"It was not written by torch.save. {CURE}")
            file.seek(0)
            rehearsal = Rehearsal(path, path.stat().st_size)
            # The magic number, a version, facts on the system, the content, the storages' keys.
            *_, stored = (rehearsal.load(file) for _ in range(5))
            if set(stored) != set(rehearsal.storages):  # torch would give uninitialised memory
                raise ValueError("a tensor has no data")
            return
    with open_archive(path, _KIND) as archive:
        members = archive.infolist()
        if any(member.filename.endswith("/constants.pkl") for member in members):
            raise LabError(f"It is a TorchScript program, which could run code. {CURE}")
        rehearsal = Rehearsal(path, sum(member.file_size for member in members))
        for member in members:
            if member.filename.lower().endswith("/data.pkl"):
                limits.TEXT_BYTES.check(member.file_size, "Its pickle")
                rehearsal.load(io.BytesIO(archive.read(member)))


def _load(path: Path) -> Any:
    import torch

    with layout.damaged(_KIND), warnings.catch_warnings(action="ignore"):
        try:
            # Said outright, since an environment variable can turn the default off.
            with torch.sparse.check_sparse_tensor_invariants():
                return torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            culprit = re.search(r"GLOBAL ([\w.]+)", str(error))
            held = f"a pickled {culprit[1]}" if culprit else "pickled objects"
            raise LabError(f"It holds {held}, and loading that could run code. {CURE}") from None
