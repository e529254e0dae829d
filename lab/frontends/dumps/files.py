"""Recording a model's activations, and reading those that some engine wrote out."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from lab.engine.tape.taps import Tap, numbered
from lab.files import atomic_write, trees
from lab.files.layout import Array, Contents
from lab.files.paths import as_path
from lab.frontends.dumps.stock import read_with_logits
from lab.frontends.pytorch.arguments import Inputs, as_tensor
from lab.frontends.pytorch.candidate import Candidate

Dumps = Mapping[str, Any] | str | PathLike[str]
_ORDER = "order"  # in a file's metadata, since safetensors sorts its tensors by name


def recorded(model: Callable[..., Any], inputs: Inputs) -> dict[str, Tensor]:
    """A model's taps in the order of their making, under each of their names, and its outputs."""
    run = Candidate(model, inputs, seed=0).run({}, None, [])
    joined = {part for tap in run.taps for part in tap.parts}
    is_module = isinstance(model, torch.nn.Module)
    taps = numbered([t for t in run.taps if not (t in joined or (is_module and _is_operand(t)))])
    outputs = {name: tap for name, tap in run.output_taps.items() if name not in run.outputs.extras}
    return {name.lstrip("."): tap.value for name, tap in (taps | outputs).items()}


def _is_operand(tap: Tap) -> bool:
    """Whether it goes into the one function of a lone layer. No submodule shows that either."""
    return (
        not tap.is_result
        and tap.frame.is_leaf
        and tap.frame.calls.total() == 1
        and not tap.frame.parent
    )


def write_dumps(tensors: Mapping[str, Tensor], path: str | PathLike[str]) -> None:
    atomic_write(
        path,
        save(
            {name: tensor.clone() for name, tensor in tensors.items()},
            {_ORDER: json.dumps(list(tensors))},
        ),
    )


def read_dumps(source: Dumps) -> tuple[dict[str, Tensor], Contents]:
    """The tensors in their likeliest order of making, and what is known of the reading."""
    if not isinstance(source, str | PathLike):
        found = {
            name or "output": trees.to_array(t, name) for name, t in trees.leaves(source).items()
        }
        return {name: as_tensor(array) for name, array in found.items()}, Contents()
    contents = read_with_logits(as_path(source))
    names = sorted(contents.tensors, key=_natural)
    if Path(source).suffix == ".safetensors":
        with safe_open(source, "pt") as file:
            order = (file.metadata() or {}).get(_ORDER, "")
        names.sort(key=lambda name: order.find(json.dumps(name)))
    elif Path(source).is_file():
        names = list(contents.tensors)
    return {name: _in_place(contents.tensors[name]) for name in names}, contents


def _in_place(array: Array) -> Tensor:
    """The array's own memory where torch can take it, so that a mapped file stays on the disk."""
    dtype, flags = getattr(torch, array.dtype.name, None), array.flags
    is_plain = flags.c_contiguous and flags.aligned and flags.writeable and array.dtype.isnative
    if not (is_plain and isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        return as_tensor(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def _natural(name: str) -> list[object]:
    """Layer 2 before layer 10."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
