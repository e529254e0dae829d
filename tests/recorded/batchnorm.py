import torch

from lab.requests import ConvBnFold
from tests.recorded.layers import check_modes, norm_settings


def check(recording):
    """A norm alone is the fold with a convolution that changes nothing."""
    channels = recording.config["x_shape"][1]
    request = ConvBnFold(variants=("unfolded", "folded"), **norm_settings(recording.config))
    check_modes(recording, request, {"w": torch.eye(channels).reshape(channels, channels, 1, 1)})
