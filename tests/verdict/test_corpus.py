"""A seeded slice of the corpus that `benchmarks.verdict` runs whole."""

import random

import pytest

from benchmarks.corpus.cases import SIZES, cases
from benchmarks.corpus.rules import score

SLICE = random.Random(0).sample([case for case in cases() if case.size != SIZES[-1]], 120)


@pytest.mark.parametrize("case", [case for case in SLICE if not case.is_bug], ids=str)
def test_a_correct_kernel_is_rounding(case):
    result = score(case).result
    assert result.verdict == "rounding", result


def test_bugs_that_stand_clear_of_rounding_are_caught():
    clear = [s for case in SLICE if case.is_bug and (s := score(case)).is_clear]
    assert len(clear) > 30
    assert [str(s.case) for s in clear if s.result.verdict != "mismatch"] == []
