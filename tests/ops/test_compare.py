"""The comparison: scenarios, runners, budgets of rewrites, and refusals."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from lab import LabError
from lab.errors import LimitError
from lab.experiments import run
from lab.ops import OPS, SMOOTH_L1, resnet
from lab.progress import Cancelled, Progress
from lab.requests import Arithmetic, ConvBnFold, ResidualBlock, SmoothL1
from lab.results import Verdict
from tests.conftest import lacking


def preset(cls, name, **changes):
    return run(cls(**{**cls.presets[name].fields, **changes}))


def with_variant(monkeypatch, form):
    """Smooth L1 with this form in place of torch's kernel."""
    op = replace(SMOOTH_L1, variants={**SMOOTH_L1.variants, "kernel": form})
    monkeypatch.setitem(OPS, "smooth_l1", op)


def test_the_fold_scenario_shows_its_loss_and_what_the_quantiser_costs():
    result = preset(ConvBnFold, "upstream")
    values = {row[0]: row[2] for row in result.exhibit("values").rows}
    assert values["two_conv, torch-fp32"] == pytest.approx(0.9454075, abs=1e-5)
    assert values["two_conv, emulated fp16"] == pytest.approx(0.940427, abs=1e-3)
    cost = result.candidate("two_conv, torch-fp32")["loss"].quantisation
    assert cost.max_error == pytest.approx(1 - 0.9454075, abs=1e-5)
    assert result.verdict is not Verdict.MISMATCH, result.summary()


@pytest.mark.parametrize("name", ["upstream", "upstream_projection"])
@pytest.mark.parametrize("seed", [0, 2])
def test_the_residual_scenario_passes_with_int16_on_both_sides(name, seed):
    unfused, fused = preset(ResidualBlock, name, seed=seed).candidates
    assert (unfused.within_tolerance, fused.within_tolerance) == (None, True)
    assert unfused.verdict is fused.verdict is Verdict.ROUNDING


def test_a_relu_flip_fails_the_tolerance_against_float64_and_is_still_rounding():
    result = preset(ResidualBlock, "relu_flip")
    outcome = result.candidates[0]
    assert outcome["y"].outside_tolerance == 0
    assert outcome["grad(x)"].outside_tolerance > 0
    assert outcome["grad(x)"].budget.flips > 0
    assert result.verdict is Verdict.ROUNDING


def test_a_tolerance_against_the_first_candidate_can_fail():
    result = run(SmoothL1(variants="kernel", rtol=1e-4, tolerance_against="first", steps=0))
    assert [outcome.within_tolerance for outcome in result.candidates] == [None, False]


def test_the_smooth_l1_scenario_passes_its_tolerance():
    assert all(outcome.within_tolerance for outcome in preset(SmoothL1, "upstream").candidates)


@pytest.mark.parametrize("candidate", ["torch-bf16", "bf16"])
def test_fusing_the_block_rounds_less(candidate):
    unfused, fused = run(ResidualBlock(candidates=candidate, steps=0)).candidates
    assert fused["y"].metrics.rms_error < 0.8 * unfused["y"].metrics.rms_error


def test_a_mistakes_parameter_is_estimated():
    result = run(ConvBnFold(mistake="epsilon", variants="folded", candidates="torch-fp32", steps=0))
    assert result.causes[0].estimate == pytest.approx(1e-3, rel=0.01)
    assert "epsilon were 1e-3" in result.summary()


def test_a_mistake_is_planted_only_where_it_can_be_made():
    result = preset(ConvBnFold, "bias_not_scaled", candidates="torch-fp32")
    assert [o.verdict for o in result.candidates] == [Verdict.ROUNDING, Verdict.MISMATCH]
    gap = result.exhibit("loss_gap")
    assert gap["folded, torch-fp32"].y[0] > 1000 * gap["unfolded, torch-fp32"].y[0]


def test_a_planted_mistake_that_changes_nothing_is_no_pass():
    result = run(SmoothL1(mistake="huber", candidates="torch-fp32", steps=0))
    assert result.verdict is Verdict.INCONCLUSIVE
    assert "changes nothing" in result.notes[-1]


def test_an_epsilon_that_hides_in_bf16_is_exposed_by_the_designed_inputs():
    fields = {"variants": "folded", "steps": 0}
    hidden = preset(ConvBnFold, "hidden_epsilon", inputs="normal", **fields)
    assert (hidden.candidates[0].verdict, hidden.verdict) == ("rounding", "inconclusive")
    result = preset(ConvBnFold, "hidden_epsilon", **fields)
    assert (result.verdict, result.causes[0].name) == (Verdict.MISMATCH, "epsilon")
    assert "tiny_variance is shown" in result.notes[0]


def test_a_fold_with_a_large_offset_is_rounding():
    request = ConvBnFold(inputs="large_offset", padding="valid", candidates="torch-fp32", steps=0)
    assert run(request).verdict is Verdict.ROUNDING


def test_a_wrong_variant_is_not_its_own_reference(monkeypatch):
    with_variant(monkeypatch, lambda t, r: {"loss": 1.001 * SMOOTH_L1.definition(t, r)["loss"]})
    result = run(SmoothL1(candidates="torch-fp32", steps=0))
    assert [o.verdict for o in result.candidates] == [Verdict.ROUNDING, Verdict.MISMATCH]


def test_a_failing_candidate_leaves_the_others_standing(monkeypatch):
    def without_bf16(tensors, request):
        if tensors["target"].dtype == torch.bfloat16:
            raise RuntimeError("no such kernel")
        return SMOOTH_L1.definition(tensors, request)

    with_variant(monkeypatch, without_bf16)
    result = run(SmoothL1(variants="kernel", candidates=("torch-bf16", "torch-fp32")))
    assert [o.status for o in result.candidates] == ["failed", "ran"]
    assert "no such kernel" in result.summary()
    assert len(result.exhibit("loss").series) == 2


def test_candidates_that_cannot_run_or_differentiate_say_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run(SmoothL1(variants="kernel", candidates=("cuda-fp16", "onnxruntime")))
    cuda, runtime = result.candidates
    assert (cuda.status, result.verdict) == ("unavailable", Verdict.ROUNDING)
    assert "CUDA" in cuda.reason
    assert [tensor.name for tensor in runtime.tensors] == ["loss"]
    assert any("no gradients" in note for note in runtime.notes)


def test_an_input_that_the_format_cannot_hold_is_named():
    result = run(SmoothL1(scale=1e6, candidates="torch-fp16"))
    assert result.verdict is not Verdict.ROUNDING
    assert "prediction overflows fp16" in result.summary()


def test_the_compile_candidate_runs_no_eager_op(monkeypatch):
    if not shutil.which("g++") and not shutil.which("clang++"):
        lacking("there is no C++ compiler")

    def negated_unless_compiled(tensors, request):
        loss = SMOOTH_L1.definition(tensors, request)["loss"]
        is_eager = loss.dtype == torch.float32 and not torch.compiler.is_compiling()
        return {"loss": -loss if is_eager else loss}

    with_variant(monkeypatch, negated_unless_compiled)
    result = run(SmoothL1(variants="kernel", candidates=("torch-fp32", "compile")))
    eager, compiled = result.candidates
    loss = result.exhibit("loss")
    assert loss[compiled.label].y == pytest.approx(loss["reference"].y, rel=1e-4)
    assert eager["loss"].metrics.cosine == pytest.approx(-1)
    assert compiled.verdict is Verdict.ROUNDING, compiled.reason


def test_a_users_arithmetic_is_a_candidate():
    own = Arithmetic(name="mine", storage="e5m6")
    (outcome,) = run(ConvBnFold(variants="folded", candidates=own, steps=0)).candidates
    assert (outcome.execution, outcome.evidence) == ("emulated", "user")
    assert outcome.verdict is Verdict.ROUNDING


def test_the_loss_curves_carry_the_quantisers_delay():
    quantiser = {"bits": 3, "delay": 3}
    fields = {"variants": "two_conv", "candidates": "torch-fp32", "training": True, "steps": 5}
    (gap,) = run(ConvBnFold(**fields, quantiser=quantiser)).exhibit("loss_gap").series
    assert gap.y[:3].max() < 1e-5 < 1e-3 < gap.y[3:].min()


def test_cancelling_stops_the_comparison():
    def listener(done, text, partial):
        if done > 0:
            raise Cancelled

    with pytest.raises(Cancelled):
        run(SmoothL1(), Progress(listener))


@pytest.mark.parametrize(
    ("cls", "fields", "named"),
    [
        (ConvBnFold, {"groups": 3}, "groups"),
        (ConvBnFold, {"depthwise": True, "out_channels": 4}, "depthwise"),
        (ConvBnFold, {"kernel": 9, "dilation": 2, "padding": "valid"}, "kernel"),
        (ConvBnFold, {"transposed": True, "padding": 20}, "pad"),
        (ConvBnFold, {"transposed": True, "padding": 1, "output_padding": 1}, "output_padding"),
        (ConvBnFold, {"training": True, "batch": 1, "stride": 16}, "batch"),
        (ConvBnFold, {"quantiser": {"bits": 1}}, "quantiser.bits"),
        (ConvBnFold, {"candidates": ["torch-fp17"]}, "candidates"),
        (ConvBnFold, {"candidates": []}, "candidates"),
        (ResidualBlock, {"shortcut": "identity", "stride": 2}, "shortcut"),
        (SmoothL1, {"beta": 0, "convention": "sigma"}, "beta"),
        (SmoothL1, {"shape": (4, 0)}, "shape"),
    ],
)
def test_an_impossible_request_names_its_field(cls, fields, named):
    with pytest.raises(LabError, match=f"^{named}: "):
        cls(**fields)


@pytest.mark.parametrize(
    ("cls", "fields"),
    [
        (ConvBnFold, {"height": 10**9}),
        (ConvBnFold, {"out_channels": 10**9}),
        (ConvBnFold, {"dilation": 10**6}),
        (ConvBnFold, {"stride": 10**5, "transposed": True}),
        (ConvBnFold, {"kernel": 150, "height": 150, "width": 150}),
        (ResidualBlock, {"out_channels": 10**6}),
        (SmoothL1, {"shape": (10**6, 10**6)}),
        (SmoothL1, {"steps": 10**9}),
    ],
)
def test_an_oversized_request_is_refused_by_field(cls, fields):
    with pytest.raises(LimitError, match=next(iter(fields))):
        run(cls(**fields))


@pytest.mark.network
@pytest.mark.parametrize(
    ("cls", "fields", "module"),
    [
        (ConvBnFold, {"layer": "layer3.0.downsample"}, "layer3.0.downsample"),
        (ResidualBlock, {"block": "layer2.0", "training": False}, "layer2.0"),
    ],
)
def test_real_inputs_are_the_pretrained_networks_own(download, cls, fields, module):
    download(resnet.REPOSITORY, "model.safetensors")
    request = cls(inputs="resnet18", candidates="torch-fp32", steps=0, **fields)
    result = run(request.replace(variants=request.variants[1]))
    assert result.verdict is Verdict.ROUNDING, result.summary()
    expected = resnet.pretrained_resnet18().get_submodule(module)(
        resnet.activation(module, "china")
    )
    worst = result.candidates[0]["y"].metrics.worst
    assert worst.expected == pytest.approx(expected[worst.index].item(), abs=1e-4)


def test_the_manuals_own_op_runs():
    page = (Path(__file__).parents[2] / "docs" / "adding-an-op.md").read_text()
    try:
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {"__name__": "manual"})
        assert set(OPS["rms_norm"].variants) == {"plain", "fused"}
    finally:
        OPS.pop("rms_norm", None)
        ConvBnFold.kinds.pop("rms_norm", None)


def test_a_transposed_convolution_that_is_cropped_at_one_end_exports():
    request = ConvBnFold(
        transposed=True, padding="same", stride=2, affine=False, candidates="onnxruntime", steps=0
    )
    assert run(request).verdict is Verdict.ROUNDING
