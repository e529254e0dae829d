"""What must hold for every op in the registry."""

from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
import torch

from lab.experiments import run
from lab.ops import OPS
from lab.ops.case import make_case
from lab.ops.inputs import DISTRIBUTIONS
from lab.requests import Request
from lab.requests.comparison import NATIVE_RUNNERS
from lab.results import Verdict
from tests.ops.helpers import assert_same

BUILT_IN = dict(OPS)
every_op = pytest.mark.parametrize("op", BUILT_IN.values(), ids=BUILT_IN)
MISTAKES = {f"{kind}-{m.name}": (op, m) for kind, op in BUILT_IN.items() for m in op.mistakes}


def choices(op, field):
    annotation = op.request.model_fields[field].annotation
    return set(get_args(get_args(annotation)[0] if field == "variants" else annotation))


@every_op
def test_the_request_offers_exactly_what_the_op_has(op):
    assert choices(op, "variants") == set(op.variants)
    assert choices(op, "mistake") == {"none", *(mistake.name for mistake in op.mistakes)}
    assert choices(op, "inputs") == {*DISTRIBUTIONS, "designed", *op.sources}


@every_op
@pytest.mark.parametrize("inputs", DISTRIBUTIONS)
def test_every_variant_without_its_quantiser_is_the_definition(op, inputs):
    case = make_case(op.request(inputs=inputs, variants=tuple(op.variants)))
    expected = case.program(op.definition)(torch.float64)
    for form in {**op.variants, **op.unquantised}.values():
        assert_same(case.program(form)(torch.float64), expected)


@every_op
def test_correct_candidates_get_rounding(op):
    eager = [name for name in NATIVE_RUNNERS if name != "compile"]
    request = op.request(variants=tuple(op.variants), candidates=(*eager, "bf16"), steps=0)
    result = run(request)
    ran = [outcome for outcome in result.candidates if outcome.status != "unavailable"]
    assert len(ran) >= 6 * len(op.variants)
    assert [o.label for o in ran if o.verdict is not Verdict.ROUNDING] == [], result.summary()
    assert all((o.seconds is not None) == (o.execution == "native") for o in ran)
    assert Request.from_dict(result.request) == request


@pytest.mark.parametrize(("op", "mistake"), MISTAKES.values(), ids=MISTAKES)
def test_a_designed_input_exposes_each_known_mistake_and_it_is_named(op, mistake, monkeypatch):
    variant = (mistake.variants or tuple(op.variants))[0]
    fields = {"mistake": mistake.name, "variants": variant, "inputs": "designed"}
    request = op.request(**fields, candidates="torch-fp32", steps=0)
    designs = [design for design in op.designs.values() if design.when(request)]
    designs.sort(key=lambda design: -make_case(request, design).mistake_effect(variant))
    # Only the most telling, to save time. A weight on the clip's edge can blur a quantiser's.
    kept = {design.about: design for design in designs[: 3 if variant in op.unquantised else 1]}
    monkeypatch.setitem(OPS, request.kind, replace(op, designs=kept))
    result = run(request)
    assert result.verdict is Verdict.MISMATCH, result.summary()
    assert result.causes[0].name == mistake.name, result.summary()


@every_op
def test_the_designed_inputs_raise_no_alarm_without_a_mistake(op):
    fields = {"variants": tuple(op.variants), "inputs": "designed", "steps": 0}
    result = run(op.request(**fields, candidates="torch-fp32"))
    assert {row[2] for row in result.exhibit("designed_inputs").rows} == {"rounding"}


@every_op
def test_the_default_trains_each_candidate_beside_the_reference_and_leaves_no_trace(op):
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        result = run(op.request())
    assert result.verdict is Verdict.ROUNDING, result.summary()
    loss = result.exhibit("loss")
    assert not loss.marks
    assert loss["reference"].y[-1] < loss["reference"].y[0]
    for outcome in result.candidates:
        assert loss[outcome.label].y == pytest.approx(loss["reference"].y, rel=0.1)
    assert torch.equal(torch.get_rng_state(), random_state)


@every_op
def test_every_preset_is_a_valid_request_and_one_is_upstream(op):
    assert all(op.request(**preset.fields) for preset in op.request.presets.values())
    assert op.request.presets["upstream"].upstream


@every_op
def test_the_manual_lists_every_mistake(op):
    manual = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    assert [mistake.name for mistake in op.mistakes if f"`{mistake.name}`" not in manual] == []
