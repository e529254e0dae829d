"""100 steps of each recorded optimiser on a two-layer network."""

import torch

from lab import optim

RULES = {"AdamWeightDecay": "AdamW"}
ARGUMENTS = {
    "learning_rate": "lr",
    "epsilon": "eps",
    "use_nesterov": "nesterov",
    "lamb_weight_decay": "weight_decay",
}
CONVENTIONS = {"PaddlePaddle": "paddle", "MindSpore": "mindspore", "PyTorch": "pytorch"}


def optimiser_of(recording, run):
    """A function from parameters to the lab's counterpart of a recorded optimiser."""
    settings = {ARGUMENTS.get(name, name): value for name, value in run["args"].items()}
    if {"beta1", "beta2"} & settings.keys():
        settings["betas"] = settings.pop("beta1", 0.9), settings.pop("beta2", 0.999)
    rule = getattr(optim, RULES.get(run["optimizer"], run["optimizer"]))
    return lambda tensors: rule(tensors, convention=CONVENTIONS[recording.framework], **settings)


def check(recording):
    x, target = recording.tensor("x"), recording.tensor("target")
    for name, run in recording.config["runs"].items():
        weights = {key: recording.tensor(key).requires_grad_() for key in ("w1", "b1", "w2", "b2")}
        w1, b1, w2, b2 = weights.values()
        optimiser, losses = optimiser_of(recording, run)(weights.values()), []
        for step in range(recording.config["steps"]):
            optimiser.zero_grad()
            loss = (torch.tanh(x @ w1 + b1) @ w2 + b2 - target).square().mean()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
            for key, weight in weights.items() if step == 0 else ():
                recording.expect(f"d{key}", weight.grad)
                recording.expect(f"{name}_step1_{key}", weight)
        recording.expect(f"{name}_loss", losses)
        for key, weight in weights.items():
            recording.expect(f"{name}_final_{key}", weight)
