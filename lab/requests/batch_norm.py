"""The settings of a batch norm, and what each framework means by them."""

from typing import Any, Literal, NamedTuple

from lab.requests.base import setting
from lab.requests.comparison import Comparison

Framework = Literal[
    "pytorch", "paddle", "mindspore1", "mindspore2", "mindspore_fold", "onnx", "keras"
]
NormMistake = Literal[
    "epsilon",
    "epsilon_outside_root",
    "running_variance",
    "momentum_direction",
    "momentum",
    "unbiased_normalisation",
    "wrong_statistics",
    "constant_statistics",
    "missing_gradient_term",
]
Photo = Literal["china", "flower"]


class Convention(NamedTuple):
    """A framework's defaults."""

    epsilon: float
    momentum: float
    keeps_old: bool  # momentum is the share of the old statistic, not of the batch's
    running_variance: Literal["biased", "unbiased"]


CONVENTIONS: dict[Framework, Convention] = {
    "pytorch": Convention(1e-5, 0.1, False, "unbiased"),
    "paddle": Convention(1e-5, 0.9, True, "biased"),
    "mindspore1": Convention(1e-5, 0.9, True, "biased"),
    "mindspore2": Convention(1e-5, 0.9, True, "unbiased"),
    "mindspore_fold": Convention(1e-5, 0.997, True, "unbiased"),
    "onnx": Convention(1e-5, 0.9, True, "biased"),
    "keras": Convention(1e-3, 0.99, True, "biased"),
}


def training_setting(default: bool) -> Any:
    """The `training` field of an op's request."""
    return setting(
        default,
        "Training mode",
        "Normalise by the batch's statistics and update the running ones.",
    )


class NormComparison(Comparison):
    """A comparison of an op that holds batch norms."""

    training: bool = training_setting(False)
    photo: Photo = setting("china", "Photo", "What ResNet-18 is shown.", group="Data")
    convention: Framework = setting(
        "pytorch",
        "Convention",
        "Whose defaults apply, and whether momentum weights the batch (PyTorch) or the old value.",
        group="Batch norm",
    )
    epsilon: float | None = setting(
        None,
        "Epsilon",
        "Added to the variance. By default, the convention's.",
        group="Batch norm",
        gt=0,
    )
    momentum: float | None = setting(
        None,
        "Momentum",
        "As that framework means it. By default, the convention's.",
        group="Batch norm",
        ge=0,
        le=1,
    )
    running_variance: Literal["biased", "unbiased"] | None = setting(
        None,
        "Running variance",
        "Which estimate feeds the running value. By default, the convention's.",
        group="Batch norm",
    )

    @property
    def norm(self) -> Convention:
        """The convention, with the values that this request overrides."""
        given = {name: getattr(self, name) for name in ("epsilon", "momentum", "running_variance")}
        return CONVENTIONS[self.convention]._replace(
            **{name: value for name, value in given.items() if value is not None}
        )

    @property
    def kept(self) -> float:
        """The share of a running statistic that one update keeps."""
        norm = self.norm
        return norm.momentum if norm.keeps_old else 1 - norm.momentum

    def applies(self, field: str) -> bool:
        if field == "photo":
            return self.file is None and self.inputs == "resnet18"
        if field in ("momentum", "running_variance"):
            return self.training
        return super().applies(field)
