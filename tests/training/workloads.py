"""A user's small problem."""

import torch
from torch import nn

import lab


def model(*middle):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 12), *(middle or [nn.Tanh()]), nn.Linear(12, 2))


def batches(count=8, size=16):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, size, 6, generator=generator)
    return [(x, x[:, :2] * x[:, 2:4] + x[:, 4:]) for x in inputs]


def train(*candidates, module=None, data=None, **settings):
    module = model() if module is None else module
    data = batches() if data is None else data
    return lab.train(module, nn.functional.mse_loss, data, list(candidates), **settings)


def losses(result, label="reference"):
    return result.exhibit("loss")[label].y


def row(result, label):
    table = result.exhibit("runs")
    return dict(zip(table.columns, next(r for r in table.rows if r[0] == label), strict=True))


def request(**fields):
    return lab.run({"kind": "training", **fields})
