import dataclasses
import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import lab
from lab.report.tables import candidate_table

X = np.random.default_rng(0).normal(size=(2, 6, 16, 12))
X32 = X.astype(np.float32)


def names(result):
    return [cause.name for cause in result.causes]


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_the_default_rule_follows_the_scale(dtype, scale):
    expected = X * scale
    assert lab.diff(expected.astype(dtype), expected).verdict == "rounding"
    assert names(lab.diff((expected * 1.02).astype(dtype), expected))[0] == "constant_factor"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_real_kernels_pass_the_default_rule(dtype):
    a, b = torch.randn(2, 48, 2048, generator=torch.Generator().manual_seed(0)).to(dtype)
    for kernel in (lambda a, b: a @ b.T, lambda a, b: (a + b).softmax(-1), lambda a, b: a.sum(1)):
        result = lab.diff(kernel(a, b), kernel(a.double(), b.double()))
        assert result.verdict == "rounding", result


def test_the_coarser_dtype_decides_unless_an_arithmetic_or_a_tolerance_is_given():
    half = X.astype(ml_dtypes.bfloat16)
    assert "default rule for bf16" in lab.diff(X32, half).summary()
    hidden = lab.diff(half.astype(np.float32), X32)
    assert (hidden.verdict, hidden.causes[0].text) == (
        "mismatch",
        "its values are all bf16, and they pass the default rule for that format",
    )
    assert lab.diff(half.astype(np.float32), X32, "bf16").verdict == "rounding"
    strict = lab.diff(half, X32, "bf16", rtol=1e-4)
    assert strict.verdict == "mismatch"
    assert "your tolerance (rtol=0.0001, atol=0)" in strict.summary()
    assert lab.diff(X + 0.5, X, atol=0.6).verdict == "rounding"
    assert lab.diff(X, X, rtol=0, atol=0).verdict == "rounding"


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_mask_hides_no_fault_among_the_other_values(mask):
    expected = np.where(np.tri(16, 12, dtype=bool), X32, np.float32(mask))
    actual = expected.copy()
    actual[1, 2, 5, 3] += 0.01
    assert names(lab.diff(actual, expected)) == ["one_element"]


def test_a_rule_as_wide_as_the_values_is_inconclusive():
    assert lab.diff(X.astype(ml_dtypes.float8_e4m3fn), X).verdict == "rounding"
    assert lab.diff((X * 1e-9).astype(np.float16), X * 1e-9).verdict == "inconclusive"
    assert lab.diff(X + 0.1 * X[::-1], X, "e5m2").verdict == "inconclusive"
    assert lab.diff(X * np.nan, X * np.nan).verdict == "inconclusive"


def test_special_values_and_integers_must_agree_exactly():
    assert lab.diff([1.0, np.nan, np.inf], [1.0, np.nan, np.inf]).verdict == "rounding"
    assert names(lab.diff([1.0, np.inf], [1.0, 2.0], atol=1e300))[0] == "overflow"
    assert lab.diff([1.0, 2.0], [1.0, np.nan]).verdict == "mismatch"
    assert lab.diff(np.array([2**60 + 1]), np.array([2**60])).verdict == "mismatch"
    assert lab.diff(torch.tensor([True]), np.array([False])).verdict == "mismatch"
    assert lab.diff(1.0, 2.0).verdict == "mismatch"


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (X.transpose(0, 2, 3, 1), X, "NHWC where NCHW"),
        (X[0, 0].T, X[0, 0], "matrix is transposed"),
        (X[0, 0, :12].T, X[0, 0, :12], "matrix is transposed"),
        (X[0, 0].T + 1, X[0, 0], "does not make the values agree"),
        (np.ones((4, 1)), np.ones(4), "axes of size 1"),
        (np.ones(3), np.ones((2, 3)), "nothing is broadcast"),
    ],
)
def test_another_layout_is_named_and_never_realigned(actual, expected, words):
    result = lab.diff(actual, expected)
    assert result.verdict == "mismatch"
    assert words in result.summary()


def test_a_prefix_and_lone_names_are_said_in_the_sentence():
    wrapped = {"module": {"w": X, "b": X[0], "extra": X}}
    result = lab.diff(wrapped, {"w": X, "b": X[0], "lost": X})
    assert result.verdict == "inconclusive"
    for words in ("prefix 'module.'", "only in expected: lost"):
        assert words in result.summary()
    assert "only in actual: module.extra" in lab.diff(wrapped, {"w": X, "b": X[0]}).summary()
    assert lab.diff({"w": X}, {"w": X, "lost": X}, same_names=True).verdict == "mismatch"
    kept_apart = lab.diff({"b": X, "head.w": X + 1}, {"b": X, "w": X})
    assert [tensor.name for tensor in kept_apart.candidates[0].tensors] == ["b"]


@pytest.mark.parametrize(
    ("actual", "expected"),
    [({}, {}), ({"a": X, "b": X}, {"c": X}), (np.zeros(0), np.zeros(0)), (None, X), ([], [])],
)
def test_comparing_nothing_is_an_error(actual, expected):
    with pytest.raises(lab.LabError, match="nothing to compare"):
        lab.diff(actual, expected)


@pytest.mark.parametrize(
    "options", [{"rtol": -1}, {"atol": float("nan")}, {"arithmetic": "bf17"}, {"shape": "a,b"}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(lab.LabError, match=next(iter(options))):
        lab.diff(X, X, **options)


def test_two_lone_files_pair_and_can_be_run_again(tmp_path):
    X.astype(np.float16).tofile(tmp_path / "out.bin")
    np.savez(tmp_path / "golden.npz", logits=X32)
    result = lab.diff(
        tmp_path / "out.bin", tmp_path / "golden.npz", dtype=np.float16, shape=X.shape
    )
    assert result.verdict == "rounding"
    assert lab.run(result).to_dict() == json.loads(json.dumps(result.to_dict(), allow_nan=False))


def test_text_is_judged_as_fp32_and_takes_a_column_shape(tmp_path):
    np.savetxt(path := tmp_path / "a.csv", column := X.reshape(-1, 1), fmt="%.6f")
    assert lab.diff(path, column).verdict == "rounding"
    assert lab.diff(path, column + 1e-3).verdict == "mismatch"


def test_a_fault_among_many_tensors_gets_its_cause_and_a_full_heatmap():
    expected = {f"t{i}": X32 for i in range(300)}
    result = lab.diff({**expected, "t77": X32 + 1}, expected)
    assert "t77" in result.summary()
    assert names(result) == ["constant_offset"]
    assert result.candidates[0]["t77"].map.block == (1, 1, 1, 1)


def test_the_sentence_says_both_where_and_how_it_is_wrong():
    actual = X32.copy()
    actual[:, 4] *= 2
    sentence = lab.diff(actual, X32).summary()
    assert "confined to one channel (index 4 of axis 1)" in sentence
    assert "scaled by a constant factor of 2." in sentence


def test_a_failing_diff_holds_under_half_a_tensor():
    expected = np.random.default_rng(0).random((2000, 2500), np.float32)
    actual = np.asfortranarray(expected * 2)
    lab.diff(actual[:9], expected[:9])
    tracemalloc.start()
    result = lab.diff(actual, expected)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert names(result) == ["constant_factor"]
    assert peak < expected.nbytes / 2


@pytest.mark.parametrize(
    ("example", "causes"),
    [
        ("padding", ["borders"]),
        ("correct", []),
        ("layout", ["transposition"]),
        ("hidden_bf16", ["coarser_arithmetic"]),
        ("overflow", ["overflow"]),
    ],
)
def test_each_example_shows_what_it_promises(example, causes):
    result = lab.run({"kind": "diff", "example": example})
    assert (result.verdict, names(result)) == ("mismatch" if causes else "rounding", causes)


def test_the_same_columns_in_another_order_are_not_compared_by_position(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1.5,2.5\n3.5,4.5\n")
    (tmp_path / "b.csv").write_text("y;x\n2,5;1,5\n4,5;3,5\n")
    assert lab.diff(tmp_path / "a.csv", tmp_path / "b.csv")


@pytest.mark.parametrize(("names", "words"), [("ab", "both tensors"), ("abc", "all 3 tensors")])
def test_the_sentence_counts_as_people_do(names, words):
    tensors = dict.fromkeys(names, np.ones(2))
    assert words in lab.diff(tensors, tensors).summary()


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (1.0, 1.5, "the tensor is beyond the default rule for fp64 (1 for 1.5)"),
        ([0, 2**62 + 1], [0, 2**62], f"equal, at [1] ({2**62 + 1} for {2**62})"),
    ],
)
def test_a_lone_wrong_element_is_quoted_in_full(actual, expected, words):
    assert words in lab.diff(actual, expected).summary()


@pytest.mark.parametrize("path", ["", "a\0.npy", "~no such user/a.npy"])
def test_a_path_that_names_nothing_is_refused_and_not_replaced_by_the_example(path):
    for call in (lab.load, lab.run, lambda p: lab.diff(p, p), lab.diff(1.0, 1.0).save):
        with pytest.raises(lab.LabError):
            call(path)


@pytest.mark.parametrize(("wrong", "error"), [(X[0], None), (np.where(X > 2, np.inf, X), np.inf)])
def test_no_figure_of_a_perfect_match_stands_beside_a_mismatch(wrong, error):
    table = candidate_table(lab.diff({"a": X, "b": wrong}, {"a": X, "b": X}))
    row = dict(zip(table.columns, table.rows[0], strict=True))
    assert (row["Verdict"], row.get("Max error")) == ("mismatch", error)
    assert not row.keys() & {"RMS error", "SNR (dB)", "Cosine"}


def test_large_columns_hide_no_fault_in_small_ones():
    random = np.random.default_rng(0)
    boxes, scores = 640 * random.random((50, 4)), random.random(50)
    precise = np.c_[boxes, scores]
    assert lab.diff(precise.astype(np.float16), precise)
    result = lab.diff(np.c_[boxes, scores / 2].astype(np.float16), precise)
    assert result.verdict == "inconclusive"
    assert "of the tensor[..., 4]" in result.summary()
    steps = np.arange(50) * 1000.0
    indexed = (np.c_[steps, scores * factor].astype(np.float32) for factor in (1.5e-3, 1e-3))
    assert names(lab.diff(*indexed)) == ["constant_factor"]
    flat = [np.c_[boxes, 1e-5 * random.normal(size=50)].astype(np.float32) for _ in range(2)]
    assert lab.diff(*flat)  # what cancellation leaves


def test_tensors_are_found_beside_numbers_and_words_and_inside_objects():
    Output = dataclasses.make_dataclass("Output", ["parts", "name"])
    result = lab.diff(Output((0.5, X * 2), "a"), Output((0.5, X), "b"))
    assert [tensor.verdict for tensor in result.candidates[0].tensors] == ["rounding", "mismatch"]
    assert lab.diff(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).verdict == "mismatch"


def test_one_wrong_element_is_no_constant_factor():
    assert names(lab.diff(np.array([50256, 3, 7]), np.float32([50257, 3, 7]))) == ["one_element"]


def test_shared_nans_are_in_the_sentence():
    assert (
        "NaN in the same 2 places" in lab.diff([1, np.nan, np.nan], [1, np.nan, np.nan]).summary()
    )


def test_small_tensors_can_be_read_as_values_and_the_wrong_one_comes_first():
    expected = {"ids": np.array([2**60 + 1]), "y": torch.tensor([0.5, 2]).bfloat16(), "large": X}
    result = lab.diff(expected | {"y": [0.5, 3]}, expected)
    assert [table.rows for table in result.exhibits] == [
        (("[0]", 0.5, 0.5), ("[1]", 2, 3)),
        (("[0]", 2**60 + 1, 2**60 + 1),),
    ]


@pytest.mark.parametrize(("classes", "verdict"), [("ab", "rounding"), ("ba", "inconclusive")])
@pytest.mark.parametrize("suffix", ["npz", "pt"])
def test_class_names_beside_the_weights_are_compared(tmp_path, suffix, classes, verdict):
    paths = [tmp_path / f"{side}.{suffix}" for side in ("actual", "expected")]
    for path, letters in zip(paths, (classes, "ab"), strict=True):
        names = [300 * "x" + letter for letter in letters]
        if suffix == "npz":
            np.savez(path, w=np.arange(6.0), classes=names)
        else:
            torch.save({"w": torch.arange(6.0), "classes": names}, path)
    assert lab.diff(*paths).verdict == verdict
