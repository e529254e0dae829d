"""The built-in example: a small transformer, trained here on scikit-learn's digits."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from lab.engine.budget.promotion import repeatable
from lab.frontends.onnx.exporting.export import export_bytes
from lab.training.tasks import digits

ABOUT = (
    "The example is a two-block transformer, trained on scikit-learn's digits. It was then given "
    "the outlier channels and the large residual stream of big models, with its outputs unchanged."
)
_WIDTH, _STEPS, _BATCH = 64, 120, 48
_OUTLIERS, _OUTLIER_GAIN, _STREAM_GAIN = slice(0, _WIDTH, 24), 40, 256


class _Norm(nn.Module):
    """An RMS norm in plain ops, as T5 and Llama have it."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt() * self.weight


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = _Norm(), _Norm()
        self.query, self.key, self.value, self.merge = (nn.Linear(_WIDTH, _WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(_WIDTH, 2 * _WIDTH), nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        scores = self.query(h) @ self.key(h).transpose(1, 2) * _WIDTH**-0.5
        x = x + self.merge(scores.softmax(-1) @ self.value(h))
        y: Tensor = x + self.down(self.up(self.norm2(x)).relu())
        return y


class DigitReader(nn.Module):
    """Each two rows of an 8x8 image are a token."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.positions = nn.Linear(16, _WIDTH), nn.Parameter(torch.zeros(4, _WIDTH))
        self.block1, self.block2 = _Block(), _Block()
        self.norm, self.head = _Norm(), nn.Linear(_WIDTH, 10)

    def forward(self, image: Tensor) -> Tensor:
        x = self.embed(image.reshape(-1, 4, 16)) + self.positions
        logits: Tensor = self.head(self.norm(self.block2(self.block1(x))).mean(1))
        return logits


@cache
def example() -> tuple[bytes, Tensor]:
    """The ONNX file, and the images that it was not trained on."""
    training, unseen = digits()
    with repeatable(0):
        model = _trained(*training.inputs, *training.targets)
    with torch.no_grad():
        _grow_outliers(model)
    (images,) = unseen.inputs
    options = {"exporter": "torchscript", "output_names": ("logits",)}
    return export_bytes(model, images[:2], dynamic_axes={"image": [0]}, **options), images


def _trained(images: Tensor, labels: Tensor) -> DigitReader:
    """Drawn and trained in float64, since CPUs' last bits grow into other models in float32."""
    model = DigitReader().double()
    nn.init.normal_(model.positions, std=0.25)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    optimiser = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for rows in torch.randint(len(images), (_STEPS, _BATCH)):
        optimiser.zero_grad()
        functional.cross_entropy(model(images[rows].double()), labels[rows]).backward()
        optimiser.step()
    return model.float()


def _grow_outliers(model: DigitReader) -> None:
    """Each scale is undone by the next layer or by a norm."""
    writers = [model.positions, *model.embed.parameters()]
    for block in (model.block1, model.block2):
        writers += [*block.merge.parameters(), *block.down.parameters()]
        for norm in (block.norm1, block.norm2):
            norm.weight[_OUTLIERS] *= _OUTLIER_GAIN
        for reader in (block.query, block.key, block.value, block.up):
            reader.weight[:, _OUTLIERS] /= _OUTLIER_GAIN
    for weight in writers:
        weight.mul_(_STREAM_GAIN)
