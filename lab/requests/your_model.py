"""The request that judges a whole model: a built-in port, a language model or a check file."""

from collections.abc import Mapping
from itertools import product
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import field_validator, model_validator

from lab.requests.arithmetic import Arithmetic
from lab.requests.base import Preset, Request, setting
from lab.requests.catalogue import ARITHMETICS, get_arithmetic
from lab.requests.diff import SUFFIXES

HUB_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small")
_PROMPT = "The ferry left the harbour an hour late because fog had settled over the strait"
_DUMPS, _FILE = "Dumps from another engine", "A check file"
_MOST_VARIANTS = 8

Bug = Literal[
    "none",
    "rotary_layout",
    "rotary_base",
    "head_order",
    "attention_scale",
    "causal_offset",
    "activation",
    "swapped_halves",
    "transposed_weight",
]
Attention = Literal["sdpa", "eager"]
Decoding = Literal["whole", "cached"]


class Variant(NamedTuple):
    """One way to run a model."""

    arithmetic: Arithmetic
    attention: Attention
    decoding: Decoding


def _preset(name: str, title: str, about: str, **fields: Any) -> tuple[str, Preset]:
    return name, Preset(title=title, about=about, fields=fields)


class YourModel(Request):
    """A whole model, judged layer by layer. Until you name one, a small port with a planted bug."""

    kind = "your_model"
    title = "Your model"
    presets: ClassVar[Mapping[str, Preset]] = dict(
        [
            _preset(
                "peeking",
                "A mask that is off by one",
                "One block of the built-in port sees the next token. The last token is spared.",
                bug="causal_offset",
            ),
            _preset(
                "right_port",
                "A right port, in three arithmetics",
                "No bug: each layer adds only rounding, natively and on an emulated H100.",
                bug="none",
                arithmetics=("bf16", "fp16", "h100-bf16"),
            ),
            _preset(
                "smollm2",
                "SmolLM2, cached or not",
                "A pretrained language model in bf16. It downloads 270 MB, and needs transformers.",
                model=HUB_MODELS[0],
                decodings=("whole", "cached"),
            ),
        ]
    )

    model: str | None = setting(
        None,
        "Model",
        "A text model's name on Hugging Face, or its folder. If not set, a built-in port of a "
        "small transformer with random weights.",
        options=HUB_MODELS,
        opens="model",
    )
    bug: Bug = setting("rotary_layout", "Bug", "The mistake in one block of the built-in port.")
    prompt: str = setting(
        _PROMPT,
        "Prompt",
        "Sliding windows and rotary scaling show only in a long one.",
        max_length=20_000,
    )
    arithmetics: tuple[str | Arithmetic, ...] = setting(
        ("bf16",),
        "Arithmetics",
        "fp32, fp16 and bf16 run natively on the CPU. The others are emulated.",
        options=ARITHMETICS,
        min_length=1,
    )
    attentions: tuple[Attention, ...] = setting(
        ("sdpa",), "Attention", "The implementations of transformers to run.", min_length=1
    )
    decodings: tuple[Decoding, ...] = setting(
        ("whole",),
        "Decoding",
        "The whole prompt at once, or its last four tokens one by one from a cache.",
        min_length=1,
    )

    dumps: str | None = setting(
        None,
        "Activations",
        "What another engine computed for this model and prompt: any layers, under any names.",
        group=_DUMPS,
        suffixes=SUFFIXES,
    )
    dumps_arithmetic: str | Arithmetic | None = setting(
        None,
        "Their arithmetic",
        "What the engine computes in. By default, the coarsest dtype among the dumps.",
        group=_DUMPS,
        options=ARITHMETICS,
    )
    token_ids: tuple[int, ...] | None = setting(
        None,
        "Token ids",
        "In place of the prompt, if the engine tokenised it otherwise. Such as 1,450,4996.",
        group=_DUMPS,
        min_length=1,
    )

    file: str | None = setting(
        None,
        "Check file",
        "A Python file that defines a candidate, a reference and inputs. In the app, it lies in "
        "the folder of `numerics-lab app --folder`.",
        group=_FILE,
        opens="code",
    )
    solution: str | None = setting(
        None,
        "Solution",
        "For a KernelBench problem: the file with ModelNew.",
        group=_FILE,
        opens="code",
    )
    dtype: Literal["fp32", "fp16", "bf16"] | None = setting(
        None, "Dtype", "Cast the inputs and the candidate's weights to this.", group=_FILE
    )
    probe: bool = setting(
        False, "Probe", "Search for an input that tells the two apart.", group=_FILE
    )

    @field_validator("arithmetics")
    @classmethod
    def _are_known(cls, given: tuple[str | Arithmetic, ...]) -> tuple[str | Arithmetic, ...]:
        return tuple(dict.fromkeys(map(_named, given)))

    @field_validator("dumps_arithmetic")
    @classmethod
    def _is_known(cls, given: str | Arithmetic | None) -> str | Arithmetic | None:
        return given and _named(given)

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if "" in (self.model, self.file):
            raise ValueError("model, file: the name is empty. Give one, or leave it out.")
        if self.model and self.file:
            raise ValueError("file: give a model or a check file, and not both.")
        if self.dumps and not self.model:
            raise ValueError("model: name the model whose activations these are.")
        if len(self.variants) > _MOST_VARIANTS:
            raise ValueError(
                f"arithmetics: with each attention and decoding these make {len(self.variants)} "
                f"runs, and the limit is {_MOST_VARIANTS}. Choose fewer."
            )
        return self

    @property
    def variants(self) -> list[Variant]:
        """Each arithmetic with each attention and decoding. The built-in port has one of those."""
        ways = (self.attentions, self.decodings) if self.model else (("eager",), ("whole",))
        each = product(map(get_arithmetic, self.arithmetics), *map(dict.fromkeys, ways))
        return [Variant(*variant) for variant in each]

    def applies(self, field: str) -> bool:
        if field in ("solution", "dtype", "probe"):
            return self.file is not None
        if self.file is not None or field == "file":
            return field == "file" and self.model is None
        return {
            "bug": not self.model,
            "prompt": not (self.model and self.token_ids),
            "arithmetics": not self.dumps,
            "attentions": bool(self.model) and not self.dumps,
            "decodings": bool(self.model) and not self.dumps,
            "dumps_arithmetic": bool(self.dumps),
            "token_ids": bool(self.model),
        }.get(field, True)


def _named(arithmetic: str | Arithmetic) -> str | Arithmetic:
    return get_arithmetic(arithmetic).name if isinstance(arithmetic, str) else arithmetic
