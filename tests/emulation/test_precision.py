"""An arithmetic for each submodule: emulated, checked and trained."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import lab
from lab.arithmetic.weights import WeightFormat
from lab.requests import Training

MIXED = lab.Precision("bf16", {"middle": "fp32"})


def net():
    torch.manual_seed(0)
    middle = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    return nn.Sequential(OrderedDict(first=nn.Linear(32, 64), middle=middle, last=nn.Linear(64, 8)))


def x():
    return torch.randn(16, 32, generator=torch.Generator().manual_seed(1)).bfloat16().float()


def is_bf16(tensor):
    return torch.equal(tensor, tensor.bfloat16().float())


def under(precision, model):
    def candidate(x):
        with lab.emulate(precision):
            return model(x)

    return candidate


def test_each_layer_computes_as_it_would_alone_in_its_arithmetic():
    model = net()
    with lab.emulate("bf16"):
        hidden = model.first(x())
    hidden = model.middle(hidden)
    with lab.emulate("bf16"):
        expected = model.last(hidden)
    assert torch.equal(under(MIXED, model)(x()), expected)


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_backward_pass_of_a_layer_has_the_layers_arithmetic(recomputes):
    model = net()
    with lab.emulate(MIXED):
        output = checkpoint(model, x(), use_reentrant=False) if recomputes else model(x())
        output.square().sum().backward()
    narrow = {name for name, weight in model.named_parameters() if is_bf16(weight.grad)}
    assert narrow == {"first.weight", "first.bias", "last.weight", "last.bias"}


def test_the_innermost_name_wins_and_a_star_stands_for_any_text():
    precision = lab.Precision("fp16", {"a": "fp32", "a.b": "bf16", "*.norm": torch.float64})
    found = [precision.of(name).name for name in ("", "ab", "a.c", "a.b.c", "a.b.norm")]
    assert found == ["fp16", "fp16", "fp32", "bf16", "fp64"]


def test_a_name_that_the_model_lacks_is_refused_at_every_entry_point():
    wrong, model = lab.Precision("bf16", {"midle": "fp32"}), net()
    for entry_point in (
        lambda: under(wrong, model)(x()),
        lambda: lab.check(model, model, x(), wrong),
        lambda: lab.train(model, functional.mse_loss, [(x(), x()[:, :8])], candidates=[wrong]),
    ):
        with pytest.raises(lab.LabError, match=r"no part called 'midle'. Did you mean 'middle'"):
            entry_point()


def test_a_request_refuses_a_precision_and_does_not_drop_its_overrides():
    with pytest.raises(lab.LabError):
        Training(candidates=[MIXED])


def test_layers_of_torchs_fused_transformer_are_reached():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    with torch.no_grad():
        assert is_bf16(under(lab.Precision("fp32", {"norm2": "bf16"}), layer)(x()[None]))
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("format", ["int4", "int4-16", "int8", "e4m3", "mxfp4"])
def test_weights_are_read_in_their_format_and_left_unchanged(format):
    model, quantised = net(), net()
    for layer in (quantised.first, quantised.middle[0]):
        layer.weight.data = WeightFormat.of(format).rounded(layer.weight)
    precision = lab.Precision("fp32", weights={"": format, "last": None})
    torch.testing.assert_close(under(precision, model)(x()), quantised(x()))
    assert torch.equal(model.first.weight, net().first.weight)
    assert not torch.equal(model.first.weight, quantised.first.weight)


def test_check_holds_each_layer_to_its_own_arithmetic():
    model = net()
    assert lab.check(under(MIXED, model), model, x(), MIXED, gradients=False)
    narrow = lab.check(under("bf16", model), model, x(), MIXED, gradients=False)
    assert (narrow.verdict, narrow.culprit) == ("mismatch", "middle.0")


def test_check_passes_a_native_mixed_model_with_its_gradients():
    model = net()
    mixed = copy.deepcopy(model).bfloat16()
    mixed.middle = copy.deepcopy(model.middle)
    mixed.middle.register_forward_pre_hook(lambda _, given: given[0].float())
    mixed.last.register_forward_pre_hook(lambda _, given: given[0].bfloat16())
    assert lab.check(mixed, model, x().bfloat16(), MIXED)


def test_check_takes_the_declared_weights_and_no_coarser_ones():
    model = net()
    four, eight = (lab.Precision("fp32", weights={"middle": each}) for each in ("int4", "int8"))
    assert lab.check(under(four, model), model, x(), four, gradients=False)
    coarser = lab.check(under(four, model), model, x(), eight, gradients=False)
    assert (coarser.verdict, coarser.culprit) == ("mismatch", "middle.0")


def test_training_in_a_precision_survives_where_plain_fp16_overflows():
    model = net()
    model.middle[0].weight.data *= 3e5
    model.middle[1] = nn.LayerNorm(64)
    candidates = {"plain": "fp16", "mixed": lab.Precision("fp16", {"middle": "fp32"})}
    batches = [(x(), x()[:, :8])] * 3
    result = lab.train(model, functional.mse_loss, batches, candidates=candidates, steps=3)
    assert [outcome.verdict for outcome in result.candidates] == ["mismatch", "rounding"]


def test_a_saved_precision_comes_back_equal(tmp_path):
    own = lab.Arithmetic(base="e4m3", storage="fp32")
    precision = lab.Precision("fp16", {"a": own}, weights={"b": "int4"})
    precision.save(tmp_path / "precision.json")
    assert lab.Precision.load(tmp_path / "precision.json") == precision
