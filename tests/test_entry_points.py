"""One fault gets one answer, whether it comes through an op's page, `check` or `check_onnx`."""

import copy
import importlib

import pytest
import torch
from torch import nn

import lab
from lab.frontends.onnx.exporting.export import export_bytes
from lab.progress_bar import progress_bar
from lab.requests import ConvBnFold


def conv_bn():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval()
    module[1].running_var.uniform_(0.05, 1)
    return module, torch.randn(2, 3, 12, 12)


def through_every_entry_point(epsilon):
    reference, x = conv_bn()
    candidate = copy.deepcopy(reference)
    candidate[1].eps = epsilon
    planted = {"mistake": "epsilon"} if epsilon != 1e-5 else {}  # which plants 1e-3
    file = export_bytes(candidate, x, exporter="torchscript", fold=False)
    return (
        lab.run(ConvBnFold(candidates=["torch-fp32"], variants=["unfolded"], steps=0, **planted)),
        lab.check(candidate, reference, (x,)),
        lab.check_onnx(file, (x,), reference),
    )


def test_a_wrong_epsilon_is_a_mismatch_with_the_same_cause():
    for result in through_every_entry_point(1e-3):
        assert result.verdict == "mismatch"
        assert "epsilon" in result.causes[0].text
        assert "epsilon" in [cause.name for cause in result.causes]
        assert result.causes[0].estimate == pytest.approx(1e-3)


def test_the_right_epsilon_is_rounding_with_no_cause():
    for result in through_every_entry_point(1e-5):
        assert (result.verdict, result.causes, result.culprit) == ("rounding", [], None)


def test_a_long_check_draws_no_notebooks_bar_just_because_ipykernel_was_imported(capsys):
    importlib.import_module("ipykernel")
    with progress_bar(after=0) as progress:
        progress(0.5, "Judging")
    assert not capsys.readouterr().out
