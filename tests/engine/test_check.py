"""What `lab.check` accepts, and the verdicts that it must give."""

import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab
from tests.engine.inputs import randn

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def judged(result):
    return [tensor.name for tensor in result.candidates[0].tensors]


def seeded(make):
    torch.manual_seed(0)
    return make()


MODULES = {
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True), (2, 8, 32)),
    "lstm": (lambda: nn.LSTM(8, 16, batch_first=True), (2, 5, 8)),
    "dropout": (lambda: nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.3)), (8, 16)),
    "instance norm": (lambda: nn.InstanceNorm1d(4, affine=True), (2, 4, 32)),
    "upsampling": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), (1, 2, 6, 6)),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2), (2, 4, 9)),
    "classifier": (
        lambda: nn.Sequential(
            *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5), nn.LogSoftmax(1)),
        ),
        (4, 3, 14, 14),
    ),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_a_module_in_any_dtype_is_within_rounding_of_itself(name, dtype):
    make, shape = MODULES[name]
    reference = seeded(make)
    result = lab.check(copy.deepcopy(reference).to(dtype), reference, (randn(*shape, dtype=dtype),))
    assert result.verdict == "rounding", result
    assert {f"grad({n})" for n, _ in reference.named_parameters()} <= set(judged(result))
    assert not result.candidates[0].notes


def test_a_check_repeats_itself_and_leaves_everything_as_it_was():
    module, x = seeded(MODULES["classifier"][0]), randn(4, 3, 14, 14)
    state, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    first, second = (lab.check(module, module, (x,)) for _ in range(2))
    assert first.to_dict() == second.to_dict()
    assert "new(1.running_var)" in judged(first)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(generator, torch.get_rng_state())
    assert x.grad is None
    assert all(p.grad is None for p in module.parameters())


def test_a_module_in_the_references_closure_is_promoted_and_left_alone():
    norm = nn.BatchNorm1d(8)
    result = lab.check(copy.deepcopy(norm), lambda x: norm(x), (randn(32, 8),))
    assert result.verdict == "rounding"
    assert norm.num_batches_tracked == 0
    assert not norm.running_mean.any()


def test_casts_inside_the_reference_are_promoted():
    def reference(x):
        return (x.float() + 1e5).to(torch.float32) - 1e5

    result = lab.check(lambda x: x, reference, (randn(64, dtype=torch.float64),))
    assert result.candidates[0]["output"].metrics.max_error < 1e-10


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("fill", [lambda _: -math.inf, lambda x: torch.finfo(x.dtype).min])
def test_masks_integer_inputs_and_several_outputs(dtype, fill):
    def top(scores, mask, k):
        weights = scores.masked_fill(mask, fill(scores)).softmax(-1)
        return {"weights": weights, "best": weights.topk(k).values, "index": weights.argmax(-1)}

    inputs = (randn(16, 32, dtype=dtype), randn(16, 32, seed=1) > 0.5, 3)
    assert lab.check(top, top, inputs).verdict == "rounding"
    assert lab.check(lambda s, m, k: top(s, m.roll(1), k), top, inputs).verdict == "mismatch"


def test_infinities_must_match():
    def masked(x, fill=-math.inf):
        return x.masked_fill(x.detach() > 1, fill)

    assert lab.check(masked, masked, (randn(64),)).verdict == "rounding"
    assert lab.check(lambda x: masked(x, -1e9), masked, (randn(64),)).verdict == "mismatch"


def test_a_wrong_index_is_a_mismatch():
    result = lab.check(lambda x: x.argmin(1), lambda x: x.argmax(1), (randn(8, 8),))
    assert result.verdict == "mismatch"


def test_in_place_code_is_judged_on_copies():
    def doubled(x):
        x.mul_(2)

    def tripled(x):
        x.mul_(3)

    x = randn(64)
    assert lab.check(torch.relu_, torch.relu, (x,)).verdict == "rounding"
    assert lab.check(torch.relu, torch.relu_, (x,)).verdict == "rounding"
    assert lab.check(doubled, doubled, (x,)).verdict == "rounding"
    assert lab.check(tripled, doubled, (x,)).verdict == "mismatch"
    assert torch.equal(x, randn(64))


@pytest.mark.parametrize(("factor", "verdict"), [(3, "rounding"), (2, "mismatch")])
def test_a_custom_backward_pass_is_judged(factor, verdict):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.name = "cube"  # shadows a method of the graph's node
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            return gradient.mul_(factor * ctx.saved_tensors[0].float() ** 2)

    assert lab.check(Cube.apply, lambda x: x**3, (randn(64),)).verdict == verdict
    assert lab.check(lambda x: x**3, Cube.apply, (randn(64),)).verdict == verdict


@pytest.mark.parametrize("leave", [lambda x: x.numpy(), lambda x: x.detach().numpy()])
def test_a_candidate_that_leaves_torch_is_judged_on_its_outputs(leave):
    result = lab.check(lambda x: np.tanh(leave(x)), torch.tanh, (randn(64),))
    assert (result.verdict, judged(result)) == ("rounding", ["output"])
    assert result.ledger[-1].allowance == "no_backward"


@pytest.mark.parametrize("candidate", [lambda x: np.exp(x.astype("f4")), torch.exp])
def test_inputs_may_be_numpy_arrays(candidate):
    assert lab.check(candidate, torch.exp, np.linspace(-1, 1, 50, dtype="f4")).verdict == "rounding"


def test_a_reference_in_numpy_is_noted():
    result = lab.check(torch.exp, lambda x: np.exp(x.numpy()), (torch.ones(3),))
    assert "NumPy" in result.candidates[0].notes[0]


def test_named_and_nested_inputs_and_dataclass_outputs():
    @dataclasses.dataclass
    class Pair:
        total: torch.Tensor
        count: int

    def total(parts, scale):
        return Pair(sum(parts) * scale, len(parts))

    result = lab.check(total, total, {"parts": [randn(9), randn(9, seed=1)], "scale": 0.3})
    assert judged(result) == ["output[total]", "output[count]", "grad(parts[0])", "grad(parts[1])"]


def test_strides_reach_the_candidate():
    def ignores_strides(x):
        return x.as_strided(x.shape, (x.shape[1], 1))

    assert lab.check(ignores_strides, torch.clone, (randn(8, 16)[:, ::2],)).verdict == "mismatch"


@pytest.mark.parametrize("candidate", [lambda x: x.T, lambda x: (x, x), lambda x: None])
def test_other_shapes_and_counts_of_outputs_are_a_mismatch(candidate):
    assert lab.check(candidate, torch.clone, (randn(4, 6),)).verdict == "mismatch"


def test_a_budget_as_large_as_the_signal_is_inconclusive():
    def cancel(x):
        return (x + 1000) - 1000

    assert lab.check(cancel, cancel, (randn(256, dtype=torch.bfloat16),)).verdict == "inconclusive"
    assert lab.check(cancel, cancel, (randn(256),)).verdict == "rounding"


@pytest.mark.parametrize("x", [torch.full((4,), math.nan), torch.zeros(0)])
def test_comparing_no_numbers_is_not_a_pass(x):
    assert lab.check(torch.exp, torch.exp, (x,)).verdict == "inconclusive"


def test_flips_are_counted_and_mapped():
    def network(x, w):
        return (x @ w + 0.1).relu()

    inputs = (randn(256, 64, dtype=torch.bfloat16), randn(64, 64, seed=1, dtype=torch.bfloat16) / 8)
    result = lab.check(network, network, inputs)
    gradient = result.candidates[0]["grad(x)"]
    assert result.verdict == "rounding"
    assert 0 < gradient.budget.flips == gradient.map.flips.sum() < 256 * 64 / 4


@pytest.mark.parametrize("name", ["int8", "xpu-int16", "tf32", "bf16", "e4m3"])
def test_a_declared_arithmetic_is_rounding_and_an_undeclared_one_is_not(name):
    def candidate(a, b):
        with lab.emulate(name):
            return a @ b

    inputs = (randn(32, 64).detach(), randn(64, 32, seed=1).detach())
    declared = lab.check(candidate, torch.matmul, inputs, arithmetic=name)
    assert declared.verdict == "rounding"
    assert bool(declared.candidates[0]["output"].quantisation) == (name not in ("tf32", "bf16"))
    assert lab.check(candidate, torch.matmul, inputs).causes[0].name == "coarser_arithmetic"


def test_the_supported_tolerance_passes_rounding_and_fails_a_small_bug():
    x = randn(64, 64, dtype=torch.float16).detach()
    result = lab.check(F.gelu, F.gelu, (x,))
    actual, expected = F.gelu(x).double(), F.gelu(x.double())
    assert torch.allclose(actual, expected, rtol=result.rtol, atol=result.atol)
    assert not torch.allclose(actual * 1.03, expected, rtol=result.rtol, atol=result.atol)


def test_the_fault_said_to_hide_is_about_the_largest_that_does():
    x = randn(64, 64, dtype=torch.bfloat16).detach()
    hidden = lab.check(F.silu, F.silu, (x,)).candidates[0]["output"].budget.hidden
    for times, verdict in ((0.4, "rounding"), (2, "mismatch")):
        scale = 1 + times * hidden
        assert (
            lab.check(lambda x, s=scale: F.silu(x.float()) * s, F.silu, (x,), "bf16").verdict
            == verdict
        )


def test_scripted_modules_work_on_either_side():
    module = seeded(lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    with pytest.warns((DeprecationWarning, FutureWarning)):
        scripted = torch.jit.script(copy.deepcopy(module))
    assert lab.check(scripted, module, (randn(4, 8),)).verdict == "rounding"
    assert lab.check(module, scripted, (randn(4, 8),)).verdict == "rounding"
    assert scripted.state_dict()["0.weight"].dtype == torch.float32


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_gradients_are_judged_whatever_the_callers_grad_mode(context):
    x = randn(8)
    with context():
        assert judged(lab.check(torch.sin, lambda x: x.sin(), (x,))) == ["output", "grad(x)"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(3), torch.exp, (torch.ones(3),)), "lab.diff"),
        ((lambda x: x @ x[:2], torch.exp, (torch.ones(3),)), "candidate fails"),
        ((torch.exp, lambda x, y: x, (torch.ones(3),)), "reference fails"),
        ((torch.exp, lambda x: np.exp(x.numpy()), (randn(3),)), "plain torch"),
        ((lambda: None, lambda: None, ()), "nothing to compare"),
        ((torch.exp, torch.exp, (torch.ones(3),), "fp17"), "fp17"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(lab.LabError, match=message):
        lab.check(*arguments)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_a_short_dot_product_may_round_its_products_even_where_they_cancel(dtype):
    for seed in range(10):
        x, y = randn(6, seed=seed).detach(), randn(6, seed=seed + 50).detach()
        inputs = x.to(dtype), (y - 0.9 * x * (x @ y) / (x @ x)).to(dtype)
        assert lab.check(lambda x, y: (x * y).sum(), torch.dot, inputs).verdict != "mismatch"
        assert lab.check(lambda x, y: x[1:] @ y[1:], torch.dot, inputs).verdict == "mismatch"


def test_complex_and_sparse_inputs_are_judged():
    z = torch.view_as_complex(randn(32, 2).detach()).requires_grad_()
    assert lab.check(lambda z: z * z, torch.square, (z,)).verdict == "rounding"
    assert lab.check(lambda z: z * z.conj(), torch.square, (z,)).verdict == "mismatch"
    inputs = randn(8, 8).detach().relu().to_sparse(), randn(8, 4)
    assert lab.check(torch.sparse.mm, lambda a, b: a.to_dense() @ b, inputs).verdict == "rounding"


def test_what_would_spoil_the_reference_is_refused():
    x = torch.ones(4)
    with pytest.raises(lab.LabError, match="reads the bits"):
        lab.check(torch.clone, lambda x: x.view(torch.int32).view(torch.float32), (x,))
    with lab.emulate("bf16"), pytest.raises(lab.LabError, match="inside the candidate"):
        lab.check(torch.exp, torch.exp, (x,))
    with pytest.raises(lab.LabError, match="seed"):
        lab.check(torch.exp, torch.exp, (x,), seed=None)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("divides", [False, True])
def test_a_port_may_round_its_constants_but_not_change_them(dtype, divides):
    factor = 1 + 0.49 * torch.finfo(dtype).eps  # rounds to 1, as far as a constant can move

    def reference(x):
        for _ in range(4):
            x = x / (1 / factor) if divides else factor * x
        return x

    x = randn(64, 128, dtype=dtype)
    assert lab.check(lambda x: x * 1, reference, (x,)).verdict == "rounding"
    assert lab.check(lambda x: x * factor**-12, reference, (x,)).verdict == "mismatch"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_softmax_that_is_one_step_too_large_throughout_is_a_mismatch(dtype):
    factor = 1 + torch.finfo(dtype).eps
    x = randn(32, 256, dtype=dtype)
    result = lab.check(lambda x: x.softmax(-1) * factor, lambda x: x.softmax(-1), (x,))
    assert (result.verdict, result.causes[0].name) == ("mismatch", "constant_factor")


def test_a_gelu_whose_erf_errs_as_much_near_zero_as_anywhere_is_rounding():
    x = (0.03 * randn(17, 96).detach())[:, :48]  # torch takes another kernel for a slice
    assert lab.check(torch.nn.GELU(), torch.nn.GELU(), x)
    assert not lab.check(lambda x: F.gelu(x) * 1.000002, F.gelu, x)
