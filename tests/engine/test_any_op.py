"""Ops, values and failures of every kind get a true verdict, or a true error."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab
from lab.engine.budget.noise import Noise
from lab.engine.tape.taps import Recorder
from lab.frontends.pytorch import candidate, definition
from tests.engine.inputs import randn


def verdict(function, reference, *inputs):
    return lab.check(function, reference, inputs).verdict


def assert_modelled(result):
    assert result.verdict == "rounding", result.summary()
    assert not [note for note in result.candidates[0].notes if "no rule" in note]


def radix_2(z):
    if (length := z.shape[-1]) == 1:
        return z
    angles = torch.arange(length // 2, dtype=torch.float64) * (-2 * math.pi / length)
    turns = torch.polar(torch.ones_like(angles), angles).to(z.dtype)
    even, odd = radix_2(z[..., ::2]), radix_2(z[..., 1::2]) * turns
    return torch.cat([even + odd, even - odd], -1)


def test_an_fft_has_a_budget_of_a_few_roundings():
    x = randn(8, 64)
    result = lab.check(lambda x: radix_2(x + 0j), torch.fft.fft, (x,))
    assert_modelled(result)
    assert verdict(lambda x: torch.fft.fft(x) * (1 + 2e-6), torch.fft.fft, x) == "mismatch"


def test_an_fft_hands_its_noise_on_through_complex_ops():
    def convolved(x, y):
        return torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(y))

    def direct(x, y):
        return torch.stack([(x * y.flip(-1).roll(i + 1, -1)).sum(-1) for i in range(32)], -1)

    assert_modelled(lab.check(direct, convolved, (randn(8, 32), randn(8, 32, seed=1))))


def test_a_complex_matmul_has_the_budget_of_its_sums():
    a, b = (torch.view_as_complex(randn(16, 256, 2, seed=i).detach()) for i in range(2))

    def in_parts(a, b):
        return torch.complex(
            a.real @ b.real.T - a.imag @ b.imag.T, a.real @ b.imag.T + a.imag @ b.real.T
        )

    assert_modelled(lab.check(in_parts, lambda a, b: a @ b.T, (a, b)))


@pytest.mark.parametrize(("rows", "p"), [(8, 1), (8, 2), (8, 3), (32, 2)])
def test_cdist_has_a_budget(rows, p):
    def written_out(x, y):
        return (x[:, None] - y).abs().pow(p).sum(-1).pow(1 / p)

    inputs = randn(rows, 48), randn(rows, 48, seed=1)
    assert_modelled(lab.check(written_out, lambda x, y: torch.cdist(x, y, p), inputs))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_have_a_budget_on_packed_sequences(kind):
    torch.manual_seed(0)
    layer = kind(4, 8).bfloat16()

    def run(x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [3, 2])
        return nn.utils.rnn.pad_packed_sequence(layer(packed)[0])[0], layer(x)[0]

    assert_modelled(lab.check(run, run, (randn(3, 2, 4, dtype=torch.bfloat16),)))


def test_bilinear_is_judged():
    torch.manual_seed(0)
    layer, inputs = nn.Bilinear(5, 6, 7), (randn(8, 5), randn(8, 6, seed=1))
    assert_modelled(lab.check(layer, layer, inputs))
    assert verdict(lambda a, b: layer(a, b) * 1.001, layer, *inputs) == "mismatch"


def test_a_gradient_of_lazy_zeros_is_judged():
    assert verdict(torch.sgn, torch.sgn, randn(32)) == "rounding"
    assert verdict(lambda x: x.sgn() + (x - x.detach()), torch.sgn, randn(32)) == "mismatch"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        lambda x: torch.randn(x.shape, dtype=x.dtype),
        lambda x: torch.empty_like(x).exponential_(),
        lambda x: torch.normal(x, 2.0),
    ],
)
def test_the_reference_draws_the_candidates_random_numbers(draw, dtype):
    x = randn(64, dtype=dtype).detach()
    assert verdict(lambda x: x * draw(x), lambda x: x * draw(x), x) == "rounding"


def test_a_size_among_the_inputs_stays_one():
    assert verdict(torch.reshape, torch.reshape, randn(6), torch.Size([2, 3])) == "rounding"


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_float64_values_whose_squares_leave_its_range_are_judged(size):
    x, w = randn(16, 64).detach().double() * size, randn(64, 16, seed=1).detach().double()
    assert verdict(lambda x, w: (x[..., None] * w).sum(1), torch.mm, x, w) == "rounding"
    assert verdict(lambda x, w: x @ w * (1 + 1e-12), torch.mm, x, w) == "mismatch"


def test_a_difference_that_overflows_is_a_mismatch():
    x = torch.tensor([1.0, 2.0, 1.5e308], dtype=torch.float64)
    assert verdict(lambda x: x.where(x < 3, -x), torch.clone, x) == "mismatch"


@pytest.mark.parametrize("start", [2**53, 2**62])
def test_large_whole_numbers_are_told_apart(start):
    i = torch.tensor([start, start + 4])
    assert verdict(lambda i: i + 1, torch.clone, i) == "mismatch"
    assert verdict(lambda i: i + 1, lambda i: 1 + i, i) == "rounding"


def test_numpy_code_may_work_in_place():
    a = randn(64).detach().numpy()
    before = a.copy()
    for reference in (torch.tanh, torch.tanh_):
        assert verdict(lambda a: np.tanh(a, out=a), reference, a) == "rounding"

    def only_writes(a):
        np.tanh(a, out=a)

    assert verdict(only_writes, lambda a: (a.tanh_(), None)[1], a) == "rounding"
    assert verdict(only_writes, lambda a: (a.sin_(), None)[1], a) == "mismatch"
    assert np.array_equal(a, before)


@pytest.mark.parametrize("x", [randn(4), np.ones(4)], ids=["tensor", "array"])
def test_comparing_nothing_is_an_error(x):
    with pytest.raises(lab.LabError, match="nothing to compare"):
        lab.check(lambda x: None, lambda x: None, (x,))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("huge", ["-1e9", "minimum", "few"])
def test_huge_values_excuse_no_error_in_the_ordinary_ones(huge, dtype):
    x, offsets = randn(32, 32, dtype=dtype).detach(), torch.zeros(32, 32, dtype=dtype)
    if huge == "few":
        offsets.diagonal().fill_(3e4)
    else:
        masked = torch.ones(32, 32, dtype=torch.bool).triu(1)
        offsets[masked] = -1e9 if huge == "-1e9" else torch.finfo(dtype).min
    error = torch.zeros_like(x)
    error[16, 3] = 100 * torch.finfo(dtype).eps

    def reference(x, offsets):
        return x * 0.3 + offsets

    assert verdict(lambda x, o: o.add(x, alpha=0.3), reference, x, offsets) == "rounding"
    assert verdict(lambda x, o: reference(x, o) + error, reference, x, offsets) == "mismatch"
    factor = 1 - 30 * torch.finfo(dtype).eps
    assert verdict(lambda x, o: x * 0.3 + o * factor, reference, x, offsets) == "mismatch"


def broken(*_, **__):
    raise RuntimeError("broken")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Recorder, "tap"),
        (candidate, "differentiate"),
        (definition, "differentiate"),
        (Noise, "round_result"),
    ],
)
def test_the_labs_own_errors_are_blamed_on_neither_side(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(lab.LabError, match=r"^The lab cannot .*broken"):
        lab.check(F.silu, F.silu, (randn(8),))


def test_an_error_in_the_users_backward_pass_is_the_users():
    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(broken)

    with pytest.raises(lab.LabError, match=r"^The candidate fails.*broken"):
        lab.check(Faulty.apply, torch.clone, (randn(8),))
    with pytest.raises(lab.LabError, match=r"^The reference fails.*broken"):
        lab.check(torch.clone, Faulty.apply, (randn(8),))


def test_a_singular_matrix_keeps_the_rank_that_its_dtype_gives_it():
    def inverse(a):
        return torch.linalg.pinv(a @ a.T)

    a = torch.linalg.qr(randn(12, 2).detach()).Q
    assert verdict(inverse, inverse, a) == "rounding"
    assert verdict(lambda a: inverse(a) * 1.001, inverse, a) == "mismatch"


def test_a_value_is_no_true_zero_just_because_its_noise_is_huge():
    def reference(x):
        return x + (x * 3.3 - x * 3.3) * 1e15

    assert verdict(lambda x: x * 1.1, reference, randn(64).detach()) == "inconclusive"


def test_the_gradient_of_a_maximum_norm_is_judged():
    def largest(x):
        return torch.linalg.vector_norm(x, math.inf, -1)

    assert verdict(lambda x: x.abs().amax(-1), largest, randn(8, 8)) == "rounding"
