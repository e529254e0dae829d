import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

import lab
from lab.formats import BLOCK_FORMATS, quantise_max_abs

GFLOAT = {
    "mxfp8": "mxfp8_e4m3",
    "mxfp8-e5m2": "mxfp8_e5m2",
    "mxfp6": "mxfp6_e3m2",
    "mxfp6-e2m3": "mxfp6_e2m3",
    "mxfp4": "mxfp4_e2m1",
}


def spread(shape, binades=20):
    draw = np.random.default_rng(0)
    scales = 2 ** draw.uniform(-binades, binades, (shape[0], 1))
    return (draw.standard_t(2, shape) * scales).astype(np.float32)


@pytest.mark.parametrize("name", GFLOAT)
def test_mx_equals_gfloat(name):
    x = spread((40, 32), binades=110)
    x[0], x[1] = 0, x[1] / np.abs(x[1]).max() * 1e-39
    info = getattr(gfloat.formats, f"format_info_{GFLOAT[name]}")
    expected = [
        gfloat.quantize_block(info, row, gfloat.compute_scale_amax) for row in x.astype(float)
    ]
    np.testing.assert_array_equal(lab.round_to(x, name), expected)


def test_mxint8_elements_are_twos_complement_sixty_fourths():
    x = np.array([1.999, -1.999, 1 / 128, 3 / 128, 0.3]) * 8
    np.testing.assert_array_equal(lab.round_to(x, "mxint8") * 8, [127, -128, 0, 2, 19])


def test_the_ceil_rule_does_not_clip_the_largest_value():
    assert lab.round_to([7.9, 1.0], "mxfp4").tolist() == [6, 1]
    assert lab.round_to([7.9, 1.0], "mxfp4-ceil").tolist() == [8, 1]
    assert lab.round_to([6.0, 0.5], "mxfp4-ceil").tolist() == [6, 0.5]


def test_nvfp4_follows_the_recipe_in_ml_dtypes():
    x, single = spread((300, 16), binades=9), np.float32
    gain = single(2688) / np.abs(x).max()
    scales = np.abs(x).max(1, keepdims=True) / single(6) * gain
    scales = np.minimum(scales, 448).astype(ml_dtypes.float8_e4m3fn).astype(single)
    with np.errstate(all="ignore"):
        scaled = x * np.minimum(1 / (scales * (1 / gain)), np.finfo(single).max)
    elements = scaled.astype(ml_dtypes.float4_e2m1fn).astype(single)
    np.testing.assert_array_equal(lab.round_to(x, "nvfp4"), elements * scales * (1 / gain))


@pytest.mark.parametrize("name", BLOCK_FORMATS)
def test_blocks_are_ragged_follow_the_axis_and_keep_a_nan_to_themselves(name):
    x, size = spread((3, 70), binades=2), BLOCK_FORMATS[name].size
    x[1, 0], x[2, 69] = np.inf, np.nan
    result = lab.round_to(x, name)
    assert np.isnan(result).sum(1).tolist() == [0, size, 6]
    np.testing.assert_array_equal(lab.round_to(x.T, name, axis=0).T, result)
    np.testing.assert_array_equal(
        lab.round_to(np.pad(x, ((0, 0), (0, 26))), name)[0, :70], result[0]
    )
    assert not lab.round_to(np.zeros(5), name).any()
    assert lab.round_to(np.zeros((2, 0)), name).shape == (2, 0)


def test_max_abs_sends_ties_to_even_and_survives_extremes():
    assert quantise_max_abs(np.array([0.5, 1.5, 2.5, -127]), 8).codes.tolist() == [0, 2, 2, -127]
    assert quantise_max_abs(np.zeros(2, np.float32)).decode().tolist() == [0, 0]
    assert quantise_max_abs(np.array([1e-42], np.float32)).codes.tolist() == [32767]
    assert quantise_max_abs(np.array([np.inf, -2.0])).decode().tolist() == [np.inf, -2]
