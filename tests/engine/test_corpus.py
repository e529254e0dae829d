"""A seeded slice of the corpus that `benchmarks.verdict` runs whole."""

import random

import pytest
import torch

import lab
from benchmarks.corpus.cases import SIZES, cases
from benchmarks.corpus.rules import score
from tests.engine.inputs import randn

SLICE = random.Random(0).sample([case for case in cases() if case.size != SIZES[-1]], 120)


@pytest.mark.parametrize("case", [case for case in SLICE if not case.is_bug], ids=str)
def test_a_correct_kernel_is_rounding(case):
    outcome = score(case).outcome
    assert outcome.verdict == "rounding", outcome.reason


def test_bugs_that_stand_clear_of_rounding_are_caught():
    clear = [s for case in SLICE if case.is_bug and (s := score(case)).is_clear]
    assert len(clear) > 30
    assert [str(s.case) for s in clear if s.outcome.verdict != "mismatch"] == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_a_bias_added_after_rounding_may_flip_the_relu_that_follows(dtype, seed):
    shapes = enumerate([(64, 128), (128, 128), (128,)])
    x, w, b = (randn(*shape, seed=3 * seed + i, dtype=dtype) for i, shape in shapes)
    result = lab.check(
        lambda x, w, b: (x @ w + b).relu(), lambda x, w, b: b.addmm(x, w).relu(), (x, w / 8, b)
    )
    assert result.verdict == "rounding", result
