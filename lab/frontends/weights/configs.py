"""The settings of a transformers config, held against those of its source."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from lab.frontends.weights.sources import Checkpoint
from lab.results import Cause

Settings = Iterator[tuple[str, Cause | None]]
"""The key of each setting that could be judged, with a cause if it is wrong."""

_CAUSES = {  # of the settings that change a model's outputs and leave no trace in its weights
    **dict.fromkeys(("rope_theta", "rope_local_base_freq"), "rotary_base"),
    **dict.fromkeys(("rope_type", "factor", "original_max_position_embeddings"), "rotary_scaling"),
    **dict.fromkeys(("low_freq_factor", "high_freq_factor", "attention_factor"), "rotary_scaling"),
    **dict.fromkeys(("beta_fast", "beta_slow", "long_factor", "short_factor"), "rotary_scaling"),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"), "epsilon"),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), "metadata"),
    **dict.fromkeys(("num_hidden_layers", "num_experts_per_tok", "norm_topk_prob"), "metadata"),
    **dict.fromkeys(("partial_rotary_factor", "sliding_window"), "metadata"),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), "metadata"),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar"), "metadata"),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), "metadata"),
}
_OFF_IF_NULL = ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping")


def compare_model_configs(candidate: Checkpoint, reference: Checkpoint) -> Settings:
    """Those that both sides state. A missing one takes a default that only its class knows."""
    held, source = flattened(candidate.config), flattened(reference.config)
    if not candidate.classes or held.get("model_type") != source.get("model_type"):
        return
    for key, name in _CAUSES.items():
        value, expected, full = held.get(key), source.get(key), f"config.{key}"
        if value is not None and expected is not None:
            text = f"{full} is {_shown(value)}, where the source has {_shown(expected)}"
            cause = Cause(name=name, text=text, fit=1, fix=fix_of(full))
            yield full, None if is_same(value, expected) else cause


def is_same(value: Any, expected: Any) -> bool:
    """Numbers may have been stored in fp32."""
    if isinstance(value, int | float) and isinstance(expected, int | float):
        return math.isclose(value, expected, rel_tol=1e-6)
    if isinstance(value, list | tuple) and isinstance(expected, list | tuple):
        return len(value) == len(expected) and all(map(is_same, value, expected))
    return bool(value == expected)


def fix_of(key: str) -> str:
    return f"Give {key} the reference's value when converting."


def _shown(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 80 else f"{text[:77]}..."


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the text model's and the rotary settings at the top, in one spelling.

    A window or a soft cap that is switched off is 0.
    """
    flat = dict(config)
    for section in ("text_config", "rope_scaling", "rope_parameters", "full_attention"):
        if isinstance(inner := flat.get(section), dict):
            flat |= inner
    if isinstance(local := flat.get("sliding_attention"), dict):
        flat["rope_local_base_freq"] = local.get("rope_theta")
    flat.setdefault("rope_type", flat.get("type", "default" if "rope_theta" in flat else None))
    # transformers renames these two types as it loads a config.
    if "long_factor" in flat:
        flat["rope_type"] = "longrope"
    elif flat["rope_type"] == "mrope":
        flat["rope_type"] = "default"
    flat |= {key: flat[key] or 0 for key in _OFF_IF_NULL if key in flat}
    if flat.get("use_sliding_window") is False:
        flat["sliding_window"] = 0
    if flat.get("use_bidirectional_attention"):  # its window is halved as it is loaded
        flat["sliding_window"] = None
    return flat
