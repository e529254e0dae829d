"""A GGUF file's settings, held against its source's."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lab.files.layout import Array, check_shape
from lab.frontends.weights.llama_cpp import ARCHITECTURES
from lab.frontends.weights.sources import Checkpoint
from lab.results import Cause

_KEYS = {  # llama.cpp's key: transformers' name for it, and the cause if it is wrong
    "attention.head_count": ("num_attention_heads", "metadata"),
    "attention.head_count_kv": ("num_key_value_heads", "metadata"),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "epsilon"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "epsilon"),
    "rope.freq_base": ("rope_theta", "rotary_base"),
    "rope.scaling.factor": ("factor", "rotary_scaling"),
    "block_count": ("num_hidden_layers", "metadata"),
    "expert_used_count": ("num_experts_per_tok", "metadata"),
    "attn_logit_softcapping": ("attn_logit_softcapping", "metadata"),
    "final_logit_softcapping": ("final_logit_softcapping", "metadata"),
}
_ROTARY_BASE = 10000.0  # llama.cpp's, for a file that gives none
ROTARY_FACTORS = "rope_freqs.weight"  # llama.cpp divides each frequency by its own
_LONG_AND_SHORT = {f"rope_factors_{each}.weight": f"{each}_factor" for each in ("long", "short")}
_TABLE_ERROR = 1e-5  # a converter works its table out in fp32

_Settings = Iterator[tuple[str, Cause | None]]


def compare_settings(candidate: Checkpoint, reference: Checkpoint) -> dict[str, Cause | None]:
    """The key of each setting that could be judged, with a cause if it is wrong."""
    causes: dict[str, Cause | None] = {}
    if (architecture := str(candidate.metadata.get("general.architecture"))) in ARCHITECTURES:
        causes.update(_numbers(candidate, reference, architecture))
        causes.update(_tables(candidate, reference) if _stated(candidate) else ())
    return causes


def _numbers(candidate: Checkpoint, reference: Checkpoint, architecture: str) -> _Settings:
    held, source = _stated(candidate), _stated(reference) or _configured(reference.config)
    for key in _KEYS:
        value, expected, full = held.get(key), source.get(key), f"{architecture}.{key}"
        if isinstance(value, int | float) and isinstance(expected, int | float):
            has = "is" if full in candidate.metadata else "is missing, so llama.cpp takes"
            text = f"{full} {has} {value:.7g}, where the source has {expected:.7g}"
            cause = Cause(name=_KEYS[key][1], text=text, estimate=value, fit=1, fix=fix_of(full))
            yield full, None if math.isclose(value, expected, rel_tol=1e-6) else cause


def _tables(candidate: Checkpoint, reference: Checkpoint) -> _Settings:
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
    config = _flattened(source.config)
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
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    size = int(head * (config.get("partial_rotary_factor") or 1))
    check_shape((size,), "The source's heads")
    frequencies = config["rope_theta"] ** (-np.arange(0, size, 2) / size)
    turns = config["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, (config["low_freq_factor"], config["high_freq_factor"]), (0, 1))
    return np.asarray(1 / ((1 - kept) / config["factor"] + kept))


def keys_of(cause: Cause, architecture: str) -> list[str]:
    """Those of the metadata that a cause may lie in."""
    return [f"{architecture}.{key}" for key, (_, name) in _KEYS.items() if name == cause.name]


def fix_of(key: str) -> str:
    return f"Give {key} the reference's value when converting."


def _stated(side: Checkpoint) -> dict[str, Any]:
    """With llama.cpp's defaults. A file that gives no heads is a mere store of tensors."""
    start = f"{side.metadata.get('general.architecture')}."
    stated = {key: side.metadata[start + key] for key in _KEYS if start + key in side.metadata}
    if (heads := stated.get("attention.head_count")) is None:
        return stated
    defaults = {"attention.head_count_kv": heads, "rope.freq_base": _ROTARY_BASE}
    if ROTARY_FACTORS not in side.tensors:  # which may stand for the factor
        defaults["rope.scaling.factor"] = 1.0
    return defaults | stated


def _configured(config: dict[str, Any]) -> dict[str, Any]:
    config = _flattened(config)
    if config["rope_type"] not in ("linear", "yarn"):
        config["factor"] = 1.0 if config["rope_type"] in ("default", "llama3") else None
    return {key: config.get(name) for key, (name, _) in _KEYS.items()}


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """With the text model's and the rotary settings at the top, in either of their spellings."""
    for section in ("text_config", "rope_scaling", "rope_parameters", "full_attention"):
        if isinstance(inner := config.get(section), dict):
            config = config | inner
    unscaled = "default" if "rope_theta" in config else None
    return {"rope_type": config.get("type", unscaled)} | config
