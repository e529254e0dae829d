"""Saving, reloading and resuming."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from lab.training.learner import Learner
from tests.training.workloads import batches, model, request, row, train


def columns(result):
    table = result.exhibit("round_trip")
    return dict(zip(table.columns, zip(*table.rows, strict=True), strict=True))


@pytest.mark.parametrize(("optimiser", "seed"), [("sgd", 2021), ("adam", 1), ("lamb", 2)])
def test_the_upstream_scenario_reloads_to_the_trained_model_everywhere(optimiser, seed):
    result = request(preset="upstream", optimiser=optimiser, seed=seed)
    assert result.verdict == "rounding", result.summary()
    table = columns(result)
    assert set(table["tensor"]) == {"output at step 20", "output at step 100"}
    assert table["matches ONNX Runtime"] == table["matches trained"] == (True,) * 8
    x = np.random.RandomState(seed).uniform(size=(1, 3, 10, 10)).astype(np.float32)
    session = onnxruntime.InferenceSession(result.files["model_step_20.onnx"])
    # The loss of step 21 is taken before its update, so it is that of the model saved at 20.
    expected = result.exhibit("loss")["reference"].y[20]
    np.testing.assert_allclose(session.run(None, {"input_0": x})[0], expected, rtol=1e-5)


def test_a_stale_save_passes_the_upstream_check_and_is_caught_all_the_same():
    result = request(preset="upstream", steps=25, stale_save=True)
    table = columns(result)
    assert all(table["matches ONNX Runtime"])
    assert not any(table["matches trained"])
    assert (result.verdict, result.causes[0].name) == ("mismatch", "stale_weights")


def test_a_quantised_model_is_saved_without_its_quantiser_and_reloads_in_fp16():
    quantised = {"model": "conv_bn", "quantiser": {"delay": 0}, "candidates": "torch-fp32"}
    result = request(**quantised, steps=2, save_at=2, batch_size=4)
    assert result.verdict == "rounding", result.summary()
    nodes = onnx.load_from_string(result.files["model_step_2.onnx"]).graph.node
    assert not {"Floor", "Div"} & {node.op_type for node in nodes}


def test_a_run_with_every_kind_of_state_resumes_bit_for_bit():
    candidate = "fp16-stochastic+no-master+dynamic+scale=1e6+growth_interval=2+state=bf16"
    module = model(nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.2))
    result = train(
        candidate, module=module, steps=14, save_at=7, lr=0.01, schedule=lambda n: 0.9**n
    )
    assert row(result, candidate)["skipped steps"] > 0
    assert [o.verdict for o in result.candidates[1:]] == ["rounding"] * 5, result.summary()
    checkpoint = torch.load(io.BytesIO(result.files["checkpoint_step_7.pt"]), weights_only=True)
    assert checkpoint["steps"] == 7


def test_state_that_a_checkpoint_lacks_is_a_mismatch(monkeypatch):
    resume = Learner.resume

    def forgetful(learner, checkpoint):
        resume(learner, checkpoint)
        learner.weights.optimiser.state.clear()

    monkeypatch.setattr(Learner, "resume", forgetful)
    result = train("torch-fp32", data=batches(4), save_at=2)
    assert result.candidate("resumed from the checkpoint").verdict == "mismatch"


def test_a_module_that_only_the_newer_exporter_can_write_is_saved_too():
    module = model(nn.utils.parametrizations.spectral_norm(nn.Linear(12, 12)))
    result = train("torch-fp32", module=module, data=batches(2), save_at=2)
    assert result.candidate("reloaded in ONNX Runtime").verdict == "rounding", result.summary()
