"""A cause is stated only once the reference, changed in that way, has reproduced the error."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab
from lab.engine.causes.mistakes import MISTAKES
from tests.engine.inputs import randn

LENGTH = 12
REAL = torch.arange(LENGTH) >= torch.tensor([[0], [3]])
BEHIND = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)


def attention(
    q, k, v, kernel=False, window=6, lag=0, padded=True, empty=None, tiled=False, cap=None
):
    k, v = (t.repeat(1, 2, 1, 1) if tiled else t.repeat_interleave(2, 1) for t in (k, v))
    visible = (lag <= BEHIND) & (window > BEHIND) & (REAL[:, None, None] | (not padded))
    if kernel:
        return F.scaled_dot_product_attention(q, k, v, visible)
    scores = q @ k.mT / 4
    scores = cap * (scores / cap).tanh() if cap else scores
    weights = scores.masked_fill(~visible, -1e30).softmax(-1)
    return (weights if empty is None else weights.masked_fill(~visible.any(-1, True), empty)) @ v


@pytest.mark.parametrize("kernel", [False, True], ids=["written out", "kernel"])
@pytest.mark.parametrize(
    ("cause", "mistake"),
    [
        ("sliding_window", {"window": 7}),
        ("causal_offset", {"lag": -1}),
        ("padding_mask", {"padded": False}),
        ("masked_row", {"empty": math.nan}),
        ("head_order", {"tiled": True}),
        ("soft_cap", {"cap": 5.0}),
    ],
    ids=str,
)
def test_a_mistake_in_attention_is_named(cause, mistake, kernel):
    qkv = tuple(randn(2, heads, LENGTH, 16, seed=i).detach() for i, heads in enumerate((4, 2, 2)))
    mistake = ({"empty": 0.0} if kernel else {}) | mistake  # what each gives a row with no keys
    result = lab.check(partial(attention, **mistake), partial(attention, kernel=kernel), qkv)
    assert result.causes[0].name == cause, result


def rotary(x, interleaved=False, base=1e4, start=0):
    angles = torch.arange(start, start + LENGTH)[:, None] * base ** (-torch.arange(8) / 8)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(
        -2
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_mistakes_in_a_rotary_embedding_are_named_and_estimated(interleaved, dtype):
    reference, x = partial(rotary, interleaved=interleaved), randn(2, 4, LENGTH, 16, dtype=dtype)
    mistakes = {"interleaved": not interleaved}, {"base": 5e5}, {"start": 3}
    causes = [lab.check(partial(reference, **m), reference, x).causes[0] for m in mistakes]
    assert [(cause.name, cause.estimate) for cause in causes] == [
        ("rotary_layout", None),
        ("rotary_base", 5e5),
        ("rotary_offset", 3),
    ]


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_mean_of_micro_batches_means_is_named(is_joined):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 50))
    tokens = [torch.randint(50, (length,)) for length in (32, 5, 20, 9)]

    def accumulated(tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return sum(F.cross_entropy(model(part), part) for part in tokens) / len(tokens)

    def whole(tokens):
        parts = [torch.cat(tokens)] if is_joined else tokens
        return sum(F.cross_entropy(model(part), part, reduction="sum") for part in parts) / 66

    result = lab.check(accumulated, whole, (tokens,), "bf16")
    assert (result.verdict, result.causes[0].name) == ("mismatch", "loss_normalisation"), result


def test_the_cast_that_lost_the_precision_is_named():
    def reference(x, w, cast=lambda t: t):
        return cast((x @ w).exp()).log1p().sum(-1)

    candidate = partial(reference, cast=lambda t: t.bfloat16().float())
    result = lab.check(candidate, reference, (randn(32, 16), randn(16, 16, seed=1) / 4))
    assert result.causes[0].name == "coarser_arithmetic"
    assert "the result of exp" in result.summary()


def test_a_right_but_unstable_rewrite_is_told_from_a_wrong_one():
    def one_pass(x):
        return x.square().mean(-1) - x.mean(-1).square()

    result = lab.check(one_pass, lambda x: x.var(-1, correction=0), (300 + randn(64, 64).detach(),))
    assert (result.verdict, result.causes[0].name) == ("mismatch", "dtype_dependent")


def test_a_function_that_only_resembles_a_known_mistake_is_not_named_for_it():
    def nearly_silu(x):
        return x * torch.sigmoid(1.1 * x)

    assert lab.check(nearly_silu, F.gelu, (randn(512),)).causes[0].name == "unknown"


def test_users_can_add_to_the_table(monkeypatch):
    monkeypatch.setitem(MISTAKES, "base_two", None)  # so that it is taken out again

    @lab.known_mistake("base_two", "it takes logarithms to base 2", "Multiply by ln 2.")
    def base_two(site):
        return site.calling(lambda log, x: x.log2(), "log")

    result = lab.check(lambda x: x.log2().sin(), lambda x: x.log().sin(), (randn(64).exp(),))
    assert (result.causes[0].name, result.causes[0].fix) == ("base_two", "Multiply by ln 2.")
