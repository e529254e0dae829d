"""The request that judges an inference engine's log-probs."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from lab.requests.arithmetic import Arithmetic
from lab.requests.base import Preset, Request, setting
from lab.requests.catalogue import ARITHMETICS, get_arithmetic
from lab.requests.diff import SUFFIXES

Fault = Literal["none", "temperature", "top_k", "top_p", "shift", "doubled_first_token", "window"]

_SUFFIXES = tuple(dict.fromkeys((".json", ".jsonl", *SUFFIXES)))


class Logprobs(Request):
    """Do an inference engine's log-probs differ from the model's by more than rounding?"""

    kind = "logprobs"
    title = "Log-probs"
    presets: ClassVar[Mapping[str, Preset]] = {
        "right": Preset(
            title="A right engine",
            about="The model in bf16 differs from float64 by rounding alone.",
            fields={"fault": "none"},
        ),
        "temperature": Preset(
            title="A temperature of 0.9",
            about="The engine reports its log-probs after the temperature, and the lab fits it.",
            fields={"fault": "temperature"},
        ),
    }

    fault: Fault = setting(
        "window", "Fault", "What the built-in engine does wrong. window: it forgets early tokens."
    )
    logprobs: str | None = setting(
        None,
        "Log-probs",
        "The JSON that llama.cpp's server, vLLM or SGLang answered, or an array in which [b, t] "
        "scores token t. A shorter row scores the last tokens.",
        suffixes=_SUFFIXES,
    )
    model: str | None = setting(
        None,
        "Model",
        "A causal language model's name on Hugging Face, or its folder.",
        options=("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"),
        opens="model",
    )
    input_ids: str | None = setting(
        None,
        "Token ids",
        "Of prompt and response. If the answer names its tokens, the prompt's are enough.",
        suffixes=_SUFFIXES,
    )
    prompt: str | None = setting(
        None,
        "Prompt",
        "In place of its ids, for an answer that names its tokens.",
        max_length=10**6,
    )
    trainer: str | None = setting(
        None,
        "Trainer's log-probs",
        "For the same tokens. With a model, each side is judged; without one, they are compared.",
        suffixes=_SUFFIXES,
    )
    mask: str | None = setting(
        None, "Mask", "1 at each token that counts, and 0 at the others.", suffixes=_SUFFIXES
    )
    arithmetic: str | Arithmetic | None = setting(
        None,
        "Arithmetic",
        "What the engine computes in. By default, the model's dtype.",
        options=ARITHMETICS,
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.arithmetic is not None:
            get_arithmetic(self.arithmetic)
        if self.model == "":
            raise ValueError("model: the name is empty. Give one, or leave it out.")
        if not self.logprobs and (self.model or self.input_ids or self.trainer or self.mask):
            raise ValueError("logprobs: give the file of the engine's log-probs too.")
        if self.prompt and self.input_ids:
            raise ValueError("prompt: give it or the token ids, and not both.")
        return self

    def applies(self, field: str) -> bool:
        if field == "fault":
            return not self.logprobs
        return field == "logprobs" or bool(self.logprobs)
