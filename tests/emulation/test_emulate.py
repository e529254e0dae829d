from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab
from lab.arithmetic import fused

HALVES = [("fp16", torch.float16), ("bf16", torch.bfloat16)]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def is_stored(tensor, dtype=torch.bfloat16):
    return torch.equal(tensor, tensor.to(dtype).to(tensor.dtype))


@pytest.mark.parametrize(("name", "dtype"), HALVES)
def test_pointwise_code_equals_torchs_own_half_precision(name, dtype):
    def run(x, y):
        x = x.clone().requires_grad_()
        z = (x * y + x) / (y.abs() + 1)
        z.backward(y)
        return z, x.grad

    x, y = randn(1000), randn(1000, seed=1)
    with lab.emulate(name):
        emulated = run(x, y)
    for ours, theirs in zip(emulated, run(x.to(dtype), y.to(dtype)), strict=True):
        assert torch.equal(ours, theirs.float())


@pytest.mark.parametrize(("name", "dtype"), HALVES)
def test_a_linear_layer_rounds_its_operands_and_then_once(name, dtype):
    x, w, b = randn(16, 32), randn(8, 32, seed=1), randn(8, seed=2)
    with lab.emulate(name):
        y = F.linear(x, w, b)
    exact = F.linear(*(t.to(dtype).double() for t in (x, w, b)))
    assert (y == lab.round_to(exact, name)).float().mean() > 0.98


def test_writes_through_views_and_in_place_ops_are_rounded_and_kept():
    x = torch.ones(4, 4)
    with lab.emulate("bf16"):
        x[0].add_(0.001)
        x.view(16)[4:8].mul_(1.1)
        torch.add(x[2], 0.3, out=x[3])
        x[2].addmv_(torch.eye(4), torch.full((4,), 0.3))
    assert x[:, 0].tolist() == [1, 1.1015625, 1.296875, 1.296875]


def test_weights_are_left_alone_and_running_statistics_are_rounded():
    norm = nn.BatchNorm2d(3)
    norm.weight.data = randn(3)
    with lab.emulate("bf16") as mode:
        norm(randn(4, 3, 5, 5)).square().sum().backward()
    assert torch.equal(norm.weight, randn(3))
    assert is_stored(norm.running_var)
    assert is_stored(norm.weight.grad)
    assert not torch.equal(norm.running_var, torch.ones(3))
    assert not mode.unmodelled


def test_tf32_rounds_operands_only():
    x = torch.full((4, 4), 1 + 2.0**-12)
    with lab.emulate("tf32"):
        assert (x @ torch.eye(4) == 1).all()
        assert torch.equal(x * 1, x)


def test_int16_follows_its_definition_in_whole_numbers():
    a, b = randn(5, 40), randn(40, 3, seed=1)
    tops = [np.abs(t.numpy()).max() for t in (a, b)]
    qa, qb = (
        np.rint(t.numpy() * (np.float32(32767) / top)).astype(np.int64)
        for t, top in zip((a, b), tops, strict=True)
    )
    with lab.emulate("xpu-int16"):
        y = a @ b
    np.testing.assert_allclose(y, qa @ qb * (tops[0] / 32767) * (tops[1] / 32767), rtol=3e-7)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("fp16", 256, 256), ("fp16-stochastic", 400, 420)]
)
def test_a_running_sum_stalls_unless_rounding_is_stochastic(name, low, high):
    with lab.emulate(name):
        total, step = torch.zeros(()), torch.tensor(0.1)
        for _ in range(4096):
            total += step
    assert low <= total <= high


def test_a_stepwise_accumulator_sums_reductions_too():
    with lab.emulate("fp16-sequential"):
        assert torch.full((2, 4096), 0.1).sum(1).tolist() == [256, 256]


def test_stochastic_rounding_follows_its_seed_and_not_torchs_generator():
    def run(seed):
        with lab.emulate("bf16-stochastic", seed=seed):
            return x * 1.001

    x, state = randn(100), torch.get_rng_state()
    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_matmuls_inside_whole_kernels_round_their_operands(context):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True).eval()
    x = randn(2, 6, 16)
    with context():
        native = layer(x)
        with lab.emulate("tf32") as mode:
            emulated = layer(x)
    assert 1e-5 < (emulated - native).abs().max() < 1e-2
    assert not mode.unmodelled


@pytest.mark.parametrize("options", [{"is_causal": True}, {"enable_gqa": True, "scale": 0.3}])
def test_attention_written_out_equals_torchs_kernel(options):
    def run():
        heads = 2 if "enable_gqa" in options else 4
        tensors = [randn(2, h, 5, 8, seed=i).double() for i, h in enumerate((4, heads, heads))]
        y = F.scaled_dot_product_attention(*(t.requires_grad_() for t in tensors), **options)
        return y, *torch.autograd.grad(y, tensors, randn(*y.shape).double())

    with lab.emulate("fp64"):
        emulated = run()
    torch.testing.assert_close(emulated, run(), rtol=1e-12, atol=1e-12)


def test_an_op_without_a_rule_is_rounded_on_output_and_listed():
    with lab.emulate("bf16") as mode:
        y = torch.linalg.inv(randn(4, 4))
    assert is_stored(y)
    assert "linalg_inv_ex" in mode.unmodelled


def chain(x, w):
    return F.conv2d(F.conv2d(x, w, padding=1).tanh() * 1.1 + x, w, padding=1) / 3 - x


def with_gradients(function, dtype=torch.float32):
    tensors = [
        t.bfloat16().to(dtype).requires_grad_() for t in (randn(2, 4, 8, 8), randn(4, 4, 3, 3))
    ]
    y = function(*tensors)
    return [y, *torch.autograd.grad(y, tensors, randn(*y.shape, seed=1).bfloat16().to(dtype))]


def test_a_fused_region_rounds_alike_natively_and_emulated_and_unlike_unfused_code():
    native = with_gradients(lambda *t: fused(chain, *t), torch.bfloat16)
    with lab.emulate("bf16"):
        emulated, unfused = with_gradients(lambda *t: fused(chain, *t)), with_gradients(chain)
    for real, ours, apart in zip(native, emulated, unfused, strict=True):
        assert (ours == real).float().mean() > 0.97
        assert (apart == real).float().mean() < 0.8


def test_a_fused_region_works_in_float64_under_fp32_storage():
    def cancel(x):
        return (x + 1e9) - 1e9

    x = torch.tensor([1.5])
    with lab.emulate("fp32"):
        assert (cancel(x).item(), fused(cancel, x).item()) == (0, 1.5)
    assert fused(cancel, x).item() == 1.5


def test_an_unknown_arithmetic_is_refused_by_name():
    with pytest.raises(lab.LabError, match="bf61"), lab.emulate("bf61"):
        pass


def test_blocks_that_overlap_as_in_two_threads_leave_the_compiler_on():
    with ThreadPoolExecutor(1) as other:
        first = lab.emulate("bf16")
        other.submit(first.__enter__).result()
        with lab.emulate("fp16"):
            other.submit(first.__exit__, None, None, None).result()
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(1))
    assert graphs


def test_sparse_ops_run_and_are_listed_as_unmodelled():
    table = torch.nn.Embedding(9, 4, sparse=True)
    with lab.emulate("bf16") as mode:
        table(torch.tensor([1, 2])).sum().backward()
        product = torch.eye(4).to_sparse() @ torch.full((4, 4), 0.1)
    assert table.weight.grad.to_dense().sum() == 8
    assert product[0, 0] == torch.tensor(0.1).bfloat16().float()
    assert "mm" in mode.unmodelled
