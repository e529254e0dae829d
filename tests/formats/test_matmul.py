import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lab
from lab.formats import FORMATS, Format, get_format, quantise_blocks, threads
from lab.requests import ARITHMETICS, get_arithmetic
from tests.formats import twins
from tests.formats.twins import same_bits

# One name for each distinct way of summing scalar operands.
MODELLED = {
    each.replace(name="model"): name
    for name, each in ARITHMETICS.items()
    if (each.unit or each.sums_stepwise) and isinstance(each.operand_format, Format)
}


def hostile(draw, shape, format, kind):
    """Values of the format: bell-shaped, near the top of a binade, or from all over its range."""
    values = draw.normal(size=shape)
    if kind == "crowded":
        values = draw.uniform(1.9, 2, shape) * draw.choice((-1, 1))
    elif kind != "normal":
        ends = np.log2([format.min_subnormal, format.max_value])
        centre, width = draw.uniform(*ends), draw.choice((1, 6, 30))
        values *= 2 ** np.clip(draw.normal(centre, width, shape), *ends)
        values[draw.random(shape) < draw.choice((0.1, 0.9))] = 0
    values = lab.round_to(values, format, saturate=True).astype(np.float32)
    if kind == "special" and format.specials == "ieee" and values.size:
        values.flat[draw.integers(values.size, size=2)] = draw.choice((np.inf, -np.inf, np.nan), 2)
    return values


def assert_equals_twin(arithmetic, seed, kind, length):
    draw, format = np.random.default_rng(seed), arithmetic.operand_format
    a, b = (hostile(draw, shape, format, kind) for shape in ((2, length), (length, 3)))
    c = hostile(draw, (2, 3), get_format(arithmetic.accumulator), kind)
    expected = [[twins.dot(a[i], b[:, j], c[i, j], arithmetic) for j in range(3)] for i in range(2)]
    result = lab.matmul(a, b, c, arithmetic)
    same_bits(result if arithmetic.unit else result + 0, np.array(expected) + 0)


KINDS = ("normal", "crowded", "spread", "special")


@pytest.mark.parametrize("name", MODELLED.values())
def test_ragged_sums_and_special_values_equal_the_exact_twin(name):
    for seed, length in enumerate((1, 3, 7, 33, 4, 16, 70, 9, 131, 65, 2, 40, 5, 32, 12, 6)):
        assert_equals_twin(ARITHMETICS[name], seed, KINDS[seed % 4], length)


@pytest.mark.parametrize("name", ["a100-bf16", "h100-e4m3-promote128", "fp16-pairwise"])
def test_long_sums_equal_the_exact_twin(name):
    assert_equals_twin(ARITHMETICS[name], 0, "normal", 3001)


@pytest.mark.parametrize("format", ["fp16", "bf16", "e5m2"])
@pytest.mark.parametrize("order", ["pairwise", "split"])
def test_adding_two_values_equals_rounding_their_exact_sum(format, order):
    # Values beside powers of two meet every kind of tie, carry and cancellation.
    edges = 1 + np.r_[0:6, -6:0] * get_format(format).unit_roundoff
    draw = np.random.default_rng(0)
    x, y = lab.round_to(
        draw.choice(edges, (2, 9999)) * 2.0 ** draw.integers(-16, 4, (2, 9999)), format
    )
    y *= draw.choice((-1, 1), y.shape)
    fields = {"storage": format, "accumulator": format, "order": order, "chunk": 1}
    same_bits(lab.matmul(np.ones((1, 2)), [x, y], None, fields)[0], lab.round_to(x + y, format))


@pytest.mark.parametrize("name", ["a100-bf16", "h100-tf32"])
def test_sums_that_cancel_near_the_ends_of_float32_equal_the_exact_twin(name):
    for power, length in itertools.product(range(-140, 130), (33, 35)):
        a = np.r_[1, -1, 2.0**-20, np.zeros(30), 1.5, 1.5] * 2.0 ** (power // 2)
        b = np.full(35, 1.5 * 2.0 ** (power - power // 2))
        expected = twins.dot(a[:length], b[:length], 0, ARITHMETICS[name])
        assert lab.matmul(a[None, :length], b[:length, None], None, name) == expected


narrow = st.sampled_from(["fp32", "tf32", "bf16", "fp16", "e5m2", "e6m9"])
common = {
    "operands": narrow,
    "accumulator": narrow,
    "accumulator_rounding": st.sampled_from(["nearest_even", "toward_zero"]),
    "promote_every": st.sampled_from([0, 0, 20]),
}
units = st.builds(
    lab.MatrixUnit,
    terms=st.integers(1, 32).map(lambda half: 2 * half),
    alignment_bits=st.integers(8, 40),
    sum_bits=st.integers(5, 23),
    floor=st.sampled_from([-300, -133, -20]),
    warp=st.booleans(),
    group=st.just(1),
)
orders = st.sampled_from(["sequential", "pairwise", "split"])


@settings(max_examples=300)
@given(
    st.fixed_dictionaries({**common, "unit": units})
    | st.fixed_dictionaries(
        {**common, "order": orders, "chunk": st.sampled_from([1, 2, 3, 7, 64, 65])}
    ),
    st.integers(0, 10**6),
    st.sampled_from(KINDS),
    st.integers(1, 140),
)
def test_users_own_arithmetics_equal_the_exact_twin(fields, seed, kind, length):
    assert_equals_twin(lab.Arithmetic(**fields), seed, kind, length)


@pytest.mark.parametrize(
    ("a", "b", "c", "expected"),
    [
        ([2**-12] * 4, [2**-12] * 4, 1, (1, 1 + 2**-22, 1 + 2**-22)),
        ([2**-12] * 4, [2**-13] * 4, 1, (1, 1, 1 + 2**-23)),
        ([2**-12] * 4, [2**-12] * 4, 1 - 2**-24, (1 + 2**-23,) * 3),
        ([1], [1], -1 + 2**-24, (2**-23, 2**-24, 2**-24)),
        ([1.5, -1.5, 2**-13], [1.5, 1.5, 2**-10], 0, (2**-23,) * 3),
        ([2.25, -2.25, 2**-13], [1, 1, 2**-10], 0, (0, 2**-23, 2**-23)),
    ],
)
def test_the_answers_that_tell_three_generations_apart(a, b, c, expected):
    results = (lab.matmul([a], np.c_[b], c, f"{gpu}-fp16") for gpu in ("v100", "a100", "h100"))
    assert tuple(result.item() for result in results) == expected


def test_fp8_sums_keep_14_bits_on_hopper_unless_promoted():
    expected = {"ada-e4m3": 0, "h100-e4m3": 0, "b200-e4m3": 32, "h100-e4m3-promote128": 32}
    for name, gain in expected.items():
        assert lab.matmul(np.ones((1, 32)), np.ones((32, 1)), 16384, name) == 16384 + gain


def test_a_unit_that_keeps_fewer_bits_keeps_its_accumulators_range():
    narrow = {"operands": "fp16", "accumulator": "e4m3", "unit": {"sum_bits": 2}}
    assert lab.matmul([[16.0, 1]], [[20.0], [8]], None, narrow) == 320


def test_an_fp16_add_is_fused_where_float32_would_round_twice():
    # The product is a tie in fp16, and only the tiny c decides it.
    assert lab.matmul([[683.0]], [[3.0]], 2.0**-24, "fp16-sequential") == 2050


def test_the_order_decides_whether_an_fp16_sum_stalls():
    a, b = np.full((1, 4096), 0.1), np.ones((4096, 1))
    assert lab.matmul(a, b, None, "fp16-sequential") == 256
    assert lab.matmul(a, b, None, "fp16-pairwise") == 409.5
    assert lab.matmul(a, b, None, "fp16-split") == pytest.approx(409.5, rel=0.01)


def test_the_bare_unit_truncates_tf32_and_scales_no_fp8():
    x = [[1 + 2**-10 - 2**-20]]
    assert lab.matmul(x, [[1.0]], None, "a100-tf32") == 1
    assert lab.matmul(x, [[1.0]], None, "tf32") == 1 + 2**-10
    assert np.isnan(lab.matmul([[1000.0]], [[1.0]], None, "h100-e4m3"))


def test_int8_pairs_saturate_at_16_bits():
    a, b = np.full((1, 2), 255, np.uint8), np.full((2, 1), 127, np.int8)
    assert lab.matmul(a, b, None, "int8") == 64770
    assert lab.matmul(a, b, None, "int8-pair16") == 32767


@pytest.mark.parametrize(("dtype", "offset"), [(np.uint8, 0), (np.int8, 128)])
def test_saturating_pairs_equal_integer_arithmetic(dtype, offset):
    draw = np.random.default_rng(0)
    a, b = draw.integers(256, size=(70, 11)), draw.integers(-128, 128, (11, 5))
    products = np.pad(a[:, :, None] * b, ((0, 0), (0, 1), (0, 0)))
    pairs = np.clip(products[:, ::2] + products[:, 1::2], -32768, 32767)
    result = lab.matmul((a - offset).astype(dtype), b, 5, "int8-pair16")
    np.testing.assert_array_equal(result, pairs.sum(1) - offset * b.sum(0) + 5)


def test_int16_sums_do_not_overflow_32_bits():
    assert lab.matmul(np.full((1, 1000), 2.0), np.full((1000, 1), 3.0), 1, "xpu-int16") == 6001


@pytest.mark.parametrize("name", ["b200-mxfp8", "b200-mxfp6", "b200-mxfp4", "b200-nvfp4"])
def test_block_scaled_units_equal_the_exact_twin(name):
    arithmetic, draw = ARITHMETICS[name], np.random.default_rng(0)
    format, unit, exponent = arithmetic.operand_format, arithmetic.unit, twins.stored_exponent
    scale_format = FORMATS["e4m3" if name == "b200-nvfp4" else "fp64"]
    for _ in range(20):
        scales = 2.0 ** draw.integers(-9, 9, (2, 9, 1))
        x = (draw.normal(size=(2, 9, 16)) ** 3 * scales).reshape(2, -1).astype(np.float32)
        sides = [quantise_blocks(row, format) for row in x]
        factors = [np.c_[s.values / np.maximum(s.scales, 1e-30), s.scales].tolist() for s in sides]
        terms = []
        for group in twins.runs(list(zip(*factors, strict=True)), unit.group):
            (p, s), (q, t) = group[0]
            top = exponent(s, scale_format) + exponent(t, scale_format)
            if unit.group == 1:
                top += exponent(p, format.element) + exponent(q, format.element)
            products = [p * s * q * t for (p, s), (q, t) in group]
            terms.append((sum(products), top if any(products) else None))
        total = 0.0
        for block in twins.runs(terms, unit.terms // unit.group):
            total = twins.aligned_sum(block, total, arithmetic)
        expected = np.float32(total * (sides[0].step * sides[1].step))
        assert lab.matmul(x[:1], x[1:].T, None, name) == expected


@pytest.mark.parametrize("name", ["h100-bf16", "b200-e4m3-warp", "fp16-split", "fp16-pairwise"])
def test_an_output_depends_on_neither_its_tile_nor_the_threads(name, monkeypatch):
    draw = np.random.default_rng(0)
    a, b, c = (draw.normal(size=shape) for shape in ((2, 1, 131, 200), (3, 200, 150), (150,)))
    monkeypatch.setattr(threads, "thread_count", lambda: 1)
    whole = lab.matmul(a, b, c, name)
    monkeypatch.setattr(threads, "thread_count", lambda: 3)
    same_bits(lab.matmul(a, b, c, name), whole)
    same_bits(lab.matmul(a[1, 0], b[2, :, 140:141], c[140], name), whole[1, 2, :, 140:141])
    same_bits(lab.matmul(a[1, 0, 130:], b[2], c, name), whole[1, 2, 130:])


@pytest.mark.parametrize("name", ["bf16", "h100-bf16", "mxfp8", "b200-nvfp4", "int8-pair16"])
def test_operands_come_back_as_they_came_and_unchanged(name):
    a, c = torch.full((3, 4), 0.5, dtype=torch.bfloat16, requires_grad=True), torch.ones(3, 2)
    with lab.emulate("e2m1"):
        result = lab.matmul(a, np.tile([[2.0, 2.0], [0, 0]], (2, 1)), c, name)
    torch.testing.assert_close(result, torch.full((3, 2), 3.0), rtol=1e-6, atol=0)
    assert torch.equal(c, torch.ones(3, 2))
    assert lab.matmul(np.ones((2, 0)), np.ones((0, 1)), 7, name).tolist() == [[7], [7]]
    empty = lab.matmul(np.ones((0, 3)), np.ones((3, 2)), None, name)
    assert (type(empty), empty.dtype, empty.shape) == (np.ndarray, np.float32, (0, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": np.ones(3)}, "takes matrices"),
        ({"a": np.ones((2, 4))}, "as many columns"),
        ({"a": np.ones((2, 2, 3)), "b": np.ones((3, 3, 2))}, "batch axes"),
        ({"c": np.ones(3)}, "c must broadcast"),
        ({"b": None}, "b must hold real numbers"),
        ({"a": np.full((2, 3), 300), "arithmetic": "int8"}, "outside -128 to 127"),
        ({"arithmetic": "v100-bf16"}, "V100 has: v100-fp16, v100-fp16-acc16"),
        ({"arithmetic": "xpu-int61"}, "Did you mean 'xpu-int16'"),
        ({"arithmetic": 16}, "is a name"),
        ({"arithmetic": {"storage": "mxfp8"}}, "storage: 'mxfp8' is no scalar format"),
        ({"arithmetic": {"accumulator": "exact", "order": "split"}}, "accumulator: "),
        ({"arithmetic": {"saturate_pairs": True}}, "needs int8"),
        ({"arithmetic": "int8-pair16-promote64"}, "would change nothing"),
        ({"arithmetic": {"operands": "int8", "unit": {}}}, "floating-point operands"),
        ({"arithmetic": {"unit": {"terms": 0}}}, "unit.terms"),
    ],
)
def test_bad_input_is_refused_with_its_cure(arguments, message):
    with pytest.raises(lab.LabError, match=message):
        lab.matmul(**{"a": np.ones((2, 3)), "b": np.ones((3, 2)), **arguments})


def test_a_grade_belongs_to_the_fields_and_not_to_the_name():
    recorded = get_arithmetic("h100-bf16")
    assert get_arithmetic(recorded.model_dump(mode="json")).evidence == "hardware"
    assert recorded.replace(accumulator_rounding="nearest_even").evidence == "user"
    own = lab.Arithmetic(base="h100-e4m3", promote_every=64)
    assert (own.name, own.evidence) == ("h100-e4m3 (changed)", "user")
    assert own.replace(name="h100-e4m3-promote64") == get_arithmetic("h100-e4m3-promote64")
