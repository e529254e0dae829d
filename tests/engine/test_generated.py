"""A quick slice of the generated cases. `python -m benchmarks.generated` runs any number."""

from dataclasses import replace

import pytest

import lab
from benchmarks.generated.cases import Sizes, draw
from benchmarks.generated.laws import checks_of

SEEDS = (13, 14, 30, 32, 36, 38, 39, 41, 43, 44, 2109, 2120, 2140, 2263, 2383, 4066)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_three_laws_hold(seed):
    others = ("wrapped", "function")[seed % 2], ("scrambled", "extra_input", "padded")[seed % 3]
    checks = checks_of(draw(seed), ("module", "dumps", "onnx", "upload", *others))
    assert [str(check) for check in checks if check.violation] == []


@pytest.mark.parametrize("seed", [2394, 4249])
def test_a_product_in_many_parts_passes_where_the_parts_can_be_seen(seed):
    assert [check.violation for check in checks_of(draw(seed), ["module"])] == [None]


@pytest.mark.parametrize(
    ("seed", "entry_point"), [(14033, "training"), (14035, "dumps"), (14146, "dumps")]
)
def test_micro_batches_are_joined_and_shards_are_judged_with_their_layer(seed, entry_point):
    assert [check.violation for check in checks_of(draw(seed), [entry_point])] == [None]


def test_keys_are_not_judged_before_a_function_adds_their_bias():
    assert [check.violation for check in checks_of(draw(14013), ["function"])] == [None]


def test_fresh_norms_whose_names_are_exchanged_raise_no_alarm_on_their_gradients():
    assert [check.violation for check in checks_of(draw(4885), ["module"])] == [None]


def test_a_wrong_answer_is_a_violation():
    cases = [draw(seed) for seed in SEEDS]
    faulty = next(case for case in cases if case.layer and case.is_clear())
    right = next(case for case in cases if not case.fault)
    lies = {
        "false alarm": replace(faulty, fault=None),
        "misplaced": replace(faulty, layer="elsewhere"),
        "passed fault": replace(right, fault="none", sizes=Sizes(output=100)),
    }
    for violation, case in lies.items():
        assert [check.violation for check in checks_of(case, ["module"])] == [violation]


def test_an_arithmetic_that_is_no_coarser_than_the_candidates_is_no_cause():
    case = draw(249)  # each fp16 layer shrinks its result, as TF32 that cuts its operands would
    result = lab.check(case.candidate, case.reference, case.x, gradients=False)
    assert [cause.name for cause in result.causes] == ["accumulated_bias", "constant_factor"]
