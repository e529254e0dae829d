"""What a quantisation config tells a loader of each layer, held against how that layer is stored.

The audit decodes codes by their names and shapes, but a loader follows the config. Where the two
disagree, the loader fails or gets other weights than those that were judged.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from lab.errors import first_line
from lab.frontends.weights import names
from lab.frontends.weights.claims import (
    MISSING,
    UNREADABLE,
    Claim,
    Claims,
    Layer,
    bits_claim,
    choice_claim,
    groups_claim,
    has_blocks,
    order_claim,
    scales_of,
    storage_of,
    symmetry_claim,
    unknown_reading,
)
from lab.frontends.weights.compressed_configs import (
    COMPRESSED_FORMATS,
    compressed_choice,
    compressed_layout,
)
from lab.frontends.weights.packed import Config, gptq_format
from lab.frontends.weights.sources import Checkpoint
from lab.frontends.weights.stored import Family, Packing, Stored
from lab.results import Cause, Entry
from lab.results.ledger import Waivers

_FIX = "Save the config with which the weights were quantised."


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
        except UNREADABLE as error:
            reason = f"it could not be read ({first_line(error)})"
            yield Entry(name=label, status="open", reason=reason), None
            continue
        claims.sort(key=lambda pair: (False, None, True).index(pair[1].holds))
        seen = set()
        for tensor, claim in claims:
            if claim.key not in seen and not (claim.value is MISSING and claim.holds):
                seen.add(claim.key)
                yield _judged(f"{label}.{claim.key}".rstrip("."), claim, tensor)


def _judged(key: str, claim: Claim, tensor: Stored) -> tuple[Entry, Cause | None]:
    if claim.holds is None:
        return Entry(name=key, status="open", reason=claim.fact), None
    if claim.holds:
        return Entry(name=key), None
    value = "missing" if claim.value is MISSING else json.dumps(claim.value, default=str)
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
        yield Claim("", MISSING, packing is None, storage_of(layer.tensor))
        return
    stated, method = config.get("quant_method", MISSING), _method(layer)
    if (loader := _LOADERS.get(method)) is None:
        if packing and is_saved:
            reason = f"the lab does not know how {method or 'its loader'} reads the config"
            yield Claim("quant_method", stated, None, reason)
        return
    is_read_by_transformers = config is layer.checkpoint.config.get("quantization_config")
    if is_saved and is_read_by_transformers and method != "bitsandbytes":
        is_stated = layer.setting(config, "quant_method", None) is not None
        yield Claim("quant_method", stated, is_stated, storage_of(layer.tensor))
    is_readable = packing is None or packing.family in loader.families
    if is_saved:
        yield Claim("quant_method", stated, is_readable, storage_of(layer.tensor))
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
        yield choice_claim(layer, "dynamic", False)
    elif not layer.is_head and not layer.config.get("modules_to_convert"):
        yield choice_claim(layer, key, not is_skipped)


def _override(layer: Layer) -> Config | None:
    """The settings of the first rule in GPTQModel's `dynamic` that matches, or None to skip it."""
    for pattern, settings in (layer.config.get("dynamic") or {}).items():
        if layer.matches(pattern.removeprefix("-:").removeprefix("+:")):
            return None if pattern.startswith("-:") else dict(settings)
    return {}


def _gptq_choice(layer: Layer) -> Claims:
    listed = layer.config.get("modules_in_block_to_quantize")
    if _override(layer) is None:
        yield choice_claim(layer, "dynamic", False)
    elif layer.is_head:
        yield choice_claim(layer, "lm_head", bool(layer.config.get("lm_head")))
    else:
        parts = [p for each in listed or () for p in ([each] if isinstance(each, str) else each)]
        is_listed = any(part in name for part in parts for name in layer.spellings)
        yield choice_claim(layer, "modules_in_block_to_quantize", is_listed or not parts)


def _gptq_layout(layer: Layer, packing: Packing) -> Claims:
    config = {**layer.config, **(_override(layer) or {})}
    format, (low, high) = gptq_format(config), packing.zero_points or (0, 0)
    decoded_as = gptq_format(next(iter(layer.checkpoint.quantisation.values())))
    is_symmetric = (sym := layer.setting(config, "sym", True)) is not MISSING and bool(sym)
    if format not in ("gptq", "gptq_v2"):
        claim = Claim("checkpoint_format", format, False, storage_of(layer.tensor))
        yield claim.doubted(unknown_reading(format), is_certain=format in ("marlin", "bitblas"))
    elif is_symmetric and low == high and abs(low) == 1 and format == decoded_as:
        yield Claim("checkpoint_format", format, False, "has the other version's zero points")
    else:
        fact = f"is {decoded_as} by the other config"
        yield Claim("checkpoint_format", format, format == decoded_as, fact)
        yield symmetry_claim(packing, "sym", sym, is_symmetric)
    yield bits_claim(layer, "bits", layer.setting(config, "bits", None))
    yield groups_claim(layer, "group_size", layer.setting(config, "group_size", 128))
    order = layer.setting(config, "desc_act", False)
    yield order_claim(layer, "desc_act", order, order is not MISSING and bool(order))


def _awq_layout(layer: Layer, packing: Packing) -> Claims:
    config = {**layer.config, **(_override(layer) or {})}
    version = config.get("version") or config.get("format") or "gemm"
    kernel = str(getattr(version, "value", version)).lower()
    claim = Claim("version", version, kernel in ("gemm", "exllama", "ipex"), "is packed for gemm")
    yield claim.doubted(
        unknown_reading(kernel), is_certain=kernel in ("gemv", "gemv_fast", "marlin")
    )
    bits = "w_bit" if "w_bit" in config else "bits"
    size = "q_group_size" if "q_group_size" in config else "group_size"
    yield bits_claim(layer, bits, layer.setting(config, bits, 4))
    yield groups_claim(layer, size, layer.setting(config, size, 128))
    has_zeros = config.get("zero_point", True)
    yield symmetry_claim(packing, "zero_point", has_zeros, not has_zeros)


def _fp8_layout(layer: Layer, packing: Packing) -> Claims:
    """With no size given, vLLM takes one scale for the tensor, and transformers blocks of 128."""
    tensor, block = layer.tensor, layer.config.get("weight_block_size", MISSING)
    if len(tensor.shape) == 2:
        defaults = [tensor.shape, (128, 128)] if block is MISSING else [block or tensor.shape]
        holds = any(has_blocks(tensor, *sizes) for sizes in defaults)
        claim = Claim("weight_block_size", block, holds, scales_of(layer.tensor))
        reason = "it gives no size, and loaders differ in the scales that they then take"
        yield claim.doubted(reason, is_certain=block not in (MISSING, None))
    if layer.config.get("activation_scheme") == "static":
        has_scale = not packing.parts.keys().isdisjoint(("input_scale", "activation_scale"))
        yield Claim("activation_scheme", "static", has_scale, "has no input_scale")


def _bitsandbytes_layout(layer: Layer, packing: Packing) -> Claims:
    """The other settings are stored with each weight, where a loader takes them from."""
    key = f"load_in_{layer.tensor.grid.bits:.0f}bit"
    value = layer.setting(layer.config, key, False)
    yield Claim(key, value, bool(value), f"is {layer.tensor.grid.name}")


def _model_optimizer_layout(layer: Layer, packing: Packing) -> Claims:
    algorithm, grid = layer.config.get("quant_algo", MISSING), layer.tensor.grid
    if stated := re.search(r"FP([48])", str(algorithm)):  # the weights' format comes first
        holds = int(stated[1]) == grid.bits and bool(grid.relative)
        yield Claim("quant_algo", algorithm, holds, f"is {grid.name}")
    if grid.bits == 4:
        yield groups_claim(layer, "group_size", layer.config.get("group_size") or MISSING)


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
    "compressed-tensors": Loader(tuple(COMPRESSED_FORMATS), compressed_choice, compressed_layout),
    "bitsandbytes": Loader((Family.BITSANDBYTES,), _all_but_skipped, _bitsandbytes_layout),
    "modelopt": Loader(
        (Family.MODEL_OPTIMIZER, Family.FP8, Family.INT8), _no_claims, _model_optimizer_layout
    ),
    # The config of these two was already followed in decoding their codes.
    "torchao": Loader((Family.TORCHAO,), _no_claims, _no_claims),
    "mlx": Loader((Family.MLX,), _no_claims, _no_claims),
}
