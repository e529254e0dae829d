"""The files of SGLang's dumper, as the ranks of a step.

Each holds one `{"value", "meta"}`, and has tags for a name, as in
`step=0___rank=1___dump_index=7___name=x.pt`.
"""

from __future__ import annotations

from collections import Counter
from os import PathLike
from pathlib import Path

from torch import Tensor

from lab.errors import LabError, LimitError
from lab.files import Hints, limits
from lab.files.checkpoints import read_checkpoint
from lab.files.reading import reading
from lab.frontends.parallel.step import Manifest, Place, Rank, Step, key
from lab.frontends.pytorch.arguments import as_tensor

_NUMBERS = ("step", "rank", "dump_index")


def dump_files(folder: str | PathLike[str]) -> dict[Path, dict[str, str]]:
    """Each dump in the folder, with its tags."""
    found = {}
    for path in Path(folder).glob("*dump_index=*.pt"):
        tags = dict(part.partition("=")[::2] for part in path.stem.split("___"))
        if "name" in tags and all(tags.get(tag, "").isdecimal() for tag in _NUMBERS):
            found[path] = tags
    return found


def read_sglang(folder: str | PathLike[str]) -> Step:
    """Each of its steps is a pass: the prompt, then each token that was decoded."""
    files = dump_files(folder)
    limits.TENSORS.check(len(files), f"The folder {folder}")
    steps = sorted({int(tags["step"]) for tags in files.values()})
    size = 1 + max(int(tags["rank"]) for tags in files.values())
    limits.TENSORS.check(size * len(steps), f"The ranks and steps in {folder}")
    ranks: dict[int, Rank] = {}
    missing, calls = {}, Counter[tuple[int, int, str]]()
    for path in sorted(files, key=lambda path: [int(files[path][tag]) for tag in _NUMBERS]):
        tags = files[path]
        number, position = int(tags["rank"]), steps.index(int(tags["step"]))
        if number not in ranks:
            ranks[number] = Rank(Manifest(rank=number, ranks=size, passes=[{} for _ in steps]))
        if tags.get("recompute_status") == "recompute":
            continue
        try:
            values = _values(path)
        except LimitError:
            raise
        except LabError as error:
            missing[path.name] = str(error).removeprefix(f"{path}: ").rstrip(".")
            continue
        for suffix, tensor in values.items():
            name = _name(tags) + suffix
            calls[number, position, name] += 1
            count = calls[number, position, name]
            _add(ranks[number], position, name if count == 1 else f"{name}#{count}", tensor)
    absent = {f"rank {n}": "it left no dump in the folder" for n in range(size) if n not in ranks}
    return Step([ranks[number] for number in sorted(ranks)], missing | absent)


def _name(tags: dict[str, str]) -> str:
    name = tags["name"].replace("non_intrusive__", "")
    layer = tags.get("layer_id")
    return name if layer is None or f".{layer}." in name else f"{name}-{layer}"


def _values(path: Path) -> dict[str, Tensor]:
    """By their place in the value, which may be a tuple of tensors or hold none."""
    with reading(path):
        contents = read_checkpoint(path, Hints())
        for unread in contents.unread.values():
            raise LabError(unread.reason)
    return {
        name.removeprefix("value"): as_tensor(array)
        for name, array in contents.tensors.items()
        if not name.startswith("meta.")
    }


def _add(rank: Rank, position: int, name: str, tensor: Tensor) -> None:
    if name.startswith("grad__param__"):
        rank.tensors[key("gradient", name.removeprefix("grad__param__"))] = tensor
    elif name.startswith("grad__"):
        rank.tensors[key("upstream", name.removeprefix("grad__"), position)] = tensor
    elif name.partition("#")[0] == "loss" and tensor.numel() == 1:
        rank.manifest.losses.append(float(tensor))
    elif tensor.ndim and not name.startswith("param__"):
        rank.manifest.passes[position][name] = Place(names=[name], layer=name)
        rank.tensors[key("activation", name, position)] = tensor
