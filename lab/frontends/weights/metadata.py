"""A GGUF file's settings, held against its source's."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from lab.files.layout import Array, check_shape
from lab.frontends.weights.configs import Settings, fix_of, flattened, is_same
from lab.frontends.weights.llama_cpp import ARCHITECTURES
from lab.frontends.weights.sources import Checkpoint
from lab.results import Cause

_KEYS = {  # llama.cpp's key: transformers' name for it, and the cause if it is wrong
    "attention.head_count": ("num_attention_heads", "metadata"),
    "attention.head_count_kv": ("num_key_value_heads", "metadata"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "epsilon"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "epsilon"),
    "rope.freq_base": ("rope_theta", "rotary_base"),
    "rope.freq_base_swa": ("rope_local_base_freq", "rotary_base"),
    "rope.scaling.factor": ("factor", "rotary_scaling"),
    "rope.scaling.type": ("rope_type", "rotary_scaling"),
    "rope.scaling.original_context_length": ("original_max_position_embeddings", "rotary_scaling"),
    "rope.dimension_count": ("rotary_size", "metadata"),
    "block_count": ("num_hidden_layers", "metadata"),
    "expert_used_count": ("num_experts_per_tok", "metadata"),
    "attn_logit_softcapping": ("attn_logit_softcapping", "metadata"),
    "final_logit_softcapping": ("final_logit_softcapping", "metadata"),
    "attention.sliding_window": ("sliding_window", "metadata"),
    "attention.scale": ("attention_multiplier", "metadata"),
    "embedding_scale": ("embedding_multiplier", "metadata"),
    "residual_scale": ("residual_multiplier", "metadata"),
    "logit_scale": ("logits_scaling", "metadata"),
}
_OWN_KEYS = {key for each in ARCHITECTURES.values() for key in each.settings}
_ROTARY_BASE = 10000.0  # llama.cpp's, for a file that gives none
ROTARY_FACTORS = "rope_freqs.weight"  # llama.cpp divides each frequency by its own
_LONG_AND_SHORT = {f"rope_factors_{each}.weight": f"{each}_factor" for each in ("long", "short")}
_TABLE_ERROR = 1e-5  # a converter works its table out in fp32


def compare_metadata(candidate: Checkpoint, reference: Checkpoint) -> Settings:
    """Nothing is compared in a file of an architecture that is not listed."""
    if (architecture := str(candidate.metadata.get("general.architecture"))) in ARCHITECTURES:
        yield from _values(candidate, reference, architecture)
        yield from _tables(candidate, reference) if _stated(candidate) else ()


def _values(candidate: Checkpoint, reference: Checkpoint, architecture: str) -> Settings:
    held, source = _stated(candidate), _stated(reference) or _configured(reference.config)
    for key, (_, name) in _KEYS.items():
        value, expected, full = held.get(key), source.get(key), f"{architecture}.{key}"
        are_comparable = any(
            isinstance(value, kind) and isinstance(expected, kind) for kind in (int | float, str)
        )
        if are_comparable and _has_effect(key, source):
            has = "is" if full in candidate.metadata else "is missing, so llama.cpp takes"
            text = f"{full} {has} {_shown(value)}, where the source has {_shown(expected)}"
            estimate = None if isinstance(value, str) else value
            cause = Cause(name=name, text=text, estimate=estimate, fit=1, fix=fix_of(full))
            yield full, None if is_same(value, expected) else cause


def _has_effect(key: str, source: Mapping[str, Any]) -> bool:
    """Some settings count only under another."""
    is_scaled = source.get("rope.scaling.factor") not in (None, 0, 1)
    if key == "rope.scaling.type":
        return is_scaled
    if key == "rope.scaling.original_context_length":
        return is_scaled and source.get("rope.scaling.type") == "yarn"
    return key != "rope.freq_base_swa" or source.get("attention.sliding_window") != 0


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:.7g}"


def _tables(candidate: Checkpoint, reference: Checkpoint) -> Settings:
    """The tables of rotary factors, which the source's config determines. A missing one is ones."""
    for name, expected in _rotary_factors(reference).items():
        if table := candidate.tensors.get(name):
            values = table.lines(table.flat).ravel()
            error = _TABLE_ERROR + (table.grid.format.unit_roundoff if table.grid.format else 0)
        elif np.all(expected == 1):
            continue
        else:
            values, error = np.ones_like(expected), _TABLE_ERROR
        if expected.size not in (1, values.size):
            text = f"{name} has {values.size} factors, where the source has {expected.size}"
        elif (wrong := np.flatnonzero(~np.isclose(values, expected, error, 0))).size:
            at = wrong[0]
            has = f"has {values[at]:.6g}" if table else "is missing, so llama.cpp takes 1"
            right = expected[at % expected.size]
            text = f"{name} {has} for frequency {at}, where the source has {right:.6g}"
        else:
            yield name, None
            continue
        fix = f"Write {name} as the factors by which the source divides its rotary frequencies."
        yield name, Cause(name="rotary_scaling", text=text, fit=1, fix=fix)


def _rotary_factors(source: Checkpoint) -> dict[str, Array]:
    if source.metadata:
        tables = filter(None, map(source.tensors.get, (ROTARY_FACTORS, *_LONG_AND_SHORT)))
        stored = {table.name: table.lines(table.flat).ravel() for table in tables}
        return {ROTARY_FACTORS: np.ones(1)} | stored if _stated(source) else stored
    config = flattened(source.config)
    try:
        if config["rope_type"] == "llama3":
            return {ROTARY_FACTORS: _llama3_factors(config)}
        if config["rope_type"] == "longrope":
            return {name: np.array(config[key], float) for name, key in _LONG_AND_SHORT.items()}
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return {}  # the config does not determine them
    return {ROTARY_FACTORS: np.ones(1)} if config["rope_type"] == "default" else {}


def _llama3_factors(config: Mapping[str, Any]) -> Array:
    """Slow frequencies are divided by the whole factor, and fast ones not at all."""
    size = _rotary_size(config)
    check_shape((size,), "The source's heads")
    frequencies = config["rope_theta"] ** (-np.arange(0, size, 2) / size)
    turns = config["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, (config["low_freq_factor"], config["high_freq_factor"]), (0, 1))
    return np.asarray(1 / ((1 - kept) / config["factor"] + kept))


def _rotary_size(config: Mapping[str, Any]) -> int:
    """How many channels of a head are rotated."""
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return int(head * (config.get("partial_rotary_factor") or 1))


def keys_of(cause: Cause, architecture: str) -> list[str]:
    """Those of the metadata that a cause may lie in."""
    return [f"{architecture}.{key}" for key, (_, name) in _KEYS.items() if name == cause.name]


def _stated(side: Checkpoint) -> dict[str, Any]:
    """With llama.cpp's defaults. A file that gives no heads is a mere store of tensors."""
    metadata, name = side.metadata, str(side.metadata.get("general.architecture"))
    own = ARCHITECTURES[name].settings if name in ARCHITECTURES else {}
    read = [key for key in _KEYS if key in own or key not in _OWN_KEYS]
    stated = {key: metadata[f"{name}.{key}"] for key in read if f"{name}.{key}" in metadata}
    if (heads := stated.get("attention.head_count")) is None:
        return stated
    defaults = {
        "attention.head_count_kv": heads,
        "rope.freq_base": _ROTARY_BASE,
        "rope.scaling.type": "linear",
        "rope.scaling.original_context_length": metadata.get(f"{name}.context_length"),
        **own,
    }
    width = metadata.get(f"{name}.embedding_length")
    if "attention.scale" in own and isinstance(heads, int) and isinstance(width, int) and width > 0:
        defaults["attention.scale"] = abs(heads / width) ** 0.5
    if ROTARY_FACTORS not in side.tensors:  # which may stand for the factor
        defaults["rope.scaling.factor"] = 1.0
    return defaults | stated


def _configured(config: dict[str, Any]) -> dict[str, Any]:
    config = flattened(config)
    if config["rope_type"] not in ("linear", "yarn"):
        config["factor"] = 1.0 if config["rope_type"] in ("default", "llama3") else None
    config.setdefault("original_max_position_embeddings", config.get("max_position_embeddings"))
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and "sliding_attention" not in kinds:
        config["sliding_window"] = config["rope_local_base_freq"] = None  # no block reads them
    with suppress(KeyError, TypeError, ValueError, ArithmeticError):
        config["rotary_size"] = _rotary_size(config)
    return {key: config.get(name) for key, (name, _) in _KEYS.items()}
