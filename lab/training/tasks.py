"""What is trained: each built-in model with its data, and a model to suit a user's file."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lab.engine.budget.promotion import repeatable
from lab.errors import LabError
from lab.files import limits, read_tensors
from lab.requests import Training
from lab.training import models
from lab.training.layers import ConvBn, ResidualLayer
from lab.training.passes import Batch, Loss

_BOX_PIXELS = 12
_MOST_HELD_OUT = 1000
_FILE_NAMES = (
    *(("x", "y"), ("x", "target"), ("x", "label"), ("x_train", "y_train")),
    *(("inputs", "targets"), ("data", "target"), ("images", "labels"), ("arr_0", "arr_1")),
)


@dataclass(frozen=True, slots=True)
class Task:
    """A module, its loss, and its data."""

    module: nn.Module
    loss: Loss
    batches: Iterator[Batch]
    held_out: Batch | None = None
    notes: tuple[str, ...] = ()


def task_for(request: Training) -> Task:
    """The same request always gives the same weights and batches."""
    generator = torch.Generator().manual_seed(request.seed)
    with repeatable(request.seed):
        return (_from_file if request.file else _TASKS[request.model])(request, generator)


@cache
def digits() -> tuple[Batch, Batch]:
    """scikit-learn's 1,797 digits of 8x8 pixels, split once and for all into three and one."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images = torch.from_numpy(data.images).float().unsqueeze(1) / 16
    return _split(images, torch.from_numpy(data.target))


def _digits(request: Training, generator: torch.Generator) -> Task:
    training, held_out = digits()
    batches = _shuffled(training, request.batch_size, generator)
    return Task(models.ConvNet(1, (8, 8), 10), functional.cross_entropy, batches, held_out)


def _imitation(
    build: Callable[[], nn.Module], shape: tuple[int, ...], outputs: int
) -> Callable[[Training, torch.Generator], Task]:
    """The task of matching another draw of the same model, on noise, by mean squared error."""

    def task(request: Training, generator: torch.Generator) -> Task:
        limits.check_elements(request.batch_size * outputs, "batch_size: the model's output")
        student, teacher = build(), build().requires_grad_(False)

        def draw() -> Batch:
            x = torch.randn(request.batch_size, *shape, generator=generator)
            return Batch((x,), (teacher(x),))

        return Task(student, functional.mse_loss, (draw() for _ in repeat(None)), draw())

    return task


def _boxes(request: Training, generator: torch.Generator) -> Task:
    def draw(size: int) -> Batch:
        starts = 0.5 * torch.rand(size, 2, generator=generator)
        ends = starts + 0.2 + 0.3 * torch.rand(size, 2, generator=generator)
        # How much of each row and column of pixels the rectangle covers.
        edges = torch.arange(_BOX_PIXELS)
        inside = [(_BOX_PIXELS * side[..., None] - edges).clamp(0, 1) for side in (ends, starts)]
        rows, columns = (inside[0] - inside[1]).unbind(1)
        return Batch((rows[:, :, None] * columns[:, None], torch.cat([starts, ends], 1)))

    limits.check_elements(request.batch_size * _BOX_PIXELS**2, "batch_size: a batch")
    module = models.BoxRegressor(_BOX_PIXELS**2, request.batch_size)
    return Task(module, torch.mean, (draw(request.batch_size) for _ in repeat(None)), draw(256))


def _one_conv(request: Training, generator: torch.Generator) -> Task:
    x = np.random.RandomState(request.seed).uniform(size=(1, 3, 10, 10)).astype(np.float32)
    module = models.OneConv((2 / 27) ** 0.5 * torch.randn(3, 3, 3, 3, generator=generator))
    return Task(module, torch.mean, repeat(Batch((torch.from_numpy(x),))))


def _from_file(request: Training, generator: torch.Generator) -> Task:
    x, y = _read_samples(str(request.file))
    classifies = not y.is_floating_point()
    outputs = int(y.max()) + 1 if classifies else y.shape[1]
    size = min(len(x), max(request.batch_size, _MOST_HELD_OUT))
    limits.check_elements(1024 * outputs, "file: the last layer that its targets need")
    if x.ndim == 4:
        limits.check_elements(size * models.WIDTH * prod(x.shape[2:]), "file: a layer's output")
        module: nn.Module = models.ConvNet(x.shape[1], (x.shape[2], x.shape[3]), outputs)
    else:
        limits.check_elements(64 * prod(x.shape[1:]), "file: the first layer")
        module = models.perceptron(prod(x.shape[1:]), outputs)
    training, held_out = _split(x, y)
    note = (
        f"Trained a {'convolutional' if x.ndim == 4 else 'dense'} network on your "
        f"{len(training.inputs[0])} samples as they are, with {len(held_out.inputs[0])} more held "
        f"out, to {f'tell {outputs} classes apart' if classifies else 'regress their targets'}."
    )
    loss: Loss = functional.cross_entropy if classifies else functional.mse_loss
    return Task(module, loss, _shuffled(training, request.batch_size, generator), held_out, (note,))


def _read_samples(path: str) -> tuple[Tensor, Tensor]:
    """Inputs with an axis of features or channels, and classes or rows of targets."""
    arrays = {name.lower(): array for name, array in read_tensors(path).items()}
    names = next((pair for pair in _FILE_NAMES if set(pair) <= arrays.keys()), None)
    if names is None:
        raise LabError(
            f"file: {Path(path).name} should hold inputs named x and targets named y, but it holds "
            f"{', '.join(arrays)[:200] or 'nothing'}. Rename them."
        )
    x, y = (arrays[name] for name in names)
    limits.check_elements(x.size + y.size, "file: the data")
    if not (x.ndim and y.ndim and len(x) == len(y) >= 8 and x.size and y.size):
        raise LabError(
            f"file: x and y need one row for each of at least 8 samples, but their shapes are "
            f"{x.shape} and {y.shape}."
        )
    has_classes = y.dtype.kind in "biu" and y.size == len(y)
    with np.errstate(over="ignore"):
        inputs, targets = (torch.from_numpy(array.astype(np.float32)) for array in (x, y))
    if not (inputs.isfinite().all() and targets.isfinite().all()):
        raise LabError("file: x or y holds a NaN or an infinity. Remove those samples.")
    if has_classes and (y.min() < 0 or y.max() < 1):
        raise LabError(
            "file: y holds whole numbers, which are taken as two or more classes numbered from 0. "
            "Renumber them, or save y as floats for regression."
        )
    targets = targets.flatten().long() if has_classes else targets.reshape(len(y), -1)
    return inputs.unsqueeze(1) if x.ndim in (1, 3) else inputs, targets


def _split(x: Tensor, y: Tensor) -> tuple[Batch, Batch]:
    # NumPy's legacy generator is frozen, so the split is the same in every version.
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(x)))
    held = min(len(x) // 4, _MOST_HELD_OUT)
    training, held_out = (Batch((x[part],), (y[part],)) for part in (order[held:], order[:held]))
    return training, held_out


def _shuffled(samples: Batch, size: int, generator: torch.Generator) -> Iterator[Batch]:
    """Full batches, epoch after epoch."""
    (x,), (y,) = samples.inputs, samples.targets
    size = min(size, len(x))
    while True:
        order = torch.randperm(len(x), generator=generator)
        for part in order[: len(x) // size * size].split(size):
            yield Batch((x[part],), (y[part],))


def _named(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


_TASKS: dict[str, Callable[[Training, torch.Generator], Task]] = {
    "digits": _digits,
    "conv_bn": _imitation(lambda: _named(conv_bn=ConvBn(8, 8)), (8, 8, 8), 512),
    "residual_block": _imitation(lambda: _named(block=ResidualLayer(8)), (8, 8, 8), 512),
    "boxes": _boxes,
    "dense": _imitation(lambda: models.dense_predictor(2, 32, 0.002), (2, 12, 12), 32 * 144),
    "one_conv": _one_conv,
}
