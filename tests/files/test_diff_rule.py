"""Huge values, depth and precision, where there is no baseline."""

import ml_dtypes
import numpy as np
import pytest
import torch

import lab

BF16 = ml_dtypes.bfloat16
X, NOISE = np.random.default_rng(0).normal(size=(2, 32, 128))


def names(result):
    return [cause.name for cause in result.causes]


@pytest.mark.parametrize(
    ("huge", "sizes"),
    [
        (np.s_[3, 5], 2500),
        (np.s_[3, 5:10], [2500, -600, 150, 40, 12]),
        (np.s_[0], 2500),
        (np.s_[:, 7:9], -2500),
        (np.s_[:16], 2500),
        (np.s_[3, 5], 1e9),
    ],
    ids=["one", "ladder", "row", "channels", "half", "mask"],
)
@pytest.mark.parametrize(("factor", "cause"), [(0, "zeroed underflow"), (1.1, "constant_factor")])
def test_huge_values_do_not_set_the_scale_for_the_rest(huge, sizes, factor, cause):
    expected = 0.3 + 0.02 * X
    expected[huge] = sizes
    assert lab.diff(expected.astype(BF16), expected).verdict == "rounding"
    actual = expected * factor
    actual[huge] = sizes
    result = lab.diff(actual.astype(BF16), expected.astype(BF16))
    assert result.verdict == "mismatch"
    assert names(result)[0] in cause.split()


@pytest.mark.parametrize("shape", [(4097,), (2, 2048), (2048, 2), (300_000,)])
def test_one_huge_value_does_not_excuse_its_neighbour(shape):
    expected = np.full(shape, 0.3, BF16)
    expected.flat[0] = 2500
    actual = expected.copy()
    actual.flat[1] = 0
    assert names(lab.diff(actual, expected)) == ["one_element"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_right_kernels_with_uneven_outputs_pass(dtype):
    a, b = torch.tensor(X), torch.tensor(NOISE.T) / 11
    a[0] *= 100
    b[:, 3] *= 50
    assert lab.diff(a.to(dtype) @ b.to(dtype), a @ b).verdict == "rounding"
    q = torch.linalg.qr(b).Q
    assert lab.diff(q.T.to(dtype) @ q.to(dtype), q.T @ q).verdict == "rounding"
    for spread in (1, 4, 30):
        logits = torch.tensor(X * spread).to(dtype)
        assert lab.diff(logits.softmax(-1), logits.double().softmax(-1)).verdict == "rounding"


@pytest.mark.parametrize(
    ("dtype", "deep", "wrong"), [(BF16, 0.03, 0.4), (np.float16, 0.004, 0.05), ("f4", 2e-5, 3e-4)]
)
def test_an_even_error_is_inconclusive_up_to_what_depth_can_do(dtype, deep, wrong):
    result = lab.diff((X + deep * NOISE).astype(dtype), X)
    assert (result.verdict, result.causes) == ("inconclusive", [])
    assert "give a baseline" in result.summary()
    assert "lab.check" in result.summary()
    assert lab.diff((X + deep * NOISE).astype(dtype), X, atol=deep).verdict == "mismatch"
    result = lab.diff((X + wrong * NOISE).astype(dtype), X)
    assert (result.verdict, names(result)) == ("mismatch", ["unknown"])


def test_a_small_error_with_a_pattern_or_in_a_few_elements_is_a_mismatch():
    actual = X.copy()
    actual[8:16] += 0.05 * NOISE[8:16]
    assert "only rows 8 to 15 differ" in lab.diff(actual.astype(BF16), X).causes[0].text
    assert names(lab.diff((X[0] * 1.02).astype(BF16), X[0])) == ["constant_factor"]
    scattered = X.ravel() + 0.3 * (np.arange(X.size) % 1111 == 0)
    assert lab.diff(scattered.astype(BF16), X.ravel()).verdict == "mismatch"


def test_what_right_language_models_do_is_no_pattern():
    uncached = X.astype(BF16)
    cached = np.concatenate([uncached[:24], (X + 0.04 * NOISE)[24:].astype(BF16)])
    result = lab.diff(cached, uncached)
    assert result.verdict == "inconclusive"
    assert "only rows 24 to 31 differ" in result.summary()
    drifted = X[0] + 0.03 + 0.006 * NOISE[0]
    assert lab.diff(drifted.astype(BF16), X[0]).verdict == "inconclusive"
    one_noisier = X + 0.012 * NOISE * np.where(np.arange(32) == 5, 4, 1)[:, None]
    assert lab.diff(one_noisier.astype(BF16), X).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(3.0, 3.5), (3.0, 3.1), (X + 0.003 * NOISE, X), (np.rint(9 * X), 9 * X)],
)
def test_the_size_of_an_error_blames_no_precision(actual, expected):
    result = lab.diff(actual, expected)
    assert (result.verdict, names(result)) == ("mismatch", ["unknown"])
    assert "values are all" not in result.to_markdown()


@pytest.mark.parametrize(
    ("dtype", "name"), [(BF16, "bf16"), (np.float16, "fp16"), (ml_dtypes.float8_e4m3fn, "e4m3")]
)
def test_values_that_fit_a_narrower_format_are_named(dtype, name):
    for options in ({}, {"rtol": 1e-6}):
        result = lab.diff(X.astype(dtype).astype("f4"), X, **options)
        assert names(result) == ["coarser_arithmetic"]
        assert f"its values are all {name}" in result.summary()


def test_narrow_values_are_only_an_observation_where_they_do_not_explain_the_error():
    def widened(x):
        return x.astype(BF16).astype("f4")

    doubled = lab.diff(widened(2 * X), X)
    assert names(doubled) == ["constant_factor"]
    assert "its values are all bf16" in doubled.summary()
    both = lab.diff(widened(X + 0.02 * NOISE), widened(X))
    assert both.verdict == "inconclusive"
    assert "the values on both sides are all bf16" in both.summary()


def test_the_start_of_a_decay_does_not_hide_a_wrong_end():
    loss = 10 * np.exp(-np.arange(100) / 8) + 0.02
    noise = 0.002 * np.random.default_rng(0).normal(size=100)
    assert lab.diff(loss * (1 + noise), loss, "bf16")
    result = lab.diff(loss * np.where(np.arange(100) < 70, 1, 1.2), loss, "bf16")
    assert result.verdict == "inconclusive"
    assert "[70:78]" in result.summary()


def test_a_stretch_of_sums_that_cancelled_passes():
    random = np.random.default_rng(0)
    precise = np.r_[random.normal(size=5000), 1e-17 * random.normal(size=5000)]
    assert lab.diff(np.float32(precise + 1e-7 * random.normal(size=10_000)), precise)
