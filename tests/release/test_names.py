"""Programs branch on the names of causes and exhibits, so each released one must still come out.

Those of the pages come from the released requests, in `test_release.py`. Those that take a sweep, a
probe or a training run are held by the tests of these.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import lab
from lab.ops import OPS
from tests.onnx_files.models import parsed

X = np.random.default_rng(0).normal(size=(4, 6, 16, 12)).astype(np.float32)
T = torch.tensor(X[0, 0])


def changed(index, value=0.0, factor=0.0):
    actual = X.copy()
    actual[index] = actual[index] * factor + value
    return actual


def names(result):
    return {cause.name for cause in result.causes}


OBSERVED = {
    "borders": changed(np.s_[..., [0, -1]], 1, 1),
    "coarser_arithmetic": X.astype(np.float16).astype(np.float32),
    "constant_factor": X * 2,
    "constant_offset": X + 1,
    "nan": changed(np.s_[0, 0, 0], np.nan),
    "one_channel": changed(np.s_[:, 3], 1, 2),
    "one_element": changed((1, 2, 3, 4), 9),
    "overflow": np.where(X > 2, np.inf, X),
    "saturation": X.clip(-1, 1),
    "shape": X[0],
    "shift": np.roll(X, 1, -1),
    "toward_zero": np.trunc(X * 64) / 64,
    "transposition": X.transpose(0, 2, 3, 1),
    "underflow": np.where(abs(X) < 0.1, 0, X),
    "unknown": X + X[::-1] ** 2 - 1,
    "zeroed": np.where(X[::-1] > 1, 0, X),
}


@pytest.mark.parametrize("name", OBSERVED)
def test_a_pattern_keeps_its_name(name):
    assert name in names(lab.diff(OBSERVED[name], X))


def test_a_stretch_keeps_its_name():
    assert "one_stretch" in names(lab.diff(changed(np.s_[1, 2], 9, 2).ravel(), X.ravel()))


class WrongSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sin()


def resized(x, **options):
    return F.interpolate(x[None, None], scale_factor=2, mode="bilinear", **options)


def attended(x, **options):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, **options)


HALVES = torch.arange(-20, 20) / 2
MISTAKES = {
    "align_corners": (lambda x: resized(x, align_corners=True), resized, T),
    "backward": (WrongSquare.apply, torch.square, T.clone().requires_grad_()),
    "causal_mask": (attended, lambda x: attended(x, is_causal=True), T),
    "epsilon": (lambda x: F.layer_norm(x, (12,), eps=0.01), lambda x: F.layer_norm(x, (12,)), T),
    "gelu_approximation": (lambda x: F.gelu(x, approximate="tanh"), F.gelu, T),
    "missing_gradient": (
        lambda x, y: x + y.detach(),
        torch.add,
        [t.requires_grad_() for t in (T + 1, -T)],
    ),
    "ties_away_from_zero": (lambda x: (x + x.sign() / 2).trunc(), torch.round, HALVES),
    "ties_up": (lambda x: (x + 0.5).floor(), torch.round, HALVES),
    "truncation": (torch.trunc, torch.round, T * 9),
    "variance_correction": (lambda x: x.var(-1, correction=0), lambda x: x.var(-1), T),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_known_mistake_keeps_its_name(name):
    candidate, reference, inputs = MISTAKES[name]
    inputs = tuple(inputs) if isinstance(inputs, list) else inputs
    assert name in names(lab.check(candidate, reference, inputs))


def test_a_module_s_setting_keeps_its_name():
    sides = (torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Softmax(axis)) for axis in (0, 1))
    assert "setting" in names(lab.check(*sides, T, gradients=False))


def test_the_ops_keep_the_names_of_their_mistakes():
    known = {mistake.name for op in OPS.values() for mistake in op.mistakes}
    assert {"huber", "upstream_gradient_ignored"} <= known


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("attribute", "a = LeakyRelu<alpha = 0.2>(x)\n y = Mul(a, w)"),
        ("structure", "a = Tanh(x)\n y = Mul(a, w)"),
        ("weight", "a = LeakyRelu<alpha = 0.1>(x)\n y = Mul(a, w)"),
    ],
)
def test_a_difference_between_models_keeps_its_name(name, body):
    ports, weight = "(float[16, 12] x) => (float[16, 12] y)", X[0, 0]
    reference = parsed(ports, "a = LeakyRelu<alpha = 0.1>(x)\n y = Mul(a, w)", w=weight)
    candidate = parsed(ports, body, w=X[0, 1] if name == "weight" else weight)
    assert name in names(lab.check_onnx(candidate, reference=reference))
