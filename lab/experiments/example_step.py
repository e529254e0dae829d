"""A data-parallel step of a small language model, with its ranks simulated in turn."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lab.requests.parallel import Parallel

_WORDS, _WIDTH, _LENGTH, _BLOCKS = 64, 32, 12, 3
_IGNORED = -100


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.up, self.down = nn.Linear(_WIDTH, 2 * _WIDTH), nn.Linear(2 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.down(F.gelu(self.up(self.norm(x))))
        return result


class Model(nn.Module):
    """Returns the loss of its tokens, divided by `count` or else by their own number."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(_WORDS, _WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_BLOCKS)))
        self.head = nn.Linear(_WIDTH, _WORDS)

    def forward(self, ids: Tensor, labels: Tensor, count: float | None = None) -> Tensor:
        logits = self.head(self.blocks(self.embed(ids))).float()
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return total / (count or (labels != _IGNORED).sum())


def reference_and_inputs(request: Parallel) -> tuple[Model, tuple[Tensor, Tensor]]:
    """The rows have different numbers of tokens that count."""
    rows = request.ranks * request.micro_batches
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(0)
        ids, labels = torch.randint(_WORDS, (2, rows, _LENGTH))
        lengths = _LENGTH - 3 * torch.arange(rows)[:, None] % (_LENGTH - 2)
        return Model(), (ids, labels.masked_fill(torch.arange(_LENGTH) >= lengths, _IGNORED))


def run_step(
    request: Parallel,
    dtype: torch.dtype,
    recording: Callable[[nn.Module, int], AbstractContextManager[None]],
) -> None:
    """Each rank runs twice: once for what it sends to the all-reduce, and once to be recorded."""
    reference, inputs = reference_and_inputs(request)
    replicas = [copy.deepcopy(reference).to(dtype) for _ in range(request.ranks)]
    if request.bug == "stale_weight":
        replicas[-1].get_parameter("blocks.1.up.weight").data[::4] *= 0.8
    for rank, replica in enumerate(replicas):
        _accumulate(request, replica, rank, *inputs)
    reduced = dict(_all_reduced(request, replicas))
    for rank, replica in enumerate(replicas):
        replica.zero_grad()
        with recording(replica, rank):
            _accumulate(request, replica, rank, *inputs)
            for name, gradient in reduced.items():
                replica.get_parameter(name).grad = gradient.clone()


def _accumulate(request: Parallel, model: Model, rank: int, ids: Tensor, labels: Tensor) -> None:
    tokens = int((labels != _IGNORED).sum()) / len(ids)
    for row in range(rank, len(ids), request.ranks):
        if request.bug == "gradients_zeroed_early":
            model.zero_grad()
        count = None if request.bug == "mean_of_means" else tokens
        loss = model(ids[row : row + 1], labels[row : row + 1], count)
        (loss / request.micro_batches).backward()


def _all_reduced(request: Parallel, replicas: list[Model]) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in replicas[0].named_parameters():
        if request.bug == "gradient_not_reduced" and name == "blocks.1.norm.weight":
            continue
        total = torch.zeros_like(parameter)
        for gradient in (replica.get_parameter(name).grad for replica in replicas):
            assert gradient is not None
            total = total + gradient
        yield name, total if request.bug == "sum_for_mean" else total / len(replicas)
