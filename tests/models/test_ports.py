"""Ports under other names and layouts, beside transformers' own models."""

import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lab
from benchmarks.architectures import ARCHITECTURES
from benchmarks.ports import llama, llama_bugs, tiny, whisper

BF16 = torch.bfloat16


@cache
def ported():
    reference, inputs = tiny.llama(layers=2)
    return llama.Port.of(reference).to(BF16), reference, inputs


def layers(result, verdict):
    return [row[0] for row in result.exhibit("layers").rows if row[2] == verdict]


def test_a_right_port_is_judged_in_every_layer_and_weight_forward_and_backward():
    port, reference, inputs = ported()
    result = lab.check(port, reference, inputs)
    assert result, result
    leaves = {name for name, module in port.named_modules() if not list(module.children())}
    assert leaves <= set(layers(result, "rounding"))
    judged = {tensor.name for tensor in result.candidates[0].tensors}
    assert {f"grad({n})" for n, _ in reference.named_parameters()} <= judged
    assert len(result.exhibit("gradient_errors")["own"].y) > 20
    assert "could hide" in result.summary()
    assert "not judged, as only one side returns it" in result.summary()


# Halves that are swapped in the weight, or values that are permuted, are another layout until
# the parent reads them wrongly.
BUGS = {bug.name: bug for bug in llama_bugs.bugs(ported()[0]) if not bug.faint}
del BUGS["scores capped at 20"]  # a tiny model's scores are too small for that to show
ONE_OF_EACH = {bug.cause or bug.name: bug.name for bug in reversed(BUGS.values())}


@pytest.mark.parametrize("name", ONE_OF_EACH.values())
def test_a_porting_bug_is_placed_and_named(name):
    port, reference, inputs = ported()
    with (bug := BUGS[name]).planted(port):
        result = lab.check(port, reference, inputs, gradients=False)
    assert result.verdict == "mismatch"
    is_layout = bug.cause == "permuted_weight"
    assert result.culprit in (bug.submodule, bug.submodule.rpartition(".")[0] * is_layout), result
    # A bug that is no known mistake may be described, but must not be blamed on precision.
    if bug.cause:
        assert result.causes[0].name == bug.cause, result
    assert result.causes[0].name not in ("coarser_arithmetic", "unstable", "overflow")
    assert result.causes[0].fix


@pytest.mark.parametrize("name", ["gate and up stacked in reverse", "value rows interleaved too"])
def test_a_layout_that_only_one_block_has_is_held_against_the_layer_that_makes_it(name):
    reference, inputs = tiny.llama(layers=3)
    port = llama.Port.of(reference).to(BF16)
    bug = next(bug for bug in llama_bugs.bugs(port) if bug.name == name)
    with bug.planted(port):
        result = lab.check(port, reference, inputs, gradients=False)
    assert (result.culprit, result.causes[0].name) == (bug.submodule, bug.cause)


def test_step_is_regained_after_a_ruinous_fault_and_the_next_is_reported():
    port, reference, inputs = ported()
    port = copy.deepcopy(port)
    port.blocks[0].attn.out.weight.data = port.blocks[0].attn.out.weight.data.T.contiguous()
    port.blocks[1].ffn.down.weight.data *= 1.05
    result = lab.check(port, reference, inputs, gradients=False)
    assert layers(result, "mismatch") == ["blocks.0.attn.out", "blocks.1.ffn.down"]
    assert result.causes[0].name == "transposed_weight"
    assert "blocks.1.ffn.down" in result.candidates[0].notes[0]
    assert result.heatmap().to_json() == result.heatmap("blocks.0.attn.out").to_json()


@pytest.mark.parametrize("layer", ["blocks.1.ffn_norm", "blocks.0.ffn.down"])
def test_a_wrong_backward_pass_is_placed(layer):
    port, reference, inputs = ported()
    port = copy.deepcopy(port)
    module = port.get_submodule(layer)
    forward = module.forward
    module.forward = lambda x: forward(x.detach() + 1.5 * (x - x.detach()))
    result = lab.check(port, reference, inputs)
    assert (result.verdict, result.culprit) == ("mismatch", layer)
    assert result.candidates[0]["output"].verdict == "rounding"


def test_an_encoder_decoder_port_passes():
    reference, inputs = tiny.whisper(layers=1)
    assert lab.check(whisper.Port.of(reference), reference, inputs, gradients=False)


def gpt2_by_hand(weights, ids, untransposed=None):
    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    def dense(x, name):
        weight = weights[f"{name}.weight"]
        return F.linear(x, weight if name == untransposed else weight.T, weights[f"{name}.bias"])

    x = weights["wte.weight"][ids] + weights["wpe.weight"][: ids.shape[1]]
    for block in ("h.0", "h.1"):
        qkv = dense(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").chunk(3, -1)
        heads = (t.unflatten(-1, (4, -1)).transpose(1, 2) for t in qkv)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        x = x + dense(mixed, f"{block}.attn.c_proj")
        inner = F.gelu(dense(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc"), approximate="tanh")
        x = x + dense(inner, f"{block}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def test_a_plain_function_is_placed_by_the_references_names():
    reference, inputs = ARCHITECTURES["gpt2"].build()
    weights, ids = reference.transformer.state_dict(), inputs["input_ids"]
    assert lab.check(lambda ids: gpt2_by_hand(weights, ids), reference, ids)
    result = lab.check(lambda ids: gpt2_by_hand(weights, ids, "h.1.attn.c_proj"), reference, ids)
    assert (result.culprit, result.causes[0].name) == (
        "transformer.h.1.attn.c_proj",
        "transposed_weight",
    )


def stack():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32), nn.Tanh())


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize(("back", "verdict"), [(4, "rounding"), (4.4, "mismatch")])
def test_a_scale_that_moves_between_layers_is_no_fault_unless_some_is_left(dtype, back, verdict):
    moved, x = stack(), torch.randn(16, 32).to(dtype).requires_grad_()
    moved[0].weight.data *= 4
    moved[0].bias.data *= 4
    moved[2].weight.data /= back
    result = lab.check(moved.to(dtype), stack(), x)
    assert result.verdict == verdict
    assert {e.name for e in result.ledger if e.allowance == "judged_together"} >= {"0"}
    assert result.culprit == (None if result else "2")


@pytest.mark.parametrize("is_undone", [True, False])
def test_permuted_channels_are_a_fault_only_if_the_next_layer_does_not_follow(is_undone):
    permuted, order = stack(), torch.randperm(64)
    permuted[0].weight.data, permuted[0].bias.data = (
        p.data[order] for p in permuted[0].parameters()
    )
    if is_undone:
        permuted[2].weight.data = permuted[2].weight.data[:, order]
    result = lab.check(permuted, stack(), torch.randn(16, 32))
    assert bool(result) == is_undone
    if is_undone:
        assert "grad(2.weight)" in {tensor.name for tensor in result.candidates[0].tensors}
    else:
        assert result.causes[0].name == "permuted_weight"


def test_a_fault_that_later_layers_dilute_is_still_found():
    reference, inputs = ARCHITECTURES["llama"].build()
    candidate = copy.deepcopy(reference).to(BF16)
    candidate.model.layers[0].self_attn.q_proj.weight.data *= 1.05
    result = lab.check(candidate, reference, inputs, gradients=False)
    assert result.culprit == "model.layers.0.self_attn.q_proj"
    assert result.candidates[0]["output[logits]"].verdict == "rounding"
    assert "later layers hide" in result.summary()


class Residual(nn.Module):
    def __init__(self, adds=True):
        super().__init__()
        self.norm, self.dense, self.adds = nn.LayerNorm(32), nn.Linear(32, 32), adds

    def forward(self, x):
        y = self.dense(self.norm(x))
        return x + y if self.adds else y


@pytest.mark.parametrize(
    ("change", "culprit", "cause"),
    [
        (lambda m: setattr(m[0], "adds", False), "0", "residual_source"),
        (lambda m: m.add_module("1", nn.Identity()), "1", "missing_step"),
    ],
)
def test_a_step_that_is_left_out_is_blamed_on_the_layer_that_lacks_it(change, culprit, cause):
    torch.manual_seed(0)
    reference = nn.Sequential(Residual(), Residual(), Residual())
    change(candidate := copy.deepcopy(reference))
    result = lab.check(candidate, reference, torch.randn(16, 32), gradients=False)
    assert layers(result, "mismatch") == [culprit]
    assert cause in [each.name for each in result.causes]
