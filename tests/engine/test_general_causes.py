"""A cause explains all of the error or is not stated, and most need no template."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab
from lab.engine.causes.mistakes import MISTAKES
from tests.engine.inputs import randn

BF16 = torch.bfloat16


def first_cause(candidate, reference, inputs, **options):
    result = lab.check(candidate, reference, inputs, gradients=False, **options)
    assert result.verdict == "mismatch"
    return result.causes[0]


class Norm(nn.Module):
    def __init__(self, normalise):
        super().__init__()
        self.normalise = normalise

    def forward(self, x):
        return self.normalise(x.float()).to(x.dtype)


def by_moments(x):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * (x.square().mean(-1, keepdim=True) - mean * mean + 1e-5).rsqrt()


def by_squares(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred * centred).sum(-1, keepdim=True) / 64 + 1e-5).sqrt()


def unbiased(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()


@pytest.mark.parametrize(
    ("normalise", "dtype"),
    [
        (lambda x: F.layer_norm(x, (64,)), BF16),
        (lambda x: F.group_norm(x, 1), torch.float32),
        (by_moments, torch.float32),
        (by_squares, torch.float32),
    ],
)
def test_an_unbiased_variance_is_named_however_the_norm_is_written(normalise, dtype):
    sides = (nn.Sequential(Norm(each), nn.Identity()) for each in (unbiased, normalise))
    assert first_cause(*sides, randn(64, 64, dtype=dtype)).name == "variance_correction"


def test_a_hypothesis_that_explains_most_of_the_error_is_not_stated():
    def candidate(x):
        return F.layer_norm(x, (64,), eps=1e-2) * 1.1 + x.square() / 100

    result = lab.check(candidate, lambda x: F.layer_norm(x, (64,)), randn(16, 64).detach())
    assert [cause.name for cause in result.causes] == ["unknown"]
    assert "fp32" not in result.causes[0].fix


def test_an_exact_offset_leads_a_fitted_parameter():
    def candidate(x, y):
        size = (x - y).abs()
        return torch.where(size < 1, size * size / 2, size)

    def reference(x, y):
        return F.smooth_l1_loss(x, y, reduction="none")

    cause = first_cause(candidate, reference, (randn(256), randn(256, seed=1)))
    assert (cause.name, cause.estimate) == ("constant_offset", pytest.approx(0.5))


def test_a_factor_is_named_though_only_an_outlier_is_beyond_its_limit():
    x, w = randn(16, 32).detach(), randn(32, 16, seed=1).detach()
    x[3, 5] = w[5, 7] = 60
    cause = first_cause(
        lab.emulate("int8")(lambda x, w: 1.1 * (x @ w)), torch.mm, (x, w), arithmetic="int8"
    )
    assert (cause.name, cause.estimate) == ("constant_factor", pytest.approx(1.1, abs=0.03))


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_overflow_of_the_reference_is_not_laid_on_a_candidate_with_another_fault():
    def reference(x):
        return x / (x * x).mean(-1, keepdim=True).sqrt()

    def candidate(x):
        wide = x.numpy().astype("f4")
        return (wide / (wide**2).mean(-1, keepdims=True) ** 0.5)[:, ::-1].astype("f2") ** 3

    result = lab.check(candidate, reference, (300 * randn(8, 16).detach()).half())
    assert result.verdict == "mismatch"
    assert "overflow" not in {cause.name for cause in result.causes}


def test_a_hypothesis_that_raises_costs_only_itself(monkeypatch):
    monkeypatch.setattr("lab.engine.causes.mistakes.table.MISTAKES", table := {})
    lab.known_mistake("broken", "", "")(lambda site: site.weights["absent"])
    table.update(MISTAKES)
    assert first_cause(F.relu, F.silu, randn(64)).name == "activation"


def gated(x, y):
    return torch.tanh(x.sin() / 0.6 + y.cos()) * y.sigmoid()


@pytest.mark.parametrize(
    ("candidate", "name", "estimate"),
    [
        (lambda x, y: torch.tanh(x.sin() + y.cos()) * y.sigmoid(), "missing_step", None),
        (lambda x, y: torch.tanh(x.sin() / 0.6) * y.sigmoid(), "missing_step", None),
        (lambda x, y: torch.tanh(x.sin() / 0.6 + y.cos()) * x.sigmoid(), "wrong_tensor", None),
        (lambda x, y: torch.tanh(x.sin() / 0.6 - y.cos()) * y.sigmoid(), "constant_factor", -1),
        (lambda x, y: gated(x + 0.25, y), "constant_offset", 0.25),
    ],
)
def test_any_one_step_operand_or_value_may_be_wrong(candidate, name, estimate):
    cause = first_cause(candidate, gated, (randn(8, 16), randn(8, 16, seed=1)))
    assert (cause.name, cause.estimate) == (name, estimate)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16, bias=False) for _ in range(3))
        self.sink, self.has_sink, self.window = nn.Parameter(torch.tensor([0.5])), [True], [99]

    def forward(self, x):
        behind = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        hidden = (behind < 0) | (behind >= self.window[0])
        scores = (self.q(x) @ self.k(x).mT).masked_fill(hidden, -1e9)
        if self.has_sink[0]:
            scores = torch.cat([scores, self.sink.expand(*scores.shape[:2], 1)], -1)
        return x + scores.softmax(-1)[..., : x.shape[1]] @ self.v(x)


def language_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(24, 16), Block(), Block(), nn.Linear(16, 24, bias=False))


def exchange_k_and_v(model):
    model[1].k, model[1].v = model[1].v, model[1].k


def exchange_blocks(model):
    model[1], model[2] = model[2], model[1]


def tie_head(model):
    model[3].weight = model[0].weight


IDS = torch.randint(24, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("as_dumps", [False, True], ids=["module", "dumps"])
@pytest.mark.parametrize(
    ("change", "names"),
    [
        (exchange_k_and_v, ("1.k", "1.v")),
        (exchange_blocks, (" 2", " 1")),
        (tie_head, ("0.weight", "3.weight")),
        (lambda model: setattr(model[2], "has_sink", torch.tensor([False])), ("2.sink",)),
    ],
)
def test_a_weight_that_is_unused_or_in_anothers_place_is_named(change, names, as_dumps):
    reference = language_model()
    change(candidate := copy.deepcopy(reference))
    if as_dumps:
        candidate = {n: t for n, t in lab.record(candidate, IDS).items() if n in "0123"}
    cause = first_cause(candidate, reference, IDS)
    assert cause.name in ("parameter", "swapped_halves"), cause
    assert all(name in cause.text for name in names), cause


def test_the_first_token_that_differs_is_named():
    reference, candidate = language_model(), language_model()
    candidate[2].window = torch.tensor([5])
    result = lab.check(candidate, reference, IDS, gradients=False)
    assert {cause.name: cause.estimate for cause in result.causes}["first_token"] == 5
