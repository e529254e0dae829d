"""The request that checks the code in a Python file."""

from typing import Literal, Self

from pydantic import field_validator, model_validator

from lab.requests.arithmetic import Arithmetic
from lab.requests.base import Request, setting
from lab.requests.catalogue import ARITHMETICS, split_weights
from lab.requests.diff import SUFFIXES

_MORE, _MODEL = "More settings", "A model as the reference"


class Check(Request):
    """A Python file's candidate, beside its reference on its inputs.

    The file is run, so it must be one that the user trusts, and never an upload.
    """

    kind = "check"
    title = "Check a file"

    file: str | None = setting(
        None,
        "Check file",
        "It defines candidate, reference and inputs; or KernelBench's Model and get_inputs.",
        suffixes=(".py",),
    )
    solution: str | None = setting(
        None, "Solution", "For a KernelBench problem: the file with ModelNew.", suffixes=(".py",)
    )
    reference: str | None = setting(
        None,
        "Reference",
        "A transformers model's folder or name on Hugging Face, in place of the file's reference.",
        group=_MODEL,
        opens="model",
    )
    dumps: str | None = setting(
        None,
        "Activations",
        "What an engine computed for that model, in place of a check file.",
        group=_MODEL,
        suffixes=SUFFIXES,
    )
    prompt: str | None = setting(
        None, "Prompt", "That model's input, in place of the file's.", group=_MODEL, min_length=1
    )
    token_ids: tuple[int, ...] | None = setting(
        None, "Token ids", "In place of a prompt. Such as 1,450,4996.", group=_MODEL, min_length=1
    )
    dtype: Literal["fp64", "fp32", "fp16", "bf16"] | None = setting(
        None, "Dtype", "Cast the inputs and the candidate's weights to this."
    )
    probe: bool = setting(False, "Probe", "Search for an input that tells the two apart.")
    scale_to: int | None = setting(
        None,
        "Scale down to",
        "Halve the file's sizes until inputs, weights and the largest tensor hold no more.",
        group=_MORE,
        ge=1,
    )
    arithmetic: str | Arithmetic | None = setting(
        None,
        "Arithmetic",
        "What the candidate claims to compute in. By default, the file's or the inputs' dtype.",
        group=_MORE,
        options=ARITHMETICS,
    )
    gradients: bool | None = setting(
        None, "Gradients", "Whether to judge them. By default, as the file says.", group=_MORE
    )
    ignore: tuple[str, ...] = setting(
        (), "Ignore", "Patterns for what need not be judged, such as grad(*.bias).", group=_MORE
    )
    device: str | None = setting(
        None, "Device", "Move the inputs and the candidate there, such as to cuda.", group=_MORE
    )
    seed: int = setting(
        0, "Seed", "Of the file's weights and inputs, and of the check.", ge=0, lt=2**32
    )
    timeout: float | None = setting(
        None,
        "Timeout",
        "Run in a process of its own, for this many seconds at most. A folder's files get 600.",
        group=_MORE,
        gt=0,
    )

    @property
    def runs_code(self) -> bool:
        return True

    @field_validator("arithmetic")
    @classmethod
    def _is_known(cls, arithmetic: str | Arithmetic | None) -> str | Arithmetic | None:
        if not isinstance(arithmetic, str):
            return arithmetic
        known, weights = split_weights(arithmetic)
        return arithmetic if weights else known.name

    @model_validator(mode="after")
    def _fits_its_model(self) -> Self:
        has_tokens = self.prompt or self.token_ids
        if (self.dumps or has_tokens) and not self.reference:
            raise ValueError("reference: name the model that dumps, a prompt or token ids are for.")
        if self.prompt and self.token_ids:
            raise ValueError("prompt: give a prompt or token_ids, and not both.")
        if self.dumps and not has_tokens:
            raise ValueError("dumps: give the prompt or the token_ids that the engine had.")
        for name in ("file", "solution", "dtype", "device", "probe", "scale_to"):
            if self.dumps and getattr(self, name):
                raise ValueError(f"{name}: that is for code, and these are dumps. Leave it out.")
        for name in ("solution", "scale_to"):
            if self.reference and getattr(self, name):
                raise ValueError(f"{name}: that needs the file's own reference. Leave one out.")
        return self
