"""A user's file as an op's inputs, and a device's results in it as a candidate."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lab import LabError
from lab.experiments import run
from lab.ops.case import make_case
from lab.requests import ConvBnFold, ResidualBlock, SmoothL1
from lab.results import Verdict

RECORDINGS = Path(__file__).parents[1] / "recordings"


def recorded(cls, name, **fields):
    return run(cls(file=str(RECORDINGS / f"{name}.npz"), candidates=(), **fields))


@pytest.fixture
def dump(tmp_path):
    """Writes what a bf16 device would: inputs and results, less some, with others added."""

    def write(request, without=(), **more):
        case = make_case(request)
        results = case.program(case.op.form(request.variants[0], request))(torch.bfloat16)
        tensors = {**case.tensors, "dout": case.upstream, **results, **more}
        path = tmp_path / "device.safetensors"
        save_file(
            {n: t.bfloat16().contiguous().clone() for n, t in tensors.items() if n not in without},
            path,
        )
        return str(path)

    return write


@pytest.mark.parametrize(
    ("cls", "name", "fields"),
    [
        (ConvBnFold, "paddle_conv_bn", {"training": True, "convention": "paddle"}),
        (ConvBnFold, "mindspore_conv_bn_same", {"stride": 2}),
        (ResidualBlock, "paddle_resblock_stride2", {"stride": 2, "convention": "paddle"}),
    ],
)
def test_a_real_frameworks_results_are_rounding(cls, name, fields):
    (outcome,) = recorded(cls, name, **fields).candidates
    assert (outcome.verdict, outcome.execution) == (Verdict.ROUNDING, "supplied"), outcome.reason
    assert {"y", "grad(x)"} < {tensor.name for tensor in outcome.tensors}


def test_paddles_running_variance_is_named_against_pytorchs():
    result = recorded(ConvBnFold, "paddle_conv_bn", training=True, convention="pytorch")
    assert result.verdict is Verdict.MISMATCH
    assert "the biased variance" in result.summary()


def test_a_devices_fold_is_suspected_of_a_folds_mistakes(dump):
    path = dump(ConvBnFold(variants="folded", mistake="bias_not_scaled", groups=2, height=5))
    result = run(ConvBnFold(file=path, candidates="torch-fp32", steps=0))
    assert [o.verdict for o in result.candidates] == ["mismatch", "rounding", "rounding"]
    assert (result.candidates[0].arithmetic, result.causes[0].name) == ("bf16", "bias_not_scaled")


def test_an_epsilon_that_no_framework_uses_is_estimated(dump):
    path = dump(ConvBnFold(epsilon=3e-4, scale=0.01))
    result = run(ConvBnFold(file=path, candidates=()))
    assert result.causes[0].name == "epsilon"
    assert result.causes[0].estimate == pytest.approx(3e-4, rel=0.1)


@pytest.mark.parametrize("missing", ["running_var", "dout", "x"])
def test_results_are_not_judged_without_an_input_that_they_depend_on(dump, missing):
    with pytest.raises(LabError, match=f"depends on {missing}, which it lacks"):
        run(ConvBnFold(file=dump(ConvBnFold(), without=[missing])))


def test_an_input_that_no_result_depends_on_may_be_missing(dump):
    statistics = ["running_mean", "running_var", "new(running_mean)", "new(running_var)"]
    path = dump(ConvBnFold(training=True), without=statistics)
    request = ConvBnFold(file=path, training=True, candidates=(), ignore="new(*)")
    assert run(request).verdict is Verdict.ROUNDING


@pytest.mark.parametrize("missing", ["y", "grad(w)", "new(running_var)"])
def test_a_result_that_the_file_lacks_is_open_until_it_is_waived(dump, missing):
    made = ConvBnFold(training=True, variants="unfolded", height=4, width=4)
    request = made.replace(file=dump(made, without=[missing, "grad(x)"]), candidates=())
    (outcome,) = run(request).candidates
    unjudged = {entry.name: entry.status for entry in outcome.ledger if entry.status != "judged"}
    assert (outcome.verdict, unjudged) == ("inconclusive", {missing: "open", "grad(x)": "exempt"})
    assert run(request.replace(ignore=missing)).verdict is Verdict.ROUNDING


def test_a_reduced_loss_needs_no_upstream_gradient(dump):
    path = dump(SmoothL1(reduction="mean", upstream_gradient=1), without=["dout"])
    assert run(SmoothL1(file=path, reduction="mean", candidates=())).verdict is Verdict.ROUNDING


def test_an_output_of_another_shape_is_a_mismatch(dump):
    path = dump(ConvBnFold(), y=torch.zeros(2, 8, 14, 14))
    assert run(ConvBnFold(file=path, candidates=())).verdict is Verdict.MISMATCH


def test_inputs_alone_set_the_shapes_and_the_rest_is_drawn(tmp_path):
    x = np.random.default_rng(0).normal(size=(1, 3, 5, 7)).astype(">f4")
    np.savez(tmp_path / "x.npz", input=x, other=x)
    request = ConvBnFold(file=str(tmp_path / "x.npz"), out_channels=5, steps=0)
    assert run(request).verdict is Verdict.INCONCLUSIVE
    result = run(request.replace(roles="other=unused"))
    assert "gives no result to judge" in result.summary()
    assert result.candidates[0]["y"].shape == (1, 5, 5, 7)
    assert result.verdict is Verdict.ROUNDING
    assert "other went unused" in result.notes[0]
    assert "no w, b, gamma" in result.notes[1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": np.ones(3)}, "none of them is an input"),
        ({"x": np.ones((8, 8))}, "x has shape .* four axes"),
        ({"x": np.ones((0, 8, 4, 4))}, "x has shape .* four axes"),
        ({"x": np.ones((1, 3, 4, 4)), "w": np.ones((2, 2, 3, 3))}, r"w has shape \(2, 2, 3, 3\)"),
        ({"x": np.ones((1, 8, 4, 4)), "gamma": np.ones(3)}, r"gamma has shape \(3,\)"),
        ({"x": np.ones((1, 8, 4, 4)), "input": np.ones((1, 8, 4, 4))}, "both mean x"),
    ],
)
def test_a_file_that_does_not_fit_the_op_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(LabError, match=f"^file: .*{message}"):
        run(ConvBnFold(file=str(tmp_path / "bad.npz")))
