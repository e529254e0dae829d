"""Smooth L1 in each convention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lab.ops import SMOOTH_L1
from lab.ops.case import make_case
from lab.requests import SmoothL1
from tests.ops.helpers import assert_same, results

# Published in MindSpore's test of SmoothL1Loss.
LOSS = """0.46941718 0.00382918 0.16829303 2.447778 0.04812113 0.05953304 2.2302065 0.07672881
    0.00860204 0.34798968 0.00956192 1.818008 0.03262977 0.36599946 2.047463 0.2168481 0.7216947
    1.7739174 0.08826803 1.109165"""
GRADIENT = """-0.71552587 0.01499678 -0.06709455 -0.30110368 -0.45868093 0.24838912 -0.46063876
    0.41411355 0.04507046 -1.4708229 0.04481723 0.38508227 -0.17292616 -0.52333146 -1.0309995
    0.61330026 0.83921754 -0.3092124 0.1391843 -0.9755451"""

both_variants = pytest.mark.parametrize("variant", ["formula", "kernel"])


def at(differences, variant, dtype=torch.float64, **settings):
    tensors = {"prediction": differences, "target": [0.0] * len(differences)}
    actual = results(SmoothL1(**settings), variant, tensors, dtype)
    return actual["loss"].tolist(), actual["grad(prediction)"].tolist()


@both_variants
def test_the_published_vectors_are_reproduced(variant):
    request = SmoothL1(**SmoothL1.presets["upstream"].fields)
    case = make_case(request, SMOOTH_L1.sources["upstream"](request))
    actual = case.program(SMOOTH_L1.form(variant))(torch.float32)
    loss, gradient = (torch.tensor([*map(float, text.split())]) for text in (LOSS, GRADIENT))
    expected = {"loss": loss, "grad(prediction)": gradient, "grad(target)": -gradient}
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-8)


@both_variants
@pytest.mark.parametrize(
    ("convention", "expected"),
    [("beta", [0.25, 4]), ("huber", [0.5, 8]), ("sigma", [0.875, 4.875])],
)
def test_the_conventions_part_ways_away_from_one(variant, convention, expected):
    assert at([1.0, 5.0], variant, beta=2, convention=convention)[0] == expected


@given(
    st.floats(1e-3, 10),
    st.sampled_from(["beta", "huber", "sigma"]),
    st.sampled_from(["none", "mean", "sum"]),
    st.sampled_from(["normal", "ties", "outliers"]),
)
def test_the_formula_equals_torchs_kernels(beta, convention, reduction, inputs):
    request = SmoothL1(
        beta=beta, convention=convention, reduction=reduction, inputs=inputs, shape=(5, 4)
    )
    assert_same(results(request, "formula"), results(request, "kernel"))


@both_variants
class TestFaultsOfOtherTools:
    def test_the_branch_is_chosen_by_the_absolute_difference(self, variant):
        assert at([-3, -0.5, 3], variant)[0] == [2.5, 0.125, 2.5]
        assert at([-3, -0.5, 3], variant, mistake="branch_without_abs")[0][0] == 4.5

    def test_the_upstream_gradient_is_used(self, variant):
        assert at([-3, -0.5, 3], variant, upstream_gradient=2)[1] == [-2, -1, 2]
        wrong = {"upstream_gradient": 2, "mistake": "upstream_gradient_ignored"}
        assert at([-3, -0.5, 3], variant, **wrong)[1] == [-1, -0.5, 1]

    def test_beta_zero_is_l1_with_no_gradient_at_zero(self, variant):
        assert at([0.0, -2.0], variant, beta=0, upstream_gradient=1) == ([0, 2], [0, -1])
        assert torch.tensor(at([0.0], variant, beta=0, mistake="divides_by_beta")[1]).isnan()

    def test_a_large_difference_does_not_overflow_fp16(self, variant):
        assert at([1000.0], variant, torch.float16, upstream_gradient=1) == ([999.5], [1])
