"""Activations from another engine as the candidate."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from transformers import MistralConfig, MistralForCausalLM

import lab
from benchmarks.architectures import with_fault
from benchmarks.ports import llama, tiny

BF16, LAYER = torch.bfloat16, "model.layers.1.mlp.down_proj"


@cache
def model():
    return tiny.llama(layers=3)


@cache
def dumps(factor=1.0):
    reference, inputs = model()
    candidate = copy.deepcopy(reference)
    candidate.get_submodule(LAYER).weight.data *= factor
    return lab.record(candidate.to(BF16), inputs)


def test_a_recording_passes_from_a_file_and_places_a_fault(tmp_path):
    reference, inputs = model()
    lab.record(copy.deepcopy(reference).to(BF16), inputs, tmp_path / "a.safetensors")
    result = lab.check(tmp_path / "a.safetensors", reference, inputs)
    assert result, result
    assert result.candidates[0].arithmetic == "bf16"
    assert lab.check(dumps(1.05), reference, inputs).culprit == LAYER


def test_a_ports_recording_needs_no_shared_names_or_layout():
    reference, inputs = model()
    port = with_fault(llama.Port.of(reference), "blocks.2.attn.out", "weight").to(BF16)
    assert lab.check(lab.record(port, inputs), reference, inputs).culprit == "blocks.2.attn.out"


@pytest.mark.parametrize(("factor", "culprit"), [(1, None), (1.3, "l_out-1"), (-30, "l_out-1")])
def test_a_folder_of_some_layers_under_other_names_and_in_float32(factor, culprit, tmp_path):
    for block in range(3):
        values = dumps(factor)[f"model.layers.{block}"][0].float().numpy()
        np.save(tmp_path / f"l_out-{block}.npy", values)
    result = lab.check(tmp_path, *model())
    assert (bool(result), result.culprit) == (culprit is None, culprit), result
    if result:
        assert "every value is bf16" in result.summary()
        assert "the dumps end at l_out-2" in result.summary()


@pytest.mark.parametrize(
    ("rows", "factor", "verdict"),
    [
        (slice(None), 1, "rounding"),
        (slice(None), 2, "mismatch"),
        (-1, 1, "rounding"),
        (-1, -30, "mismatch"),
    ],
)
def test_the_logits_alone_are_judged(rows, factor, verdict):
    assert lab.check({"result": dumps(factor)["lm_head"][0, rows]}, *model()).verdict == verdict


def test_a_dump_under_the_references_name_is_no_pass_even_if_the_next_is_right():
    spoilt = dumps() | {LAYER: dumps()[LAYER] * 1.1}
    result = lab.check(spoilt, *model())
    assert (result.verdict, result.culprit) == ("mismatch", LAYER)


def test_a_dump_inside_a_layer_is_excused_only_by_that_layers_later_dump():
    head, shard = (
        {"lm_head": dumps()["lm_head"]},
        {"lm_head.shard": torch.randn_like(dumps()["lm_head"])},
    )
    assert lab.check(shard | head, *model())
    assert lab.check(head | shard, *model()).verdict == "inconclusive"


def test_a_last_dump_that_is_like_nothing_is_no_pass():
    some = {"a": dumps()["model.layers.0"], "b": torch.randn(1, 24, 64).to(BF16)}
    result = lab.check(some, *model())
    assert result.verdict == "inconclusive"
    assert [entry.name for entry in result.ledger if entry.status == "open"] == ["b"]


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ({"a": torch.randn(5, 7)}, "None of the dumps"),
        ({"a": torch.arange(5)}, "no floating-point"),
        ({"a": "text"}, "'a'"),
        ("missing.safetensors", "no such file"),
    ],
)
def test_bad_dumps_name_their_cause(candidate, message):
    with pytest.raises(lab.LabError, match=message):
        lab.check(candidate, *model())


def test_a_nan_in_a_dump_is_never_undone():
    blocks = {f"l_out-{i}": dumps()[f"model.layers.{i}"].clone() for i in range(3)}
    blocks["l_out-1"][0, 3, 5] = torch.nan
    assert lab.check(blocks, *model()).culprit == "l_out-1"


def test_an_output_that_lacks_the_last_step_is_not_taken_for_an_earlier_tensor():
    layer, x = torch.nn.Linear(32, 32), torch.randn(8, 32)
    whole, short = torch.nn.Sequential(layer, torch.nn.Tanh()), torch.nn.Sequential(layer)
    assert lab.check(lab.record(short, x), whole, x).verdict == "mismatch"


def test_a_dump_called_logits_that_has_the_hidden_size_is_no_pass():
    reference, inputs = model()
    hidden = lab.record(reference, inputs)["model.norm"]
    result = lab.check({"logits": hidden}, reference, inputs)
    assert result.verdict == "inconclusive"
    assert "no output has its shape" in result.answer


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.box = torch.nn.Linear(16, 6), torch.nn.Linear(16, 4)

    def forward(self, x):
        return {"logits": self.classes(x), "boxes": self.box(x).sigmoid()}


@pytest.mark.parametrize(
    ("name", "finish", "status"),
    [
        ("pred_boxes", torch.sigmoid, "judged"),
        ("pred_boxes", torch.clone, "open"),
        ("box", torch.clone, "exempt"),
        ("classes", None, "exempt"),
    ],
)
def test_each_output_is_in_the_ledger_though_another_was_dumped(name, finish, status):
    torch.manual_seed(0)
    model, x = Detector().requires_grad_(False), torch.randn(12, 16)
    dumps = {"logits": model.classes(x), name: finish(model.box(x)) if finish else model.classes(x)}
    ledger = {entry.name: entry.status for entry in lab.check(dumps, model, x).ledger}
    assert ledger["output[boxes]"] == status


@pytest.mark.parametrize("name", ["probs", "a_copy_that_comes_first", "rank1/hidden"])
def test_a_dump_that_cannot_lead_to_the_output_is_not_excused_by_it(name):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 24))
    x = torch.randn(12, 16)
    dumps = {"rank0/hidden": model[0](x).detach(), "logits": model(x).detach()}
    unlike = torch.rand_like(dumps["rank0/hidden" if "hidden" in name else "logits"])
    result = lab.check(dict(sorted({**dumps, name: unlike}.items())), model, x)
    assert [entry.name for entry in result.ledger if entry.status == "open"] == [name]


def test_a_fault_in_every_block_is_placed_in_the_first_though_all_norms_are_alike():
    torch.manual_seed(1)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    reference = MistralForCausalLM(MistralConfig(sliding_window=8, **sizes, **heads)).eval()
    port = MistralForCausalLM(MistralConfig(sliding_window=None, **sizes, **heads)).eval()
    port.load_state_dict(reference.state_dict())
    taps = lab.record(port.half(), ids := torch.randint(96, (1, 20)))
    layers = ("model.layers.0", "model.layers.1", "model.norm", "lm_head")
    result = lab.check({f"dump{i}": taps[name] for i, name in enumerate(layers)}, reference, ids)
    assert (result.culprit, result.causes[0].name) == ("dump0", "sliding_window")


@pytest.mark.parametrize("heeds_padding", [True, False])
def test_an_additive_mask_is_not_held_to_the_references_boolean_one(heeds_padding):
    reference, ids = copy.deepcopy(model()[0]), torch.arange(16).view(2, 8)
    candidate = copy.deepcopy(reference)
    reference.set_attn_implementation("sdpa")
    candidate.set_attn_implementation("eager")
    inputs = {"input_ids": ids, "attention_mask": (ids != 3).long()}
    recorded = lab.record(candidate, inputs if heeds_padding else {"input_ids": ids})
    verdict = lab.check(recorded, reference, inputs).verdict
    assert verdict == ("rounding" if heeds_padding else "mismatch")


def test_the_last_logits_of_a_padded_row_are_those_of_its_last_token():
    reference, lengths = model()[0], torch.tensor([8, 5])
    mask = torch.arange(8) < lengths[:, None]
    inputs = {"input_ids": torch.arange(16).view(2, 8), "attention_mask": mask.long()}
    logits = reference(**inputs).logits.detach()
    assert lab.check({"logits": logits[[0, 1], lengths - 1]}, reference, inputs, mask=mask)
    assert not lab.check({"logits": logits[:, -1]}, reference, inputs, mask=mask)
