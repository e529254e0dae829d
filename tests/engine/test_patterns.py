import numpy as np
import pytest

from lab.engine.causes.layout_errors import find_axis_order
from lab.engine.causes.patterns import find_patterns
from lab.results import Tolerance

SHAPE = (4, 12, 20, 20)


def added(where, amount=None):
    def plant(x):
        x[where] += np.random.default_rng(1).normal(size=x[where].shape) + (amount or 0)
        return x

    return plant


def framed(x):
    inner = x[..., 1:-1, 1:-1].copy()
    x = added(...)(x)
    x[..., 1:-1, 1:-1] = inner
    return x


FAULTS = [
    ("one_element", added(np.s_[1:2, 2, 3, 4], 5), "[1, 2, 3, 4]"),
    ("one_channel", added(np.s_[:, 7]), "channel (index 7"),
    ("one_channel", added(np.s_[:, :, 5]), "row (index 5"),
    ("borders", framed, "1 deep"),
    ("borders", added(np.s_[..., -1]), "on the border"),
    ("one_stretch", added(np.s_[:, 8:]), "8 to 11 of axis 1"),
    ("constant_factor", lambda x: x * 2, "factor of 2"),
    ("constant_factor", lambda x: -x, "factor of -1"),
    ("constant_factor", lambda x: x * 1.002, "1.002"),
    ("constant_offset", lambda x: x + 0.25, "+0.25"),
    ("shift", lambda x: np.roll(x, 1, 3), "+1 along axis 3"),
    ("shift", lambda x: np.pad(x, [(0, 0)] * 2 + [(0, 1)] * 2)[..., 1:, 1:], "axes 2 and 3"),
    ("reversal", lambda x: x[:, ::-1], "axis 1"),
    ("transposition", lambda x: x.swapaxes(2, 3), "axes 2 and 3"),
    ("transposition", lambda x: x.transpose(0, 2, 3, 1).reshape(SHAPE), "NHWC where NCHW"),
    ("toward_zero", lambda x: (x.astype("f4").view("i4") & ~0xFFFF).view("f4"), "toward zero"),
    ("overflow", lambda x: np.where(x > 3, np.inf, x), "infinity"),
    ("nan", lambda x: np.where(x > 3, np.nan, x), "NaN"),
    ("saturation", lambda x: x.clip(-2, 2), "size of 2"),
    ("underflow", lambda x: np.where(abs(x) < 0.1, 0, x), "underflow"),
    ("zeroed", lambda x: x * 0, "zeros"),
]


@pytest.mark.parametrize(("name", "plant", "words"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_planted_pattern_is_named_first_under_rounding(name, plant, words):
    expected = np.random.default_rng(0).normal(size=SHAPE)
    actual = plant(expected.copy()).astype(np.float16)
    first = find_patterns(actual, expected, 2.0**-10 * (np.abs(expected) + 1e-3))[0]
    assert first.name == name
    assert words in first.text


@pytest.mark.parametrize("shape", [(3,), (5,), (40,), (3, 3), (9, 31), (2, 3, 4, 4), SHAPE])
@pytest.mark.parametrize("noise", [1e-4, 1e-2, 1.0])
def test_plain_noise_seldom_shows_a_pattern(shape, noise):
    found = 0
    for seed in range(20):
        expected, error = np.random.default_rng(seed).normal(size=(2, *shape))
        found += len(find_patterns(expected + noise * error, expected, noise / 100))
    assert found == 0


def test_a_factor_is_found_even_within_the_allowance():
    expected = np.linspace(-1, 1, 500)
    assert find_patterns(expected * 1.01, expected, 1.0)[0].estimate == pytest.approx(1.01)


def test_equal_scalar_and_empty_arrays_have_no_pattern():
    for array in (np.ones(9), np.array(1.0), np.zeros((0, 2)), np.full(4, np.nan)):
        assert find_patterns(array, array, 0.0) == []


def test_an_axis_order_is_named_only_if_the_values_agree():
    expected = np.random.default_rng(0).normal(size=(2, 3, 5, 5))
    moved = expected.transpose(0, 2, 3, 1)
    assert "NHWC where NCHW" in find_axis_order(moved, expected, Tolerance(atol=1e-6)).text
    assert "NCHW where NHWC" in find_axis_order(expected, moved, Tolerance(atol=1e-6)).text
    assert find_axis_order(moved + 1, expected, Tolerance(atol=1e-6)) is None
