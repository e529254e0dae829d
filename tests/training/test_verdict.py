"""The verdict over time."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from lab import optim
from lab.formats import get_format
from lab.results.fixes import fix_for
from lab.training.band import band, departure
from tests.training.workloads import batches, losses, model, request, row, train

ADAM = partial(torch.optim.Adam, lr=0.01)
ADAMW = partial(torch.optim.AdamW, lr=0.01)
MOMENTUM = partial(torch.optim.SGD, lr=0.01, momentum=0.9)


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x.tanh() * self.factor


def test_sound_runs_of_a_network_with_kinks_are_rounding():
    result = train("fp32", "torch-bf16", module=model(nn.ReLU()), steps=40, lr=0.03)
    assert result.verdict == "rounding", result.summary()
    gaps = result.exhibit("loss_gap")
    bands = {s.label: s.y for s in gaps.series if s.style == "band"}
    assert np.median(bands["fp32"]) < 1e-3 < np.median(bands["torch-bf16"]) < 0.1


@pytest.mark.parametrize(
    ("reference", "candidate", "cause", "estimate", "step"),
    [
        (ADAM, partial(optim.Adam, lr=0.01, convention="mindspore"), "mindspore_epsilon", None, 1),
        (ADAM, partial(ADAM, eps=1e-3), "epsilon", 1e-3, 1),
        (ADAM, partial(ADAM, betas=(0.9, 0.99)), "beta2", 0.99, 2),
        (
            ADAM,
            partial(optim.AdamW, lr=0.01, convention="mindspore"),
            "no_bias_correction",
            None,
            1,
        ),
        (
            partial(ADAM, weight_decay=0.1),
            partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1),
            "decoupled_decay",
            None,
            1,
        ),
        (MOMENTUM, partial(MOMENTUM, nesterov=True), "nesterov", None, 1),
        (MOMENTUM, partial(MOMENTUM, dampening=0.5), "dampening", 0.5, 2),
        (MOMENTUM, partial(MOMENTUM, lr=0.02), "learning_rate", 0.02, 1),
        (MOMENTUM, partial(torch.optim.Rprop, lr=0.01), "unknown", None, 1),
    ],
)
def test_another_update_rule_is_a_wrong_step_with_its_cause(
    reference, candidate, cause, estimate, step
):
    result = train({"label": "port", "optimiser": candidate}, optimiser=reference, steps=3)
    assert result.verdict == "mismatch"
    assert (result.causes[0].name, row(result, "port")["wrong step"]) == (cause, step)
    assert result.causes[0].estimate == (estimate and pytest.approx(estimate, rel=1e-4))


def with_gradients(change, make=ADAMW):
    """An optimiser with the reference's settings, whose gradients a user's loop has changed."""

    def made(parameters):
        optimiser = make(parameters)
        optimiser.register_step_pre_hook(lambda *_: change(parameters))
        return optimiser

    return made


def multiply(parameters, factor):
    for parameter in parameters:
        parameter.grad *= factor


def clip_while_scaled(parameters):
    multiply(parameters, 65536)
    nn.utils.clip_grad_norm_(parameters, 1.0)
    multiply(parameters, 1 / 65536)


@pytest.mark.parametrize(
    ("reference", "candidate", "estimate"),
    [
        (ADAMW, {"optimiser": with_gradients(clip_while_scaled)}, 2**-16),
        (ADAMW, "bf16+scale=65536+clip-scaled", 2**-16),
        (ADAMW, {"optimiser": with_gradients(partial(multiply, factor=1e-4))}, 1e-4),
        (MOMENTUM, {"optimiser": with_gradients(partial(multiply, factor=8), MOMENTUM)}, 8),
        (MOMENTUM, "torch-fp32+clip=0.1", 0.1),
    ],
)
def test_gradients_of_another_scale_are_not_blamed_on_a_shared_setting(
    reference, candidate, estimate
):
    (cause,) = train(candidate, optimiser=reference, clip_norm=1.0, steps=3).causes
    assert (cause.name, cause.estimate) == ("gradient_scale", pytest.approx(estimate, rel=1e-3))


def test_a_shared_setting_that_acts_otherwise_is_named_but_not_to_be_changed():
    def doubling(parameters):
        def double(optimiser, *_):
            optimiser.param_groups[0]["lr"] *= 2

        (optimiser := ADAM(parameters)).register_step_pre_hook(double)
        return optimiser

    (cause,) = train({"optimiser": doubling}, optimiser=ADAM, steps=3).causes
    assert (cause.name, cause.estimate) == ("learning_rate", pytest.approx(0.02))
    assert cause.fix != fix_for(cause.name)


def test_clipping_is_torchs_and_the_reference_clips_too():
    result = train("torch-fp32+scale=1024", optimiser=MOMENTUM, max_grad_norm=0.1)
    module, own_loop = model(), []
    optimiser = MOMENTUM(module.parameters())
    for x, y in batches():
        optimiser.zero_grad()
        (loss := nn.functional.mse_loss(module(x), y)).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        optimiser.step()
        own_loop.append(loss.item())
    assert result.verdict == "rounding", result.summary()
    assert losses(result, "torch-fp32+scale=1024").tolist() == own_loop
    np.testing.assert_allclose(losses(result), own_loop, rtol=1e-5)


def test_the_same_rule_from_another_library_is_no_wrong_step():
    result = train({"optimiser": partial(optim.Adam, lr=0.01)}, optimiser=ADAM)
    assert result.verdict == "rounding", result.summary()


def test_a_wrong_module_is_a_wrong_step_at_its_layer_even_inside_the_band():
    port = {"label": "port", "arithmetic": "fp16", "module": model(Scaled(1.02))}
    result = train(port, module=model(Scaled(1.0)), steps=2)
    assert (result.verdict, result.culprit) == ("mismatch", "1")
    assert row(result, "port")["wrong step"] == 1
    assert "stays inside" in result.summary()


@pytest.mark.parametrize(
    ("name", "right", "mistake"),
    [
        ("conv_bn", "folded", "unbiased_normalisation"),
        ("residual_block", "fused", "relu_before_add"),
        ("boxes", "master", "huber"),
    ],
)
def test_a_mistake_planted_in_a_layer_is_named_and_a_rewrite_passes(name, right, mistake):
    candidates = [f"torch-fp32+{right}", f"torch-fp32+mistake={mistake}"]
    result = request(model=name, candidates=candidates, steps=1, batch_size=4)
    assert [outcome.verdict for outcome in result.candidates] == ["rounding", "mismatch"]
    assert result.causes[0].name == mistake


def test_an_overflow_is_a_finding_with_its_step_and_layer():
    data = batches()
    data[4] = (data[4][0] * 3e3, data[4][1])
    module = model(nn.ReLU(), nn.Identity())
    nn.init.constant_(module[3].weight, 20.0)
    result = train("fp16+scale=0.001", "bf16", module=module, data=data)
    assert (result.verdict, result.causes[0].name) == ("mismatch", "overflow")
    assert (row(result, "fp16+scale=0.001")["diverges at"], result.culprit) == (5, "3")
    assert len(losses(result, "bf16")) == 8


def test_too_large_a_static_scale_diverges_where_a_dynamic_one_skips_steps():
    result = train("fp16+scale=1e+6", "fp16+dynamic+scale=1e6", steps=16, lr=0.01)
    static, dynamic = result.candidates
    assert (static.verdict, static.causes[0].name) == ("mismatch", "loss_scale")
    skipped = row(result, dynamic.label)["skipped steps"]
    assert 0 < skipped < 16
    assert result.exhibit("loss_scale")[dynamic.label].y[-1] == 1e6 / 2**skipped
    # So many skips hold a run this short back, though no step of it is wrong.
    assert (dynamic.verdict, dynamic.causes[0].name) == ("inconclusive", "skipped_steps")


def test_a_run_that_blows_up_in_float64_too_is_not_blamed_on_the_arithmetic():
    result = train("fp32", module=model(nn.Identity()), optimiser="sgd", lr=30.0, steps=30)
    assert (result.verdict, result.causes[0].name) == ("inconclusive", "unstable")
    assert "diverges at step" in result.summary()


@pytest.mark.parametrize("steps", [2, 16])
def test_too_high_a_rate_is_blamed_and_not_the_arithmetic(steps):
    module = model(nn.BatchNorm1d(12), nn.ReLU())
    result = train("bf16", "fp16", module=module, optimiser="sgd", lr=100.0, steps=steps)
    assert {(o.verdict, o.causes[0].name) for o in result.candidates} == {
        ("inconclusive", "unstable")
    }


def test_a_wrong_first_step_is_a_mismatch_though_the_reference_blows_up_later():
    port = {"label": "port", "module": model(Scaled(1.02))}
    result = train(port, module=model(Scaled(1.0)), optimiser="sgd", lr=100.0, steps=6)
    assert (result.verdict, result.culprit) == ("mismatch", "1")


def test_nan_in_the_data_is_never_rounding():
    result = train("fp32", data=[(torch.full((4, 6), torch.nan), torch.zeros(4, 2))])
    assert result.verdict == "inconclusive"
    assert "step 1" in result.summary()


def test_fp16_optimiser_state_is_named_when_it_wrecks_a_run():
    data = [(x, y * 1e-3) for x, y in batches()]
    module = model()
    nn.init.zeros_(module[2].weight), nn.init.zeros_(module[2].bias)
    result = train("fp32+state=fp16", module=module, data=data, steps=20, lr=1e-4)
    assert (result.verdict, result.causes[0].name) == ("mismatch", "optimiser_state")


def test_a_run_too_short_to_show_its_stall_is_not_called_sound():
    result = train("bf16+no-master", optimiser="sgd", lr=1e-6)
    assert (result.verdict, result.causes[0].name) == ("inconclusive", "stall")


def test_a_candidate_that_raises_takes_no_other_with_it():
    result = train({"label": "broken", "module": model(Scaled(None))}, "fp32", steps=2)
    assert [outcome.status for outcome in result.candidates] == ["failed", "ran"]
    assert result.verdict == "inconclusive"


def test_a_spike_does_not_leave_the_band_but_a_lasting_gap_does():
    reference = np.ones(100)
    limits = band(reference, [reference + 0.01, reference - 0.002], get_format("fp32"))
    np.testing.assert_allclose(limits, 0.04)
    steps = np.arange(1, 101)
    assert departure(np.where(abs(steps - 30) < 3, 1.0, 0.01), limits) is None
    assert departure(np.where(steps >= 61, 0.05, 0.01), limits) == 61
