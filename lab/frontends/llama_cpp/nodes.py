"""llama.cpp's nodes as dumps, and its metadata as the place of a fault."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lab.errors import LabError
from lab.files.gguf import open_gguf, shards_of
from lab.files.paths import as_path
from lab.files.reading import READERS, reading
from lab.frontends.llama_cpp.program import run_nodes
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.weights.audit import Audit
from lab.frontends.weights.configs import fix_of
from lab.frontends.weights.metadata import ROTARY_FACTORS, keys_of
from lab.results import Cause, Outcome

HOW_IT_RAN = "llama.cpp ran on the CPU, with an fp32 cache and without flash attention"

_VIEWS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "SET_ROWS", "CPY")
# Attention's inner nodes have the length of the padded cache. They are judged with `kqv_out`.
_INSIDE_ATTENTION = re.compile(r"kq(_soft_max|v)?-\d+")
_QUERY_OR_KEY = re.compile(r"([QK])cur(?:_\w+)?-(\d+)")


def is_gguf_model(candidate: Any) -> bool:
    """A GGUF file may also hold dumps, such as the logits that `llama-results` writes."""
    for file in _gguf_files(candidate) if isinstance(candidate, str | PathLike) else ():
        with reading(file):
            if any(name.endswith(".weight") for name in open_gguf(file).tensors):
                return True
    return False


def _gguf_files(model: str | PathLike[str]) -> list[Path]:
    """A file's shards, or those of a folder that holds no other tensors."""
    if not os.path.isdir(path := as_path(model)):  # noqa: PTH112 (it never raises)
        return shards_of(path) if path.suffix.lower() == ".gguf" else []
    suffixes = {file.suffix for file in path.rglob("*")} & READERS.keys()
    return sorted(path.glob("[!.]*.gguf")) if suffixes <= {".gguf", ".json", ".txt"} else []


def dumped_nodes(model: str | PathLike[str], inputs: Inputs, audit: Audit) -> dict[str, Tensor]:
    """By llama.cpp's names. The second node of a name is `name#2`."""
    dumps, uses, prompt = {}, Counter[str](), _prompt(inputs)
    _check_vocabulary(prompt, audit)
    if len(prompt) < 2 and any(name.endswith(".bias") for name in audit.candidate.tensors):
        raise LabError(
            "inputs: on one token, the nodes before and after a bias cannot be told apart. Give "
            "two or more."
        )
    for op, name, values in run_nodes(_gguf_files(model)[0], prompt):
        is_copy = op == "GET_ROWS" and name.startswith("node_")
        if op not in _VIEWS and not is_copy and not _INSIDE_ATTENTION.fullmatch(name):
            name = "result_rms" if name == "norm" else name  # it would pair with `model.norm`
            uses[name] += 1
            tensor = torch.from_numpy(values).squeeze(0)
            dumps[f"{name}#{uses[name]}" if uses[name] > 1 else name] = tensor
    return dumps


def in_reference_order(dumps: Mapping[str, Tensor], audit: Audit) -> dict[str, Tensor]:
    """Queries and keys with their rows as the source's weights have them, and heads first."""
    pieces = {f.piece.candidate.name: f.piece for w in audit.weights.values() for f in w.findings}

    def reordered(name: str, tensor: Tensor) -> Tensor:
        match = _QUERY_OR_KEY.match(name)
        piece = match and pieces.get(f"blk.{match[2]}.attn_{match[1].lower()}.weight")
        if not piece or tensor.ndim < 2:
            return tensor
        width = len(piece.lines)
        has_heads = tensor.shape[-1] < width == tensor.shape[-2:].numel()
        if piece.is_reordered and (has_heads or tensor.shape[-1] == width):
            columns = torch.from_numpy(piece.lines[piece.reference_lines.argsort()])
            tensor = tensor.reshape(-1, width)[:, columns].reshape(tensor.shape)
        return tensor.transpose(-3, -2).contiguous() if has_heads and tensor.ndim > 2 else tensor

    return {name: reordered(name, tensor) for name, tensor in dumps.items()}


def with_keys_named(outcome: Outcome, audit: Audit) -> Outcome:
    """A cause that is a setting of the file says which."""
    file, metadata = audit.candidate, audit.candidate.metadata
    architecture = metadata.get("general.architecture")

    def named(cause: Cause) -> Cause:
        if not architecture or cause in audit.wrong_settings.values():
            return cause
        for wrong in audit.wrong_settings.values():
            if wrong.name == cause.name:
                text = f"{cause.text}, and {wrong.text}"
                return cause.model_copy(update={"text": text, "fix": wrong.fix})
        if cause.name == "rotary_scaling":
            if ROTARY_FACTORS in file.tensors:
                return cause
            text = f"{cause.text}, and the file lacks {ROTARY_FACTORS}"
            fix = f"Write Llama 3's factors as that tensor, or set {architecture}.rope.scaling.*."
            return cause.model_copy(update={"text": text, "fix": fix})
        if not (keys := keys_of(cause, architecture)):
            return cause
        key = next((key for key in keys if key in metadata), keys[0])
        held = f"has {key} = {metadata[key]:.6g}" if key in metadata else f"lacks {key}"
        text = f"{cause.text}, and the file {held}"
        return cause.model_copy(update={"text": text, "fix": fix_of(key)})

    return outcome.model_copy(update={"causes": tuple(map(named, outcome.causes))})


def _check_vocabulary(prompt: list[int], audit: Audit) -> None:
    if table := audit.candidate.tensors.get("token_embd.weight"):
        size = audit.vocabularies[0] or table.shape[0]
        if beyond := [token for token in prompt if not 0 <= token < size]:
            raise LabError(
                f"inputs: {audit.candidate.label} has the token ids 0 to {size - 1}, and the "
                f"prompt has {beyond[0]}. Use the model's own tokenizer."
            )


def _prompt(inputs: Inputs) -> list[int]:
    whole = [t for t in inputs.tensors.values() if t.dtype in (torch.int64, torch.int32)]
    ids = inputs.tensors.get("input_ids", next(iter(whole), None))
    if ids is None or not ids.ndim or not 0 < ids.numel() == ids.shape[-1]:
        raise LabError("inputs: llama.cpp runs one prompt. Give its token ids, of shape [1, T].")
    padding = inputs.tensors.get("attention_mask")
    if padding is not None and not padding.all():
        raise LabError("inputs: llama.cpp takes no padding. Give the prompt's own tokens alone.")
    return [int(token) for token in ids.flatten()]
