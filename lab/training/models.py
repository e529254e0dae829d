"""The built-in models. All are small enough to train side by side in seconds."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from lab.training.layers import ConvBn, SmoothL1Loss

WIDTH = 16


class ConvNet(nn.Module):
    """A conv-BN stem, a residual block of two conv-BN layers, pooling to 4x4, and a dense head."""

    def __init__(self, channels: int, size: tuple[int, int], outputs: int) -> None:
        super().__init__()
        self.stem = ConvBn(channels, WIDTH)
        self.conv1, self.conv2 = ConvBn(WIDTH, WIDTH), ConvBn(WIDTH, WIDTH)
        self.window = tuple(max(length // 4, 1) for length in size)
        self.head = nn.Linear(
            WIDTH * (size[0] // self.window[0]) * (size[1] // self.window[1]), outputs
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x).relu()
        x = (self.conv2(self.conv1(x).relu()) + x).relu()
        logits: Tensor = self.head(functional.avg_pool2d(x, self.window).flatten(1))
        return logits


def perceptron(inputs: int, outputs: int, width: int = 64) -> nn.Module:
    """Three dense layers."""
    return nn.Sequential(
        OrderedDict(
            flatten=nn.Flatten(),
            dense1=nn.Linear(inputs, width),
            relu1=nn.ReLU(),
            dense2=nn.Linear(width, width),
            relu2=nn.ReLU(),
            head=nn.Linear(width, outputs),
        )
    )


class BoxRegressor(nn.Module):
    """Finds a rectangle's edges in an image, and returns its smooth L1 loss."""

    def __init__(self, pixels: int, batch: int) -> None:
        super().__init__()
        self.net = perceptron(pixels, 4)
        self.loss = SmoothL1Loss(beta=1 / 9, shape=(batch, 4))  # RetinaNet's beta

    def forward(self, image: Tensor, box: Tensor) -> Tensor:
        loss: Tensor = self.loss(self.net(image), box)
        return loss


def dense_predictor(channels: int, outputs: int, amplitude: float) -> nn.Module:
    """Predicts many small values at each pixel, as a decoder of fine detail does."""
    conv, head = nn.Conv2d(channels, 8, 3, padding=1), nn.Conv2d(8, outputs, 1, bias=False)
    nn.init.normal_(head.weight, std=amplitude)
    return nn.Sequential(OrderedDict(conv=conv, tanh=nn.Tanh(), head=head))


class OneConv(nn.Module):
    """The model of Paddle's save and load test: the mean of one convolution, which is its loss."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.w = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return torch.mean(functional.conv2d(x, self.w))
