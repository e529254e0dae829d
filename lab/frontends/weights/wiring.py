"""Which layers read a norm's or a projection's channels, in the models whose code is known.

Names alone do not say: Gemma has Llama's, with norms that multiply by 1 + weight, and OLMo 2's
`post_attention_layernorm` feeds no matrix.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from lab.frontends.weights import names

# A writer's name within its block, and a pattern for all that read it. Nothing between them minds
# a positive factor on a channel.
_Links = dict[str, str]

_QKV = r"self_attn\.(?:q|k|v|qkv)_proj"
_MLP_INPUTS = r"(?:mlp|block_sparse_moe)\.(?:[\w.]+\.)?(?:\w*gate|(?:gate|up|gate_up)_proj|w1|w3)"
_GATED = {"input_layernorm": _QKV, "v_proj": "o_proj", "up_proj": "down_proj", "w3": "w2"}
_LLAMA = _GATED | {"post_attention_layernorm": _MLP_INPUTS}
_GEMMA2 = _GATED | {"pre_feedforward_layernorm": _MLP_INPUTS}
_NEOX = {
    "input_layernorm": r"(?:self_)?attention\.query_key_value",
    "post_attention_layernorm": r"mlp\.dense_h_to_4h",
}
_OPT = {"self_attn_layer_norm": _QKV, "final_layer_norm": "fc1", "v_proj": "out_proj"}
_LINKS: dict[str, _Links] = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "granite", "phi3", "smollm3", "gemma"), _LLAMA),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA2),
    **dict.fromkeys(("gpt_neox", "bloom"), _NEOX),
    "opt": _OPT,
    "phi": {"input_layernorm": rf"{_QKV}|mlp\.fc1", "v_proj": "dense"},
}
_ONE_PLUS_WEIGHT = (
    "gemma",
    "gemma2",
    "gemma3_text",
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
)
_PLAIN_NORMS = re.compile(r"vision|visual|linear_attn")  # even in those models


def _links(config: Mapping[str, Any]) -> _Links:
    if config.get("apply_residual_connection_post_layernorm"):
        return {}  # the residual stream reads the norms too
    if not config.get("do_layer_norm_before", True):
        return {}
    links = _LINKS.get(str(config.get("model_type")), {})
    is_relu = links is _OPT and config.get("activation_function") == "relu"
    return links | {"fc1": "fc2"} if is_relu else links


class Wiring:
    """That of one model, from its config and the names of its weights. It may know nothing."""

    def __init__(self, config: Mapping[str, Any], weights: Collection[str]) -> None:
        is_tied = config.get("tie_word_embeddings", True)
        if isinstance(text := config.get("text_config"), Mapping):
            config = text
        links, own = _links(config), {names.plain(name): name for name in weights}
        self._offset = float(config.get("model_type") in _ONE_PLUS_WEIGHT)
        self._writers: dict[str, str] = {}  # by their readers
        for writer, readers in links.items():
            pattern = re.compile(rf"(.*\.)?(?:{readers})(?:\.weight)?")
            for plain, name in own.items():
                match = pattern.fullmatch(plain)
                if match and (found := own.get(f"{match[1] or ''}{writer}.weight")):
                    self._writers[name] = found
        if links and not is_tied and {"lm_head.weight", "model.norm.weight"} <= own.keys():
            self._writers[own["lm_head.weight"]] = own["model.norm.weight"]
        self._known = set(self._writers.values())
        heads = config.get("num_attention_heads")
        self.queries = heads if links and isinstance(heads, int) and heads > 0 else None

    def writer(self, reader: str) -> str | None:
        """The weight whose outputs a matrix reads, if that is known."""
        return self._writers.get(reader)

    def may_feed(self, writer: str, reader: str) -> bool:
        """False only if it is known not to."""
        known = self.writer(reader)
        return known == writer if known else writer not in self._known

    def adds_one(self, name: str) -> bool:
        """Whether it is known as the weight of a norm that multiplies by 1 + weight."""
        return bool(self._offset) and name.endswith("norm.weight") and not _PLAIN_NORMS.search(name)

    def offsets(self, norm: str) -> tuple[float, ...]:
        """What a norm may add to its weight before it multiplies."""
        return (self._offset,) if norm in self._known else (0.0, 1.0)
