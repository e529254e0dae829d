from itertools import pairwise

import torch
from torch import nn


def randn(*shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


def stack(*widths):
    torch.manual_seed(0)
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in pairwise(widths)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


def statuses(result, status):
    return {entry.name for entry in result.ledger if entry.status == status}
