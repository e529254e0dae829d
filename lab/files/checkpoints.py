"""Torch's `.pt` and `.pth`, weights only. Torch is loaded when one is opened."""

import pickle
import pickletools
import re
import warnings
from pathlib import Path
from typing import IO, Any

from lab.errors import LabError
from lab.files import layout, limits, trees
from lab.files.archives import ZIP_MAGIC, open_archive
from lab.files.layout import Contents, Hints
from lab.formats.arrays import is_tensor

LEGACY_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_KIND = "a torch checkpoint"
_CURE = "Save tensors alone, as with torch.save(model.state_dict(), path)."

# Torch trusts these, but a few bytes of pickle could call them to fill the memory.
_GREEDY = re.compile(r"\w+ bytearray|torch\S* \w+Tensor|torch.storage TypedStorage")


def read_checkpoint(path: Path, hints: Hints) -> Contents:
    """Every tensor, under a dotted name. Plain values such as an epoch number are left out."""
    _check_before_loading(path)
    found = trees.leaves(_load(path))
    tensors = {name: leaf for name, leaf in found.items() if is_tensor(leaf)}
    with layout.damaged(_KIND):
        for name, tensor in tensors.items():
            layout.check_shape(tensor.shape, repr(name) if name else "The tensor")
        # A stride of zero, or many views of one storage, can stand for far more than is stored.
        layout.check_unpacked(sum(t.numel() * t.element_size() for t in tensors.values()), path)
        contents = Contents({name: trees.to_array(t, name) for name, t in tensors.items()})
    if others := [name for name in found if name not in tensors]:
        contents.notes.append(f"Left out, since they are not tensors: {layout.listed(others)}.")
    return contents


def _check_before_loading(path: Path) -> None:
    with path.open("rb") as file, layout.damaged(_KIND):
        start = file.read(len(LEGACY_MAGIC))
        if not start.startswith(ZIP_MAGIC):
            if start != LEGACY_MAGIC:
                raise LabError(f"It was not written by torch.save. {_CURE}")
            file.seek(0)
            for _ in range(4):  # the magic number, a version, facts on the system, the content
                _check_pickle(file)
            return
    with open_archive(path, _KIND) as archive:
        for member in archive.infolist():
            if member.filename.endswith("/constants.pkl"):
                raise LabError(f"It is a TorchScript program, which could run code. {_CURE}")
            if member.filename.lower().endswith("/data.pkl"):
                with archive.open(member) as file:
                    _check_pickle(file)


def _check_pickle(file: IO[bytes]) -> None:
    for count, (op, argument, _) in enumerate(pickletools.genops(file)):
        if op.name == "GLOBAL" and _GREEDY.fullmatch(str(argument)):
            raise LabError(f"It holds a {str(argument).replace(' ', '.')}. {_CURE}")
        if count % 4096 == 0:  # a tensor takes about 30 steps
            limits.TENSORS.check(count // 64, "Its pickle")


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
            raise LabError(f"It holds {held}, and loading that could run code. {_CURE}") from None
