from lab.requests import ConvBnFold
from tests.recorded.layers import check_modes, norm_settings


def check(recording):
    config = recording.config
    batch, in_channels, height, width = config["x_shape"]
    # MindSpore's one-conv layer ignores a bias, which the lab counts among the known mistakes.
    is_one_conv = config.get("layer") == "Conv2dBnFoldQuantOneConv"
    request = ConvBnFold(
        variants=("unfolded", "folded", "two_conv", "one_conv"),
        mistake="bias_dropped" if is_one_conv and config["bias"] else "none",
        quantiser={"enabled": config.get("fake", False)},
        batch=batch,
        in_channels=in_channels,
        height=height,
        width=width,
        kernel=config["kernel"][0],
        kernel_width=config["kernel"][1],
        **{name: config[name] for name in ("out_channels", "stride", "padding")},
        **{name: config[name] for name in ("dilation", "groups", "bias")},
        **norm_settings(config),
    )
    check_modes(recording, request)
