"""The request that judges a training step which was spread over ranks."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from lab.requests.base import Preset, Request, setting

Slip = Literal[
    "none",
    "stale_weight",
    "sum_for_mean",
    "gradient_not_reduced",
    "mean_of_means",
    "gradients_zeroed_early",
]
_OWN = "Your own step"


class Parallel(Request):
    """A step on several ranks beside one device: which rank, which parameter, and what factor?"""

    kind = "parallel"
    title = "Parallel step"
    presets: ClassVar[Mapping[str, Preset]] = {
        "unreduced": Preset(
            title="A gradient that is never reduced",
            about="One norm's weight is left out of the all-reduce.",
            fields={"bug": "gradient_not_reduced"},
        ),
        "mean_of_means": Preset(
            title="Means of unequal micro-batches",
            about="Each micro-batch divides by its own count of tokens.",
            fields={"bug": "mean_of_means"},
        ),
        "right": Preset(
            title="A right step",
            about="Every rank adds only rounding.",
            fields={"bug": "none"},
        ),
    }

    bug: Slip = setting("stale_weight", "Bug", "The mistake in the built-in data-parallel step.")
    ranks: int = setting(4, "Ranks", "They are simulated in turn, in one process.", ge=2, le=8)
    micro_batches: int = setting(2, "Micro-batches", "On each rank.", ge=1, le=4)
    dtype: Literal["bf16", "fp32"] = setting("bf16", "Dtype", "The ranks compute in this.")
    folder: str | None = setting(
        None,
        "Recording",
        "The folder that lab.recording or SGLang's dumper wrote. In the app, it lies in the "
        "folder of `numerics-lab app --folder`.",
        group=_OWN,
    )
    file: str | None = setting(
        None,
        "Reference file",
        "A Python file that defines `reference`, which returns the loss, and the whole `inputs`.",
        group=_OWN,
        opens="code",
    )
    ignore: tuple[str, ...] | None = setting(
        None, "Ignore", "Patterns for what need not be judged, such as grad(*.bias).", group=_OWN
    )

    @model_validator(mode="after")
    def _has_no_empty_name(self) -> Self:
        if "" in (self.folder, self.file):
            raise ValueError("folder, file: the name is empty. Give one, or leave it out.")
        return self

    @property
    def is_self_contained(self) -> bool:
        return self.folder is None and self.file is None

    def applies(self, field: str) -> bool:
        return self.is_self_contained or field in ("folder", "file", "ignore")
