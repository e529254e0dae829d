"""Right kernels, written out step by step, for `source_bugs` to edit."""

import math

import torch


def layer_norm(x, weight, bias):
    mean = x.mean(-1, keepdim=True)
    centred = x - mean
    variance = centred.square().mean(-1, keepdim=True)
    normalised = centred / (variance + 1e-5).sqrt()
    return normalised * weight + bias


def attention(q, k, v):
    scores = q @ k.mT
    scores = scores / math.sqrt(q.shape[-1])
    weights = scores.softmax(-1)
    return weights @ v


def tiled_logsumexp(x):
    largest, total = x[:, 0], torch.zeros_like(x[:, 0])
    for tile in x.chunk(3, -1):
        new_largest = torch.maximum(largest, tile.amax(-1))
        total = total * (largest - new_largest).exp()
        total = total + (tile - new_largest[:, None]).exp().sum(-1)
        largest = new_largest
    return total.log() + largest


def adam_step(weight, gradient, first, second):
    first = 0.9 * first + 0.1 * gradient
    second = 0.99 * second.square() + 0.01 * gradient.square()
    first = first / (1 - 0.9**3)
    second = second / (1 - 0.99**3)
    update = first / (second.sqrt() + 1e-8)
    update = update + 0.1 * weight
    return weight - 0.5 * update


def gated_recurrence(x, gates):
    state, states = torch.zeros_like(x[0]), []
    for value, gate in zip(x[:4], gates[:4].sigmoid(), strict=True):
        kept = gate * state
        added = (1 - gate) * value
        state = kept + added
        states.append(state)
    return torch.stack(states)


def focal_loss(logits, targets):
    probabilities, targets = logits.sigmoid(), targets.sigmoid()
    right = probabilities * targets + (1 - probabilities) * (1 - targets)
    entropy = -right.log()
    focus = (1 - right).square()
    return 0.25 * focus * entropy


def squared_distances(a, b):
    rows = a.square().sum(-1, keepdim=True)
    columns = b.square().sum(-1)
    products = 2 * (a @ b.T)
    return rows + columns - products
