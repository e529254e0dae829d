import subprocess
import sys

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lab
from lab.arithmetic.rounding import round_tensor
from lab.formats import FORMATS, MODES, format_of, get_format, threads
from tests.formats import twins
from tests.formats.twins import same_bits

ML_DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e4m3ieee": ml_dtypes.float8_e4m3,
    "e3m4": ml_dtypes.float8_e3m4,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
GFLOAT = {
    "bf16": gfloat.formats.format_info_bfloat16,
    "fp16": gfloat.formats.format_info_binary16,
    **{
        name: getattr(gfloat.formats, f"format_info_ocp_{name}")
        for name in ("e5m2", "e4m3", "e3m2", "e2m3", "e2m1")
    },
}
GFLOAT_MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "toward_positive": gfloat.RoundMode.TowardPositive,
    "toward_negative": gfloat.RoundMode.TowardNegative,
}


def every_code(name):
    dtype = np.dtype(ML_DTYPES[name])
    codes = np.arange(2 ** get_format(name).bits, dtype=f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        return codes.view(dtype).astype(np.float64)


def codes_and_ties(name, dtype):
    """Every value, every tie up to the one that overflows, and both neighbours of them all."""
    values = np.unique(np.abs(every_code(name)))
    values = values[np.isfinite(values)]
    beyond = 2 * values[-1] - values[-2]
    ties = (values + np.append(values[1:], beyond)) / 2
    with np.errstate(over="ignore"):
        points = np.concatenate([values, ties, [beyond, 3 * beyond, np.inf]]).astype(dtype)
    points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    return np.concatenate([points, -points])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ML_DTYPES)
def test_nearest_equals_ml_dtypes_on_every_code_and_tie(name, dtype):
    x = codes_and_ties(name, dtype)
    with np.errstate(over="ignore"):
        same_bits(lab.round_to(x, name), x.astype(ML_DTYPES[name]))


@pytest.mark.parametrize("mode", GFLOAT_MODES)
@pytest.mark.parametrize("name", GFLOAT)
def test_every_mode_equals_gfloat_on_every_code_and_tie(name, mode):
    always_saturates = get_format(name).specials == "none"
    for dtype, saturate in ((np.float32, False), (np.float64, False), (np.float32, True)):
        x = codes_and_ties(name, dtype)
        with np.errstate(all="ignore"):
            expected = gfloat.round_ndarray(
                GFLOAT[name], x.astype(np.float64), GFLOAT_MODES[mode], saturate or always_saturates
            )
        same_bits(lab.round_to(x, name, mode, saturate), expected)


@pytest.mark.parametrize("name", ML_DTYPES)
def test_a_format_knows_its_limits_and_codes(name):
    format, info = get_format(name), ml_dtypes.finfo(ML_DTYPES[name])
    assert format_of(ML_DTYPES[name]) == format
    assert (format.max_value, format.min_subnormal) == (info.max, info.smallest_subnormal)
    values = every_code(name)
    for code in range(0, len(values), 1 + len(values) // 500):
        decoded = values[format.encode(values[code])]
        same_bits(decoded, values[code])


@given(
    st.floats(allow_nan=False, allow_infinity=False) | st.floats(-70000, 70000),
    st.builds("e{}m{}".format, st.integers(2, 11), st.integers(1, 52)),
    st.sampled_from(list(twins.TO_INTEGER)),
)
def test_custom_formats_equal_exact_arithmetic(x, name, mode):
    format = get_format(name)
    np.testing.assert_equal(lab.round_to(x, name, mode) + 0.0, twins.rounded(x, format, mode) + 0.0)
    with np.errstate(over="ignore"):
        if np.isfinite(single := np.float32(x)):
            expected = twins.rounded(float(single), format, mode)
            if float(np.float32(expected)) == expected:
                assert float(lab.round_to(single, name, mode)) == expected
            else:
                with pytest.raises(lab.LabError, match="float32 cannot hold"):
                    lab.round_to(single, name, mode)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "fp64"])
def test_float64_is_rounded_once(name):
    step = 2.0 ** -get_format(name).mantissa_bits
    x = torch.tensor([1 + step / 2 + 2.0**-40], dtype=torch.float64)
    assert lab.round_to(x, name).item() == 1 + step


def test_flushing_removes_subnormal_results_and_keeps_their_sign():
    x = [2.0**-14, 2.0**-14 - 2.0**-30, 2.0**-15, -(2.0**-24)]
    same_bits(lab.round_to(x, "fp16", flush_to_zero=True), [2.0**-14, 2.0**-14, 0.0, -0.0])


@pytest.mark.parametrize("name", FORMATS)
def test_nan_stays_nan_even_when_saturating(name):
    assert all(np.isnan(lab.round_to(np.float32("nan"), name, mode, True)) for mode in MODES)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("low", "step"), [(1.0, 2.0**-10), (-3.0, -(2.0**-9)), (0.0, 2.0**-24)])
def test_stochastic_rounding_is_unbiased_and_independent(low, step, dtype):
    x = np.full(200_000, low + step / 4, dtype)
    ups = [(lab.round_to(x, "fp16", "stochastic", seed=seed) - low) / step for seed in (0, 1)]
    assert set(np.unique(ups)) == {0, 1}
    assert np.mean(ups, axis=1) == pytest.approx(0.25, abs=0.004)
    for other in (ups[1], *(np.roll(ups[0], lag) for lag in (1, 2, 64, 4096))):
        assert abs(np.corrcoef(ups[0], other)[0, 1]) < 0.01


def test_stochastic_rounding_never_moves_a_value_of_the_format():
    values = every_code("bf16").astype(np.float32)
    same_bits(lab.round_to(values, "bf16", "stochastic"), values)


@pytest.mark.parametrize("name", ["e4m3", "mxfp4"])
def test_stochastic_rounding_follows_the_seed_and_not_layout_or_threads(name, monkeypatch):
    x = np.random.default_rng(0).normal(size=(1100, 1001)).astype(np.float32)
    state = np.random.get_state()[1].copy(), torch.get_rng_state()
    results = []
    for count, values in ((1, x), (2, x), (1, np.asfortranarray(x))):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        results.append(lab.round_to(values, name, "stochastic", seed=7))
    assert all(np.array_equal(result, results[0]) for result in results)
    assert not np.array_equal(*(lab.round_to(x[0], "e4m3", "stochastic") for _ in range(2)))
    assert np.array_equal(state[0], np.random.get_state()[1])
    assert torch.equal(state[1], torch.get_rng_state())


VIEWS = {
    "transposed": lambda x: x.swapaxes(0, 2),
    "strided": lambda x: x[::2, :, 1::3],
    "reversed": lambda x: x[::-1],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1),
    "half": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16),
    "no axes": lambda x: x[0, 0, 0, ...],
    "scalar": lambda x: x[0, 0, 0],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS)
def test_an_array_comes_back_as_it_came(view):
    x = VIEWS[view](np.random.default_rng(0).normal(size=(5, 6, 7)).astype(np.float32))
    before = x.copy()
    result = lab.round_to(x, "e5m2")
    assert (type(result), result.dtype, result.shape) == (type(x), x.dtype, x.shape)
    same_bits(result, before.astype(np.float32).astype(ml_dtypes.float8_e5m2))
    same_bits(x, before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_tensor_comes_back_as_it_came(dtype):
    x = torch.linspace(-3, 3, 24, dtype=dtype).reshape(4, 6).requires_grad_().T
    result = lab.round_to(x, "e5m2")
    assert result.dtype is dtype
    assert torch.equal(result, x.detach().to(torch.float8_e5m2).to(dtype))


def test_rounding_in_place_touches_only_the_view():
    x = torch.linspace(0.1, 9, 600).reshape(6, 100)
    expected = x.clone()
    expected[1::2, 3:] = expected[1::2, 3:].bfloat16()
    view = x[1::2, 3:].T
    assert round_tensor(view, "bf16", out=view) is view
    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (1.0, {"format": "bf61"}, "Did you mean 'bf16'"),
        (1.0, {"format": "e12m3"}, "2 to 11 exponent bits"),
        (1.0, {"format": None}, "given by its name"),
        (1.0, {"format": "mxfp5"}, "no block format"),
        (1.0, {"mode": "up"}, "toward_positive"),
        (1.0, {"seed": 0.5}, "whole number"),
        (1.0, {"format": "mxfp4", "axis": 1}, "axis"),
        ("one", {}, "real numbers"),
        (np.ones(2, complex), {}, "real numbers"),
        ([[1.0], []], {}, "dense array"),
        (torch.arange(3), {}, "floating point first"),
        (np.float16(65504), {}, "float32 first"),
    ],
)
def test_bad_input_is_refused_with_its_cure(x, arguments, message):
    with pytest.raises(lab.LabError, match=message):
        lab.round_to(x, **{"format": "bf16", **arguments})


def test_requests_load_neither_numba_nor_torch_and_rounding_loads_no_torch():
    script = (
        "import sys, lab.requests; assert not {'numba', 'torch'} & set(sys.modules);"
        "lab.round_to(0.1, 'bf16'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_result_that_float32_lacks_is_refused_and_not_made_infinite():
    assert lab.round_to(np.float32(1.3), "e9m3") == 1.25
    with pytest.raises(lab.LabError, match="float32 cannot hold"):
        lab.round_to(np.float32(3.4e38), "e9m3")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [*FORMATS, "e5m4", "e8m20", "e8m21", "e8m22"])
def test_a_value_rounds_alike_whatever_its_neighbours(name, dtype):
    """Runs of ordinary values take a short cut, which one NaN among them rules out."""
    random = np.random.default_rng(0)
    digits = random.integers(-(2**24), 2**24, 20_000) >> random.integers(0, 24, 20_000)
    values = np.ldexp(digits, random.integers(-160, 103, digits.size)).astype(dtype)
    values = values[np.abs(values).argsort()]
    spoilt = np.stack([values, np.full_like(values, np.nan)], 1)
    same_bits(lab.round_to(values, name), lab.round_to(spoilt, name)[:, 0])
