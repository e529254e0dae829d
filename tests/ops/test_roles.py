"""Dumps as people write them, from torch's own modules: the verdict is on the dump, or withheld."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from lab import LabError
from lab.experiments import run
from lab.ops.resnet import Block
from lab.requests import ConvBnFold, ResidualBlock, SmoothL1
from lab.results import Verdict


@pytest.fixture
def judged(tmp_path):
    def judged(cls, tensors, **fields):
        arrays = {name: torch.as_tensor(t).detach().numpy() for name, t in tensors.items()}
        np.savez(tmp_path / "dump.npz", **arrays)
        return run(cls(**{"file": str(tmp_path / "dump.npz"), "candidates": (), **fields}))

    return judged


def pair(seed=0, kind=nn.Conv2d, **geometry):
    torch.manual_seed(seed)
    conv, bn = kind(3, 4, 3, **{"padding": 1, **geometry}), nn.BatchNorm2d(4).eval()
    for tensor in (bn.weight, bn.bias, bn.running_mean, bn.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    x = torch.randn(2, 3, 8, 8)
    weights = nn.ModuleDict({"conv": conv, "bn": bn}).state_dict()
    return conv.eval(), bn, {"input": x, **weights, "out": bn(conv(x))}


def test_the_verdict_is_on_the_dump_and_not_on_the_labs_candidates(judged):
    *_, dump = pair()
    own = {"candidates": "torch-fp32", "steps": 0}
    wrong = judged(ConvBnFold, {**dump, "out": dump["out"] * 1.01}, **own)
    assert [o.verdict for o in wrong.candidates] == ["mismatch", "rounding", "rounding"]
    assert wrong.verdict is Verdict.MISMATCH
    right = judged(ConvBnFold, dump, mistake="bias_dropped", **own)
    assert [o.verdict for o in right.candidates] == ["rounding", "mismatch", "mismatch"]
    assert right.verdict is Verdict.ROUNDING
    roles = {row[0]: row[2] for row in right.exhibit("file_roles").rows}
    assert (roles["bn.weight"], roles["conv.bias"], roles["out"]) == ("gamma", "b", "y")


@pytest.mark.parametrize(
    ("name", "role"), [("out", "y"), ("bn.weight", "gamma"), ("conv.bias", "b")]
)
def test_there_is_no_verdict_until_an_unknown_tensor_has_its_role(judged, name, role):
    *_, dump = pair()
    dump["mystery.bias"] = dump.pop(name)
    result = judged(ConvBnFold, dump, candidates="torch-fp32")
    assert (result.verdict, result.candidates) == (Verdict.INCONCLUSIVE, ())
    assert judged(ConvBnFold, dump, roles={"mystery.bias": role}).verdict is Verdict.ROUNDING


@pytest.mark.parametrize("name", ["loss", "range_min"])
def test_there_is_no_verdict_while_the_settings_have_no_use_for_a_tensor(judged, name):
    result = judged(ConvBnFold, {**pair()[2], name: 1.0})
    assert (result.verdict, result.candidates) == (Verdict.INCONCLUSIVE, ())


def test_there_is_no_verdict_while_an_entry_is_unread(tmp_path):
    np.savez(file := tmp_path / "dump.npz", x=np.ones(3), target=np.ones(3), out=np.array([{}]))
    assert "out could not be read" in run(SmoothL1(file=str(file))).summary()


def test_a_role_that_the_op_lacks_is_refused(judged):
    with pytest.raises(LabError, match="Did you mean 'gamma'"):
        judged(ConvBnFold, pair()[2], roles="out=gama")


@pytest.mark.parametrize(
    "geometry",
    [
        {"stride": 2},
        {"padding": 0},
        {"stride": 3, "dilation": 2, "padding": 2},
        {"kind": nn.ConvTranspose2d, "stride": 2, "output_padding": 1},
    ],
    ids=str,
)
def test_shapes_reveal_the_geometry_and_a_wrong_output_is_still_wrong(judged, geometry):
    *_, dump = pair(**geometry)
    assert judged(ConvBnFold, dump, variants="unfolded").verdict is Verdict.ROUNDING
    dump["out"] = dump["out"] + 1e-3
    assert judged(ConvBnFold, dump, variants="unfolded").verdict is Verdict.MISMATCH


def test_setting_the_stride_that_was_revealed_changes_nothing(judged):
    *_, dump = pair(stride=2)
    assert judged(ConvBnFold, dump, stride=2, variants="unfolded").verdict is Verdict.ROUNDING
    unpadded = judged(ConvBnFold, dump, stride=2, padding="valid", variants="unfolded")
    assert unpadded.verdict is Verdict.MISMATCH


def stored_narrow(prediction, target):
    return nn.functional.smooth_l1_loss(prediction, target, reduction="none").half()


def cast_first(prediction, target):
    return nn.functional.smooth_l1_loss(prediction.half(), target.half(), reduction="none")


@pytest.mark.parametrize("device", [stored_narrow, cast_first])
def test_close_fp32_inputs_and_an_fp16_loss_are_judged_tightly(judged, device):
    torch.manual_seed(0)
    target = 4 * torch.randn(256)
    dump = {"prediction": target + 0.1 * torch.randn(256), "target": target}
    loss = device(*dump.values())
    assert judged(SmoothL1, dump | {"loss": loss}).verdict is Verdict.ROUNDING
    assert judged(SmoothL1, dump | {"loss": 1.01 * loss}).verdict is Verdict.MISMATCH


def test_a_loss_under_autocast_reads_its_target_as_given(judged):
    torch.manual_seed(0)
    prediction = (4 * torch.randn(256)).half().requires_grad_()
    target = prediction.detach() + 0.1 * torch.randn(256)
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.smooth_l1_loss(prediction, target)
    loss.backward()
    dump = {"pred": prediction, "target": target, "loss": loss, "pred.grad": prediction.grad}
    assert judged(SmoothL1, dump).verdict is Verdict.ROUNDING


def test_a_variance_beyond_fp16_stays_as_given_under_autocast(judged):
    conv, bn, dump = pair()
    dump["input"] *= 300
    bn.running_var *= 1e5
    with torch.autocast("cpu", torch.float16):
        out = bn(conv(dump["input"]))
    assert judged(ConvBnFold, dump | {"out": out}).verdict is Verdict.ROUNDING
    assert judged(ConvBnFold, dump | {"out": 1.01 * out}).verdict is Verdict.MISMATCH


def test_a_device_that_ignores_the_stride_that_was_set_is_wrong(judged):
    result = judged(ConvBnFold, pair()[2], stride=2, variants="unfolded")
    assert result.verdict is Verdict.MISMATCH
    assert "stride 1" in result.summary()


def test_a_number_in_the_file_is_a_setting_and_new_statistics_mean_training(judged):
    conv, bn, dump = pair()
    dump, bn.eps = {name: tensor.clone() for name, tensor in dump.items()}, 1e-2
    dump |= {"out": bn.train()(conv(dump["input"])), "new_running_var": bn.running_var, "eps": 1e-2}
    result = judged(ConvBnFold, dump, ignore="new(running_mean)")
    assert result.verdict is Verdict.ROUNDING
    assert [tensor.name for tensor in result.candidates[0].tensors] == ["y", "new(running_var)"]


def test_a_fold_is_judged_as_one_where_the_pair_would_round_less(judged):
    conv, bn, dump = pair()
    bn.bias.data.zero_(), bn.running_mean.zero_(), conv.bias.data.zero_()
    with torch.no_grad():  # a fold of these adds two large terms that cancel
        conv.bias += 1000
        bn.running_mean += 1000
    result = judged(ConvBnFold, {**dump, "out": fuse_conv_bn_eval(conv, bn)(dump["input"])})
    assert result.verdict is Verdict.ROUNDING
    assert [row[0] for row in result.exhibit("file_variants").rows] == ["unfolded", "folded"]


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_a_loss_with_a_label_reveals_its_reduction(judged, reduction):
    x, label = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    loss = nn.SmoothL1Loss(reduction=reduction)(x, label)
    assert judged(SmoothL1, {"pred": x, "label": label, "loss": loss}).verdict is Verdict.ROUNDING
    dump = {"pred": x, "label": label, "loss": loss / 5}
    assert judged(SmoothL1, dump).verdict is Verdict.MISMATCH


def test_a_blocks_state_dict_is_read_with_its_stride_and_gradient(judged):
    torch.manual_seed(0)
    block, x = Block(4, 6, 2).eval(), torch.randn(2, 4, 8, 8, requires_grad=True)
    (y := block(x)).backward(dy := torch.randn(2, 6, 4, 4))
    dump = {"x": x, **block.state_dict(prefix="layer2.0."), "y": y, "dy": dy, "x.grad": x.grad}
    result = judged(ResidualBlock, dump, training=False, variants="unfused")
    assert result.verdict is Verdict.ROUNDING
    assert [tensor.name for tensor in result.candidates[0].tensors] == ["y", "grad(x)"]


def test_the_upstream_example_shows_inputs_and_published_values_beside_each_result():
    request = SmoothL1(**SmoothL1.presets["upstream"].fields).replace(steps=0, variants="kernel")
    table = run(request).exhibit("values of loss")
    columns = dict(zip(table.columns, zip(*table.rows, strict=True), strict=True))
    inputs = (torch.tensor(columns[name]) for name in ("prediction", "target"))
    loss = nn.SmoothL1Loss(reduction="none")(*inputs).tolist()
    for name in ("published", "reference", "kernel, torch-fp32"):
        assert columns[name] == pytest.approx(loss, rel=1e-5)
    assert "published" not in run(request.replace(seed=1)).exhibit("values of loss").columns
