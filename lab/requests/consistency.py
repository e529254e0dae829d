"""The request that runs one model in several ways, and holds each to the model alone."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self, get_args

from pydantic import model_validator

from lab.requests.base import Preset, Request, setting

WayName = Literal["batch", "padding", "packing", "cache", "causality", "repeat"]
WAYS: tuple[WayName, ...] = get_args(WayName)
Flaw = Literal[
    "none",
    "convolution_crosses_sequences",
    "padding_not_masked",
    "cache_restarts_positions",
    "mask_off_by_one",
    "batch_statistics",
]
_PROMPT = "The night train stops at every village between the coast and the high mountain pass"
_CAUSAL_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")


class Consistency(Request):
    """Does a model give the same numbers in a batch, padded, packed and from a cache as alone?"""

    kind = "consistency"
    title = "Consistency"
    presets: ClassVar[Mapping[str, Preset]] = {
        "stale_positions": Preset(
            title="A cache that restarts positions",
            about="One block rotates each new token as if it were the first.",
            fields={"bug": "cache_restarts_positions"},
        ),
        "peeking": Preset(
            title="A token that sees the next",
            about="One block's causal mask is off by one.",
            fields={"bug": "mask_off_by_one"},
        ),
        "sound": Preset(
            title="A sound model",
            about="Every way agrees. The table says where the bits part all the same.",
            fields={"bug": "none"},
        ),
    }

    model: str | None = setting(
        None,
        "Model",
        "A causal model's name on Hugging Face, or its folder. If not set, a small built-in "
        "decoder with random weights.",
        options=_CAUSAL_MODELS,
        opens="model",
    )
    bug: Flaw = setting(
        "convolution_crosses_sequences", "Bug", "The mistake in one block of the built-in decoder."
    )
    prompt: str = setting(_PROMPT, "Prompt", "A few dozen tokens are enough.", max_length=20_000)
    token_ids: tuple[int, ...] | None = setting(
        None, "Token ids", "In place of the prompt. Such as 1,450,4996,17354.", min_length=1
    )
    dtype: Literal["bf16", "fp16", "fp32"] = setting("bf16", "Dtype", "The model runs in this.")
    attention: Literal["sdpa", "eager"] = setting(
        "sdpa", "Attention", "The implementation of transformers to run."
    )
    ways: tuple[WayName, ...] = setting(WAYS, "Ways", "Each is a candidate.", min_length=1)

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.model == "":
            raise ValueError("model: the name is empty. Give one, or leave it out.")
        return self

    def applies(self, field: str) -> bool:
        return {
            "bug": not self.model,
            "prompt": not (self.model and self.token_ids),
            "token_ids": bool(self.model),
            "attention": bool(self.model),
        }.get(field, True)
