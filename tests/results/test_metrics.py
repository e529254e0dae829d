import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lab.formats import get_format
from lab.results import Tolerance
from lab.results.maps import choose_block, reduce_blocks
from lab.results.metrics import compare_tensors, measure

FP16 = get_format("fp16")


def slow_blocks(values, block):
    counts = [-(-size // step) for size, step in zip(values.shape, block, strict=True)]
    cells = np.zeros(counts, np.float32)
    for cell in itertools.product(*map(range, counts)):
        part = values[tuple(slice(c * b, (c + 1) * b) for c, b in zip(cell, block, strict=True))]
        cells[cell] = np.ravel(part)[np.argmax(np.abs(part))]  # argmax prefers NaN
    return cells


@settings(max_examples=150)
@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=4, max_side=6))
def test_each_cell_keeps_the_value_of_greatest_magnitude(data, shape):
    block = [data.draw(st.integers(1, 7)) for _ in shape]
    random = np.random.default_rng(data.draw(st.integers(0, 99)))
    values = random.normal(size=shape).astype(np.float32)
    values = np.where(random.random(shape) < 0.03, random.choice([np.nan, -np.inf], shape), values)
    np.testing.assert_array_equal(reduce_blocks(values, block), slow_blocks(values, block))


@pytest.mark.parametrize("shape", [(70_001,), (301, 257), (3, 5, 67, 101), (20_000, 3)])
def test_metrics_equal_their_definitions_across_chunks_and_layouts(shape):
    random = np.random.default_rng(0)
    expected = random.normal(size=shape) * 10.0 ** random.integers(-6, 3, shape)
    actual = np.asfortranarray(expected.astype(ml_dtypes.bfloat16))
    tolerance = Tolerance(rtol=1e-3, atol=1e-5)
    diff = compare_tensors("x", actual, expected.astype(">f8"), FP16, tolerance=tolerance, cells=99)
    wide = actual.astype(float)
    error, norm, metrics = wide - expected, np.linalg.norm, diff.metrics
    assert metrics.max_error == np.abs(error).max() == abs(error[metrics.worst.index])
    assert (
        metrics.max_ulps
        == np.abs(error / FP16.spacing(np.maximum(abs(expected), abs(error)))).max()
    )
    assert metrics.rms_error == pytest.approx(np.sqrt(np.mean(error**2)), rel=1e-12)
    assert metrics.snr_db == pytest.approx(20 * math.log10(norm(expected) / norm(error)))
    cosine = np.sum(wide * expected) / norm(wide) / norm(expected)
    assert metrics.cosine == pytest.approx(cosine, abs=1e-13)
    assert diff.outside_tolerance == (~np.isclose(wide, expected, 1e-3, 1e-5)).sum()
    assert diff.map.measures["error"].size <= 99
    relative = slow_blocks(error / np.abs(expected), diff.map.block)
    np.testing.assert_allclose(diff.map.measures["relative"], relative, rtol=1e-6)


def test_equal_special_values_agree_and_others_are_counted_and_mapped():
    actual = np.array([np.nan, np.inf, -0.0, 1.5, np.inf, np.nan, 2.0, np.inf])
    expected = np.array([np.nan, np.inf, 0.0, 1.0, 3.0, 3.0, np.inf, -np.inf])
    diff = compare_tensors("grad(x)", actual, expected, FP16, tolerance=Tolerance(atol=1))
    metrics = diff.metrics
    assert (metrics.nans, metrics.infinities, metrics.special_mismatches) == (2, 3, 4)
    assert (metrics.max_error, metrics.worst.index, diff.outside_tolerance) == (0.5, (4,), 4)
    assert diff.role == "gradient"
    for cells in diff.map.measures.values():
        assert np.isfinite(cells).tolist() == [True] * 4 + [False] * 4


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_extreme_magnitudes_neither_overflow_nor_vanish(scale):
    expected = np.linspace(1, 2, 50) * scale
    diff = compare_tensors("x", expected * 1.01, expected, get_format("fp64"))
    assert diff.metrics.snr_db == pytest.approx(40)
    assert diff.metrics.cosine == pytest.approx(1)
    assert np.isfinite(diff.map.measures["error"]).all()


def test_integers_are_subtracted_exactly():
    assert measure(np.array([2**62 + 1]), np.array([2**62], np.uint64), None).max_error == 1
    assert measure(np.uint8([1]), np.uint8([2]), None).max_error == 1


def test_scalars_empty_tensors_and_other_shapes():
    assert compare_tensors("x", np.array(2.0), np.array(1.0), FP16).map.measures["ulps"] == 1024
    assert measure(np.zeros((0, 3)), np.zeros((0, 3)), FP16).worst is None
    assert compare_tensors("x", np.zeros((1, 3)), np.zeros(3), FP16).metrics is None


def test_a_small_tensor_is_mapped_in_full():
    assert choose_block((2, 8, 64, 64)) == (1, 1, 1, 1)
