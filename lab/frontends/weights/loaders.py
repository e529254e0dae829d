"""What a quantisation config tells a loader of each layer, held against how that layer is stored.

The audit decodes codes by their names and shapes, but a loader follows the config. Where the two
disagree, the loader fails or gets other weights than those that were judged.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lab.errors import first_line
from lab.formats import get_format
from lab.frontends.weights import grids, names
from lab.frontends.weights.declared import with_bits
from lab.frontends.weights.packed import Config, fit_in, gptq_format
from lab.frontends.weights.sources import Checkpoint
from lab.frontends.weights.stored import Family, Packing, Stored
from lab.results import Cause, Entry
from lab.results.ledger import Waivers

_FIX = "Save the config with which the weights were quantised."
_MISSING = object()
_EXPERTS = re.compile(r"(.*experts)\.(?:gate_)?(\w+_proj)")
_BYTE_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized")
_COMPRESSED_FORMATS = {
    Family.PACKED: ("pack-quantized",),
    Family.NVFP4: ("nvfp4-pack-quantized",),
    Family.MXFP4: ("mxfp4-pack-quantized",),
    Family.INT8: _BYTE_FORMATS,
    Family.FP8: _BYTE_FORMATS,
}
_KNOWN_FORMATS = ("dense", *(name for each in _COMPRESSED_FORMATS.values() for name in each))
_UNREADABLE = (TypeError, AttributeError, ValueError, ArithmeticError, re.error)
# The layers that every loader builds as linear ones, under the names that they are saved with.
_PLAINLY_LINEAR = re.compile(
    r"(.*\.(self_attn|mlp)\.)?(q|k|v|o|qkv|gate|up|down|gate_up)_proj|(.*\.)?lm_head"
)


class Claim(NamedTuple):
    """One setting, as it applies to one layer."""

    key: str
    value: Any
    holds: bool | None  # None if the lab cannot tell
    fact: str  # what the layer has instead, or else why the lab cannot tell

    def doubted(self, reason: str, *, is_certain: bool = False) -> "Claim":
        """A contradiction that some loader may get past is left open."""
        is_settled = self.holds is not False or is_certain
        return self if is_settled else self._replace(holds=None, fact=reason)


@dataclass(frozen=True)
class Layer:
    """A linear layer of a checkpoint, under one config."""

    tensor: Stored
    config: Config
    checkpoint: Checkpoint

    @property
    def name(self) -> str:
        return names.layer(self.tensor.name).rstrip(".")

    @property
    def is_head(self) -> bool:
        return self.name.rpartition(".")[2] == "lm_head"

    @property
    def spellings(self) -> list[str]:
        """transformers saves a multimodal model's layers under other prefixes than it loads."""
        if not {"text_config", "vision_config"} & self.checkpoint.config.keys():
            return [self.name]
        inner = re.sub(r"^(model\.|language_model\.)+", "", self.name)
        prefixes = "", "model.", "model.language_model.", "language_model.model."
        return [self.name, *(prefix + inner for prefix in prefixes)]

    def matches(self, pattern: str) -> bool:
        return any(re.match(pattern, name) for name in self.spellings)

    def setting(self, config: Config, key: str, default: Any) -> Any:
        """transformers' default counts only for a folder that names one of its classes."""
        return config.get(key, default if self.checkpoint.classes else _MISSING)


Claims = Iterator[Claim]


def compare_configs(
    candidate: Checkpoint, waivers: Waivers
) -> Iterator[tuple[Entry, Cause | None]]:
    """An entry for each setting that bears on the codes, with a cause if it contradicts them."""
    tensors = [
        tensor
        for tensor in _linear_weights(candidate)
        if tensor.name not in waivers and names.plain(tensor.name) not in waivers
    ]
    configs = dict(candidate.quantisation)
    if not configs and candidate.is_saved and candidate.classes:
        configs["quantization_config"] = {}
    for label, config in configs.items():
        try:
            claims = [(t, claim) for t in tensors for claim in _claims(Layer(t, config, candidate))]
        except _UNREADABLE as error:
            reason = f"it could not be read ({first_line(error)})"
            yield Entry(name=label, status="open", reason=reason), None
            continue
        claims.sort(key=lambda pair: (False, None, True).index(pair[1].holds))
        seen = set()
        for tensor, claim in claims:
            if claim.key not in seen and not (claim.value is _MISSING and claim.holds):
                seen.add(claim.key)
                yield _judged(f"{label}.{claim.key}".rstrip("."), claim, tensor)


def as_configured(candidate: Checkpoint) -> Checkpoint:
    """With the formats that only compressed-tensors' config tells.

    Those are of narrow codes in whole bytes, and of the experts that transformers decodes and
    stacks as it loads them.
    """
    config, tensors = next(iter(candidate.quantisation.values()), {}), dict(candidate.tensors)
    is_decoded = not candidate.is_saved and config.get("quantization_status") == "compressed"
    for name, tensor in tensors.items() if "config_groups" in config else ():
        with suppress(*_UNREADABLE):  # `compare_configs` reports a config that cannot be read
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


def _judged(key: str, claim: Claim, tensor: Stored) -> tuple[Entry, Cause | None]:
    if claim.holds is None:
        return Entry(name=key, status="open", reason=claim.fact), None
    if claim.holds:
        return Entry(name=key), None
    value = "missing" if claim.value is _MISSING else json.dumps(claim.value, default=str)
    shown = value if len(value) <= 80 else f"{value[:77]}..."
    text = f"{key} is {shown}, but {tensor.name} {claim.fact}"
    return Entry(name=key), Cause(name="metadata", text=text, fit=1, fix=_FIX)


def _linear_weights(checkpoint: Checkpoint) -> list[Stored]:
    """Those that hold codes, and then the floats that surely belong to linear layers."""
    packed = [tensor for tensor in checkpoint.tensors.values() if tensor.packing]
    if not checkpoint.is_saved or not (packed or checkpoint.classes):
        return packed
    kinds = {names.kind(tensor.name) for tensor in packed}
    stacks = {kind.partition("*")[0] for kind in kinds}
    blocks = checkpoint.config.get("num_hidden_layers")

    def is_linear(name: str) -> bool:
        kind, numbers = names.kind(name), names.numbers(name)
        if numbers and isinstance(blocks, int) and numbers[0] >= blocks:
            return False  # a block for speculative decoding, which loaders leave out
        is_projection = name.endswith("_proj.weight") and names.role(name) is not None
        is_in_stack = not stacks or kind.partition("*")[0] in stacks
        return kind in kinds or name.endswith("lm_head.weight") or (is_projection and is_in_stack)

    floats = [t for t in checkpoint.tensors.values() if t.grid.format and len(t.shape) == 2]
    has_head = any(str(name).endswith("ForCausalLM") for name in checkpoint.classes)
    if has_head and checkpoint.config.get("tie_word_embeddings"):  # it is loaded, but not saved
        is_saved = any("lm_head." in name for name in checkpoint.tensors)
        tables = [t for t in floats if names.is_embedding(t.name) and not is_saved]
        floats += [replace(table, name="lm_head.weight") for table in tables[:1]]
    return [*packed, *(tensor for tensor in floats if is_linear(tensor.name))]


def _claims(layer: Layer) -> Claims:
    """A module is already loaded, so only the settings of its own family are held against it."""
    config, packing, is_saved = layer.config, layer.tensor.packing, layer.checkpoint.is_saved
    if not config:
        yield Claim("", _MISSING, packing is None, _storage(layer.tensor))
        return
    stated, method = config.get("quant_method", _MISSING), _method(layer)
    if (loader := _LOADERS.get(method)) is None:
        if packing and is_saved:
            reason = f"the lab does not know how {method or 'its loader'} reads the config"
            yield Claim("quant_method", stated, None, reason)
        return
    is_read_by_transformers = config is layer.checkpoint.config.get("quantization_config")
    if is_saved and is_read_by_transformers and method != "bitsandbytes":
        is_stated = layer.setting(config, "quant_method", None) is not None
        yield Claim("quant_method", stated, is_stated, _storage(layer.tensor))
    is_readable = packing is None or packing.family in loader.families
    if is_saved:
        yield Claim("quant_method", stated, is_readable, _storage(layer.tensor))
    if is_readable and is_saved:
        yield from loader.choice(layer)
    if is_readable and packing:
        yield from loader.layout(layer, packing)


def _method(layer: Layer) -> str:
    """The `quant_method`. The configs that lie in files of their own often name none."""
    config, packing = layer.config, layer.tensor.packing
    if stated := config.get("quant_method"):
        return str(getattr(stated, "value", stated)).lower().removesuffix("_marlin")
    if "config_groups" in config:
        return "compressed-tensors"
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    methods = {Family.GPTQ: "gptq", Family.AWQ: "awq", Family.MLX: "mlx"}
    return methods.get(packing.family, "") if packing else ""


def _unknown(value: Any) -> str:
    return f"the lab does not know how a loader reads {value!r:.40}"


def _storage(tensor: Stored) -> str:
    return f"is stored as {tensor.packing.family}" if tensor.packing else "is not quantised"


def _chosen(layer: Layer, key: str, is_chosen: bool) -> Claim:
    """The claim of the setting that decides whether a loader looks for codes in a layer."""
    has_codes = layer.tensor.packing is not None
    wanted = "codes" if is_chosen else "floats"
    fact = f"{_storage(layer.tensor)}, where a loader will look for {wanted}"
    claim = Claim(key, layer.config.get(key, _MISSING), is_chosen == has_codes, fact)
    reason = f"the lab cannot tell whether a loader will look for codes in {layer.name}"
    return claim.doubted(reason, is_certain=bool(_PLAINLY_LINEAR.fullmatch(layer.name)))


def _all_but_skipped(layer: Layer) -> Claims:
    """Loaders match these lists in several ways. A layer need only suit one of them."""
    keys = "modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules"
    is_bitsandbytes = layer.config.get("quant_method") == "bitsandbytes"
    key = next((key for key in keys if layer.config.get(key)), keys[2 * is_bitsandbytes])
    has_codes = layer.tensor.packing is not None
    if is_bitsandbytes and not has_codes and ".experts." in layer.name:
        return  # transformers stacks them in one parameter, which bitsandbytes leaves alone

    def skips(part: str) -> bool:
        if has_codes:
            return layer.matches(rf"(?:{part})(\.|$)|.*\.(?:{part})$")
        is_inside = any(part in name for name in layer.spellings)
        return is_inside or layer.matches(rf"(.*\.)?(?:{part})(\.|$)")

    is_skipped = any(map(skips, layer.config.get(key) or ()))
    if _override(layer) is None:
        yield _chosen(layer, "dynamic", False)
    elif not layer.is_head and not layer.config.get("modules_to_convert"):
        yield _chosen(layer, key, not is_skipped)


def _bits(layer: Layer, key: str, bits: Any) -> Claim:
    grid = layer.tensor.grid
    return Claim(key, bits, bits in (_MISSING, grid.bits), f"is {grid.name}")


def _groups(layer: Layer, key: str, size: Any) -> Claim:
    """A size of -1 stands for whole rows."""
    tensor = layer.tensor
    holds = size is _MISSING or _has_blocks(tensor, 1, tensor.width if size == -1 else size)
    return Claim(key, size, holds, _scales(layer.tensor))


def _has_blocks(tensor: Stored, rows: int, columns: int) -> bool:
    """Whether so many rows and columns share each scale, with the columns in any order."""
    height, groups = tensor.size // tensor.width, tensor.grid.groups_of(tensor.width)
    if min(rows, columns) < 1 or min(rows, height) != min(tensor.grid.block[0], height):
        return False
    return np.array_equal(np.sort(groups), np.arange(tensor.width) // columns)


def _scales(tensor: Stored) -> str:
    rows, columns = tensor.grid.block
    return f"has a scale for each {rows} by {columns or tensor.width} values"


def _order(layer: Layer, key: str, value: Any, is_read: bool) -> Claim:
    """A loader reads `g_idx` only if it is told that the columns were reordered."""
    tensor = layer.tensor
    groups = tensor.grid.groups_of(tensor.width)
    if is_read:
        has_order = tensor.grid.groups is not None or not groups.any()
        reason = f"{layer.name} has no g_idx, which only some loaders of GPTQ can do without"
        claim = Claim(key, value, has_order, "has no g_idx")
        return claim.doubted(reason, is_certain=key == "actorder")
    is_in_order = value is _MISSING or bool(np.all(np.diff(groups) >= 0))
    return Claim(key, value, is_in_order, "has its groups in another order, by g_idx")


def _symmetry(packing: Packing, key: str, value: Any, is_symmetric: bool) -> Claim:
    fact = "has zero points, which a loader for symmetric codes drops"
    return Claim(key, value, not is_symmetric or packing.zero_points in (None, (0, 0)), fact)


def _override(layer: Layer) -> Config | None:
    """The settings of the first rule in GPTQModel's `dynamic` that matches, or None to skip it."""
    for pattern, settings in (layer.config.get("dynamic") or {}).items():
        if layer.matches(pattern.removeprefix("-:").removeprefix("+:")):
            return None if pattern.startswith("-:") else dict(settings)
    return {}


def _gptq_choice(layer: Layer) -> Claims:
    listed = layer.config.get("modules_in_block_to_quantize")
    if _override(layer) is None:
        yield _chosen(layer, "dynamic", False)
    elif layer.is_head:
        yield _chosen(layer, "lm_head", bool(layer.config.get("lm_head")))
    else:
        parts = [p for each in listed or () for p in ([each] if isinstance(each, str) else each)]
        is_listed = any(part in name for part in parts for name in layer.spellings)
        yield _chosen(layer, "modules_in_block_to_quantize", is_listed or not parts)


def _gptq_layout(layer: Layer, packing: Packing) -> Claims:
    config = {**layer.config, **(_override(layer) or {})}
    format, (low, high) = gptq_format(config), packing.zero_points or (0, 0)
    decoded_as = gptq_format(next(iter(layer.checkpoint.quantisation.values())))
    is_symmetric = (sym := layer.setting(config, "sym", True)) is not _MISSING and bool(sym)
    if format not in ("gptq", "gptq_v2"):
        claim = Claim("checkpoint_format", format, False, _storage(layer.tensor))
        yield claim.doubted(_unknown(format), is_certain=format in ("marlin", "bitblas"))
    elif is_symmetric and low == high and abs(low) == 1 and format == decoded_as:
        yield Claim("checkpoint_format", format, False, "has the other version's zero points")
    else:
        fact = f"is {decoded_as} by the other config"
        yield Claim("checkpoint_format", format, format == decoded_as, fact)
        yield _symmetry(packing, "sym", sym, is_symmetric)
    yield _bits(layer, "bits", layer.setting(config, "bits", None))
    yield _groups(layer, "group_size", layer.setting(config, "group_size", 128))
    order = layer.setting(config, "desc_act", False)
    yield _order(layer, "desc_act", order, order is not _MISSING and bool(order))


def _awq_layout(layer: Layer, packing: Packing) -> Claims:
    config = {**layer.config, **(_override(layer) or {})}
    version = config.get("version") or config.get("format") or "gemm"
    kernel = str(getattr(version, "value", version)).lower()
    claim = Claim("version", version, kernel in ("gemm", "exllama", "ipex"), "is packed for gemm")
    yield claim.doubted(_unknown(kernel), is_certain=kernel in ("gemv", "gemv_fast", "marlin"))
    bits = "w_bit" if "w_bit" in config else "bits"
    size = "q_group_size" if "q_group_size" in config else "group_size"
    yield _bits(layer, bits, layer.setting(config, bits, 4))
    yield _groups(layer, size, layer.setting(config, size, 128))
    has_zeros = config.get("zero_point", True)
    yield _symmetry(packing, "zero_point", has_zeros, not has_zeros)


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


def _compressed_choice(layer: Layer) -> Claims:
    config, packing, scheme = layer.config, layer.tensor.packing, _scheme(layer)
    status = layer.setting(config, "quantization_status", "initialized")
    if packing is None and status != "compressed":
        return  # its weights stay floats until they are compressed
    if any(_is_named(layer, target) for target in config.get("ignore") or ()):
        yield _chosen(layer, "ignore", False)
    elif scheme is None or (isinstance(scheme, Mapping) and not scheme.get("weights")):
        yield _chosen(layer, "config_groups", False)
    elif not isinstance(scheme, Mapping):
        yield Claim("config_groups", scheme, None, "the lab does not read schemes by their names")
    elif packing:
        holds = status in (_MISSING, "compressed")
        yield Claim("quantization_status", status, holds, _storage(layer.tensor))
        yield from _compressed_format(layer, packing, scheme)
        yield from _activations(packing, scheme.get("input_activations") or {"dynamic": True})
    elif (scheme.get("format") or config.get("format")) != "dense":
        yield _chosen(layer, "ignore", True)
    if config.get("transform_config"):
        yield Claim("transform_config", None, None, "the lab does not apply a loader's rotations")


def _compressed_format(layer: Layer, packing: Packing, scheme: Config) -> Claims:
    """A group's own format comes before the whole config's, in the loaders that read it."""
    formats, whole = _COMPRESSED_FORMATS[packing.family], layer.config.get("format")
    format = scheme.get("format") or whole
    open_to_any = None, "mixed-precision"
    claim = Claim("format", format, format in (*formats, *open_to_any), _storage(layer.tensor))
    yield claim.doubted(_unknown(format), is_certain=format in _KNOWN_FORMATS)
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


def _compressed_layout(layer: Layer, packing: Packing) -> Claims:
    scheme, tensor = _scheme(layer), layer.tensor
    if not (weights := isinstance(scheme, Mapping) and scheme.get("weights")):
        return
    bits, kind = weights.get("num_bits", 8), weights.get("type", "int")
    is_float = bool(tensor.grid.relative)
    is_same_kind = str(getattr(kind, "value", kind)).lower() == ("float" if is_float else "int")
    yield Claim("type", kind, is_same_kind, f"is {tensor.grid.name}")
    if not (packing.family is Family.INT8 and bits < 8 and fit_in(packing.parts["weight"], bits)):
        yield _bits(layer, "num_bits", bits)
    is_symmetric, zeros = weights.get("symmetric", True), packing.parts.get("weight_zero_point")
    yield _symmetry(packing, "symmetric", is_symmetric, bool(is_symmetric))
    if not is_symmetric and packing.family not in (Family.NVFP4, Family.MXFP4):
        yield Claim("symmetric", is_symmetric, zeros is not None, "has no weight_zero_point")
    dynamic = weights.get("dynamic", False)
    reason = f"{layer.name} has stored scales, which a loader of dynamic weights may not read"
    yield Claim("dynamic", dynamic, None if dynamic else True, reason)
    order = weights.get("actorder")
    yield _order(layer, "actorder", order, order in (True, "group", "dynamic"))
    if len(tensor.shape) == 2:
        yield from _strategy(layer, packing, weights)


def _strategy(layer: Layer, packing: Packing, weights: Config) -> Claims:
    tensor, size, fact = layer.tensor, weights.get("group_size"), _scales(layer.tensor)
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.get("strategy") or implied
    if strategy in ("group", "tensor_group"):
        yield Claim("group_size", size, _has_blocks(tensor, 1, size or 0), fact)
        is_global = "weight_global_scale" in packing.parts
        fact = f"has {'a' if is_global else 'no'} weight_global_scale"
        yield Claim("strategy", strategy, is_global == (strategy == "tensor_group"), fact)
    elif strategy == "block":
        block = weights.get("block_structure") or (0, 0)
        sizes = map(int, block.split("x")) if isinstance(block, str) else block
        yield Claim("block_structure", block, _has_blocks(tensor, *sizes), fact)
    else:
        rows = {"tensor": tensor.shape[0], "channel": 1}.get(strategy, 0)
        claim = Claim("strategy", strategy, _has_blocks(tensor, rows, tensor.width), fact)
        yield claim.doubted(_unknown(strategy), is_certain=rows > 0)
        yield Claim("group_size", size, implied != "group", fact)
    zeros = packing.parts.get("weight_zero_point")
    is_packed = "weight_packed" in packing.parts and strategy in ("group", "channel")
    if is_packed and zeros is not None and not weights.get("symmetric", True):
        reason = f"{layer.name} has zero points that are not packed, as only older loaders expect"
        yield Claim("format", "pack-quantized", zeros.dtype == np.int32 or None, reason)


def _fp8_layout(layer: Layer, packing: Packing) -> Claims:
    """With no size given, vLLM takes one scale for the tensor, and transformers blocks of 128."""
    tensor, block = layer.tensor, layer.config.get("weight_block_size", _MISSING)
    if len(tensor.shape) == 2:
        defaults = [tensor.shape, (128, 128)] if block is _MISSING else [block or tensor.shape]
        holds = any(_has_blocks(tensor, *sizes) for sizes in defaults)
        claim = Claim("weight_block_size", block, holds, _scales(layer.tensor))
        reason = "it gives no size, and loaders differ in the scales that they then take"
        yield claim.doubted(reason, is_certain=block not in (_MISSING, None))
    if layer.config.get("activation_scheme") == "static":
        has_scale = not packing.parts.keys().isdisjoint(("input_scale", "activation_scale"))
        yield Claim("activation_scheme", "static", has_scale, "has no input_scale")


def _bitsandbytes_layout(layer: Layer, packing: Packing) -> Claims:
    """The other settings are stored with each weight, where a loader takes them from."""
    key = f"load_in_{layer.tensor.grid.bits:.0f}bit"
    value = layer.setting(layer.config, key, False)
    yield Claim(key, value, bool(value), f"is {layer.tensor.grid.name}")


def _model_optimizer_layout(layer: Layer, packing: Packing) -> Claims:
    algorithm, grid = layer.config.get("quant_algo", _MISSING), layer.tensor.grid
    if stated := re.search(r"FP([48])", str(algorithm)):  # the weights' format comes first
        holds = int(stated[1]) == grid.bits and bool(grid.relative)
        yield Claim("quant_algo", algorithm, holds, f"is {grid.name}")
    if grid.bits == 4:
        yield _groups(layer, "group_size", layer.config.get("group_size") or _MISSING)


def _no_claims(*_: object) -> Claims:
    return iter(())


class Loader(NamedTuple):
    """That of one `quant_method`."""

    families: tuple[Family, ...]  # of the storage that it reads
    choice: Callable[[Layer], Claims]  # whether it looks for a layer's codes, and finds all parts
    layout: Callable[[Layer, Packing], Claims]  # how it decodes them


_LOADERS = {
    "gptq": Loader((Family.GPTQ,), _gptq_choice, _gptq_layout),
    "awq": Loader((Family.AWQ,), _all_but_skipped, _awq_layout),
    "fp8": Loader((Family.FP8,), _all_but_skipped, _fp8_layout),
    "compressed-tensors": Loader(
        tuple(_COMPRESSED_FORMATS), _compressed_choice, _compressed_layout
    ),
    "bitsandbytes": Loader((Family.BITSANDBYTES,), _all_but_skipped, _bitsandbytes_layout),
    "modelopt": Loader(
        (Family.MODEL_OPTIMIZER, Family.FP8, Family.INT8), _no_claims, _model_optimizer_layout
    ),
    # The config of these two was already followed in decoding their codes.
    "torchao": Loader((Family.TORCHAO,), _no_claims, _no_claims),
    "mlx": Loader((Family.MLX,), _no_claims, _no_claims),
}
