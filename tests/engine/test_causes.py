"""A mismatch names its cause, and the submodule at which it enters."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

import lab
from tests.engine.inputs import randn


def over_rms(x):
    return x / (x * x).mean(-1, keepdim=True).sqrt()


@pytest.mark.parametrize("reference", [over_rms, lambda x: F.rms_norm(x, x.shape[-1:], eps=0.0)])
@pytest.mark.parametrize("quiet_rows", [0, 5000])
def test_an_overflow_that_leaves_no_nan_names_the_square(reference, quiet_rows):
    x = torch.cat([torch.tensor([[300.0, -300.0]]), randn(quiet_rows, 2).detach() + 5]).half()
    result = lab.check(over_rms, reference, (x,))
    assert result.verdict == "mismatch"
    assert "the square (mul) overflows fp16" in str(result.causes[0])


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_overflow_outside_torch_is_found_in_the_reference():
    def candidate(x):
        return x.numpy() / (x.numpy() ** 2).mean() ** 0.5

    result = lab.check(candidate, over_rms, (torch.tensor([300.0, -300.0]).half(),))
    assert "square" in str(result.causes[0])


def test_a_softmax_without_its_shift_overflows_in_exp():
    x = 6 * randn(8, 64, dtype=torch.float16)
    result = lab.check(lambda x: x.exp() / x.exp().sum(1, True), lambda x: x.softmax(1), (x,))
    assert result.verdict == "mismatch"
    assert str(result.causes[0]).startswith("exp overflows")


def test_a_nan_names_the_op_that_made_it():
    result = lab.check(lambda x: x / x.abs(), torch.sign, (torch.tensor([1.0, 0.0]),))
    assert "comes from div" in str(result.causes[0])


def test_tf32_taken_for_fp32_is_named():
    def candidate(a, b):
        return lab.round_to(a, "tf32") @ lab.round_to(b, "tf32")

    result = lab.check(candidate, torch.matmul, (torch.full((64, 64), 1 + 2**-12), torch.eye(64)))
    assert result.verdict == "mismatch"
    assert "TF32" in str(result.causes[0])


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_a_hidden_cast_is_named(dtype, name):
    def reference(x, w):
        return F.layer_norm(x @ w, (32,)).softmax(1)

    def candidate(x, w):
        return reference(x.to(dtype), w.to(dtype)).float()

    result = lab.check(candidate, reference, (randn(16, 32), randn(32, 32, seed=1)))
    assert f"behaves like {name}" in str(result.causes[0])


def running_sum(x):
    total = torch.zeros_like(x[0])
    for term in x:
        total = total + term
    return total


@pytest.mark.parametrize("reference", [running_sum, lambda x: x.sum(0)])
def test_a_sum_that_stalls_is_not_rounding(reference):
    result = lab.check(running_sum, reference, (torch.full((512,), 0.1).bfloat16(),))
    assert result.verdict == "mismatch"
    assert result.causes[0].name in ("unstable", "coarser_arithmetic")


def test_a_mild_instability_widens_the_budget_and_is_named():
    result = lab.check(running_sum, running_sum, (torch.full((400, 4), 0.1).half(),))
    assert result.verdict == "rounding"
    assert str(result.causes[0]).startswith("add is unstable in this arithmetic")


@pytest.mark.parametrize("eps", [1e-3, 3e-4, 1e-6])
@pytest.mark.parametrize(
    "reference",
    [
        lambda x: F.layer_norm(x, (64,)),
        lambda x: (x - x.mean(1, True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt(),
    ],
)
def test_a_wrong_epsilon_is_estimated_in_any_function(reference, eps):
    result = lab.check(lambda x: F.layer_norm(x, (64,), eps=eps), reference, (randn(16, 64) / 8,))
    assert (result.causes[0].name, result.causes[0].estimate) == ("epsilon", eps)


def one_channel(y):
    return y * torch.tensor([1, 1, 1.1, 1])[:, None, None]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda y: y * 1.01, "constant_factor"),
        (lambda y: y + 0.01, "constant_offset"),
        (lambda y: y.roll(1, -1), "shift"),
        (lambda y: y.mT, "transposition"),
        (one_channel, "one_channel"),
        (lambda y: F.pad(y[..., 1:-1, 1:-1], [1] * 4, "replicate"), "borders"),
        (lambda y: y + (torch.arange(y.numel()).view(y.shape) == 77), "one_element"),
        (lambda y: y + y.square() / 50, "unknown"),
    ],
)
def test_patterns_are_named_and_so_is_their_absence(fault, cause):
    result = lab.check(lambda x: fault(x.tanh()), torch.tanh, (randn(2, 4, 12, 12),))
    assert result.causes[0].name == cause, result.causes


def test_a_gradient_that_is_never_computed_is_named():
    result = lab.check(lambda x, y: x * y.detach(), lambda x, y: x * y, (randn(9), randn(9)))
    assert str(result.causes[0]) == "grad(y) is never computed"


def network():
    torch.manual_seed(0)
    stages = [nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True)) for _ in range(3)]
    for _, norm, _ in stages:
        norm.running_var.uniform_(0.01, 0.1)
    return nn.Sequential(*stages).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_culprit_is_the_first_submodule_with_an_error_of_its_own(dtype):
    reference, candidate = network(), network().to(dtype)
    candidate[1][1].eps = 1e-3
    candidate[2][2] = nn.LeakyReLU()
    result = lab.check(candidate, reference, (randn(2, 4, 12, 12, dtype=dtype),))
    assert result.culprit == "1.1"
    assert "epsilon were 1e-3" in result.summary()
    assert result.causes[0].estimate == 1e-3


def test_a_changed_weight_is_the_cause():
    reference, candidate = network(), network()
    candidate[1][0].weight.data[0, 0, 0, 0] += 0.1
    result = lab.check(candidate, reference, (randn(2, 4, 12, 12),))
    assert (result.culprit, result.causes[0].name) == ("1.0", "parameter")


def test_a_folded_layer_is_no_culprit_and_its_parameters_are_listed():
    reference = network()
    candidate = copy.deepcopy(reference)
    for stage in candidate:
        stage[0], stage[1] = fuse_conv_bn_eval(stage[0], stage[1]), nn.Identity()
    x = randn(2, 4, 12, 12)
    result = lab.check(candidate, reference, (x,))
    assert (result.verdict, result.culprit) == ("rounding", None)
    assert "grad(0.1.weight)" in {entry.name for entry in result.ledger}
    candidate[2][0].bias.data += 0.01
    assert lab.check(candidate, reference, (x,)).culprit == "2.0"


def test_a_failing_assertion_says_what_where_how_far_and_why():
    def reference(x):
        return F.layer_norm(x, (64,))

    assert lab.testing.assert_within_rounding(reference, reference, (randn(8, 64),))
    with pytest.raises(AssertionError) as failure:
        lab.testing.assert_within_rounding(
            lambda x: F.layer_norm(x, (64,), eps=1e-3), reference, (randn(8, 64),)
        )
    for part in ("grad(x) [8, 64]", "worst at [", "times its budget", "Likely cause: it behaves"):
        assert part in str(failure.value)


def away_from_zero(x):
    return x.sign() * (x.abs() + 0.5).floor()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_ties_away_from_zero_are_named_in_any_function(dtype):
    ties = torch.tensor([0.5, 1.5, 2.5, -0.5])
    result = lab.check(lambda x: away_from_zero(x).to(dtype), lambda x: x.round().to(dtype), ties)
    assert result.causes[0].name == "ties_away_from_zero"


def attention(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


def doubled(x, **options):
    return F.interpolate(x, scale_factor=2, mode="bilinear", **options)


@pytest.mark.parametrize(
    ("cause", "candidate", "reference"),
    [
        ("ties_up", lambda x: (x + 0.5).floor(), torch.round),
        ("truncation", torch.trunc, torch.round),
        ("variance_correction", lambda x: x.var(-1), lambda x: x.var(-1, unbiased=False)),
        ("variance_correction", lambda x: x.std(-1, correction=0), lambda x: x.std(-1)),
        ("gelu_approximation", nn.GELU("tanh"), F.gelu),
        ("align_corners", lambda x: doubled(x, align_corners=True), doubled),
        ("causal_mask", attention, lambda x: attention(x, is_causal=True)),
        (
            "huber",
            lambda x: F.huber_loss(x, x.mT, delta=0.5),
            lambda x: F.smooth_l1_loss(x, x.mT, beta=0.5),
        ),
    ],
)
def test_a_lookalike_of_a_torch_function_is_named(cause, candidate, reference):
    x = (4 * randn(1, 2, 8, 8)).round() / 4
    assert lab.check(candidate, reference, (x,)).causes[0].name == cause


def test_an_ignored_upstream_gradient_is_named():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return ctx.slope

    result = lab.check(Sine.apply, torch.sin, (randn(32),))
    assert result.causes[0].name == "upstream_gradient_ignored"


def test_int8_pairs_that_saturate_are_named():
    inputs = torch.tensor([[255, 255]]), torch.tensor([[127], [127]])
    result = lab.check(lambda a, b: (a @ b).clamp(max=32767), torch.matmul, inputs)
    assert (result.causes[0].name, result.causes[0].estimate) == ("saturation", 32767)


def test_an_overflow_is_blamed_only_where_it_happens_and_in_its_own_format():
    x = torch.tensor([300.0, -300.0])
    widened = lab.check(lambda x: 0.3 * over_rms(x.float()).half(), over_rms, (x.half(),))
    assert widened.verdict == "mismatch"
    assert not {"overflow", "coarser_arithmetic"} & {cause.name for cause in widened.causes}
    narrowed = lab.check(lambda x: over_rms(x.half()).float(), over_rms, (x,))
    emulated = lab.check(lab.emulate("fp16")(over_rms), over_rms, (x,), "fp16")
    for result in (narrowed, emulated):
        assert "the square (mul) overflows fp16" in str(result.causes[0])
