"""A small language model, and tensor parallelism for it written by hand as Megatron does."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, HEAD, ROWS, LENGTH, IGNORED = 48, 32, 8, 4, 8, -100


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_norm, self.attn = nn.LayerNorm(WIDTH), Attention()
        self.mlp_norm, self.mlp = nn.LayerNorm(WIDTH), FeedForward()

    def forward(self, x):
        x = x + self.attn(self.attn_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


def batch():
    """Rows with different numbers of tokens that count."""
    ids, labels = torch.randint(
        WORDS, (2, ROWS, LENGTH), generator=torch.Generator().manual_seed(1)
    )
    counts = torch.tensor([[LENGTH], [LENGTH - 1], [LENGTH - 4], [LENGTH - 3]])
    return ids, labels.masked_fill(torch.arange(LENGTH) >= counts, IGNORED)


def loss_of(logits, labels, reduction="mean"):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction=reduction)


def reference(blocks):
    model = Model(blocks)
    return lambda ids, labels: loss_of(model(ids), labels)


def all_reduced(tensor):
    tensor = tensor.clone()
    dist.all_reduce(tensor)
    return tensor


class Collective(torch.autograd.Function):
    """Applies one function in the forward pass, and another to the gradient."""

    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward_function = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.backward_function(gradient), None, None


class ColumnParallel(nn.Module):
    def __init__(self, layer, fault):
        super().__init__()
        shard = 0 if fault == "same_shard" else dist.get_rank()
        self.weight, self.bias = (
            nn.Parameter(t.detach().chunk(2)[shard]) for t in layer.parameters()
        )
        self.reduce = torch.clone if fault == "no_backward_reduce" else all_reduced

    def forward(self, x):
        return F.linear(Collective.apply(x, torch.clone, self.reduce), self.weight, self.bias)


class RowParallel(nn.Module):
    def __init__(self, layer, fault):
        super().__init__()
        self.weight = nn.Parameter(layer.weight.detach().chunk(2, 1)[dist.get_rank()].clone())
        self.bias, self.fault = layer.bias, fault

    def forward(self, x):
        if self.fault == "bias_on_every_rank":
            return Collective.apply(F.linear(x, self.weight, self.bias), all_reduced, torch.clone)
        reduce = torch.clone if self.fault == "no_forward_reduce" else all_reduced
        backward = all_reduced if self.fault == "extra_backward_reduce" else torch.clone
        return Collective.apply(F.linear(x, self.weight), reduce, backward) + self.bias


def split_by_hand(model, fault=""):
    """Every feed-forward layer. The fault goes into the last."""
    for block in model.blocks:
        own = fault if block is model.blocks[-1] else ""
        block.mlp.up, block.mlp.down = (
            ColumnParallel(block.mlp.up, own),
            RowParallel(block.mlp.down, own),
        )
    return model
