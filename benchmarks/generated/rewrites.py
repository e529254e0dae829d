"""Changes that keep a model's meaning. Each edits a float64 model in place."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.generated.models import (
    NORMS,
    Attention,
    Chain,
    ConvNorm,
    FeedForward,
    Gated,
    Mixture,
    Model,
    Part,
    Projections,
    Residual,
    RmsNorm,
    of_kind,
    override,
    replace,
)


@dataclass(frozen=True)
class Rewrite:
    apply: Callable  # of the model, one of its parts, and a random generator
    parts: Callable  # of the model: those to which it can be applied
    keeps_gradients: bool = True  # each parameter's gradient is still one of the reference's
    mixes_dtypes: bool = False

    @property
    def name(self):
        return self.apply.__name__


def kinds(*classes):
    return lambda model: of_kind(model, *classes)


def _linear(weight, bias):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, dtype=weight.dtype)
    layer.weight.copy_(weight)
    if bias is not None:
        layer.bias.copy_(bias)
    return layer


def rename(model, _, rng):
    """Half of the time, siblings also take each other's names."""
    exchanges = rng.random() < 0.5
    for part in model.modules():
        names = [name if exchanges else f"n{rng.getrandbits(24):x}" for name in part._modules]
        if isinstance(part, Part):
            rng.shuffle(names)
            part._modules = dict(zip(names, part._modules.values(), strict=True))


def wrap(model, part, rng):
    replace(model, part, Chain(module=part))


class FusedProjections(Part):
    def forward(self, x):
        (fused,) = self.children()
        return fused(x).chunk(self.count, -1)


def fuse_projections(model, projections, rng):
    layers = list(projections.children())
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    fused = FusedProjections(fused=_linear(torch.cat([layer.weight for layer in layers]), bias))
    fused.count = len(layers)
    replace(model, projections, fused)


def fold_norm(model, unit, rng):
    folded = nn.utils.fuse_conv_bn_eval(*unit.children())
    replace(model, unit, Chain(folded=folded.requires_grad_()))


class ColumnShards(Part):
    def forward(self, x):
        return torch.cat([shard(x) for shard in self.children()], -1)


class RowShards(Part):
    def forward(self, x):
        first, second = self.children()
        left, right = x.chunk(2, -1)
        return first(left) + second(right)


def split_outputs(model, layer, rng):
    biases = (None, None) if layer.bias is None else layer.bias.chunk(2)
    first, second = map(_linear, layer.weight.chunk(2), biases)
    replace(model, layer, ColumnShards(first=first, second=second))


def split_inputs(model, layer, rng):
    first, second = map(_linear, layer.weight.chunk(2, 1), (layer.bias, None))
    replace(model, layer, RowShards(first=first, second=second))


def _linear_pairs(part):
    """A layer, and those that alone read its result and are linear in it."""
    first, *rest = part.children()
    if isinstance(part, Gated | Attention):
        return list(first.children())[-1], [rest[-1]]
    reader = next(rest[0].children())
    return first, list(reader.children()) or [reader]


def _has_movable_scale(part):
    if type(part) not in (Gated, Attention, Residual, FeedForward):
        return False
    is_plain = all(type(p).__module__ != __name__ for p in part.modules())
    starts_with_norm = type(next(part.children())) in (nn.LayerNorm, RmsNorm)
    has_mixture = any(isinstance(each, Mixture) for each in part.modules())
    fits = isinstance(part, Gated | Attention) or (starts_with_norm and not has_mixture)
    if not (is_plain and fits):
        return False
    source, readers = _linear_pairs(part)
    return all(type(layer) in (nn.Linear, *NORMS) for layer in (source, *readers))


def move_scale(model, part, rng):
    """One factor, or one for each channel as in SmoothQuant."""
    source, readers = _linear_pairs(part)
    count = rng.choice([1, len(source.weight)])
    scale = torch.empty(count, dtype=torch.float64).uniform_(-1, 1).exp()
    for parameter in source.parameters():
        parameter.mul_(scale.reshape(-1, *[1] * (parameter.ndim - 1)))
    for reader in readers:
        reader.weight.div_(scale)


def weight_norm(model, layer, rng):
    nn.utils.parametrizations.weight_norm(layer)


class TransposedLinear(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias = nn.Parameter(layer.weight.T.contiguous()), layer.bias

    def forward(self, x):
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


def transpose_storage(model, layer, rng):
    replace(model, layer, TransposedLinear(layer))


def cut_batch(model, part, rng):
    override(part, lambda _, forward, x: torch.cat([forward(piece) for piece in x.chunk(2)]))


def cut_tokens(model, part, rng):
    count = rng.choice([2, 3])
    override(part, lambda _, forward, x: torch.cat([forward(p) for p in x.chunk(count, 1)], 1))


def reorder_experts(model, mixture, rng):
    (_, router), *experts = mixture.named_children()
    shift = rng.randrange(1, len(experts))
    router.weight.copy_(router.weight.roll(-shift, 0))
    for (name, _), (_, expert) in zip(experts, experts[shift:] + experts[:shift], strict=True):
        setattr(mixture, name, expert)


def _mixtures_with_plain_routers(model):
    return [part for part in of_kind(model, Mixture) if type(next(part.children())) is nn.Linear]


def route_tokens(model, mixture, rng):
    """Each expert gets only the tokens that chose it."""

    def forward(self, _, x):
        router, *experts = self.children()
        rows = x.flatten(0, 1)
        scores, chosen = router(rows).topk(2)
        shares, total = scores.softmax(-1), torch.zeros_like(rows)
        for index, expert in enumerate(experts):
            row, rank = (chosen == index).nonzero().unbind(1)
            total = total.index_add(0, row, expert(rows[row]) * shares[row, rank, None])
        return total.reshape(x.shape)

    override(mixture, forward)


def sum_partial_products(model, layer, rng):
    """Each partial sum is rounded to the model's dtype, as in a split-K kernel."""
    count = rng.choice([2, 4, 8])

    def forward(self, _, x):
        total = sum(map(F.linear, x.chunk(count, -1), self.weight.chunk(count, 1)))
        return total if self.bias is None else total + self.bias

    override(layer, forward)


def keep_in_float32(model, layer, rng):
    layer.stays_wide = True
    override(layer, lambda self, forward, x: forward(x.to(self.weight.dtype)).to(x.dtype))


def cast_input(model, _, rng):
    """The model is given float32, and narrows it."""
    model.input_dtype = torch.float64


def _root(model):
    return [model]


def _root_with_float_input(model):
    return [] if of_kind(model, nn.Embedding) else [model]


def _unchanged_projections(model):
    found = of_kind(model, Projections)
    return [part for part in found if {type(layer) for layer in part.children()} == {nn.Linear}]


def _unchanged_units(model):
    found = of_kind(model, ConvNorm)
    return [u for u in found if list(map(type, u.children())) == [nn.Conv2d, nn.BatchNorm2d]]


REWRITES = (
    Rewrite(rename, _root),
    Rewrite(wrap, kinds(nn.Linear, nn.Conv2d, Residual, FeedForward, *NORMS)),
    Rewrite(fuse_projections, _unchanged_projections),
    Rewrite(fold_norm, _unchanged_units, keeps_gradients=False),
    Rewrite(split_outputs, kinds(nn.Linear)),
    Rewrite(split_inputs, kinds(nn.Linear)),
    Rewrite(move_scale, lambda m: [*filter(_has_movable_scale, m.modules())], False),
    Rewrite(weight_norm, kinds(nn.Linear, nn.Conv2d), keeps_gradients=False),
    Rewrite(transpose_storage, kinds(nn.Linear)),
    Rewrite(cut_batch, kinds(Model, Residual, FeedForward, ConvNorm)),
    Rewrite(cut_tokens, kinds(FeedForward)),
    Rewrite(reorder_experts, _mixtures_with_plain_routers),
    Rewrite(route_tokens, kinds(Mixture)),
    Rewrite(sum_partial_products, kinds(nn.Linear)),
    Rewrite(keep_in_float32, kinds(nn.Linear, nn.Conv2d, *NORMS), mixes_dtypes=True),
    Rewrite(cast_input, _root_with_float_input, mixes_dtypes=True),
)


def in_dtype(model, dtype):
    """A copy of a float64 model, stored in the dtype but for the layers that stay in float32."""
    narrow = copy.deepcopy(model)
    for layer in narrow.modules():
        is_wide = getattr(layer, "stays_wide", False)
        stored = torch.promote_types(dtype, torch.float32) if is_wide else dtype
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(stored)
    if narrow.input_dtype is not None:
        narrow.input_dtype = dtype
    return narrow
