"""The built-in nets: the five of MindSpore's export test, an encoder layer, and ResNet-18."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from lab.ops import resnet

Argmax = Literal["mindspore", "onnx", "pytorch"]


def same_padding(x: Tensor, kernel: int, stride: int) -> list[int]:
    """Left, right, top and bottom, so that each side shrinks by the stride. The odd one is last."""
    sizes = (int(x.shape[3]), int(x.shape[2]))
    totals = [max((-size % stride) + kernel - stride, 0) for size in sizes]
    return [part for total in totals for part in (total // 2, total - total // 2)]


def max_pool_with_argmax(
    x: Tensor, kernel: int, stride: int, padding: str = "same", convention: Argmax = "mindspore"
) -> tuple[Tensor, Tensor]:
    """The maxima, and where each first occurs in the unpadded input.

    PyTorch counts within each plane, MindSpore within each sample, and ONNX through the batch.
    """
    channels, height, width = (int(size) for size in x.shape[1:])
    left, right, top, bottom = same_padding(x, kernel, stride) if padding == "same" else [0] * 4
    if left or right or top or bottom:
        x = functional.pad(x, (left, right, top, bottom), value=-torch.inf)
    maxima, padded = functional.max_pool2d(x, kernel, stride, return_indices=True)
    row = torch.div(padded, left + width + right, rounding_mode="trunc")
    index = padded - row * (left + right) - (top * width + left)
    if convention != "pytorch":
        index = index + torch.arange(channels).reshape(-1, 1, 1) * (height * width)
    if convention == "onnx":
        index = index + torch.arange(x.shape[0]).reshape(-1, 1, 1, 1) * (channels * height * width)
    return maxima, index.int() if convention == "mindspore" else index


class BatchNorm(nn.Module):
    def __init__(self, channels: int = 3, epsilon: float = 1e-5) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(channels, epsilon)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn(x)
        return y


class LeNet5(nn.Module):
    def __init__(
        self,
        channels: tuple[int, ...] = (1, 6, 16),
        kernel: int = 5,
        dense: tuple[int, ...] = (400, 120, 84, 10),
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels[0], channels[1], kernel, bias=False)
        self.conv2 = nn.Conv2d(channels[1], channels[2], kernel, bias=False)
        self.fc1, self.fc2, self.fc3 = (nn.Linear(dense[i], dense[i + 1]) for i in (0, 1, 2))

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.conv1(x).relu(), 2)
        x = functional.max_pool2d(self.conv2(x).relu(), 2)
        y: Tensor = self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())
        return y


class PoolNet(nn.Module):
    """Upstream drops the pool's indices. Given a convention, they are a second output."""

    def __init__(
        self,
        argmax: Argmax | None = None,
        channels: int = 64,
        kernel: int = 7,
        dense: tuple[int, int] = (200_704, 10),
    ) -> None:
        super().__init__()
        self.argmax = argmax
        self.conv1 = nn.Conv2d(3, channels, kernel, stride=2, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.fc = nn.Linear(*dense)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        x = self.conv1(functional.pad(x, same_padding(x, self.conv1.kernel_size[0], 2)))
        x, indices = max_pool_with_argmax(self.bn1(x).relu(), 2, 2, "same", self.argmax or "onnx")
        y: Tensor = self.fc(x.flatten(1))
        return y if self.argmax is None else (y, indices)


class Depthwise(nn.Module):
    def __init__(self, channels: int = 3, kernel: int = 3) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, kernel, groups=channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu6(self.conv(x))


class DeepFM(nn.Module):
    def __init__(self, repeats: tuple[int, ...] = (1000, 1)) -> None:
        super().__init__()
        self.repeats = repeats

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return (x.repeat(self.repeats) ** 2)[y]


class Encoder(nn.Module):
    """One transformer layer over tokens, with a padding mask."""

    def __init__(self, vocabulary: int = 100, width: int = 32, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.embedding = nn.Embedding(vocabulary, width)
        self.query, self.key, self.value, self.merge = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        x = self.embedding(tokens)
        q, k, v = (
            part(x).reshape(x.shape[0], x.shape[1], self.heads, -1).transpose(1, 2)
            for part in (self.query, self.key, self.value)
        )
        hidden = (1 - mask[:, None, None].to(x.dtype)) * -1e4
        weights = torch.softmax(q @ k.transpose(2, 3) * self.scale + hidden, -1)
        x = self.norm1(x + self.merge((weights @ v).transpose(1, 2).flatten(2)))
        y: Tensor = self.norm2(x + self.down(functional.gelu(self.up(x))))
        return y


@dataclass(frozen=True)
class Net:
    """How to make a net, and what upstream gives it."""

    make: Callable[[], nn.Module]
    shapes: dict[str, tuple[int, ...]]
    upstream_input: float = 1.0  # everywhere
    upstream_conv: float | None = None  # every convolution weight, where they are not drawn


NETS = {
    "lenet5": Net(LeNet5, {"x": (1, 1, 32, 32)}),
    "batch_norm": Net(BatchNorm, {"x": (1, 3, 32, 32)}, upstream_input=0.01),
    "pool_argmax": Net(PoolNet, {"x": (1, 3, 224, 224)}, upstream_conv=0.0),
    "depthwise_relu6": Net(Depthwise, {"x": (1, 3, 32, 32)}, upstream_conv=1.0),
    "deepfm": Net(DeepFM, {"x": (1, 1), "y": (1000, 1)}),
    "encoder": Net(Encoder, {"tokens": (1, 16), "mask": (1, 16)}),
    "resnet18": Net(resnet.pretrained_resnet18, {"x": (1, 3, 224, 224)}),
}


def build(name: str, seed: int, *, upstream: bool = False) -> tuple[nn.Module, dict[str, Tensor]]:
    """A net and its inputs. Upstream's constant data hides faults, so by default all is random."""
    net = NETS[name]
    if name == "resnet18":
        return net.make(), {"x": resnet.photo(("china", "flower")[seed % 2])}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        module = net.make()
        for part in module.modules():
            if upstream:
                _as_upstream(part, net)
            else:
                _vary_norm(part)
        return module, {key: _input(key, net, upstream) for key in net.shapes}


def _as_upstream(part: nn.Module, net: Net) -> None:
    if isinstance(part, nn.Conv2d | nn.Linear):
        part.weight.normal_(0, 0.01)
        if part.bias is not None:
            part.bias.zero_()
    if isinstance(part, nn.Conv2d) and net.upstream_conv is not None:
        part.weight.fill_(net.upstream_conv)


def _vary_norm(part: nn.Module) -> None:
    """A new norm is all but the identity, and would hide its own faults."""
    if isinstance(part, nn.BatchNorm2d | nn.LayerNorm):
        for name, values in part.state_dict().items():
            if name in ("weight", "running_var"):
                values.uniform_(0.5, 1.5)
            elif values.is_floating_point():
                values.normal_(0, 0.3)


def _input(name: str, net: Net, upstream: bool) -> Tensor:
    shape = net.shapes[name]
    if name == "mask":
        return (torch.arange(shape[1]) < 0.75 * shape[1]).long().expand(shape).clone()
    if name == "tokens":
        return torch.randint(100, shape)
    if name == "y":
        return (torch.ones(shape) if upstream else torch.randint(1000, shape)).int()
    return torch.full(shape, net.upstream_input) if upstream else torch.randn(shape)
