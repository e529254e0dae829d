"""Inputs that the lab makes up, or resizes, never make a mismatch. A frozen size does."""

import numpy as np
import pytest
import torch
from torch import nn

import lab
from tests.onnx_files.models import exported, notes, parsed

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def decoder(new="new", mask="attention_mask", total="total", past="past_keys"):
    ports = f"(int64[b,{new}] ids, float[b,{total}] {mask}, float[b,p,4] {past}) => "
    body = f"""x = Gather(table, ids) keys = Concat<axis = 1>({past}, x)
        t = Transpose<perm = [0, 2, 1]>(keys) s = MatMul(x, t) m = Unsqueeze({mask}, one)
        a = Add(s, m) w = Softmax(a) y = MatMul(w, keys)"""
    return parsed(ports + f"(float[b,{new},4] y)", body, table=normal(9, 4), one=np.int64([1]))


@pytest.mark.parametrize(
    "names",
    [{}, {"new": 1}, {"total": "new"}, {"mask": "bias", "total": "n", "past": "k"}],
    ids=str,
)
def test_a_decoders_lengths_agree_in_generated_and_resized_inputs(names):
    result = lab.check_onnx(decoder(**names))
    assert [outcome.verdict for outcome in result.candidates] == ["rounding"] * 3, result
    assert "not judged" not in result.summary()


@pytest.mark.parametrize("past", [0, 1, 7])
def test_a_real_one_token_step_is_resized_with_its_past(past):
    feeds = (np.int64([[3]]), np.ones((1, past + 1), "f"), normal(1, past, 4))
    model = decoder()
    result = lab.check_onnx(model, feeds, model)
    assert "not judged" not in result.summary()
    assert (result.verdict, len(result.candidates)) == ("rounding", 3), result
    assert f"new = 2, total = {2 * past + 2}" in result.summary() or not past


def test_inputs_that_cannot_agree_are_an_error_and_no_mismatch():
    with pytest.raises(lab.LabError, match=r"does not run on ids \(1, 1\), attention_mask \(1, 5"):
        lab.check_onnx(decoder(), (np.int64([[3]]), np.ones((1, 5), "f"), normal(1, 7, 4)))
    with pytest.raises(lab.LabError, match="does not run on"):
        lab.check_onnx(decoder(), (np.int64([[99]]), np.ones((1, 8), "f"), normal(1, 7, 4)))


@pytest.mark.parametrize(
    ("ports", "body", "weight"),
    [
        ("float[n,h,w,c] x", "t = Transpose<perm = [0, 3, 1, 2]>(x) y = Conv(t, k)", (1, 5, 3, 3)),
        ("float[n,1,samples] x", "y = Conv(x, k)", (2, 1, 40)),
        ("float[n,features] x", "y = MatMul(x, k)", (7, 3)),
        ("float[1,1,8] x", "a = Add(x, k) b = Log(a) y = MaxPool<kernel_shape = [2]>(b)", (1,)),
    ],
    ids=["nhwc", "audio", "features", "logarithm"],
)
def test_generated_inputs_suit_the_first_layer(ports, body, weight):
    model = parsed(f"({ports}) => (float[] y)", body, k=np.abs(normal(*weight)) / 10)
    assert lab.check_onnx(model).verdict == "rounding"


def test_a_model_that_no_guess_suits_asks_for_inputs():
    model = parsed("(float[n,t] x) => (float[] y)", "y = Reshape(x, s)", s=np.int64([-1, 37]))
    with pytest.raises(lab.LabError, match="give real ones"):
        lab.check_onnx(model)
    assert lab.check_onnx(model, normal(1, 37)).verdict == "rounding"


class Cropped(nn.Module):
    def forward(self, x):
        return x[:, : int(x.shape[1])].cumsum(1)  # tracing freezes the length


def test_a_frozen_size_that_only_a_larger_input_shows_is_a_mismatch():
    x = torch.from_numpy(normal(2, 6))
    model = exported(Cropped(), x, dynamic_axes={"x": {1: "length"}})
    result = lab.check_onnx(model, x, Cropped())
    assert [outcome.verdict for outcome in result.candidates] == [*["rounding"] * 2, "mismatch"]
    assert "length = 12" in result.summary()
    assert lab.check_onnx(model, [x, x[:, :3]], Cropped())
    result = lab.check_onnx(model, [{"x": x}, {"x": normal(2, 7)}], Cropped())
    assert (result.verdict, len(result.candidates)) == ("mismatch", 2)
    assert "inputs[1]" in result.summary()

    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "length"
    assert "keeps the size 6 along length" in lab.check_onnx(model, x).summary()


def test_a_table_of_positions_that_ends_is_no_fault_but_is_said():
    body = "n = Shape<start = 1>(x) p = Slice(table, zero, n) y = Add(x, p)"
    model = parsed("(float[2,t] x) => (float[2,t] y)", body, table=normal(8), zero=np.int64([0]))
    result = lab.check_onnx(model, normal(2, 8))
    assert result.verdict == "rounding"
    assert "agrees at t = 4; not judged at t = 16" in result.summary()
    assert "Not judged at t = 16" in notes(result)


def test_a_nan_in_the_inputs_is_named_and_is_a_mismatch_only_between_models():
    ports, x = "(float[1,1,8] x) => (float[] y)", normal(1, 1, 8)
    x[0, 0, 2] = np.nan
    pooled = parsed(ports, "r = Relu(x) y = MaxPool<kernel_shape = [3]>(r)")
    for reference in (None, pooled):
        result = lab.check_onnx(pooled, x, reference)
        assert result.verdict == "rounding", result
        assert "x holds a NaN at [0, 0, 2]" in result.summary()
    guarded = parsed(ports, "n = IsNaN(x) y = Where(n, zero, x)", zero=np.float32(0))
    assert lab.check_onnx(parsed(ports, "y = Identity(x)"), x, guarded).verdict == "mismatch"
