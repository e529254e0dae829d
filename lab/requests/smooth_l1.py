"""The request of the smooth L1 loss."""

from collections.abc import Mapping
from math import prod
from typing import Annotated, ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from lab.requests.base import Preset, setting
from lab.requests.comparison import (
    Comparison,
    Distribution,
    OneOrMore,
    inputs_setting,
    mistake_setting,
    variants_setting,
)

LossMistake = Literal[
    "huber",
    "sigma",
    "threshold",
    "branch_without_abs",
    "upstream_gradient_ignored",
    "target_gradient_sign",
    "mean_over_batch",
    "divides_by_beta",
]

_PRESETS = {
    "upstream": Preset(
        title="MindSpore's smooth L1 test",
        about="Twenty losses and both gradients, at rtol 1e-5 and atol 1e-8.",
        upstream=True,
        fields={
            "candidates": ("torch-fp32",),
            "inputs": "upstream",
            "seed": 42,
            "rtol": 1e-5,
            "atol": 1e-8,
        },
    ),
    "huber": Preset(
        title="Paddle's smooth L1 is Huber's loss",
        about="The two agree at beta = 1 and nowhere else. Here beta is 2.",
        fields={"beta": 2.0, "mistake": "huber"},
    ),
}


class SmoothL1(Comparison):
    """The loss that is quadratic near zero and linear beyond, in each framework's convention."""

    kind = "smooth_l1"
    title = "Smooth L1 loss"
    presets: ClassVar[Mapping[str, Preset]] = _PRESETS
    shape_fields = frozenset({"shape"})

    variants: Annotated[tuple[Literal["formula", "kernel"], ...], OneOrMore] = variants_setting(
        "formula", "kernel", help="formula is written out op by op; kernel is torch's own."
    )
    inputs: Literal[Distribution, "designed", "upstream"] = inputs_setting(
        "upstream: the draws of MindSpore's test, whose seed is 42."
    )
    mistake: Literal["none", LossMistake] = mistake_setting()
    beta: float = setting(
        1.0,
        "Beta",
        "Where the loss turns linear; 0 gives L1. It is delta or sigma in those conventions.",
        ge=0,
        le=1e18,
    )
    convention: Literal["beta", "huber", "sigma"] = setting(
        "beta",
        "Convention",
        "beta: PyTorch and MindSpore. huber: that times beta, as in Paddle. sigma: Caffe, "
        "which turns linear at 1 / sigma squared.",
        group="Loss",
    )
    reduction: Literal["none", "mean", "sum"] = setting(
        "none", "Reduction", "mean divides by the number of elements.", group="Loss"
    )
    shape: tuple[PositiveInt, ...] = setting(
        (32, 32), "Shape", "Of the prediction and the target.", group="Loss", max_length=8
    )

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.convention != "beta" and self.beta < 1e-18:
            raise ValueError(f"beta: the {self.convention} convention needs a positive value.")
        return self

    @property
    def threshold(self) -> float:
        """The size of difference at which the loss turns linear."""
        return self.beta**-2 if self.convention == "sigma" else self.beta

    def tensor_sizes(self) -> dict[str, int]:
        return {"shape: the loss, with its inputs and their gradients,": 5 * prod(self.shape)}
