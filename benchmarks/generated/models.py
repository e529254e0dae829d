"""Tiny random models in float64. Each part finds its children by position, so names are free."""

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 48


class Part(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


class Chain(Part):
    def forward(self, x):
        for child in self.children():
            x = child(x)
        return x


class Model(Chain):
    """The root. Its children are the blocks, in which faults are placed."""

    input_dtype = None  # what it casts its input to, if anything

    def forward(self, x, ones=None):
        y = super().forward(x if self.input_dtype is None else x.to(self.input_dtype))
        return y if ones is None else y * ones.to(y.dtype)


class Residual(Chain):
    def forward(self, x):
        return x + super().forward(x)


class FeedForward(Residual):
    """Treats each token alone."""


class ConvNorm(Chain):
    """A convolution and its batch norm."""


class Projections(Part):
    """Several linear layers that read one input."""

    def forward(self, x):
        return tuple(child(x) for child in self.children())


class Gated(Part):
    def forward(self, x):
        projections, activation, down = self.children()
        gate, up = projections(x)
        return down(activation(gate) * up)


class Attention(Part):
    heads = 2

    def forward(self, x):
        projections, out = self.children()
        batch, tokens, width = x.shape
        q, k, v = (t.reshape(batch, tokens, self.heads, -1).transpose(1, 2) for t in projections(x))
        scores = q @ k.transpose(2, 3) * (width // self.heads) ** -0.5
        position = torch.arange(tokens, device=x.device)
        weights = scores.masked_fill(position[:, None] < position, -torch.inf).softmax(-1)
        return out((weights @ v).transpose(1, 2).reshape(batch, tokens, width))


class Mixture(Part):
    """Runs every expert on every token, and keeps the two that the router scores highest."""

    def forward(self, x):
        router, *experts = self.children()
        scores, chosen = router(x).topk(2)
        shares = scores.softmax(-1)
        return sum(
            expert(x) * (shares * (chosen == index).to(x.dtype)).sum(-1, keepdim=True)
            for index, expert in enumerate(experts)
        )


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-5

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        normalised = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * normalised.to(x.dtype)


class Pool(nn.Module):
    def forward(self, x):
        return F.adaptive_avg_pool2d(x, 2).flatten(1)


NORMS = (nn.LayerNorm, RmsNorm, nn.BatchNorm2d, nn.GroupNorm)
ACTIVATIONS = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh)


def _blocks(blocks):
    return {f"block{index}": block for index, block in enumerate(blocks)}


def _norm(rng, width):
    return rng.choice([nn.LayerNorm, RmsNorm])(width)


def _two_layers(rng, width):
    inner = rng.choice([width, 2 * width])
    activation = rng.choice(ACTIVATIONS)()
    if rng.random() < 0.5:
        return Chain(up=nn.Linear(width, inner), act=activation, down=nn.Linear(inner, width))
    projections = Projections(gate=nn.Linear(width, inner), up=nn.Linear(width, inner))
    return Gated(project=projections, act=activation, down=nn.Linear(inner, width))


def _attention(rng, width):
    has_bias = rng.random() < 0.5
    projections = Projections(**{name: nn.Linear(width, width, has_bias) for name in "qkv"})
    attention = Attention(project=projections, out=nn.Linear(width, width))
    return Residual(norm=_norm(rng, width), attention=attention)


def _conv_norm(rng, inputs, outputs):
    kernel = rng.choice([1, 3])
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=rng.random() < 0.5)
    return ConvNorm(conv=conv, norm=nn.BatchNorm2d(outputs))


def mlp(rng):
    width = rng.choice([24, 32, 64, 96])

    def block():
        if rng.random() < 0.5:
            return FeedForward(norm=_norm(rng, width), mlp=_two_layers(rng, width))
        return Chain(linear=nn.Linear(width, width), act=rng.choice(ACTIVATIONS)())

    blocks = _blocks(block() for _ in range(rng.randint(1, 3)))
    return Model(**blocks, head=nn.Linear(width, 16)), torch.randn(4, 6, width)


def deep(rng):
    """Orthogonal layers, along which errors add up and never fade."""
    width = rng.choice([32, 48])
    layers = [nn.Linear(width, width, bias=False) for _ in range(rng.choice([12, 24, 40]))]
    return Model(**_blocks(layers)), torch.randn(8, width)


def conv_norm(rng):
    """What the op `conv_bn_fold` computes."""
    return Model(block0=_conv_norm(rng, 6, 8)), torch.randn(2, 6, 8, 8)


def conv_net(rng):
    width = rng.choice([8, 12])

    def block():
        activation = rng.choice(ACTIVATIONS)()
        if rng.random() < 0.5:
            return Residual(unit=_conv_norm(rng, width, width), act=activation)
        conv = nn.Conv2d(width, width, 3, padding=1)
        return Chain(conv=conv, norm=nn.GroupNorm(2, width), act=activation)

    stem = Chain(unit=_conv_norm(rng, 3, width), act=nn.ReLU())
    blocks = _blocks(block() for _ in range(rng.randint(1, 2)))
    head = Chain(pool=Pool(), linear=nn.Linear(4 * width, 16))
    return Model(stem=stem, **blocks, head=head), torch.randn(4, 3, 8, 8)


def transformer(rng):
    width, blocks = rng.choice([16, 32]), []
    for _ in range(rng.randint(1, 2)):
        feed_forward = FeedForward(norm=_norm(rng, width), mlp=_two_layers(rng, width))
        blocks += [_attention(rng, width), feed_forward]
    head = Chain(norm=_norm(rng, width), linear=nn.Linear(width, VOCABULARY))
    if rng.random() < 0.5:
        return Model(**_blocks(blocks), head=head), torch.randn(2, 10, width)
    embedding = nn.Embedding(VOCABULARY, width)
    return Model(embed=embedding, **_blocks(blocks), head=head), torch.randint(VOCABULARY, (2, 10))


def experts(rng):
    width, count = rng.choice([16, 32]), rng.choice([3, 4])
    members = {f"expert{index}": _two_layers(rng, width) for index in range(count)}
    mixture = Mixture(router=nn.Linear(width, count, bias=False), **members)
    block = FeedForward(norm=_norm(rng, width), mixture=mixture)
    return Model(block0=block, head=nn.Linear(width, 16)), torch.randn(2, 12, width)


FAMILIES = {mlp: 5, deep: 1, conv_norm: 2, conv_net: 3, transformer: 5, experts: 3}  # and how often


@torch.no_grad()
def build(family, rng):
    """A model and its input. Unit gains and zero biases hide faults, so few models keep them."""
    model, x = family(rng)
    is_fresh = rng.random() < 0.2
    for layer in model.modules():
        if family is deep and isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight)
        elif isinstance(layer, nn.Linear | nn.Conv2d):
            layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
        elif isinstance(layer, NORMS) and not is_fresh:
            layer.weight.uniform_(0.6, 1.4)
            if hasattr(layer, "bias"):
                layer.bias.normal_(0, 0.2)
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.3)
            layer.running_var.uniform_(0.5, 1.5)
    return model.double().eval(), x.double() if x.is_floating_point() else x


def of_kind(model, *kinds):
    """The parts whose class is exactly one of these, so none that was already rewritten."""
    return [part for part in model.modules() if type(part) in kinds]


def path_of(model, part):
    return next(name for name, found in model.named_modules() if found is part)


def replace(model, part, new):
    model.set_submodule(path_of(model, part), new.train(part.training))


def override(part, forward):
    """Make `forward(part, original_forward, x)` the part's own code. Its names and weights stay."""

    class Overridden(type(part)):
        def forward(self, x, *rest):
            original = super().forward
            return forward(self, lambda x: original(x, *rest), x)

    part.__class__ = Overridden
