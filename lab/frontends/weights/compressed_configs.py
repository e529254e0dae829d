"""The config of compressed-tensors: the scheme that it gives each layer, and what that claims."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lab.formats import get_format
from lab.frontends.weights import grids, names
from lab.frontends.weights.claims import (
    MISSING,
    UNREADABLE,
    Claim,
    Claims,
    Layer,
    bits_claim,
    choice_claim,
    has_blocks,
    order_claim,
    scales_of,
    storage_of,
    symmetry_claim,
    unknown_reading,
)
from lab.frontends.weights.declared import with_bits
from lab.frontends.weights.packed import Config, fit_in
from lab.frontends.weights.sources import Checkpoint
from lab.frontends.weights.stored import Family, Packing, Stored

_EXPERTS = re.compile(r"(.*experts)\.(?:gate_)?(\w+_proj)")
_BYTE_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
COMPRESSED_FORMATS = {
    Family.PACKED: ("pack-quantized",),
    Family.NVFP4: ("nvfp4-pack-quantized",),
    Family.MXFP4: ("mxfp4-pack-quantized",),
    Family.INT8: _BYTE_FORMATS,
    Family.FP8: _BYTE_FORMATS,
}
_KNOWN_FORMATS = ("dense", *(name for each in COMPRESSED_FORMATS.values() for name in each))


def as_configured(candidate: Checkpoint) -> Checkpoint:
    """With the formats that only compressed-tensors' config tells.

    Those are of narrow codes in whole bytes, and of the experts that transformers decodes and
    stacks as it loads them.
    """
    config, tensors = next(iter(candidate.quantisation.values()), {}), dict(candidate.tensors)
    is_decoded = not candidate.is_saved and config.get("quantization_status") == "compressed"
    for name, tensor in tensors.items() if "config_groups" in config else ():
        with suppress(*UNREADABLE):  # `compare_configs` reports a config that cannot be read
            if tensor.packing and (weights := _weights(Layer(tensor, config, candidate))):
                tensors[name] = with_bits(tensor, weights.get("num_bits", 8))
            elif is_decoded and len(tensor.shape) == 3 and (stack := _EXPERTS.fullmatch(name)):
                first = replace(tensor, name=f"{stack[1]}.0.{stack[2]}.weight")
                tensors[name] = _as_decoded(tensor, _weights(Layer(first, config, candidate)))
    return replace(candidate, tensors=tensors)


def _weights(layer: Layer) -> Config:
    """The settings by which compressed-tensors quantises its weight, if it does."""
    scheme = _scheme(layer)
    is_ignored = any(_is_named(layer, target) for target in layer.config.get("ignore") or ())
    return (not is_ignored and isinstance(scheme, Mapping) and scheme.get("weights")) or {}


def _as_decoded(tensor: Stored, weights: Config) -> Stored:
    if not (weights and (dtype := tensor.grid.format)):
        return tensor
    bits, size = weights.get("num_bits", 8), max(weights.get("group_size") or 0, 0)
    is_reordered = weights.get("actorder") in ("group", "dynamic")
    rows, columns = weights.get("block_structure") or (1, 0 if is_reordered else size)
    rows = tensor.shape[1] if weights.get("strategy") == "tensor" else rows
    block = int(rows), int(columns) if columns < tensor.width else 0
    if weights.get("type") == "float":
        grid = grids.floats(get_format("e2m1" if bits == 4 else "e4m3"), block, dtype)
    else:
        grid = grids.integers(bits, block, dtype)
    return replace(tensor, grid=replace(grid, calibrated=True))


def _is_named(layer: Layer, target: str) -> bool:
    return layer.matches(target[3:]) if target.startswith("re:") else target in layer.spellings


def _scheme(layer: Layer) -> Any:
    """That of compressed-tensors' first target: a name, or else a pattern, or else the class."""
    schemes = {
        target: scheme
        for scheme in (layer.config.get("config_groups") or {}).values()
        for target in (scheme.get("targets", ()) if isinstance(scheme, Mapping) else scheme)
    }
    named = sorted((t for t in schemes if _is_named(layer, t)), key=lambda t: ("re:" in t, t))
    kind = "Embedding" if names.is_embedding(layer.tensor.name) else "Linear"
    return schemes.get(named[0] if named else kind)


def compressed_choice(layer: Layer) -> Claims:
    config, packing, scheme = layer.config, layer.tensor.packing, _scheme(layer)
    status = layer.setting(config, "quantization_status", "initialized")
    if packing is None and status != "compressed":
        return  # its weights stay floats until they are compressed
    if any(_is_named(layer, target) for target in config.get("ignore") or ()):
        yield choice_claim(layer, "ignore", False)
    elif scheme is None or (isinstance(scheme, Mapping) and not scheme.get("weights")):
        yield choice_claim(layer, "config_groups", False)
    elif not isinstance(scheme, Mapping):
        yield Claim("config_groups", scheme, None, "the lab does not read schemes by their names")
    elif packing:
        holds = status in (MISSING, "compressed")
        yield Claim("quantization_status", status, holds, storage_of(layer.tensor))
        yield from _compressed_format(layer, packing, scheme)
        yield from _activations(packing, scheme.get("input_activations") or {"dynamic": True})
    elif (scheme.get("format") or config.get("format")) != "dense":
        yield choice_claim(layer, "ignore", True)
    if config.get("transform_config"):
        yield Claim("transform_config", None, None, "the lab does not apply a loader's rotations")


def _compressed_format(layer: Layer, packing: Packing, scheme: Config) -> Claims:
    """A group's own format comes before the whole config's, in the loaders that read it."""
    formats, whole = COMPRESSED_FORMATS[packing.family], layer.config.get("format")
    format = scheme.get("format") or whole
    open_to_any = None, "mixed-precision"
    claim = Claim("format", format, format in (*formats, *open_to_any), storage_of(layer.tensor))
    yield claim.doubted(unknown_reading(format), is_certain=format in _KNOWN_FORMATS)
    if whole not in (*formats, *open_to_any):
        reason = "it contradicts the codes and their group's format, and loaders may follow either"
        yield Claim("format", whole, None, reason)
    yield Claim("format", format, "weight_scale" in packing.parts, "has no weight_scale")


def _activations(packing: Packing, settings: Config) -> Claims:
    """A loader leaves a static scale that it cannot find uninitialised."""
    dynamic, is_symmetric = settings.get("dynamic", False), settings.get("symmetric", True)
    if dynamic is True:
        return
    part = "input_global_scale" if dynamic == "local" else "input_scale"
    yield Claim("input_activations.dynamic", dynamic, part in packing.parts, f"has no {part}")
    key, zeros = "input_activations.symmetric", packing.parts.get("input_zero_point")
    if zeros is None:
        yield Claim(key, is_symmetric, bool(is_symmetric), "has no input_zero_point")
    else:
        yield Claim(
            key, is_symmetric, not (is_symmetric and zeros.any()), "has an input_zero_point"
        )


def compressed_layout(layer: Layer, packing: Packing) -> Claims:
    scheme, tensor = _scheme(layer), layer.tensor
    if not (weights := isinstance(scheme, Mapping) and scheme.get("weights")):
        return
    bits, kind = weights.get("num_bits", 8), weights.get("type", "int")
    is_float = bool(tensor.grid.relative)
    is_same_kind = str(getattr(kind, "value", kind)).lower() == ("float" if is_float else "int")
    yield Claim("type", kind, is_same_kind, f"is {tensor.grid.name}")
    if not (packing.family is Family.INT8 and bits < 8 and fit_in(packing.parts["weight"], bits)):
        yield bits_claim(layer, "num_bits", bits)
    is_symmetric, zeros = weights.get("symmetric", True), packing.parts.get("weight_zero_point")
    yield symmetry_claim(packing, "symmetric", is_symmetric, bool(is_symmetric))
    if not is_symmetric and packing.family not in (Family.NVFP4, Family.MXFP4):
        yield Claim("symmetric", is_symmetric, zeros is not None, "has no weight_zero_point")
    dynamic = weights.get("dynamic", False)
    reason = f"{layer.name} has stored scales, which a loader of dynamic weights may not read"
    yield Claim("dynamic", dynamic, None if dynamic else True, reason)
    order = weights.get("actorder")
    yield order_claim(layer, "actorder", order, order in (True, "group", "dynamic"))
    if len(tensor.shape) == 2:
        yield from _strategy(layer, packing, weights)


def _strategy(layer: Layer, packing: Packing, weights: Config) -> Claims:
    tensor, size, fact = layer.tensor, weights.get("group_size"), scales_of(layer.tensor)
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.get("strategy") or implied
    if strategy in ("group", "tensor_group"):
        yield Claim("group_size", size, has_blocks(tensor, 1, size or 0), fact)
        is_global = "weight_global_scale" in packing.parts
        fact = f"has {'a' if is_global else 'no'} weight_global_scale"
        yield Claim("strategy", strategy, is_global == (strategy == "tensor_group"), fact)
    elif strategy == "block":
        block = weights.get("block_structure") or (0, 0)
        sizes = map(int, block.split("x")) if isinstance(block, str) else block
        yield Claim("block_structure", block, has_blocks(tensor, *sizes), fact)
    else:
        rows = {"tensor": tensor.shape[0], "channel": 1}.get(strategy, 0)
        claim = Claim("strategy", strategy, has_blocks(tensor, rows, tensor.width), fact)
        yield claim.doubted(unknown_reading(strategy), is_certain=rows > 0)
        yield Claim("group_size", size, implied != "group", fact)
    zeros = packing.parts.get("weight_zero_point")
    is_packed = "weight_packed" in packing.parts and strategy in ("group", "channel")
    if is_packed and zeros is not None and not weights.get("symmetric", True):
        reason = f"{layer.name} has zero points that are not packed, as only older loaders expect"
        yield Claim("format", "pack-quantized", zeros.dtype == np.int32 or None, reason)
