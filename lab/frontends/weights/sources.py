"""The tensors of a module, a dict, a file or a folder, none of them decoded yet."""

import json
import mmap
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lab.errors import LabError, first_line
from lab.files import limits, trees
from lab.files.gguf import open_gguf, shards_of
from lab.files.layout import Array, get_dtype, listed
from lab.files.paths import as_path
from lab.files.reading import read_contents, reading
from lab.frontends.weights.grids import gguf_grid
from lab.frontends.weights.packed import FAMILIES, Config
from lab.frontends.weights.stored import Stored
from lab.frontends.weights.subclasses import from_subclass, is_quantised

# A layer's name, and then one of its tensors. bitsandbytes nests its own under the weight's name.
_PART = re.compile(r"(.*?)((?<![^./])weight\.(?:absmax|quant_|nested_).*|[^./]*)", re.DOTALL)
_SHARD = re.compile(r"-\d+-of-\d+")
_MODEL_FILES = ("*.safetensors", "*.gguf", "pytorch_model*.bin")  # the first that a folder has


@dataclass
class Checkpoint:
    """One side of an audit."""

    label: str
    tensors: dict[str, Stored] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # a GGUF file's
    config: dict[str, Any] = field(default_factory=dict)  # a transformers model's
    # What loaders are told of the codes, by the name of each config. The first decodes them here.
    quantisation: dict[str, Config] = field(default_factory=dict)
    is_saved: bool = False  # whether it lies in files, which a loader has yet to read
    classes: set[type | str] = field(default_factory=set)  # whose code reads it, if that is known
    unread: dict[str, str] = field(default_factory=dict)  # why, for each that could hold weights

    def add(self, tensors: Iterable[Stored]) -> None:
        for tensor in tensors:
            if tensor.name in self.tensors:
                raise LabError(
                    f"{self.label} has two tensors named {tensor.name!r}. Give one model."
                )
            self.tensors[tensor.name] = tensor


def open_checkpoint(source: Any, side: str) -> Checkpoint:
    """`side` is "candidate" or "reference", for messages and as the label of a Python object."""
    if isinstance(source, Checkpoint):
        return source
    if isinstance(source, str | os.PathLike):
        checkpoint = _from_path(as_path(source))
    else:
        checkpoint = _from_objects(source, side)
    if not checkpoint.tensors:
        raise LabError(f"{side}: it holds no weights. Give a module, a dict, a file or a folder.")
    return checkpoint


def _from_objects(source: Any, side: str) -> Checkpoint:
    def inside(node: Any) -> Any:
        if hasattr(node, "get_submodule"):
            from lab.frontends.pytorch.offloading import state_dict_of  # it loads torch

            return state_dict_of(node)
        return node.state_dict() if hasattr(node, "state_dict") else node

    leaves = {n: t for n, t in trees.leaves(source, inside).items() if hasattr(t, "shape")}
    arrays = {n: _as_array(t, n) for n, t in leaves.items() if not is_quantised(t)}
    config = _config_of(source)
    quantisation = _quantisation(config) or _mlx_quantisation(source)
    tensors = _assembled(arrays, quantisation)
    tensors += [from_subclass(name, t) for name, t in leaves.items() if name not in arrays]
    position = {name: at for at, name in enumerate(leaves)}
    checkpoint = Checkpoint(
        side, config=config, quantisation=quantisation, classes=_classes(source)
    )
    checkpoint.add(sorted(tensors, key=lambda tensor: position[tensor.name]))
    return checkpoint


def _as_array(leaf: Any, name: str) -> Array:
    mx = sys.modules.get("mlx.core")
    if mx and isinstance(leaf, mx.array) and leaf.dtype == mx.bfloat16:  # which NumPy lacks
        return np.array(leaf.view(mx.uint16)).view(get_dtype("bfloat16"))
    return trees.to_array(leaf, name)


def _mlx_quantisation(source: Any) -> dict[str, Config]:
    """The format of each quantised layer of an MLX module, as mlx-lm's config would give it."""
    is_mlx = isinstance(source, getattr(sys.modules.get("mlx.nn"), "Module", ()))
    if not is_mlx:
        return {}
    layers = {
        name: {"bits": layer.bits, "group_size": layer.group_size}
        for name, layer in source.named_modules()
        if {"bits", "group_size"} <= vars(layer).keys()
    }
    return {"quantization": layers} if layers else {}


def _config_of(source: Any) -> dict[str, Any]:
    config: Any = getattr(source, "config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    return dict(settings) if isinstance(settings, Mapping) else {}


def _classes(source: Any) -> set[type | str]:
    """Those of a torch module and of its parts that have weights, but for its linear layers.

    Quantisers replace those. A class of transformers' goes by its name, as in a config.json.
    """
    parts = source.modules() if hasattr(source, "named_parameters") else ()
    kinds = {
        type(part)
        for part in parts
        if part is source or ("Linear" not in type(part).__name__ and [*part.parameters()])
    }
    return {kind.__name__ if "transformers" in kind.__module__ else kind for kind in kinds}


def _from_path(path: Path) -> Checkpoint:
    folder = path if os.path.isdir(path) else path.parent  # noqa: PTH112 (it never raises)
    checkpoint = Checkpoint(path.absolute().name, is_saved=True)
    arrays: dict[str, Array] = {}
    mapped: list[Array] = []
    for file in _files(path):
        if file.suffix.lower() == ".gguf":
            mapped += _add_gguf(checkpoint, file)
            continue
        contents = read_contents(file)
        if twice := [name for name in contents.tensors if name in arrays]:
            raise LabError(f"{path} holds {listed(twice, 1)} in two files. Give one model's file.")
        arrays |= contents.tensors
        checkpoint.unread |= {name: each.reason for name, each in contents.unread.items()}
    if arrays:
        config = checkpoint.config = _settings(folder / "config.json")
        # A file that lies beside its source's config.json may be meant for another engine.
        if path == folder and isinstance(stated := config.get("architectures"), list):
            checkpoint.classes.update(map(str, stated))
        checkpoint.quantisation = _quantisation(config) | _quantisation_files(folder)
        checkpoint.add(_assembled(arrays, checkpoint.quantisation))
    release = _releaser([*mapped, *arrays.values()])
    for tensor in checkpoint.tensors.values():
        tensor.on_release = release
    return checkpoint


def _files(path: Path) -> list[Path]:
    """A model's own files, if the folder has them. Otherwise all that it holds counts."""
    if not os.path.isdir(path):  # noqa: PTH112 (unlike Path.is_dir, it never raises)
        return shards_of(path)
    for pattern in _MODEL_FILES:
        files = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        main = [file for file in files if _SHARD.sub("", file.stem) == "model"]
        if files:
            return list(dict.fromkeys(each for file in main or files for each in shards_of(file)))
    return [path]


def _add_gguf(checkpoint: Checkpoint, path: Path) -> list[Array]:
    with reading(path):
        metadata, tensors = open_gguf(path)
    checkpoint.metadata |= metadata
    is_weighted = "quantize.imatrix.file" in checkpoint.metadata
    for name, tensor in tensors.items():
        if not tensor.data.size:
            continue
        if not tensor.is_quantised:
            stored = Stored.plain(name, tensor.data)
            if stored.grid.format:
                stored.grid = replace(stored.grid, name=tensor.type)
            checkpoint.add([stored])
        elif grid := gguf_grid(tensor.type, has_importance_matrix=is_weighted):
            checkpoint.add([Stored(name, tensor.shape, grid, tensor.shape[-1], tensor.decode)])
        else:
            checkpoint.unread[name] = f"The step of {tensor.type} is not known."
    return [tensor.data for tensor in tensors.values()]


def _settings(path: Path) -> dict[str, Any]:
    """Those of a JSON file, which need not exist."""
    if not path.is_file():
        return {}
    with reading(path):
        limits.TEXT_BYTES.check(path.stat().st_size, "It")
        try:
            settings = json.loads(path.read_bytes())
        except ValueError as error:
            raise LabError(f"It is no valid JSON: {first_line(error)}.") from None
    return settings if isinstance(settings, dict) else {}


def _quantisation(config: Config) -> dict[str, Config]:
    of_mlx = config.get("quantization")
    if isinstance(of_mlx, Mapping) and {"bits", "group_size"} <= of_mlx.keys():
        return {"quantization": of_mlx}
    for section in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            settings = section.get(key) if isinstance(section, Mapping) else None
            if settings and isinstance(settings, Mapping):
                return {key: settings}
    return {}


def _quantisation_files(folder: Path) -> dict[str, Config]:
    """Those that the loaders of GPTQ, AWQ and ModelOpt read in place of config.json."""
    found: dict[str, Config] = {
        name: _settings(folder / f"{name}.json") for name in ("quantize_config", "quant_config")
    }
    if isinstance(inner := _settings(folder / "hf_quant_config.json").get("quantization"), dict):
        found["hf_quant_config"] = {"quant_method": "modelopt"} | inner
    return {name: settings for name, settings in found.items() if settings}


def _assembled(arrays: Mapping[str, Array], configs: Mapping[str, Config]) -> list[Stored]:
    """Each packed weight as one tensor, and every other array as it is."""
    layers: dict[str, dict[str, Array]] = defaultdict(dict)
    for name, array in arrays.items():
        if array.size and (match := _PART.fullmatch(name)):
            layers[match[1]][match[2]] = array
    tensors, config = [], next(iter(configs.values()), {})
    for layer, parts in layers.items():
        every_part = dict(parts)
        try:
            if weight := next(
                filter(None, (read(layer, parts, config) for read in FAMILIES)), None
            ):
                weight.read(np.array([0, weight.size // weight.width - 1]))
                weight.packing = weight.packing and weight.packing._replace(parts=every_part)
                tensors.append(weight)
        except LabError:
            raise
        except (ValueError, LookupError, TypeError, ArithmeticError) as error:
            raise LabError(
                f"The codes, scales and zero points of {layer.rstrip('.') or 'the weight'} do not "
                f"belong together ({first_line(error)}). Export it again."
            ) from None
        tensors += [Stored.plain(layer + part, array) for part, array in parts.items()]
    return tensors


def _releaser(arrays: Iterable[Any]) -> Callable[[], None]:
    """Drops the pages of our mapped files, which would otherwise add up to the whole checkpoint."""
    maps = {}
    for owner in arrays:
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap) and hasattr(owner, "madvise"):
            maps[id(owner)] = owner
    return partial(_drop_pages, list(maps.values()))


def _drop_pages(maps: list[mmap.mmap]) -> None:
    for each in maps:
        each.madvise(mmap.MADV_DONTNEED)
