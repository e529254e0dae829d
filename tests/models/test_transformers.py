"""transformers' models as they come: caches, padding, experts and encoder-decoders."""

import copy
from functools import partial

import pytest
import torch

import lab
from benchmarks.architectures import ARCHITECTURES, with_fault
from benchmarks.ports import tiny
from lab.experiments.pretrained import decode_cached

BF16 = torch.bfloat16


@pytest.mark.parametrize("name", ["mixtral", "t5", "bert"])
def test_a_bf16_copy_passes_with_its_gradients(name):
    (reference, _), (candidate, inputs) = map(ARCHITECTURES[name].build, (torch.float32, BF16))
    result = lab.check(candidate, reference, inputs)
    assert result, result
    assert sum(tensor.role == "gradient" for tensor in result.candidates[0].tensors) > 10


@pytest.mark.parametrize("experts", ["grouped_mm", "eager"])
def test_a_wrong_expert_is_placed(experts):
    (reference, _), (candidate, inputs) = map(ARCHITECTURES["mixtral"].build, (torch.float32, BF16))
    reference.set_experts_implementation(experts)
    candidate.model.layers[1].mlp.experts.down_proj.data[1] *= 1.1
    result = lab.check(candidate, reference, inputs, gradients=False)
    assert result.culprit == "model.layers.1.mlp.experts"


def test_a_layer_that_scales_its_output_is_placed():
    reference, inputs = tiny.llama(layers=1)
    faulty = with_fault(reference, "model.layers.0.self_attn.v_proj", "output").to(BF16)
    assert lab.check(faulty, reference, inputs).culprit == "model.layers.0.self_attn.v_proj"


def test_a_dropped_attention_scale_is_placed_and_named():
    reference, inputs = tiny.llama(layers=2)
    candidate = copy.deepcopy(reference)
    candidate.model.layers[1].self_attn.scaling = 1.0
    result = lab.check(candidate, reference, inputs, gradients=False)
    assert result.culprit == "model.layers.1.self_attn"
    assert (result.causes[0].name, result.causes[0].estimate) == ("attention_scale", 4)


def test_a_spoilt_cache_is_a_mismatch():
    model, inputs = tiny.llama(layers=2)

    def candidate(input_ids):
        output = model(input_ids)
        output.cache.layers[1].keys = torch.zeros_like(output.cache.layers[1].keys)
        return output

    result = lab.check(candidate, model, inputs, gradients=False)
    assert result.verdict == "mismatch"
    assert "layers[1].keys" in result.summary()


def test_a_cache_among_the_inputs_is_judged_and_left_as_it_was():
    reference, inputs = tiny.llama(layers=1)
    prompt, rest = inputs["input_ids"].split(16, 1)
    with torch.no_grad():
        cache = reference(prompt).cache
    keys, step = cache.layers[0].keys.clone(), {"input_ids": rest, "cache": cache}
    assert lab.check(copy.deepcopy(reference), reference, step)
    faulty = with_fault(reference, "model.layers.0.self_attn.k_proj", "weight")
    assert lab.check(faulty, reference, step).culprit == "model.layers.0.self_attn.k_proj"
    assert torch.equal(cache.layers[0].keys, keys)


def test_cached_decoding_is_judged_layer_by_layer():
    reference, inputs = tiny.llama(layers=1)
    layer = "model.layers.0.mlp.up_proj"
    for model, culprit in (
        (copy.deepcopy(reference), None),
        (with_fault(reference, layer, "weight"), layer),
    ):
        cached = partial(decode_cached, model.to(BF16))
        result = lab.check(cached, reference, inputs, gradients=False)
        assert (bool(result), result.culprit) == (culprit is None, culprit), result


def test_kernels_that_differ_only_at_padding_pass_under_a_mask_and_say_so_without():
    reference, inputs = tiny.llama(layers=2)
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[0, :5] = 0
    batch = {"input_ids": inputs["input_ids"].view(2, 12), "attention_mask": mask}
    eager = copy.deepcopy(reference)
    eager.set_attn_implementation("eager")
    assert lab.check(eager, reference, batch, mask=mask)
    unmasked = lab.check(eager, reference, batch, gradients=False)
    assert (unmasked.verdict, unmasked.causes[0].name) == ("mismatch", "masked_positions")
    faulty = with_fault(eager, "model.layers.1.mlp.up_proj", "weight")
    assert (
        lab.check(faulty, reference, batch, gradients=False).culprit == "model.layers.1.mlp.up_proj"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": torch.ones(3, 7)}, "fits the first axes of no input"),
        ({"mask": torch.zeros(1, 24)}, "give 1 or True"),
        ({"gradients": "no"}, "True, False or None"),
    ],
)
def test_a_bad_option_is_named(options, message):
    model, inputs = tiny.llama(layers=1)
    with pytest.raises(lab.LabError, match=message):
        lab.check(model, model, inputs, **options)


def test_what_cannot_fit_is_refused_before_anything_runs(monkeypatch):
    model, inputs = tiny.llama(layers=2)
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    monkeypatch.setenv("LAB_MAX_MEMORY_BYTES", "6e6")
    with pytest.raises(lab.LabError, match=r"needs about 0.0\d+ GB.*gradients=False it needs"):
        lab.check(model, model, inputs)
    assert not calls
    assert lab.check(model, model, inputs, gradients=False)


@pytest.mark.parametrize("stage", ["Matching", "Judging"])
def test_a_check_reports_progress_and_an_interrupt_leaves_the_model_as_it_was(stage):
    model, inputs = tiny.llama(layers=1)
    shares, weight = [], model.lm_head.weight

    def listen(done, text, _):
        shares.append(done)
        if text.startswith(stage):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lab.check(model, model, inputs, progress=listen)
    assert shares == sorted(shares)
    assert shares[-1] > 0
    assert model.lm_head.weight is weight
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def long_rope(long_factor):
    from transformers import Phi3Config, Phi3ForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": long_factor}
    config = Phi3Config(
        **sizes,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
        original_max_position_embeddings=8,
        rope_parameters=rope | {"rope_theta": 1e4, "factor": 4.0},
    )
    return Phi3ForCausalLM(config).eval()


def test_a_longrope_that_keeps_its_short_factors_is_a_wrong_rotary_scaling():
    sides, ids = (long_rope([1.0] * 4), long_rope([1.1, 2, 5, 20])), torch.arange(2, 26)[None]
    result = lab.check(*sides, ids, gradients=False)
    assert (result.culprit, result.causes[0].name) == ("model.rotary_emb", "rotary_scaling")
