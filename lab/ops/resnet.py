"""ResNet-18 in plain torch, with timm's pretrained weights and scikit-learn's photos."""

from __future__ import annotations

from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from lab.errors import UnavailableError, first_line

REPOSITORY = "timm/resnet18.a1_in1k"


class Block(nn.Module):
    """A basic block."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample: nn.Sequential | None = None
        if stride > 1 or in_channels != out_channels:
            projection = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        main = self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x)))))
        return torch.relu(main + (x if self.downsample is None else self.downsample(x)))


class ResNet18(nn.Module):
    """The ImageNet classifier, with the parameter names of timm and torchvision."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512))
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(torch.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return cast(Tensor, self.fc(self.global_pool(x).flatten(1)))


def pretrained_resnet18() -> ResNet18:
    """A new copy in evaluation mode. The weights (47 MB) are downloaded once."""
    from safetensors.torch import load_file

    with torch.device("meta"):  # initialising for real would draw from the global generator
        model = ResNet18()
    model.load_state_dict(load_file(_weights_path()), assign=True)
    return model.eval()


def photo(name: str = "china") -> Tensor:
    """One of scikit-learn's two photos, china or flower, as the network takes it."""
    from PIL import Image
    from sklearn.datasets import load_sample_image

    image = Image.fromarray(load_sample_image(f"{name}.jpg"))
    side = 0.95 * min(image.size)  # the centre crop that these weights were evaluated with
    left, top = (image.width - side) / 2, (image.height - side) / 2
    square = image.resize(
        (224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side)
    )
    pixels = (np.asarray(square) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1)[None].contiguous()


def activation(module: str, photo_name: str) -> Tensor:
    """What a module of the pretrained network receives when the network is shown a photo."""
    model, seen = pretrained_resnet18(), []
    model.get_submodule(module).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        model(photo(photo_name))
    return cast(Tensor, seen[0])


def pretrained_block(name: str) -> Block:
    """A block of the pretrained network, such as "layer2.0"."""
    return cast(Block, pretrained_resnet18().get_submodule(name))


def conv_and_norm(name: str) -> tuple[nn.Conv2d, dict[str, Tensor]]:
    """A pretrained convolution, with its weight and the tensors of the norm that follows it."""
    model, is_pair = pretrained_resnet18(), name.endswith("downsample")
    conv = cast(nn.Conv2d, model.get_submodule(f"{name}.0" if is_pair else name))
    norm = model.get_submodule(f"{name}.1" if is_pair else name.replace("conv", "bn")).state_dict()
    statistics = {key: norm[key] for key in ("running_mean", "running_var")}
    return conv, {"w": conv.weight, "gamma": norm["weight"], "beta": norm["bias"], **statistics}


def about(module: str, photo_name: str) -> str:
    """A sentence on where these inputs come from."""
    return (
        f"The weights are {module} of {REPOSITORY}, and x is what the {photo_name} photo gives it."
    )


@cache
def _weights_path() -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(REPOSITORY, "model.safetensors")
    try:
        return (
            cached if isinstance(cached, str) else hf_hub_download(REPOSITORY, "model.safetensors")
        )
    except Exception as error:
        raise UnavailableError(
            f"Cannot download {REPOSITORY} ({first_line(error)}). Connect to the network once, "
            "or choose other inputs."
        ) from None
