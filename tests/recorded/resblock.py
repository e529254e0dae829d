from lab.requests import ResidualBlock
from tests.recorded.layers import check_modes, norm_settings


def check(recording):
    config = recording.config
    request = ResidualBlock(
        **dict(zip(("batch", "in_channels", "height", "width"), config["x_shape"], strict=True)),
        out_channels=config["out_channels"],
        stride=config["stride"],
        shortcut="projection" if config["has_shortcut"] else "identity",
        **norm_settings(config),
    )
    check_modes(recording, request)
