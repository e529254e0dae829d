"""The noise has the size of real rounding errors."""

import pytest
import torch

import lab
from lab.engine.budget.jitter import jitter
from lab.engine.budget.pooling import pooled
from lab.engine.budget.reference import Reference
from lab.formats import get_format
from lab.requests import get_arithmetic
from tests.engine.inputs import randn


def values(scale=1.0):
    return scale * torch.randn(
        100_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )


def noise(x, name, gain=1.0, seed=1, **options):
    moved = x.clone()
    jitter(moved, get_format(name), gain, seed, **options)
    return moved - x


@pytest.mark.parametrize(
    ("name", "scale"), [("fp32", 1), ("bf16", 1e20), ("fp16", 1), ("fp16", 1e-6), ("fp16", 1e-9)]
)
def test_noise_is_as_large_as_rounding_among_normal_subnormal_and_lost_values(name, scale):
    x = values(scale)
    assert 0.97 < noise(x, name).std() / (lab.round_to(x, name) - x).std() < 1.03


def test_opposite_gains_mirror_each_other_and_other_seeds_do_not():
    x = values()
    torch.testing.assert_close(noise(x, "bf16"), -noise(x, "bf16", gain=-1), rtol=0, atol=1e-15)
    correlation = torch.corrcoef(torch.stack([noise(x, "bf16"), noise(x, "bf16", seed=2)]))[0, 1]
    assert abs(correlation) < 0.02


def test_exact_and_special_values_get_none():
    x = torch.tensor([0, 0.5, 3, -torch.inf, 1e30], dtype=torch.float64)
    moved = x.clone()
    assert jitter(moved, get_format("fp16"), 4.0, 1)
    assert torch.equal(moved, x)


def test_equal_weights_get_equal_noise():
    moved = noise(torch.full((10,), 0.1, dtype=torch.float64), "bf16", by_value=True)
    assert moved[0] != 0
    assert (moved == moved[0]).all()


def test_pooling_keeps_the_scale_of_each_row_and_column():
    variance = torch.logspace(-6, 0, 32)[:, None] * torch.logspace(0, 3, 64)
    torch.testing.assert_close(pooled(variance), variance)


@pytest.mark.parametrize(("name", "size"), [("a100-tf32", 1.0), ("fp16-sequential", 5e-4)])
def test_noise_is_as_large_as_truncated_operands_and_subnormal_sums_make_it(name, size):
    a, b = (size * randn(64, 64, seed=seed).detach() for seed in (0, 1))
    a, b = (lab.round_to(t, get_arithmetic(name).storage) for t in (a, b))
    reference = Reference(lambda dtype: {"y": a.to(dtype) @ b.to(dtype)}, name)
    error = reference.own_runs[False]["y"] - reference.expected["y"]
    assert 0.5 < float(error.square().mean().sqrt()) / reference.budgets()["y"].noise < 1.7
