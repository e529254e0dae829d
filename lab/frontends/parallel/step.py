"""What each rank saw of one step, and the files that hold it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lab.errors import LabError, first_line
from lab.files import atomic_write, read_tensors
from lab.frontends.pytorch.arguments import as_tensor

_FILE = re.compile(r"step-rank-(\d+)\.safetensors")
_MANIFEST = "step"  # in a file's metadata
_MOST_RANKS = 2**16


class Place(BaseModel):
    """Where in the model an activation was seen."""

    names: list[str] = Field(min_length=1)  # each layer that returned it gives it one
    layer: str  # the submodule that made it
    is_layer: bool = True  # whether a submodule returned it, and did not only receive it


class Manifest(BaseModel):
    """What a rank's file says besides its tensors."""

    model_config = ConfigDict(ser_json_inf_nan="constants")  # a loss may be NaN

    rank: int = Field(ge=0, lt=_MOST_RANKS)
    ranks: int = Field(ge=1, le=_MOST_RANKS)
    passes: list[dict[str, Place]] = []  # the activations of each forward pass, in order
    trained: list[str] = []  # the parameters that require a gradient
    unreduced: list[str] = []  # DTensor gradients that are declared to be partial sums still
    losses: list[float] = []  # each scalar that `backward` was called on
    # Of each parameter, the mean squares of the gradients that backward passes added, summed.
    added: dict[str, float] = {}
    narrow: Literal["bf16", "fp16"] | None = None  # seen in backward, if no forward pass was seen
    is_compiled: bool = False  # the model or a part of it, whose layers then cannot be seen
    max_norm: float | None = Field(default=None, gt=0)


@dataclass
class Rank:
    """One process. Its tensors are known by kind, pass and name: see `key`."""

    manifest: Manifest
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return self.manifest.rank

    def of_kind(self, kind: str, forward_pass: int = 0) -> dict[str, Tensor]:
        prefix = key(kind, "", forward_pass)
        return {k.removeprefix(prefix): t for k, t in self.tensors.items() if k.startswith(prefix)}


@dataclass(frozen=True)
class Step:
    """The ranks that were found, in order, and why the others were not."""

    ranks: list[Rank]
    missing: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.ranks[0].manifest.ranks

    @property
    def micro_batches(self) -> int:
        """On one rank, at most."""
        return max(max(len(r.manifest.passes), len(r.manifest.losses), 1) for r in self.ranks)

    @property
    def trains(self) -> bool:
        return any(rank.manifest.losses or rank.of_kind("gradient") for rank in self.ranks)


def key(kind: str, name: str, forward_pass: int = 0) -> str:
    """A pass has `input`, `activation` and `upstream`, and a parameter `gradient` and `sample`.

    A buffer that the step changed has `written`.
    """
    return f"{kind}/{forward_pass}/{name}"


def write_rank(rank: Rank, folder: Path) -> None:
    data = save(rank.tensors, {_MANIFEST: rank.manifest.model_dump_json()})
    atomic_write(folder / f"step-rank-{rank.number}.safetensors", data)


def rank_files(folder: str | PathLike[str]) -> list[Path]:
    """Those that `lab.recording` wrote there."""
    return [path for path in Path(folder).glob("step-rank-*") if _FILE.fullmatch(path.name)]


def read_step(folder: str | PathLike[str]) -> Step:
    """The latest run in a folder. An earlier one on more ranks may have left files beside it."""
    found, damaged = {}, {}
    for path in sorted(rank_files(folder), key=lambda path: path.stat().st_mtime_ns):
        try:
            found[path] = _read_rank(path)
        except LabError as error:
            damaged[int(re.findall(r"\d+", path.name)[0])] = str(error).rstrip(".")
    if not found:
        raise LabError(f"{folder} holds no rank that can be read. {next(iter(damaged.values()))}.")
    size = list(found.values())[-1].manifest.ranks
    ranks = {rank.number: rank for rank in found.values() if rank.manifest.ranks == size}
    missing = {
        f"rank {number}": damaged.get(number, "it left no recording in the folder")
        for number in range(size)
        if number not in ranks
    }
    notes = [
        f"{path.name} is of an earlier run on {rank.manifest.ranks} ranks, and was left out."
        for path, rank in found.items()
        if rank.manifest.ranks != size
    ]
    return Step([ranks[number] for number in sorted(ranks)], missing, tuple(notes))


def _read_rank(path: Path) -> Rank:
    tensors = {name: as_tensor(array) for name, array in read_tensors(path).items()}
    try:
        with safe_open(path, "pt") as file:
            manifest = Manifest.model_validate_json((file.metadata() or {}).get(_MANIFEST, ""))
    except (SafetensorError, ValidationError) as error:
        said = first_line(error)
        raise LabError(f"{path.name} was not written by lab.recording: {said}") from None
    return Rank(manifest, tensors)
