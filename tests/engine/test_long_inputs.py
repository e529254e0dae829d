"""Long inputs get the same budgets as short ones, without an attention matrix or all the logits."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers import MistralConfig, MistralModel

import lab
from lab.arithmetic.calls import tensors_in
from lab.engine.budget import noise
from lab.engine.budget.reference import Reference
from lab.engine.judge import measures, slabs
from lab.engine.layers import alignment, matching
from lab.engine.tape import heap
from lab.engine.tape.trace import Traceable, trace
from lab.engine.thresholds import THRESHOLDS
from lab.frontends.pytorch.arguments import Inputs
from lab.frontends.pytorch.lengths import unreached_lengths
from lab.frontends.pytorch.modules import Modules
from lab.requests import get_arithmetic
from tests.engine.inputs import randn


@pytest.mark.parametrize("arithmetic", ["bf16", "fp32"])
@pytest.mark.parametrize(("sharpness", "is_causal"), [(0.3, True), (1, False), (4, True)])
def test_derived_attention_noise_is_that_of_the_written_out_steps(
    arithmetic, sharpness, is_causal, monkeypatch
):
    q, k, v = (
        randn(1, heads, 128, 32, seed=i).detach().bfloat16() for i, heads in enumerate((4, 2, 2))
    )

    def program(dtype):
        given = q.to(dtype), k.to(dtype), v.to(dtype)
        options = {"is_causal": is_causal, "scale": sharpness / 32**0.5, "enable_gqa": True}
        return {"output": F.scaled_dot_product_attention(*given, **options)}

    drawn = Reference(program, arithmetic).budgets()["output"].noise
    monkeypatch.setattr(noise, "T", dataclasses.replace(THRESHOLDS, scores=0))
    derived = Reference(program, arithmetic).budgets()["output"].noise
    assert derived != drawn
    assert derived == pytest.approx(drawn, rel=0.3)


@pytest.mark.parametrize(("scale", "verdict"), [(0.25, "rounding"), (0.26, "mismatch")])
def test_long_attention_is_judged(scale, verdict):
    def written_out(q, k, v):
        return (q @ k.mT * scale).softmax(-1) @ v

    qkv = tuple(randn(1, 1, 1100, 16, seed=i).detach().half() for i in range(3))
    assert lab.check(written_out, F.scaled_dot_product_attention, qkv).verdict == verdict


@pytest.mark.parametrize("culprit", [None, "1"])
def test_the_logits_budget_is_drawn_on_some_rows_at_a_time(culprit, monkeypatch):
    small = dataclasses.replace(THRESHOLDS, slab=4096, sample=1024)
    monkeypatch.setattr(measures, "T", small)
    monkeypatch.setattr(slabs, "T", small)
    sizes, store = [], noise.Noise.store
    monkeypatch.setattr(
        noise.Noise,
        "store",
        lambda self, y, *more: (
            sizes.extend(t.numel() for t in tensors_in(y)),
            store(self, y, *more),
        ),
    )
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Embedding(256, 16), nn.Linear(16, 256))
    candidate, ids = copy.deepcopy(reference).bfloat16(), torch.randint(256, (2, 32))
    if culprit:
        one_token = (torch.arange(64) == 37).view(2, 32, 1)
        candidate[1].register_forward_hook(lambda module, args, y: y + one_token * 0.1 * y)
    result = lab.check(candidate, reference, ids, gradients=False, mask=ids != ids[0, 3])
    assert (bool(result), result.culprit) == (culprit is None, culprit)
    assert 0 < max(sizes) <= 4096 or culprit


def _stack_with(fault):
    torch.manual_seed(0)
    blocks = (layer for _ in range(3) for layer in (nn.Linear(32, 32), nn.Tanh()))
    reference = nn.Sequential(*blocks)
    candidate = copy.deepcopy(reference).bfloat16()
    candidate[2].register_forward_hook(lambda module, args, y: fault * y)
    return candidate, reference, randn(64, 32).detach().bfloat16()


@pytest.mark.parametrize(("fault", "culprit"), [(1, None), (1.1, "2")])
def test_a_check_that_can_keep_no_values_finds_the_same(fault, culprit, monkeypatch):
    def errors():
        result = lab.check(*_stack_with(fault), gradients=False)
        assert (bool(result), result.culprit) == (culprit is None, culprit)
        table = next(exhibit for exhibit in result.exhibits if exhibit.name == "layers")
        return [error for row in table.rows for error in row[3:5]]

    with_room = errors()
    for module in (alignment, matching):
        monkeypatch.setattr(module, "T", dataclasses.replace(THRESHOLDS, kept=0))
    assert errors() == pytest.approx(with_room, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("rows", [slice(None), slice(-1, None)])
def test_a_formula_is_as_far_off_in_slabs_as_whole(rows, monkeypatch):
    expected = randn(64, 256).detach().double()
    actual = expected.clone()
    actual[rows] *= 1.05
    sides = actual, expected, get_arithmetic("bf16"), 1e-3
    whole = measures.error_in_roundoffs(*sides)
    monkeypatch.setattr(measures, "T", dataclasses.replace(THRESHOLDS, slab=4096))
    assert 1 < measures.error_in_roundoffs(*sides) == pytest.approx(whole, rel=0.05)


def test_a_replay_frees_its_values_without_the_garbage_collector():
    x = torch.ones(4)
    found = trace(Traceable(lambda dtype, forward: {"output": x.exp()}, {}, [x], {}), 0)
    gc.disable()
    try:
        result = weakref.ref(found.whole(["output"])()["output"])
        assert result() is None
    finally:
        gc.enable()


def test_a_short_check_leaves_the_heap_alone(monkeypatch):
    monkeypatch.setattr(heap, "_held", lambda: pytest.fail("the process's size was read"))
    assert lab.check(*_stack_with(1), gradients=False)


@pytest.mark.parametrize(("tokens", "is_said"), [(8, True), (9, False)])
def test_a_pass_says_when_the_tokens_do_not_pass_a_window(tokens, is_said):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    model = MistralModel(
        MistralConfig(vocab_size=16, num_hidden_layers=1, sliding_window=8, **sizes)
    )
    result = lab.check(model.eval(), model, torch.arange(tokens)[None], gradients=False)
    assert result
    assert ("sliding_window of 8" in result.summary()) == is_said


@pytest.mark.parametrize(
    ("given", "is_said"),
    [
        ({"attention_mask": (torch.arange(16) >= 8)[None]}, True),
        ({"attention_mask": (torch.arange(16) >= 7)[None]}, False),
        ({"position_ids": (torch.arange(16) % 8)[None]}, True),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 8, 16)}, True),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 9, 16)}, False),
    ],
)
def test_only_tokens_that_see_each_other_count_toward_a_window(given, is_said):
    model = torch.nn.Identity()
    model.config = MistralConfig(sliding_window=8)
    inputs = Inputs.of({"input_ids": torch.arange(16)[None], **given}, model)
    assert any(unreached_lengths(inputs, Modules(model))) == is_said
