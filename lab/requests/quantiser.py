"""The settings of the fake quantiser in a folded layer."""

from typing import Literal

from lab.requests.base import Settings, setting

QuantiserMistake = Literal[
    "ties_away_from_zero",
    "truncation",
    "narrow_range",
    "zero_point_not_rounded",
    "gradient_not_clipped",
    "observer_direction",
]


class Quantiser(Settings):
    """How a layer quantises its folded weight during training. The defaults are MindSpore's."""

    enabled: bool = setting(True, "Quantise", "Off, the layer equals the unfolded pair.")
    bits: int = setting(8, "Bits", "Of each integer weight.", ge=2, le=16)
    symmetric: bool = setting(False, "Symmetric", "Centre the range on zero.")
    narrow_range: bool = setting(False, "Narrow range", "Leave the lowest integer unused.")
    per_channel: bool = setting(False, "Per channel", "One range for each output channel.")
    ties: Literal["up", "even"] = setting(
        "up", "Ties", "MindSpore and TensorFlow round halves up; ONNX and PyTorch, to even."
    )
    observer: Literal["min_max", "moving_average"] = setting(
        "min_max", "Observer", "In training, the range is the weight's own or an average of them."
    )
    decay: float = setting(0.999, "Observer decay", "Of the moving average.", ge=0, le=1)
    stored_range: Literal["calibrated", "initial"] = setting(
        "calibrated",
        "Stored range",
        "What the observer holds beforehand: the folded weight's range, or a new layer's -6 to 6.",
    )
    delay: int = setting(0, "Delay", "Training calls before quantising starts.", ge=0)
    freeze_after: int = setting(
        100_000, "Freeze after", "Training calls before the norm's statistics freeze.", ge=0
    )
    step: int = setting(0, "Step", "Training calls made so far.", ge=0)
    kernels: Literal["gpu", "ascend"] = setting(
        "gpu",
        "MindSpore's kernels",
        "On Ascend the decay weights the old range, the range's ends get no gradient, and the "
        "delay and two_conv's freezing are ignored.",
    )
