"""The request of training side by side."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from lab.requests.arithmetic import Arithmetic
from lab.requests.base import Preset, Request, setting
from lab.requests.catalogue import ARITHMETICS
from lab.requests.comparison import MAX_SIZE, OneOrMore
from lab.requests.policy import NATIVE, Descent, Policy, read_candidate
from lab.requests.quantiser import Quantiser

_EXAMPLES = (
    "bf16+no-master",
    "bf16+no-master+stochastic",
    "fp16+dynamic",
    "fp16+scale=1024",
    "fp32+mindspore",
    "fp32+folded",
    "fp32+mistake=missing_gradient_term",
)
_ROUND_TRIP = "Save and reload"

_PRESETS = {
    "digits": Preset(
        title="Does half precision hurt a small classifier?",
        about="No: its gradients are large and the master weights are fp32, so bf16 and fp16 "
        "reach the accuracy of float64.",
        fields={},
    ),
    "fp16_underflow": Preset(
        title="fp16 gradients underflow",
        about="The loss is a mean over 147,456 small outputs, so each output's gradient falls "
        "below fp16's least value, 6e-8, and learning stops. Scaling the loss cures it.",
        fields={
            "model": "dense",
            "candidates": ("fp16", "fp16+scale=1024"),
            "learning_rate": 0.001,
            "epsilon": 1e-12,
        },
    ),
    "bf16_stall": Preset(
        title="bf16 weights stall",
        about="Plain SGD at a low rate makes updates smaller than half of bf16's spacing, 0.2 to "
        "0.4% of the weight, so they round away. Stochastic rounding or master weights cure it.",
        fields={
            "model": "boxes",
            "candidates": ("bf16+no-master", "bf16+no-master+stochastic", "bf16"),
            "steps": 100,
            "optimiser": "sgd",
            "learning_rate": 0.005,
            "schedule": "constant",
        },
    ),
    "mindspore_adam": Preset(
        title="MindSpore's Adam against PyTorch's",
        about="MindSpore adds epsilon before the bias correction, so it starts 32 times larger. "
        "That shows here because the gradients of a mean over many outputs are close to epsilon.",
        fields={
            "model": "dense",
            "candidates": ("fp32+mindspore", "fp32"),
            "learning_rate": 0.001,
        },
    ),
    "quantisation": Preset(
        title="Train with an 8-bit quantiser, or quantise afterwards?",
        about="The folded weights are quantised after step 20, and the statistics freeze after "
        "45. At 8 bits neither way costs accuracy. Lower the bits to 2 to see them part.",
        fields={"candidates": ("torch-fp32",), "quantiser": {"delay": 20, "freeze_after": 45}},
    ),
    "upstream": Preset(
        title="Paddle's train, save and reload test",
        about="One convolution, 100 steps, saved and loaded on the CPU and in the arithmetics of "
        "an IPU. The reloads are also compared with the trained model, which upstream omits.",
        upstream=True,
        fields={
            "model": "one_conv",
            "candidates": ("torch-fp32",),
            "optimiser": "sgd",
            "convention": "paddle",
            "learning_rate": 0.01,
            "schedule": "constant",
            "steps": 100,
            "save_at": 20,
            "seed": 2021,
        },
    ),
}


class Training(Request, Descent):
    """Train a float64 reference and each candidate from the same weights on the same batches, and
    see whether the difference vanishes or wrecks the run."""

    kind = "training"
    title = "Training"
    presets: ClassVar[Mapping[str, Preset]] = _PRESETS

    model: Literal["digits", "conv_bn", "residual_block", "boxes", "dense", "one_conv"] = setting(
        "digits",
        "Model",
        "digits: a residual classifier. conv_bn, residual_block: that op, learning another's "
        "output. boxes: regression under smooth L1. dense: many small outputs. one_conv: Paddle's.",
    )
    candidates: Annotated[tuple[str | Arithmetic, ...], OneOrMore] = setting(
        ("bf16", "fp16"),
        "Candidates",
        "An arithmetic (emulated) or torch-fp32, -fp16 or -bf16 (native). Type changes after a +: "
        "no-master, stochastic, dynamic, scale=1024, weights=bf16, state=bf16, mindspore, lr=0.1.",
        options=(*NATIVE, *_EXAMPLES, *ARITHMETICS),
        min_length=1,
    )
    steps: int = setting(60, "Steps", "Updates of the weights.", ge=1)

    file: str | None = setting(
        None,
        "Your data",
        "Inputs x and targets y, one row a sample. Images get the residual network and the rest a "
        "dense one. Whole-number targets are classes.",
        group="Data",
        suffixes=(".npz", ".safetensors", ".pt", ".pth"),
    )
    batch_size: int = setting(32, "Batch size", "Samples a step.", group="Data", ge=2, le=MAX_SIZE)
    seed: int = setting(0, "Seed", "Fixes weights and batches.", group="Data", ge=0, lt=2**32)

    learning_rate: float | None = setting(
        0.015, "Learning rate", "If empty, that framework's.", group="Optimiser", ge=0, le=1e30
    )
    schedule: Literal["constant", "cosine"] = setting(
        "cosine", "Schedule", "cosine lowers the rate to 0 over the run.", group="Optimiser"
    )
    policy: Policy = setting(
        Policy(), "Policy", "What every candidate stores, unless its own text changes that."
    )
    quantiser: Quantiser | None = setting(
        None,
        "Quantisation-aware training",
        "Fake-quantise each conv-BN layer's folded weight, and deploy it as integers.",
    )
    save_at: int | None = setting(
        None,
        "Save at step",
        "Save the first candidate here and at the end, reload both, and resume from a checkpoint.",
        group=_ROUND_TRIP,
        ge=1,
    )
    stale_save: bool = setting(
        False, "Plant a stale save", "Save the weights from before training.", group=_ROUND_TRIP
    )

    @field_validator("candidates")
    @classmethod
    def _can_be_read(cls, chosen: tuple[str | Arithmetic, ...]) -> tuple[str | Arithmetic, ...]:
        for candidate in chosen:
            read_candidate(candidate, Policy())
        return tuple(dict.fromkeys(chosen))

    @model_validator(mode="after")
    def _saves_in_time(self) -> Self:
        if self.save_at and self.save_at > self.steps:
            raise ValueError(f"save_at: the run ends at step {self.steps}. Save by then.")
        return self

    @property
    def descent(self) -> Descent:
        """The reference's optimiser."""
        return Descent(**{name: getattr(self, name) for name in Descent.model_fields})

    def applies(self, field: str) -> bool:
        conditions = {
            "model": self.file is None,
            "batch_size": self.file is not None or self.model != "one_conv",
            "stale_save": self.save_at is not None,
        }
        return conditions.get(field, Descent.applies(self, field))
