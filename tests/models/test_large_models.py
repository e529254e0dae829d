"""Models whose weights are not in memory: offloaded, or left in their folder."""

import copy
import json
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoModelForCausalLM

import lab
from benchmarks.architectures import with_fault
from benchmarks.ports import tiny
from lab.cli.check import check as command
from lab.experiments.pretrained import Pretrained
from lab.frontends.dumps.files import read_dumps

LAYER = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, inputs = tiny.llama(layers=2)
    folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    return model, inputs, folder


def test_a_model_that_accelerate_offloads_works_on_either_side(saved, tmp_path):
    model, inputs, folder = saved
    places = dict.fromkeys(
        ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    offloaded = AutoModelForCausalLM.from_pretrained(
        folder, device_map=places, offload_folder=tmp_path
    )
    assert offloaded.get_submodule(LAYER).weight.is_meta
    assert lab.check(offloaded, model, inputs, gradients=False)
    assert lab.check(with_fault(model, LAYER, "weight"), offloaded, inputs).culprit == LAYER
    assert offloaded.get_submodule(LAYER).weight.is_meta
    assert torch.equal(offloaded(**inputs).logits, model(**inputs).logits)


def test_a_model_without_values_is_refused_by_name(saved):
    model, inputs, _ = saved
    with pytest.raises(lab.LabError, match=r"embed_tokens\.weight is on the meta device"):
        lab.check(copy.deepcopy(model).to("meta"), model, inputs)


@pytest.fixture(scope="module")
def dumped(saved, tmp_path_factory):
    model, inputs, _ = saved
    path = tmp_path_factory.mktemp("dumps") / "dumps.safetensors"
    lab.record(with_fault(model, LAYER, "weight"), inputs["input_ids"][:1], path)
    return path, inputs["input_ids"][0].tolist()


def is_mapped(tensor, folder):
    lines = (
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    )
    spans = ([int(end, 16) for end in line.split()[0].split("-")] for line in lines)
    return any(start <= tensor.data_ptr() < end for start, end in spans)


def test_a_folder_is_a_reference_whose_weights_stay_as_its_files_hold_them(saved, tmp_path):
    model, inputs, _ = saved
    mixed = copy.deepcopy(model).bfloat16()
    mixed.model.norm.weight.data = torch.rand(mixed.config.hidden_size)
    mixed.save_pretrained(tmp_path)
    mixed.config.dtype = torch.float16
    mixed.config.save_pretrained(tmp_path)
    reference = Pretrained(tmp_path).on_disk()
    assert reference.config._attn_implementation == "sdpa"
    torch.testing.assert_close(reference.state_dict(), mixed.state_dict(), rtol=0, atol=0)
    assert all(is_mapped(weight, tmp_path) for weight in reference.parameters())
    wrong = with_fault(reference.float(), LAYER, "weight")
    assert lab.check(wrong, tmp_path, inputs, gradients=False).culprit == LAYER


def test_dumps_stay_on_the_disk(dumped, monkeypatch):
    monkeypatch.setattr("lab.files.layout._MAP_FROM", 0)
    tensors, _ = read_dumps(dumped[0])
    assert is_mapped(tensors[LAYER], dumped[0])


def test_the_command_judges_dumps_and_check_files_against_a_folder(saved, dumped, tmp_path):
    folder, (dumps, ids) = saved[2], dumped
    load = f"transformers.LlamaForCausalLM.from_pretrained({str(folder)!r})"
    (file := tmp_path / "port.py").write_text(f"import transformers\ncandidate = {load}")
    model = ["--reference", str(folder), "--token-ids", str(ids), "--json"]
    wrong = CliRunner().invoke(command, [str(dumps), *model])
    assert (wrong.exit_code, json.loads(wrong.stdout)["candidates"][0]["culprit"]) == (1, LAYER)
    assert CliRunner().invoke(command, [str(file), *model, "--no-gradients"]).exit_code == 0
    assert CliRunner().invoke(command, [str(dumps), *model[:2]]).exit_code == 2


def test_the_page_does_not_load_a_model_for_its_dumps(saved, dumped, monkeypatch):
    monkeypatch.setattr("lab.experiments.pretrained._BYTES_PER_WEIGHT", 2**40)
    request = {"kind": "your_model", "model": str(saved[2]), "token_ids": dumped[1]}
    assert lab.run(request | {"dumps": str(dumped[0])}).culprit == LAYER
    with pytest.raises(lab.LabError, match="smaller model"):
        lab.run(request)


def test_a_reference_that_is_no_model_is_refused_with_the_cause(saved, tmp_path):
    model, inputs, folder = saved
    model.config.save_pretrained(tmp_path / "bare")
    causes = {
        tmp_path: "no config.json",
        tmp_path / "absent": "no folder",
        tmp_path / "bare": "model.safetensors",
        folder / "model.safetensors": "is a file",
        "": "no folder",
    }
    for name, cause in causes.items():
        with pytest.raises(lab.LabError, match=f"^reference: .*{cause}"):
            lab.check(model, name, inputs)
