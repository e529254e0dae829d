"""How often sound training runs are called anything but rounding, on models unlike the presets."""

from itertools import product

import torch
from torch import nn

import lab
from benchmarks.measure import show

MODELS = {
    "relu": lambda: [nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()],
    "norm": lambda: [nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1)],
    "smooth": lambda: [nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU()],
    "pool": lambda: [
        nn.Unflatten(1, (1, 4, 4)),
        nn.Conv2d(1, 8, 3, padding=1),
        nn.MaxPool2d(2),
        nn.Flatten(),
    ],
}
OPTIMISERS = {"adam": 0.02, "momentum": 0.05}
CANDIDATES = ["fp32", "torch-fp32", "bf16", "torch-bf16", "fp16", "bf16+no-master+stochastic"]


def outcomes(model: str, optimiser: str, seed: int):
    torch.manual_seed(seed)
    module = nn.Sequential(*MODELS[model](), nn.Linear(32, 4))
    x, mixing = torch.randn(10, 32, 16), torch.randn(16, 4)
    y = (x @ mixing).tanh()
    loss, y = (nn.CrossEntropyLoss(), y.argmax(-1)) if seed % 2 else (nn.MSELoss(), y)
    settings = {"optimiser": optimiser, "lr": OPTIMISERS[optimiser], "steps": 60, "seed": seed}
    return lab.train(module, loss, list(zip(x, y, strict=True)), CANDIDATES, **settings).candidates


if __name__ == "__main__":
    runs = alarms = 0
    for case in product(MODELS, OPTIMISERS, range(2)):
        for outcome in outcomes(*case):
            runs += 1
            if outcome.verdict != "rounding":
                alarms += 1
                print(*case, outcome.label, outcome.verdict, outcome.reason, *outcome.causes)
    show(f"Sound runs not called rounding, of {runs}", alarms)
